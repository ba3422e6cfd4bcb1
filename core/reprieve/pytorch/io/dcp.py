"""The `torch.distributed.checkpoint` writer. All use of that package's private API is here.

torch's loader opens a checkpoint through `.metadata`, which is a pickle. Reprieve writes that file
but never reads it. Instead, each rank writes an index in JSON, which has the file, the offset, the
length, the dtype and the shape of each of its tensors.
"""

from __future__ import annotations

import io
import json
import pickle
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from reprieve.checkpoint import manifest, tree
from reprieve.checkpoint.shards import RankView
from reprieve.errors import ReprieveError

_THREADS = 2


class DcpWriter:
    name = "dcp"
    background = True

    def write(self, folder: Path, stem: str, tensors: Mapping[str, Any]) -> dict[str, None]:
        # Every rank's files get the same names from torch, so they are written apart and renamed.
        scratch = folder / f"{stem}-scratch"
        index = {}
        new_names: dict[str, str] = {}
        for result in _write_with_torch(scratch, tensors):
            location, tensor = result.storage_data, tensors[result.index.fqn]
            file = new_names.setdefault(location.relative_path, f"{stem}-{len(new_names)}.distcp")
            dtype = str(tensor.dtype).removeprefix("torch.")
            index[result.index.fqn] = file, location.offset, location.length, dtype, tensor.shape
        if len(index) != len(tensors):
            # If one of torch's threads raises, torch drops the error and returns the other results.
            raise ReprieveError(f"torch's writer left {len(tensors) - len(index)} tensors out")
        for old_name, new_name in new_names.items():
            (scratch / old_name).rename(folder / new_name)
        shutil.rmtree(scratch)
        (folder / f"{stem}.json").write_text(json.dumps(index))
        return dict.fromkeys([*new_names.values(), f"{stem}.json"])

    def read(self, folder: Path, stem: str, names: Sequence[str]) -> dict[str, Any]:
        index = json.loads((folder / f"{stem}.json").read_bytes())
        tensors = {}
        for name in names:
            file, offset, length, *_ = index[name]
            if not (manifest.is_plain_name(file) and file.startswith(stem)):
                raise ReprieveError(f"{stem}.json names {file!r}, which is not one of its files")
            with (folder / file).open("rb") as stream:
                stream.seek(offset)
                serialized = io.BytesIO(stream.read(length))
            tensors[name] = torch.load(serialized, map_location="cpu", weights_only=True)
        return tensors


def _write_with_torch(folder: Path, tensors: Mapping[str, Any]) -> Any:
    """Write the tensors, and return torch's `WriteResult` for each.

    `dcp.save` would use the training's process group, or warn that there is none.
    """
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

    planner: Any = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner(dict(tensors), is_coordinator=True)
    writer = dcp.FileSystemWriter(folder, thread_count=_THREADS, sync_files=False)  # type: ignore[attr-defined]
    writer.set_up_storage_writer(True)
    local_plan = writer.prepare_local_plan(planner.create_local_plan())
    (plan,) = writer.prepare_global_plan([local_plan])
    return writer.write_data(plan, planner).wait()


def metadata_file(view: RankView, read_file: Callable[[int, str], bytes]) -> tuple[str, bytes]:
    """Return the name and the contents of the file through which torch opens the checkpoint.

    It describes the tensors of the view's state, each with all its parts. `read_file` takes a rank
    and the name of one of that rank's files.
    """
    from torch.distributed.checkpoint import metadata
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    ranks = range(view.manifest.world_size)
    indices = [json.loads(read_file(rank, f"{manifest.stem(rank)}.json")) for rank in ranks]
    tensors: dict[str, Any] = {}
    locations, paths = {}, {}
    for path, node in _script_tensors(view):
        name = ".".join(path)
        chunks = []
        for piece in view.pieces(node):
            file, offset, length, dtype, shape = indices[piece.rank][piece.name]
            starts = [start for start, _ in piece.box] + [0] * (len(shape) - len(piece.box))
            chunks.append(metadata.ChunkStorageMetadata(torch.Size(starts), torch.Size(shape)))
            locations[metadata.MetadataIndex(name, starts)] = _StorageInfo(file, offset, length)
        if chunks:
            # A complex tensor is stored with one more dimension than its node has.
            size = torch.Size([*node["shape"], *shape[len(node["shape"]) :]])
            properties = metadata.TensorProperties(dtype=getattr(torch, dtype))
            tensors[name] = metadata.TensorStorageMetadata(properties, size, chunks)
            paths[name] = path
    return ".metadata", pickle.dumps(metadata.Metadata(tensors, paths, locations))


def _script_tensors(view: RankView) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """Yield the node of each tensor of the script's state, with the path that torch would give it.

    For torch, the weight in `{"model": model.state_dict()}` has the path `("model", "weight")`.
    """
    for key, root in view.trees.items():
        if key.startswith("."):
            continue
        for path, node in tree.leaves(root, key):
            if tree.is_kind(node, "tensor"):
                inner_path = path.removeprefix(key).removeprefix("/state")
                yield (key, *inner_path.split("/")[1:]), node
