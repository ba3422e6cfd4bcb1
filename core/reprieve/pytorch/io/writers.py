"""From a `CheckpointWriter` to what the core drives.

The default writer streams to any storage. Every other gets a local folder, and the core does the
checksums, the syncs and the transfers for it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import safetensors

from reprieve.checkpoint import checksums, manifest
from reprieve.checkpoint.disk import Disk
from reprieve.checkpoint.folder import Checkpoint
from reprieve.checkpoint.interfaces import Files, TensorIO, WritePlan
from reprieve.checkpoint.shards import RankView
from reprieve.checkpoint.storage import Storage
from reprieve.errors import ReprieveError
from reprieve.hooks import CheckpointWriter
from reprieve.pytorch.io import safetensors_reader, safetensors_writer
from reprieve.pytorch.io.dcp import DcpWriter
from reprieve.util import threads
from reprieve.util.progress_log import log_progress


class SafetensorsWriter:
    """The default, in the form in which a plugin can call it."""

    name = "safetensors"
    background = True

    def write(self, folder: Path, stem: str, tensors: Mapping[str, Any]) -> dict[str, str]:
        name = f"{stem}.safetensors"
        return {name: safetensors_writer.File.of(tensors).write(Disk(folder), name)}

    def read(self, folder: Path, stem: str, names: Sequence[str]) -> dict[str, Any]:
        wanted = set(names)
        found: dict[str, Any] = {}
        for path in (folder / f"{stem}.safetensors", *folder.glob(f"{stem}-*.safetensors")):
            with safetensors.safe_open(path, framework="pt") as file:
                found |= {name: file.get_tensor(name).clone() for name in wanted & {*file.keys()}}
        return found


def built_in() -> list[CheckpointWriter]:
    return [SafetensorsWriter(), DcpWriter()]


def tensor_io(writer: CheckpointWriter, storage: Storage, *, shown: bool) -> TensorIO:
    """`shown`: whether this rank reports a load's progress."""
    return (
        _Streaming(shown) if type(writer) is SafetensorsWriter else _Staged(writer, storage, shown)
    )


@attrs.frozen
class _Streaming:
    shown: bool
    name: str = SafetensorsWriter.name
    background: bool = True
    streams: bool = True

    def write(self, plan: WritePlan) -> Files:
        return safetensors_writer.write(plan)

    def finish(self, folder: str, files: list[Files], state: RankView) -> Files:
        return {}

    def read(self, checkpoint: Checkpoint, wanted: safetensors_reader.Wanted) -> None:
        safetensors_reader.read(checkpoint, wanted, shown=self.shown)


@attrs.frozen
class _Staged:
    writer: CheckpointWriter
    storage: Storage
    shown: bool
    streams: bool = False

    @property
    def name(self) -> str:
        return self.writer.name

    @property
    def background(self) -> bool:
        # It has to say so, since it may use the training's process group.
        return getattr(self.writer, "background", False) is True

    def write(self, plan: WritePlan) -> Files:
        with self.storage.working_folder(plan.folder) as folder:
            written = self.writer.write(folder, plan.stem, plan.tensors)
            self._check(written, plan.stem)

            def store(name: str) -> dict[str, Any]:
                plan.check()
                size, digest = (folder / name).stat().st_size, written[name]
                digest = digest or checksums.checksum(Disk(folder).read_chunks(name))
                self.storage.upload(folder / name, f"{plan.folder}/{name}")
                return {"bytes": size, "xxh3_128": digest}

            entries = threads.each(store, list(written), plan.storage.streams)
        return dict(zip(written, entries, strict=True))

    def _check(self, written: object, stem: str) -> None:
        if not isinstance(written, Mapping) or not written:
            raise ReprieveError(
                f"the writer {self.name!r} returned {written!r}; return the names of its files as "
                "the keys of a dict"
            )
        for name in written:
            if not (manifest.is_plain_name(name) and name.startswith(stem)):
                raise ReprieveError(
                    f"the writer {self.name!r} wrote {name!r}; its files must lie directly in the "
                    f"folder, with names that start with {stem!r}"
                )

    def finish(self, folder: str, files: list[Files], state: RankView) -> Files:
        if not isinstance(self.writer, DcpWriter):
            return {}
        storage = self.storage

        def fetch(rank: int, name: str) -> bytes:
            storage.await_visible(f"{folder}/{name}", files[rank][name]["bytes"])
            return storage.retry(lambda: storage.read(f"{folder}/{name}"))

        name, data = self.writer.describe(state, fetch)
        storage.retry(lambda: storage.create(f"{folder}/{name}", data))
        return {name: {"bytes": len(data), "xxh3_128": checksums.checksum([data])}}

    def read(self, checkpoint: Checkpoint, wanted: safetensors_reader.Wanted) -> None:
        total = sum(map(len, wanted.values()))
        with log_progress(f"loading {checkpoint.name}", total, shown=self.shown) as advance:
            for rank, wants in wanted.items():
                self._read(checkpoint, rank, wants, advance)

    def _read(
        self,
        checkpoint: Checkpoint,
        rank: int,
        wants: Mapping[str, safetensors_reader.Want],
        advance: Callable[[int], None],
    ) -> None:
        storage, files = checkpoint.storage, checkpoint.manifest.files[rank]
        with storage.working_folder(checkpoint.folder) as folder:

            def fetch(name: str) -> None:
                path, size = f"{checkpoint.folder}/{name}", files[name]["bytes"]
                storage.download(path, folder / name, size)
                checksums.verify(Disk(folder), name, files[name])

            threads.each(fetch, list(files), storage.streams)
            found = dict(self.writer.read(folder, manifest.stem(rank), list(wants)))
            for name, want in wants.items():
                tensor = found.pop(name, None)
                if tensor is None or (tensor.dtype, tensor.shape) != (want.dtype, want.shape):
                    form = "nothing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
                    raise ReprieveError(
                        f"the writer returned {name!r} as {form}, and it was saved as "
                        f"{want.dtype} {list(want.shape)}"
                    )
                want.take(tensor)
                advance(1)
