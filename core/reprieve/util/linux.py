"""What a guard uses of Linux, and does without elsewhere."""

from __future__ import annotations

import ctypes
import errno
import os
import signal
from collections.abc import Callable

HAS_SIGNALS = hasattr(signal, "pthread_sigmask")
LIBC = ctypes.CDLL(None) if HAS_SIGNALS else None


def try_lock(descriptor: int, *, shared: bool = False) -> None:
    """Raises BlockingIOError if it is held, and another OSError where there are no locks."""
    try:
        import fcntl
    except ImportError:
        raise OSError(errno.ENOSYS, "this system has no flock") from None
    fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def at_fork(**handlers: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


def what_is_lacking() -> dict[str, str]:
    """Each thing, and what that means for a guard."""
    found = {}
    if not HAS_SIGNALS:
        found["POSIX signals"] = (
            "none is taken for a notice; periodic saves, time_limit, `reprieve stop` and plugins "
            "still work"
        )
    if not os.path.exists("/proc/self/stat"):
        found["/proc"] = (
            "the launcher and the folder's disk go unchecked, and time_limit counts from the import"
        )
    return found
