"""Reads safetensors files straight into their destinations, and verifies them on the way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch
import xxhash

from reprieve.checkpoint.folder import Checkpoint
from reprieve.checkpoint.manifest import Damaged
from reprieve.pytorch.io import buffers, safetensors_header
from reprieve.pytorch.io.safetensors_header import StoredTensor
from reprieve.pytorch.io.safetensors_writer import CHUNK_BYTES, File
from reprieve.util import threads
from reprieve.util.progress_log import log_progress

_FEW_FILES = 64


@attrs.frozen(kw_only=True)
class ReadItem:
    """A request for one stored tensor, which must have this shape and dtype.

    A reader either fills `destination`, if there is one, or passes the whole tensor to `receive`.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    receive: Callable[[torch.Tensor], object]
    destination: torch.Tensor | None = None
    is_live: bool = False  # Whether `destination` holds values that the script has put there.


# The items to read, by the rank whose files have them and by their stored names.
Reads = Mapping[int, Mapping[str, ReadItem]]


@attrs.frozen
class _FilePlan:
    rank: int
    name: str
    entry: Mapping[str, Any]  # What the manifest says of the file.
    header: bytes
    tensors: dict[str, StoredTensor]  # All that the file has, in order.
    items: dict[str, ReadItem]  # Those of them that are to be read.


def read(checkpoint: Checkpoint, reads: Reads, *, shown: bool) -> None:
    """Carry out `reads`, several files at a time. With `shown`, a long load logs its progress."""
    storage = checkpoint.storage
    files = [(rank, name) for rank in reads for name in checkpoint.manifest.files[rank]]
    plans, faults = _plan_files(checkpoint, reads, files)
    missing = {(rank, key) for rank, items in reads.items() for key in items}
    for plan in plans:
        missing -= {(plan.rank, key) for key in plan.items}
    if missing:
        # A file whose header cannot be read matters only if it may have a tensor that is wanted.
        if faults:
            raise faults[0]
        rank, key = min(missing)
        raise Damaged(f"no file of rank {rank} holds {key!r}")

    plans = [plan for plan in plans if plan.items]
    # With the largest files first, the threads finish at about the same time.
    plans.sort(key=lambda plan: -plan.entry["bytes"])
    total = sum(plan.entry["bytes"] for plan in plans)
    with log_progress(f"loading {checkpoint.name}", total, shown=shown) as advance:

        def load(plan: _FilePlan) -> None:
            if not _is_already_loaded(plan):
                storage.retry(lambda: _read_file(checkpoint, plan))
            advance(plan.entry["bytes"])

        threads.each(load, plans, storage.parallel_files)


def checksums_of(checkpoint: Checkpoint, rank: int) -> dict[str, str]:
    """Return the checksum of the file that holds each tensor that `rank` wrote."""
    files = [(rank, name) for name in checkpoint.manifest.files[rank]]
    plans, _ = _plan_files(checkpoint, {rank: {}}, files)
    return {key: plan.entry["xxh3_128"] for plan in plans for key in plan.tensors}


def _plan_files(
    checkpoint: Checkpoint, reads: Reads, files: list[tuple[int, str]]
) -> tuple[list[_FilePlan], list[Exception]]:
    """Return the plans of the files whose headers are sound, and the faults of the others."""

    def plan(file: tuple[int, str]) -> _FilePlan | Exception:
        try:
            return _plan_file(checkpoint, reads, *file)
        except (Damaged, FileNotFoundError) as fault:
            return fault

    # For a few local files, threads would spend longer waiting for each other than they save.
    are_few = checkpoint.storage.local_path is not None and len(files) <= _FEW_FILES
    results = threads.each(plan, files, 1 if are_few else checkpoint.storage.parallel_files)
    faults = [each for each in results if isinstance(each, Exception)]
    return [each for each in results if isinstance(each, _FilePlan)], faults


def _plan_file(checkpoint: Checkpoint, reads: Reads, rank: int, name: str) -> _FilePlan:
    """Read the header of one of a rank's files, and match its tensors with the items."""
    storage = checkpoint.storage
    entry, path = checkpoint.manifest.files[rank][name], f"{checkpoint.folder}/{name}"
    storage.await_visible(path, entry["bytes"])
    header, tensors = storage.retry(lambda: safetensors_header.read(storage, path, entry["bytes"]))
    items = {key: reads[rank][key] for key in tensors if key in reads[rank]}
    for key, item in items.items():
        if (item.dtype, item.shape) != (tensors[key].dtype, tensors[key].shape):
            raise Damaged(f"{name} has {key!r} in another shape or dtype than the manifest says")
    return _FilePlan(rank, name, entry, header, tensors, items)


def _is_already_loaded(plan: _FilePlan) -> bool:
    """Whether the live tensors already hold the whole file, as frozen weights often do.

    Only a reused file is worth checking. All kept checkpoints share the one copy of such a file, so
    skipping it also lets a run survive damage to that copy.
    """
    if not plan.entry.get("reused"):
        return False
    live = [
        item.destination
        for item in plan.items.values()
        if item.is_live and item.destination is not None
    ]
    if len(live) < len(plan.tensors):
        return False
    return bool(File(plan.header, live).checksum() == plan.entry["xxh3_128"])


def _read_file(checkpoint: Checkpoint, plan: _FilePlan) -> None:
    digest = xxhash.xxh3_128()
    with checkpoint.storage.reading(f"{checkpoint.folder}/{plan.name}") as file:
        for view in _views_to_fill(plan):
            for chunk in buffers.slices(view, CHUNK_BYTES):
                if file.readinto(chunk) != len(chunk):
                    raise Damaged(f"{plan.name} is cut short")
                digest.update(chunk)
    if digest.hexdigest() != plan.entry["xxh3_128"]:
        raise Damaged(f"{plan.name} does not match its checksum")


def _views_to_fill(plan: _FilePlan) -> Iterator[memoryview]:
    """Yield memory for each byte of the file, in order. The checksum needs unwanted bytes too."""
    bounce = buffers.BounceBuffer()

    def discard(size: int) -> Iterator[memoryview]:
        scratch = memoryview(bytearray(min(size, CHUNK_BYTES)))
        return (scratch[: size - start] for start in range(0, size, CHUNK_BYTES))

    yield from discard(len(plan.header))
    small: list[torch.Tensor] = []
    small_bytes = 0
    for key, stored in plan.tensors.items():
        item = plan.items.get(key)
        destination = item.destination if item else None
        if destination is not None and buffers.is_small_and_flat(destination):
            small.append(destination)
            small_bytes += stored.nbytes
            if small_bytes >= CHUNK_BYTES:
                yield from buffers.into_all(small)
                small, small_bytes = [], 0
            continue
        yield from buffers.into_all(small)
        small, small_bytes = [], 0
        if item is None:
            yield from discard(stored.nbytes)
        elif item.destination is not None:
            yield from bounce.into(item.destination)
        else:
            tensor = buffers.empty(stored.shape, stored.dtype, "cpu")
            yield from bounce.into(tensor)
            item.receive(tensor)
    yield from buffers.into_all(small)
