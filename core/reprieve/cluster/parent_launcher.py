"""The processes above this one, and how long they wait between SIGTERM and SIGKILL."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import re
import time
from pathlib import Path, PurePath

import attrs

from reprieve.cluster.worker_status import Launcher

_IMPORTED = time.monotonic()


@attrs.frozen(kw_only=True)
class KillTimer:
    launcher: str
    seconds: float
    remedy: str


def command_of(pid: int) -> str:
    """Its arguments, each followed by a NUL."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes().decode(errors="replace")
    return ""


def _stat(pid: int) -> list[str]:
    """From the third field on: the second is a name, which may hold anything."""
    return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()


def ancestors() -> list[int]:
    """The parent first."""
    found = [os.getppid()]
    with contextlib.suppress(OSError, ValueError, IndexError):
        while found[-1] > 1:
            found.append(int(_stat(found[-1])[1]))
    return [pid for pid in found if pid]


def _masks(pid: int, kinds: str) -> int:
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
        masks = re.findall(rf"^Sig(?:{kinds}):\s*(\w+)", status, re.MULTILINE)
        return functools.reduce(operator.or_, (int(mask, 16) for mask in masks), 0)
    return 0


def ignores(pid: int, number: int) -> bool:
    return bool(_masks(pid, "Ign") >> (number - 1) & 1)


def catches(pid: int, number: int) -> bool:
    return bool(_masks(pid, "Cgt") >> (number - 1) & 1)


def is_stopped(pid: int) -> bool:
    with contextlib.suppress(OSError, IndexError):
        return _stat(pid)[0] in "Tt"
    return False


def is_alive(pid: int) -> bool:
    with contextlib.suppress(OSError, IndexError):
        return _stat(pid)[0] not in "ZX"
    return False


def would_die_of(number: int) -> str | None:
    """The name of a process between Slurm and this one that the signal would kill, if any."""
    frail = None
    for pid in ancestors():
        name = PurePath(command_of(pid).partition("\0")[0]).name
        if name.startswith("slurmstepd"):
            return frail
        if not _masks(pid, "Ign|Cgt|Blk") >> (number - 1) & 1:
            frail = name
    return None


def process_age() -> float:
    with contextlib.suppress(OSError, ValueError, IndexError, AttributeError):
        born = int(_stat(os.getpid())[19]) / os.sysconf("SC_CLK_TCK")
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - born
        if age >= 0 and born:  # some sandboxes keep no such time
            return age
    return time.monotonic() - _IMPORTED


def torchrun() -> str | None:
    """Its command, if torchrun is the launcher. `accelerate launch` uses it for several ranks."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or Launcher.current():
        return None
    return command_of(os.getppid()) or "torchrun"


def kill_timer() -> KillTimer | None:
    if (own := Launcher.current()) and own.kill_after:
        remedy = "drop --shutdown-timeout and TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
        return KillTimer(launcher="reprieve run", seconds=own.kill_after, remedy=remedy)
    if command := torchrun():
        flag = re.search(r"\0--shutdown[-_]timeout[\0=](\d+)\0", command)
        variables = ("PET_SHUTDOWN_TIMEOUT", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
        given = [flag[1] if flag else "", *(os.environ.get(name, "").strip() for name in variables)]
        return KillTimer(
            launcher="torchrun",
            seconds=float(next((text for text in given if text.isdecimal()), 30)),
            remedy="set TORCH_ELASTIC_SHUTDOWN_TIMEOUT, or use srun",
        )
    if re.search(
        r"\baccelerate(\0launch|-launch|\.commands\.(accelerate_cli\0)?launch)\0",
        command_of(os.getppid()),
    ):
        return KillTimer(launcher="accelerate launch", seconds=5, remedy="start it with python")
    return None
