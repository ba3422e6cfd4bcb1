"""The features of Linux that a guard uses, and does without on other systems."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import math
import os
import re
import signal
from collections.abc import Callable, Iterator
from pathlib import Path

HAS_SIGNALS = hasattr(signal, "pthread_sigmask")
LIBC = ctypes.CDLL(None) if HAS_SIGNALS else None

_SYNC_FILE_RANGE_WRITE = 2


def missing_features() -> dict[str, str]:
    """Return each feature that this system lacks, with what that means for a guard."""
    found = {}
    if not HAS_SIGNALS:
        found["POSIX signals"] = (
            "no signal is taken for a notice; periodic saves, time_limit, `reprieve stop` and "
            "plugins still work"
        )
    if not os.path.exists("/proc/self/stat"):
        found["/proc"] = (
            "the launcher and the folder's disk go unchecked, and time_limit counts from the import"
        )
    return found


def try_lock(descriptor: int, *, shared: bool = False) -> None:
    """Take a flock. Raises BlockingIOError if it is held, or OSError where there are no locks."""
    try:
        import fcntl
    except ImportError:
        raise OSError(errno.ENOSYS, "this system has no flock") from None
    fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


@contextlib.contextmanager
def sibling_lock() -> Iterator[None]:
    """Let one child of this process's parent into the block at a time, where there is a /proc.

    Unlike a semaphore, this lock ends with a process that is killed.
    """
    try:
        import fcntl

        parent = os.open(f"/proc/{os.getppid()}", os.O_RDONLY)
    except (ImportError, FileNotFoundError):
        parent = None
    if parent is None:
        yield
        return
    try:
        fcntl.flock(parent, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(parent, fcntl.LOCK_UN)  # A process that the block has forked would keep it.
        os.close(parent)


def at_fork(**handlers: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


def preallocate(descriptor: int, size: int) -> None:
    # os.posix_fallocate would write every block where the filesystem cannot preallocate.
    advise("fallocate", descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def start_writeback(descriptor: int, start: int, size: int) -> None:
    span = ctypes.c_int64(start), ctypes.c_int64(size)
    advise("sync_file_range", descriptor, *span, _SYNC_FILE_RANGE_WRITE)


def advise(call: str, *arguments: object) -> None:
    """Make a libc call that only saves time. An error that matters shows again in a later call."""
    if function := getattr(LIBC, call, None):
        function(*arguments)


def available_memory() -> float:
    """Return the bytes of memory that this job can still take, within its cgroups' limits."""
    memory = (_number_in("/proc/meminfo", r"^MemAvailable:\s+(\d+)") or math.inf) * 1024
    groups = ""
    with contextlib.suppress(OSError):
        groups = Path("/proc/self/cgroup").read_text()
    # Version 1 of cgroups names the controller, and version 2 does not.
    for controller, own in re.findall(r"^\d+:(|memory):/(.*)$", groups, re.MULTILINE):
        limit_file = "limit_in_bytes" if controller else "max"
        # The page cache gives way, but shared memory, which is counted as a part of it, does not.
        fields = ("total_rss", "total_shmem") if controller else ("anon", "shmem")
        for group in (Path(own), *Path(own).parents):
            folder = Path("/sys/fs/cgroup", controller, group)
            if limit := _number_in(f"{folder}/memory.{limit_file}"):
                used = (_number_in(f"{folder}/memory.stat", rf"^{each} (\d+)") for each in fields)
                memory = min(memory, limit - sum(filter(None, used)))
    return memory


def _number_in(path: str, pattern: str = r"(\d+)") -> float | None:
    with contextlib.suppress(OSError):
        match = re.search(pattern, Path(path).read_text(), re.MULTILINE)
        return float(match[1]) if match else None
    return None
