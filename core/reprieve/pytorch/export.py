"""Exports a checkpoint's model as one ordinary file, without a process group or the script."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch

from reprieve.checkpoint import manifest, reshard, tree
from reprieve.checkpoint.disk import Disk
from reprieve.checkpoint.folder import Checkpoint
from reprieve.checkpoint.shards import RankView
from reprieve.checkpoint.tree import ObjectState, Scattered
from reprieve.errors import ReprieveError, describe
from reprieve.pytorch.io import writers
from reprieve.pytorch.io.safetensors_header import DTYPES
from reprieve.pytorch.io.safetensors_writer import File
from reprieve.pytorch.state.decode import Decoder
from reprieve.pytorch.state.load_plan import LoadPlanner
from reprieve.runtime.load import reader_for
from reprieve.settings import suggest
from reprieve.util.files import atomic_path, sync


def export(checkpoint: Checkpoint, output: Path, key: str | None) -> None:
    """Write the state under `key`, or by default the model, in the format of `output`'s suffix.

    `key` may go on with the path of a submodule, as in `model/encoder`. Shards are joined, and any
    value that differs between the ranks is taken from rank 0.
    """
    manifest.check_trees(checkpoint.manifest)
    view = reshard.view_of(checkpoint.manifest, 0, [])
    lightning = _lightning_tree(view.trees)
    submodule = ""
    if key is not None and key not in view.trees:
        key, _, submodule = key.partition("/")
    suffix = output.suffix.lower()
    if suffix == ".ckpt":
        if lightning is None:
            raise ReprieveError(
                f"{checkpoint} holds no Lightning fit; export to .safetensors or .pt instead"
            )
        if key is not None:
            raise ReprieveError("a .ckpt holds the whole fit; leave --key out")
        value = _as_lightning_checkpoint(_load(checkpoint, view, lightning))
    elif lightning is not None and key in (None, "model"):
        value = _load(checkpoint, view, lightning["checkpoint"]["state_dict"])
    else:
        value = _load(checkpoint, view, _state_tree(checkpoint, view.trees, key))
    if submodule:
        value = _submodule_state(value, submodule)
    if suffix == ".safetensors":
        file = File.of(_as_named_tensors(value))
        _write_atomically(output, lambda draft: file.write(Disk(draft.parent), draft.name))
    else:
        _write_atomically(output, functools.partial(torch.save, value))


def _lightning_tree(trees: Mapping[str, Any]) -> Any:
    """Return the tree of what the Lightning adapter has saved, or None for any other run."""
    try:
        saved = trees["trainer"]["state"]["own"]["state"]
        return saved if "pytorch-lightning_version" in saved["checkpoint"] else None
    except (KeyError, TypeError):
        return None


def _submodule_state(state: Any, path: str) -> dict[str, Any]:
    """Return the entries of a `state_dict` that belong to a submodule, under that one's names."""
    prefix = path.replace("/", ".").strip(".") + "."
    names = [name for name in state if isinstance(name, str)] if isinstance(state, dict) else []
    entries = {name.removeprefix(prefix): state[name] for name in names if name.startswith(prefix)}
    if not entries:
        children = dict.fromkeys(name.partition(".")[0] for name in names if "." in name)
        remedy = suggest(path, children) if children else "leave the part after the / out"
        raise ReprieveError(f"there is no submodule {path!r} under that key; {remedy}")
    return entries


def _is_module(node: Any) -> bool:
    return tree.is_kind(node, "object") and node.get("kind") == "module"


def _state_tree(checkpoint: Checkpoint, trees: Mapping[str, Any], key: str | None) -> Any:
    """Return the tree of `key`. The default is "model", or else the state's only module."""
    keys = [name for name in trees if not name.startswith(".")]
    if key is None:
        modules = [name for name in keys if _is_module(trees[name])]
        if "model" not in keys and len(modules) != 1:
            raise ReprieveError(
                f"{checkpoint} has no key 'model'; pick one with --key: "
                + ", ".join(modules or keys)
            )
        key = "model" if "model" in keys else modules[0]
    if key not in keys:
        raise ReprieveError(f"{checkpoint} has no key {key!r}; {suggest(key, keys)}")
    return trees[key]


def _load(checkpoint: Checkpoint, view: RankView, node: Any) -> Any:
    """Read and decode one node of a tree, with all its tensors whole and on the CPU."""
    view = attrs.evolve(view, trees={"value": node})
    tensors, reads = LoadPlanner(node_of=lambda _: None).plan(view, unsharded=True)
    built_in = [
        writers.tensor_io(writer, checkpoint.storage, shown=True) for writer in writers.built_in()
    ]
    reader_for(checkpoint, built_in).read(checkpoint, reads)
    return _as_state_dicts(Decoder(tensors, to_device=False).decode_all(view.trees)["value"])


def _as_state_dicts(value: Any) -> Any:
    """Replace each `ObjectState` with what the object's own `state_dict` would have returned."""
    if isinstance(value, ObjectState):
        # Beside the `state_dict` of these two, a checkpoint has facts that only a resume needs.
        has_extras = value.kind in ("module", "optimizer")
        return _as_state_dicts(value.state["state"] if has_extras else value.state)
    if isinstance(value, Scattered):
        value = dict(sorted(value.items()))
    if isinstance(value, dict):
        # The dict is changed in place, so that it keeps its type and its `_metadata`.
        for key, item in value.items():
            value[key] = _as_state_dicts(item)
    elif type(value) in (list, tuple):
        return type(value)(map(_as_state_dicts, value))
    return value


def _as_lightning_checkpoint(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {
        **saved["checkpoint"],
        **saved.get("hparams", {}),
        "loops": {"fit_loop": saved["place"]["counters"]},
    }


def _as_named_tensors(value: Any) -> dict[str, torch.Tensor]:
    """Return `value` as a safetensors file has to hold it, or raise if no such file can."""
    tensors = value if isinstance(value, dict) else {"tensor": value}
    for name, item in tensors.items():
        is_dense = isinstance(item, torch.Tensor) and item.layout is torch.strided
        if not (isinstance(name, str) and is_dense and item.dtype in DTYPES):
            raise ReprieveError(
                f"{name!r} is not a dense tensor of a dtype that safetensors holds; export to "
                ".pt instead"
            )
    return tensors


def _write_atomically(output: Path, write: Callable[[Path], object]) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        with atomic_path(output) as draft:
            write(draft)
            sync(draft)
    except RuntimeError as error:  # That is how torch.save reports a full disk.
        raise ReprieveError(
            f"cannot write {output} ({describe(error)}); is the disk full?"
        ) from None
