"""Writes a rank's tensors as safetensors files: several at once, hashed on the way.

The library's own `save_file` cannot hash while it writes, and wants every tensor contiguous and on
the CPU at once, which is a copy of the whole state.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch
import xxhash

from reprieve.checkpoint import checksums
from reprieve.checkpoint.interfaces import Files, WritePlan
from reprieve.checkpoint.storage import Storage, WritableStorage
from reprieve.pytorch.io import buffers, safetensors_header
from reprieve.util import threads
from reprieve.util.log import log

FILE_BYTES = 64 << 20
# Less than this is written every time, so that each checkpoint has its own copy.
REUSE_BYTES = 1 << 20
# Small enough to be still in the processor's cache when it is used the second time.
CHUNK_BYTES = 1 << 19
_MOST_FILES_OF_A_KIND = 32

Tensors = dict[str, torch.Tensor]


@attrs.frozen
class File:
    head: bytes
    tensors: list[torch.Tensor]

    @classmethod
    def of(cls, tensors: Mapping[str, torch.Tensor]) -> File:
        return cls(*safetensors_header.build(tensors))

    @property
    def size(self) -> int:
        return len(self.head) + sum(tensor.nbytes for tensor in self.tensors)

    def chunks(self) -> Iterator[memoryview]:
        yield from buffers.slices(memoryview(bytearray(self.head)), CHUNK_BYTES)
        bounce = buffers.Bounce()
        for tensor in self.tensors:
            for view in bounce.out_of(tensor):
                yield from buffers.slices(view, CHUNK_BYTES)

    def checksum(self) -> str:
        return checksums.checksum(self.chunks())

    def write(
        self, storage: WritableStorage, path: str, check: Callable[[], None] = lambda: None
    ) -> str:
        """Write the file, and return its checksum. `check` is called before each chunk."""

        def checked_chunks() -> Iterator[memoryview]:
            for chunk in self.chunks():
                check()
                yield chunk

        return storage.write_chunks(path, self.size, checked_chunks())

    def is_at(self, storage: Storage, path: str) -> bool:
        """Byte for byte, which shows both that nothing changed and that the copy is sound."""
        room = memoryview(bytearray(CHUNK_BYTES))
        with storage.reading(path) as file:
            for chunk in self.chunks():
                found = room[: len(chunk)]
                if file.readinto(found) != len(chunk) or not buffers.are_equal(found, chunk):
                    return False
            return not file.readinto(room[:1])


def write(plan: WritePlan) -> Files:
    rest, *groups = _grouped(plan.tensors, plan.kinds)
    files = {f"{plan.stem}.safetensors": File.of(rest)}
    for file in map(File.of, groups):
        # Named for what it holds, so that the same file of the checkpoint before is found.
        files[f"{plan.stem}-{xxhash.xxh3_64_hexdigest(file.head)}.safetensors"] = file
    earlier = dict(plan.previous.manifest.entries()) if plan.previous else {}

    def store(name: str) -> dict[str, Any]:
        file, path = files[name], f"{plan.folder}/{name}"
        old = earlier.get(name, {}) if file.size >= REUSE_BYTES else {}
        if old and plan.previous:
            storage, source = plan.previous.storage, f"{plan.previous.folder}/{name}"
            try:
                if file.is_at(storage, source):
                    storage.reuse(source, path)
                    return old | {"reused": True}
            except OSError:
                old = {}  # it is gone, or this filesystem has no hard links
        digest = plan.storage.retry(lambda: file.write(plan.storage, path, plan.check))
        if digest == old.get("xxh3_128"):
            log.warning("%s has gone bad, so it is written anew", storage.show(source))
        return {"bytes": file.size, "xxh3_128": digest}

    names = sorted(files, key=lambda name: -files[name].size)
    return dict(sorted(zip(names, threads.each(store, names, plan.storage.streams), strict=True)))


def _grouped(tensors: Mapping[str, torch.Tensor], kinds: Mapping[str, object]) -> list[Tensors]:
    """One group for each file. The first takes every kind of which there is little."""
    by_kind: dict[object, Tensors] = {}
    for name, tensor in tensors.items():
        by_kind.setdefault(kinds[name], {})[name] = tensor
    groups: list[Tensors] = [{}]
    for members in by_kind.values():
        total = sum(tensor.nbytes for tensor in members.values())
        if total < REUSE_BYTES:
            groups[0] |= members
            continue
        full, filled = max(FILE_BYTES, total // _MOST_FILES_OF_A_KIND), total
        for index, (name, tensor) in enumerate(members.items()):
            if not index or (filled >= REUSE_BYTES and filled + tensor.nbytes > full):
                groups.append({})
                filled = 0
            groups[-1][name] = tensor
            filled += tensor.nbytes
    return groups
