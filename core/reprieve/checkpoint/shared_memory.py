"""Snapshots: checkpoints whose files lie in shared memory, each with the rank that wrote it.

A rank has two slots and fills them in turn, so the last whole snapshot is never touched. A slot is
one file with no name, in which each of a snapshot's files follows a heading. Rank 0 adds the
manifest once all ranks have written, so a snapshot that was torn has none.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from reprieve.checkpoint import manifest
from reprieve.checkpoint.commit import ByRename
from reprieve.checkpoint.disk import Disk
from reprieve.checkpoint.folder import Checkpoint
from reprieve.checkpoint.manifest import Manifest

HOME = Path("/dev/shm")

_HEADING, _CHUNK = 512, 1 << 22


class Shelf(Disk):
    """One rank's slots. Of a storage's methods, it has only those that a save uses."""

    def __init__(self, slots: Sequence[str]) -> None:
        super().__init__(HOME)
        self._slots = [os.open(slot, os.O_RDWR) for slot in slots]
        self._end = 0
        self._lock = threading.Lock()

    def rewind(self) -> None:
        self._end = 0

    def keep(self) -> None:
        """What was written last is a whole snapshot, so the next goes to the other slot."""
        self._slots.reverse()

    def empty(self) -> None:
        for slot in self._slots:
            os.ftruncate(slot, 0)

    def close(self) -> None:
        while self._slots:
            os.close(self._slots.pop())

    @contextlib.contextmanager
    def writing(self, name: str, size: int) -> Iterator[Callable[[Any], object]]:
        with self._lock:
            at, self._end = self._end, self._end + _HEADING + size

        def write(data: Any) -> None:
            nonlocal at
            # Not through a mapping, where a full filesystem would be a SIGBUS.
            written = os.pwrite(self._slots[0], data, at)
            at += written
            if written != memoryview(data).nbytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(HOME))

        write(json.dumps([name, size]).encode().ljust(_HEADING))
        yield write

    def await_visible(self, name: str, size: int | None = None) -> None:
        pass

    def free_bytes(self) -> float:
        return float("inf")  # `room` is asked beforehand


@attrs.frozen
class OnShelf(ByRename):
    def begin(self, label: str, step: int) -> str:
        return label

    def commit(self, staging: str, contents: Manifest) -> Checkpoint:
        data = manifest.encode(contents)
        with self.storage.writing(f"{staging}/{manifest.FILE}", len(data)) as write:
            write(data)
        return Checkpoint(self.storage, staging, contents)

    def abandon(self, staging: str) -> None:
        pass


def _number(path: str, pattern: str = r"(\d+)") -> float | None:
    with contextlib.suppress(OSError):
        match = re.search(pattern, Path(path).read_text(), re.MULTILINE)
        return float(match[1]) if match else None
    return None


def room() -> tuple[float, float]:
    """The bytes that are free in shared memory, and in the memory that this job may use."""
    memory = (_number("/proc/meminfo", r"^MemAvailable:\s+(\d+)") or float("inf")) * 1024
    groups = ""
    with contextlib.suppress(OSError):
        groups = Path("/proc/self/cgroup").read_text()
    for controller, own in re.findall(r"^\d+:(|memory):/(.*)$", groups, re.MULTILINE):
        limit, used = ("limit_in_bytes", "total_rss") if controller else ("max", "anon")
        for group in (Path(own), *Path(own).parents):
            place = Path("/sys/fs/cgroup", controller, group)
            if most := _number(f"{place}/memory.{limit}"):
                taken = _number(f"{place}/memory.stat", rf"^{used} (\d+)") or 0
                memory = min(memory, most - taken)
    return shutil.disk_usage(HOME).free, memory


@attrs.frozen
class Extent:
    slot: int  # a descriptor
    at: int
    size: int

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self.size, _CHUNK):
            yield os.pread(self.slot, min(_CHUNK, self.size - start), self.at + start)


def contents(slots: Sequence[int]) -> dict[str, dict[str, Extent]]:
    """The files in these slots, by the label of their snapshot. Any of them may be torn."""
    found: dict[str, dict[str, Extent]] = {}
    for slot in slots:
        at, first = 0, None
        with contextlib.suppress(ValueError, TypeError, AttributeError, OverflowError):
            while True:
                path, size = json.loads(os.pread(slot, _HEADING, at))
                label, _, name = path.partition("/")
                if label != (first := first or label) or size < 0:
                    break  # what is left of an older one
                found.setdefault(label, {})[name] = Extent(slot, at + _HEADING, size)
                at += _HEADING + size
    return found
