"""The `torch.distributed.checkpoint` writer. All use of that package's private API is here.

torch's loader opens the checkpoint through `.metadata`, which is a pickle. Reprieve never reads
that: each rank's index, in JSON, says where its tensors are.
"""

from __future__ import annotations

import io
import json
import pickle
import shutil
from collections.abc import Callable, Mapping, Sequence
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
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

        # Not dcp.save, which would use the training's process group, or warn that there is none.
        planner: Any = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(dict(tensors), is_coordinator=True)
        scratch = folder / f"{stem}-scratch"
        writer = dcp.FileSystemWriter(scratch, thread_count=_THREADS, sync_files=False)  # type: ignore[attr-defined]
        writer.set_up_storage_writer(True)
        (plan,) = writer.prepare_global_plan(
            [writer.prepare_local_plan(planner.create_local_plan())]
        )
        index = {}
        names: dict[str, str] = {}
        for result in writer.write_data(plan, planner).wait():
            place, tensor = result.storage_data, tensors[result.index.fqn]
            name = names.setdefault(place.relative_path, f"{stem}-{len(names)}.distcp")
            form = str(tensor.dtype).removeprefix("torch."), tensor.shape
            index[result.index.fqn] = name, place.offset, place.length, *form
        if len(index) != len(tensors):
            # torch drops what one of its threads raises, and returns the rest.
            raise ReprieveError(f"torch's writer left {len(tensors) - len(index)} tensors out")
        for old, new in names.items():
            (scratch / old).rename(folder / new)
        shutil.rmtree(scratch)
        (folder / f"{stem}.json").write_text(json.dumps(index))
        return dict.fromkeys([*names.values(), f"{stem}.json"])

    def read(self, folder: Path, stem: str, names: Sequence[str]) -> dict[str, Any]:
        index, found = json.loads((folder / f"{stem}.json").read_bytes()), {}
        for name in names:
            file, offset, length, *_ = index[name]
            if not (manifest.is_plain_name(file) and file.startswith(stem)):
                raise ReprieveError(f"{stem}.json names {file!r}, which is not one of its files")
            with (folder / file).open("rb") as stream:
                stream.seek(offset)
                item = io.BytesIO(stream.read(length))
            found[name] = torch.load(item, map_location="cpu", weights_only=True)
        return found

    @staticmethod
    def describe(state: RankView, fetch: Callable[[int, str], bytes]) -> tuple[str, bytes]:
        """`.metadata`, for the tensors of rank 0's state, each whole."""
        from torch.distributed.checkpoint import metadata as kinds
        from torch.distributed.checkpoint.filesystem import _StorageInfo

        ranks = range(state.manifest.world_size)
        indices = [json.loads(fetch(rank, f"{manifest.stem(rank)}.json")) for rank in ranks]
        tensors: dict[str, Any] = {}
        places, paths = {}, {}
        for key, own in state.trees.items():
            for path, node in tree.leaves(own, key) if not key.startswith(".") else ():
                if not (isinstance(node, dict) and node.get("$") == "tensor"):
                    continue
                # As torch names them: {"model": model.state_dict()} has "model.weight".
                rest = path.removeprefix(key).removeprefix("/state").split("/")[1:]
                full, chunks = ".".join([key, *rest]), []
                for piece in state.pieces(node):
                    file, offset, length, dtype, shape = indices[piece.rank][piece.name]
                    starts = [start for start, _ in piece.box] + [0] * (len(shape) - len(piece.box))
                    chunks.append(kinds.ChunkStorageMetadata(torch.Size(starts), torch.Size(shape)))
                    places[kinds.MetadataIndex(full, starts)] = _StorageInfo(file, offset, length)
                if chunks:
                    size = torch.Size([*node["shape"], *shape[len(node["shape"]) :]])
                    properties = kinds.TensorProperties(dtype=getattr(torch, dtype))
                    tensors[full] = kinds.TensorStorageMetadata(properties, size, chunks)
                    paths[full] = (key, *rest)
        return ".metadata", pickle.dumps(kinds.Metadata(tensors, paths, places))
