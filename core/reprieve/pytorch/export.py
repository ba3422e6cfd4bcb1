"""A checkpoint's model as one ordinary file. It needs no process group and no script."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch

from reprieve.checkpoint import manifest, reshard
from reprieve.checkpoint.disk import Disk
from reprieve.checkpoint.folder import Checkpoint
from reprieve.checkpoint.shards import RankView
from reprieve.checkpoint.tree import ObjectState, Scattered
from reprieve.errors import ReprieveError, describe
from reprieve.pytorch.io import writers
from reprieve.pytorch.io.safetensors_header import DTYPES
from reprieve.pytorch.io.safetensors_writer import File
from reprieve.pytorch.state.decode import Decoder
from reprieve.pytorch.state.load_plan import Homes
from reprieve.runtime.load import reader_for
from reprieve.settings import suggest
from reprieve.util.files import atomic_path, sync


def export(checkpoint: Checkpoint, output: Path, key: str | None) -> None:
    """The suffix of `output` picks the format. What differs between ranks is rank 0's."""
    manifest.check_trees(checkpoint.manifest)
    view = reshard.view_of(checkpoint.manifest, 0, [])
    fitted, part = _lightning(view.trees), ""
    if key is not None and key not in view.trees:
        key, _, part = key.partition("/")
    if output.suffix.lower() == ".ckpt":
        if fitted is None:
            raise ReprieveError(
                f"{checkpoint} holds no Lightning fit; export to .safetensors or .pt instead"
            )
        if key is not None:
            raise ReprieveError("a .ckpt holds the whole fit; leave --key out")
        value = _as_lightning(_load(checkpoint, view, fitted))
    elif fitted is not None and key in (None, "model"):
        value = _load(checkpoint, view, fitted["checkpoint"]["state_dict"])
    else:
        value = _load(checkpoint, view, _state_tree(checkpoint, view.trees, key))
    value = _submodule(value, part) if part else value
    if output.suffix.lower() == ".safetensors":
        file = File.of(_flat(value))
        _publish(output, lambda draft: file.write(Disk(draft.parent), draft.name))
    else:
        _publish(output, functools.partial(torch.save, value))


def _lightning(trees: Mapping[str, Any]) -> Any:
    try:
        own = trees["trainer"]["state"]["own"]["state"]
        return own if "pytorch-lightning_version" in own["checkpoint"] else None
    except (KeyError, TypeError):
        return None


def _submodule(value: Any, path: str) -> dict[str, Any]:
    prefix = path.replace("/", ".").strip(".") + "."
    names = [name for name in value if isinstance(name, str)] if isinstance(value, dict) else []
    found = {name.removeprefix(prefix): value[name] for name in names if name.startswith(prefix)}
    if not found:
        known = dict.fromkeys(name.partition(".")[0] for name in names if "." in name)
        remedy = suggest(path, known) if known else "leave the part after the / out"
        raise ReprieveError(f"there is no submodule {path!r} under that key; {remedy}")
    return found


def _kind(node: Any) -> object:
    return node.get("kind") if isinstance(node, dict) and node.get("$") == "object" else None


def _state_tree(checkpoint: Checkpoint, trees: Mapping[str, Any], key: str | None) -> Any:
    keys = [name for name in trees if not name.startswith(".")]
    if key is None:
        modules = [name for name in keys if _kind(trees[name]) == "module"]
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
    view = attrs.evolve(view, trees={"value": node})
    tensors, wanted = Homes(lambda _: None).prepare(view, whole=True)
    built_in = [
        writers.tensor_io(writer, checkpoint.storage, shown=True) for writer in writers.built_in()
    ]
    reader_for(checkpoint, built_in).read(checkpoint, wanted)
    return _plain(Decoder(tensors, to_device=False).decode_all(view.trees)["value"])


def _plain(value: Any) -> Any:
    """As the objects' own `state_dict` would have given it."""
    if isinstance(value, ObjectState):
        wrapped = value.kind in ("module", "optimizer")
        return _plain(value.state["state"] if wrapped else value.state)
    if isinstance(value, dict):
        value = dict(sorted(value.items())) if isinstance(value, Scattered) else value
        for key, item in value.items():
            value[key] = _plain(item)
    elif type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value


def _as_lightning(own: Mapping[str, Any]) -> dict[str, Any]:
    return {
        **own["checkpoint"],
        **own.get("hparams", {}),
        "loops": {"fit_loop": own["place"]["counters"]},
    }


def _flat(value: Any) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, item in value.items() if isinstance(value, dict) else [("tensor", value)]:
        dense = isinstance(item, torch.Tensor) and item.layout is torch.strided
        if not (isinstance(name, str) and dense and item.dtype in DTYPES):
            raise ReprieveError(
                f"{name!r} is not a dense tensor of a dtype that safetensors holds; export to "
                ".pt instead"
            )
        tensors[name] = item
    return tensors


def _publish(output: Path, write: Callable[[Path], object]) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        with atomic_path(output) as draft:
            write(draft)
            sync(draft)
    except RuntimeError as error:  # torch.save's word for a full disk
        raise ReprieveError(
            f"cannot write {output} ({describe(error)}); is the disk full?"
        ) from None
