"""Snapshots: checkpoints whose files lie in shared memory, each on the node that wrote it.

The launcher gives each rank two slots, which the rank fills in turn, so the last complete snapshot
is never touched. A slot is one unnamed file, in which each file of a snapshot follows a header with
its name and size. Rank 0 adds the manifest once all ranks have written, so a torn snapshot has
none.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from reprieve.checkpoint import manifest
from reprieve.checkpoint.commit import Committed
from reprieve.checkpoint.manifest import Manifest
from reprieve.checkpoint.storage import WritableStorage

MOUNT = Path("/dev/shm")

_HEADER_BYTES = 512
_CHUNK_BYTES = 1 << 22


class SharedMemoryStorage(WritableStorage):
    """One rank's slots, as a storage and as the target of saves. `slots` are their paths."""

    def __init__(self, slots: Sequence[str], *, parallel_files: int) -> None:
        self.location, self.parallel_files = MOUNT, parallel_files
        self._slots = [os.open(slot, os.O_RDWR) for slot in slots]
        self._end = 0
        self._lock = threading.Lock()

    @property
    def storage(self) -> WritableStorage:
        return self

    def start_snapshot(self) -> None:
        """Write the next files from the start of the spare slot."""
        self._end = 0

    def swap_slots(self) -> None:
        """Keep the snapshot that was just written, and make the other slot the spare one."""
        self._slots.reverse()

    def clear(self) -> None:
        for slot in self._slots:
            os.ftruncate(slot, 0)

    def close(self) -> None:
        while self._slots:
            os.close(self._slots.pop())

    @contextlib.contextmanager
    def writing(self, name: str, size: int) -> Iterator[Callable[[Any], object]]:
        with self._lock:
            offset, self._end = self._end, self._end + _HEADER_BYTES + size

        def write(data: Any) -> None:
            nonlocal offset
            # A write through a memory mapping would turn a full filesystem into a SIGBUS.
            written = os.pwrite(self._slots[0], data, offset)
            offset += written
            if written != memoryview(data).nbytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(MOUNT))

        write(json.dumps([name, size]).encode().ljust(_HEADER_BYTES))
        yield write

    def begin(self, label: str, step: int) -> str:
        return label

    def commit(self, staging: str, contents: Manifest) -> Committed:
        data = manifest.encode(attrs.evolve(contents, from_snapshot=True))
        self.write_chunks(f"{staging}/{manifest.FILE}", len(data), [data])
        return Committed.of(staging, contents)

    def abandon(self, staging: str) -> None:
        pass  # The next snapshot overwrites the same slot.


def free_shared_memory() -> int:
    return shutil.disk_usage(MOUNT).free


@attrs.frozen
class Extent:
    """Where one file of a snapshot lies. `slot` is a file descriptor."""

    slot: int
    offset: int
    size: int

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self.size, _CHUNK_BYTES):
            yield os.pread(self.slot, min(_CHUNK_BYTES, self.size - start), self.offset + start)


def contents(slots: Sequence[int]) -> dict[str, dict[str, Extent]]:
    """List the files in these slots, by the label of their snapshot. Any of them may be torn."""
    found: dict[str, dict[str, Extent]] = {}
    for slot in slots:
        offset, first_label = 0, None
        with contextlib.suppress(ValueError, TypeError, AttributeError, OverflowError):
            while True:
                path, size = json.loads(os.pread(slot, _HEADER_BYTES, offset))
                label, _, name = path.partition("/")
                first_label = first_label or label
                if label != first_label or size < 0:
                    break  # The rest of the slot is left over from an older snapshot.
                found.setdefault(label, {})[name] = Extent(slot, offset + _HEADER_BYTES, size)
                offset += _HEADER_BYTES + size
    return found
