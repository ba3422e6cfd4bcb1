"""What /proc says about other processes. Where there is no /proc, each answer is a neutral one."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import re
import time
from pathlib import Path

_IMPORTED_AT = time.monotonic()


def command_of(pid: int) -> str:
    """Return the arguments of a process, each followed by a NUL."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes().decode(errors="replace")
    return ""


def ancestors() -> list[int]:
    """Return the ids of the processes above this one, starting with its parent."""
    found = [os.getppid()]
    with contextlib.suppress(OSError, ValueError, IndexError):
        while found[-1] > 1:
            found.append(int(_stat(found[-1])[1]))
    return [pid for pid in found if pid]


def ignores(pid: int, number: int) -> bool:
    return _is_in_masks(pid, number, "Ign")


def catches(pid: int, number: int) -> bool:
    return _is_in_masks(pid, number, "Cgt")


def survives(pid: int, number: int) -> bool:
    """Whether the process ignores, catches or blocks the signal."""
    return _is_in_masks(pid, number, "Ign|Cgt|Blk")


def is_stopped(pid: int) -> bool:
    with contextlib.suppress(OSError, IndexError):
        return _stat(pid)[0] in "Tt"
    return False


def is_alive(pid: int) -> bool:
    with contextlib.suppress(OSError, IndexError):
        return _stat(pid)[0] not in "ZX"
    return False


def process_age() -> float:
    """Return the seconds since this process began, or failing that since Reprieve was imported."""
    with contextlib.suppress(OSError, ValueError, IndexError, AttributeError):
        born = int(_stat(os.getpid())[19]) / os.sysconf("SC_CLK_TCK")
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - born
        if age >= 0 and born:  # Some sandboxes report no start time.
            return age
    return time.monotonic() - _IMPORTED_AT


def _stat(pid: int) -> list[str]:
    """Return the fields from the third on. The second is a name, which may hold any character."""
    return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()


def _is_in_masks(pid: int, number: int, kinds: str) -> bool:
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
        masks = re.findall(rf"^Sig(?:{kinds}):\s*(\w+)", status, re.MULTILINE)
        union = functools.reduce(operator.or_, (int(mask, 16) for mask in masks), 0)
        return bool(union >> (number - 1) & 1)
    return False
