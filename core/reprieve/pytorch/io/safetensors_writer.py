"""Writes a rank's tensors as safetensors files: several at once, hashed on the way.

The library's own `save_file` cannot hash while it writes, and wants every tensor contiguous and on
the CPU at once, which is a copy of the whole state.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
import torch
import xxhash

from reprieve.checkpoint.interfaces import Files, Order
from reprieve.checkpoint.storage import Storage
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
        return checksum(self.chunks())

    def write(self, storage: Storage, path: str, check: Callable[[], None] = lambda: None) -> str:
        """Returns the checksum."""
        digest = xxhash.xxh3_128()
        with storage.writing(path, self.size) as write:
            for chunk in self.chunks():
                check()
                digest.update(chunk)
                write(chunk)
        return digest.hexdigest()

    def is_at(self, storage: Storage, path: str) -> bool:
        """Byte for byte, which shows both that nothing changed and that the copy is sound."""
        room = memoryview(bytearray(CHUNK_BYTES))
        with storage.reading(path) as file:
            for chunk in self.chunks():
                found = room[: len(chunk)]
                if file.readinto(found) != len(chunk) or not buffers.are_equal(found, chunk):
                    return False
            return not file.readinto(room[:1])


def checksum(chunks: Iterable[Any]) -> str:
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def write(order: Order) -> Files:
    rest, *groups = _grouped(order.tensors, order.kinds)
    files = {f"{order.stem}.safetensors": File.of(rest)}
    for file in map(File.of, groups):
        # Named for what it holds, so that the same file of the checkpoint before is found.
        files[f"{order.stem}-{xxhash.xxh3_64_hexdigest(file.head)}.safetensors"] = file
    earlier = dict(order.previous.manifest.entries()) if order.previous else {}

    def store(name: str) -> dict[str, Any]:
        file, path = files[name], f"{order.folder}/{name}"
        old = earlier.get(name, {}) if file.size >= REUSE_BYTES else {}
        if old and order.previous:
            source = f"{order.previous.folder}/{name}"
            try:
                if file.is_at(order.storage, source):
                    order.storage.reuse(source, path)
                    return old | {"reused": True}
            except OSError:
                old = {}  # it is gone, or this filesystem has no hard links
        digest = order.storage.retry(lambda: file.write(order.storage, path, order.check))
        if digest == old.get("xxh3_128"):
            log.warning("%s has gone bad, so it is written anew", order.storage.show(source))
        return {"bytes": file.size, "xxh3_128": digest}

    names = sorted(files, key=lambda name: -files[name].size)
    return dict(sorted(zip(names, threads.each(store, names, order.storage.streams), strict=True)))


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
