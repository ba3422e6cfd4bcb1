"""Reads safetensors files into the tensors that are waiting for them, and verifies on the way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch
import xxhash

from reprieve.checkpoint.folder import Checkpoint
from reprieve.checkpoint.manifest import Damaged
from reprieve.pytorch.io import buffers, safetensors_header
from reprieve.pytorch.io.safetensors_writer import CHUNK_BYTES, File
from reprieve.util import threads
from reprieve.util.progress_log import log_progress


@attrs.frozen(kw_only=True)
class Want:
    """One stored tensor, and where it goes: straight into `tensor`, or else through `take`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    take: Callable[[torch.Tensor], object]
    tensor: torch.Tensor | None = None
    live: bool = False  # `tensor` holds what the script has put there


Wanted = Mapping[int, Mapping[str, Want]]


@attrs.frozen
class _Reading:
    name: str
    entry: Mapping[str, Any]
    head: bytes
    slots: list[tuple[safetensors_header.Slot, Want | None]]


def read(checkpoint: Checkpoint, wanted: Wanted, *, shown: bool) -> None:
    storage = checkpoint.storage
    missing = {(rank, name) for rank, wants in wanted.items() for name in wants}

    def look(item: tuple[int, str]) -> _Reading:
        rank, name = item
        entry, path = checkpoint.manifest.files[rank][name], f"{checkpoint.folder}/{name}"
        storage.await_visible(path, entry["bytes"])
        head, slots = storage.retry(lambda: safetensors_header.read(storage, path, entry["bytes"]))
        for key, slot in slots.items():
            want = wanted[rank].get(key)
            if want and (want.dtype, want.shape) != (slot.dtype, slot.shape):
                raise Damaged(f"{name} has {key!r} in another shape than the manifest says")
            missing.discard((rank, key))
        return _Reading(name, entry, head, [(s, wanted[rank].get(k)) for k, s in slots.items()])

    def fill(reading: _Reading) -> None:
        if not _is_in_place(reading):
            storage.retry(lambda: _fill(checkpoint, reading))
        advance(reading.entry["bytes"])

    files = [(rank, name) for rank in wanted for name in checkpoint.manifest.files[rank]]
    readings = threads.each(look, files, storage.streams)
    if missing:
        raise Damaged("no file of rank {} holds {!r}".format(*min(missing)))
    readings = [each for each in readings if any(want for _, want in each.slots)]
    readings.sort(key=lambda each: -each.entry["bytes"])
    total = sum(each.entry["bytes"] for each in readings)
    with log_progress(f"loading {checkpoint.name}", total, shown=shown) as advance:
        threads.each(fill, readings, storage.streams)


def _is_in_place(reading: _Reading) -> bool:
    """Frozen weights that the script has just loaded need not be read.

    All kept checkpoints share the one copy of those, so this also survives damage to it.
    """
    live = [w.tensor for _, w in reading.slots if w and w.live and w.tensor is not None]
    if not reading.entry.get("reused") or len(live) < len(reading.slots):
        return False
    return bool(File(reading.head, live).checksum() == reading.entry["xxh3_128"])


def _fill(checkpoint: Checkpoint, reading: _Reading) -> None:
    digest, bounce = xxhash.xxh3_128(), buffers.Bounce()
    spare = memoryview(bytearray(CHUNK_BYTES))

    def skipped(size: int) -> Iterator[memoryview]:
        return (spare[: size - start] for start in range(0, size, CHUNK_BYTES))

    def views() -> Iterator[memoryview]:
        yield from skipped(len(reading.head))
        for slot, want in reading.slots:
            if want is None:
                yield from skipped(slot.size)
            elif want.tensor is not None:
                yield from bounce.into(want.tensor)
            else:
                whole = buffers.empty(slot.shape, slot.dtype, "cpu")
                yield from bounce.into(whole)
                want.take(whole)

    with checkpoint.storage.reading(f"{checkpoint.folder}/{reading.name}") as file:
        for view in views():
            for chunk in buffers.slices(view, CHUNK_BYTES):
                if file.readinto(chunk) != len(chunk):
                    raise Damaged(f"{reading.name} is cut short")
                digest.update(chunk)
    if digest.hexdigest() != reading.entry["xxh3_128"]:
        raise Damaged(f"{reading.name} does not match its checksum")
