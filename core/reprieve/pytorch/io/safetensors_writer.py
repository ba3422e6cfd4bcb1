"""Writes a rank's tensors as safetensors files, several at a time, and hashes them on the way.

The library's `save_file` cannot hash while it writes. It also needs all tensors to be contiguous
and on the CPU at once, which can take a copy of the whole state.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
import xxhash

from reprieve.checkpoint import checksums, tensor_header
from reprieve.checkpoint.interfaces import Files, WritePlan
from reprieve.checkpoint.storage import Storage, WritableStorage
from reprieve.errors import ReprieveError
from reprieve.pytorch.io import buffers, finite, safetensors_header
from reprieve.util import threads
from reprieve.util.log import log
from reprieve.util.units import show_bytes

# The usual size of a file. Files get larger if one kind of tensor would need too many of them.
FILE_BYTES = 64 << 20
_FILES_PER_KIND = 32
# A smaller file is never reused, so that each checkpoint has its own copy of it.
REUSE_BYTES = 1 << 20
# A chunk is used twice, such as to be hashed and written. At this size it stays in the CPU's cache.
CHUNK_BYTES = 1 << 19

Tensors = dict[str, torch.Tensor]


@attrs.frozen
class File:
    """The contents of a safetensors file, which are produced from the tensors on demand."""

    header: bytes
    tensors: list[torch.Tensor]
    # This is shown each chunk with the tensors that it is of, while it is in the processor's cache.
    inspect: Callable[[list[torch.Tensor], memoryview], None] | None = None

    @classmethod
    def of(cls, tensors: Mapping[str, torch.Tensor]) -> File:
        return cls(*safetensors_header.build(tensors))

    @property
    def size(self) -> int:
        return len(self.header) + sum(tensor.nbytes for tensor in self.tensors)

    def chunks(self) -> Iterator[memoryview]:
        """Yield the file's bytes. Each chunk is valid only until the next one is asked for."""
        yield from buffers.slices(memoryview(self.header), CHUNK_BYTES)
        bounce = buffers.BounceBuffer()
        for run in _runs(self.tensors):
            for view in bounce.out_of(run[0]) if len(run) == 1 else [buffers.joined(run)]:
                for chunk in buffers.slices(view, CHUNK_BYTES):
                    yield chunk
                    if self.inspect is not None:
                        self.inspect(run, chunk)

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

    def equals_stored(self, storage: Storage, path: str) -> bool:
        """Compare the contents with a stored file, byte for byte.

        A checksum would show that the tensors are unchanged, but not that the file is still sound.
        """
        buffer = bytearray(CHUNK_BYTES)
        view = memoryview(buffer)
        with storage.reading(path) as file:
            for chunk in self.chunks():
                # startswith() is a memcmp, whereas `==` on memoryviews loops over single bytes.
                if file.readinto(view[: len(chunk)]) != len(chunk) or not buffer.startswith(chunk):
                    return False
            return not file.readinto(view[:1])


def _runs(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Yield each tensor in a list. Small neighbours of one dtype share a list, up to a chunk."""
    run: list[torch.Tensor] = []
    room = 0
    for tensor in tensors:
        is_small = buffers.is_small_and_flat(tensor)
        if run and not (is_small and tensor.nbytes <= room and tensor.dtype == run[0].dtype):
            yield run
            run = []
        room = (room if run else CHUNK_BYTES) - tensor.nbytes if is_small else 0
        run.append(tensor)
    if run:
        yield run


def named_files(stem: str, groups: Sequence[Tensors]) -> dict[str, File]:
    """Return a file for each group of tensors, or several if one header could not list them."""
    first, *others = (file for group in groups for file in _with_readable_headers(group))
    # A file is named after its header, so the same tensors get the same name in every save.
    named = {f"{stem}-{xxhash.xxh3_64_hexdigest(each.header)}.safetensors": each for each in others}
    return {f"{stem}.safetensors": first} | named


def _with_readable_headers(tensors: Tensors) -> Iterator[File]:
    file = File.of(tensors)
    if len(file.header) <= tensor_header.LARGEST:
        yield file
        return
    items, count = list(tensors.items()), len(file.header) // tensor_header.LARGEST + 1
    if len(items) == 1:
        raise ReprieveError(
            f"the name of the tensor {items[0][0][:80]!r} takes more than "
            f"{show_bytes(tensor_header.LARGEST)}; give it a shorter key"
        )
    size = -(-len(items) // count)
    for start in range(0, len(items), size):
        yield from _with_readable_headers(dict(items[start : start + size]))


def write(plan: WritePlan) -> Files:
    """Write the plan's tensors, but reuse each unchanged file of the previous checkpoint."""
    small_tensors, groups = _group_into_files(plan.tensors, plan.kinds)
    files = named_files(plan.stem, [small_tensors, *groups])
    previous_entries = dict(plan.previous.manifest.entries()) if plan.previous else {}

    trainable = {id(plan.tensors[name]): name for name in plan.trainable}

    def inspect(tensors: list[torch.Tensor], chunk: memoryview) -> None:
        suspects = [] if plan.non_finite else [each for each in tensors if id(each) in trainable]
        if suspects and not finite.is_finite_chunk(chunk, tensors[0].dtype):
            found = (each for each in suspects if len(tensors) == 1 or not finite.is_finite(each))
            plan.non_finite.update(trainable[id(each)] for each in found)

    def write_one(name: str) -> dict[str, Any]:
        file = attrs.evolve(files[name], inspect=inspect)
        with plan.reading():
            return _reuse_or_write(plan, name, file, previous_entries.get(name))

    # With the largest files first, the threads finish at about the same time.
    names = sorted(files, key=lambda name: -files[name].size)
    entries = threads.each(write_one, names, plan.storage.parallel_files)
    return dict(sorted(zip(names, entries, strict=True)))


def _reuse_or_write(
    plan: WritePlan, name: str, file: File, previous_entry: dict[str, Any] | None
) -> dict[str, Any]:
    """Return the file's entry for the manifest."""
    path = f"{plan.folder}/{name}"

    def write_anew() -> dict[str, Any]:
        digest = plan.storage.retry(lambda: file.write(plan.storage, path, plan.check))
        return {"bytes": file.size, "xxh3_128": digest}

    if plan.previous is None or previous_entry is None or file.size < REUSE_BYTES:
        return write_anew()
    storage, previous_path = plan.previous.storage, f"{plan.previous.folder}/{name}"
    was_different = False
    # The previous file may be gone, or the filesystem may have no hard links.
    with contextlib.suppress(OSError):
        if file.equals_stored(storage, previous_path):
            storage.reuse(previous_path, path)
            return previous_entry | {"reused": True}
        was_different = True
    entry = write_anew()
    # If the tensors still have their old checksum, it is the stored file that has changed.
    if was_different and entry["xxh3_128"] == previous_entry["xxh3_128"]:
        log.warning("%s has gone bad, so it is written anew", storage.show(previous_path))
    return entry


def _group_into_files(
    tensors: Mapping[str, torch.Tensor], kinds: Mapping[str, object]
) -> tuple[Tensors, list[Tensors]]:
    """Return the tensors of all kinds that are too small to reuse, and the other files' tensors."""
    by_kind: dict[object, Tensors] = {}
    for name, tensor in tensors.items():
        by_kind.setdefault(kinds[name], {})[name] = tensor
    small_tensors: Tensors = {}
    groups: list[Tensors] = []
    for members in by_kind.values():
        total = sum(tensor.nbytes for tensor in members.values())
        if total < REUSE_BYTES:
            small_tensors |= members
        else:
            groups += _split_by_size(members, max(FILE_BYTES, total // _FILES_PER_KIND))
    return small_tensors, groups


def _split_by_size(tensors: Tensors, file_bytes: int) -> list[Tensors]:
    """Fill one file after the other. No file is closed while it is too small to be reused."""
    groups: list[Tensors] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        if filled >= REUSE_BYTES and filled + tensor.nbytes > file_bytes:
            groups.append({})
            filled = 0
        groups[-1][name] = tensor
        filled += tensor.nbytes
    return groups
