"""The launcher above this process, and how long it waits between SIGTERM and SIGKILL."""

from __future__ import annotations

import os
import re
from pathlib import PurePath

import attrs

from reprieve.cluster.worker_status import LauncherInfo
from reprieve.util.processes import ancestors, command_of, survives

SHELLS = ("sh", "bash", "dash", "ash", "zsh", "ksh", "busybox")
_LAUNCHERS = {
    "reprieve": r"(?<![\w.-])reprieve run\b",
    "torchrun": r"(?<![\w.-])torchrun(?!\S)|\btorch\.distributed\.(run|launch)\b",
    "accelerate": r"\baccelerate[ -]launch\b|\baccelerate\.commands\.launch\b",
    "deepspeed": r"(?:^|[ /])(?<!\.py )deepspeed (?=--|\S+\.py)",
}


def launcher_in(text: str) -> str | None:
    return next((name for name, pattern in _LAUNCHERS.items() if re.search(pattern, text)), None)


@attrs.frozen(kw_only=True)
class KillTimer:
    launcher: str
    seconds: float
    remedy: str


def would_die_of(number: int) -> str | None:
    """The name of a process between Slurm and this one that the signal would kill, if any."""
    frail = None
    for pid in ancestors():
        name = PurePath(command_of(pid).partition("\0")[0]).name
        if name.startswith("slurmstepd"):
            return frail
        if not survives(pid, number):
            frail = name
    return None


def torchrun() -> str | None:
    """Its command, if torchrun is the launcher. `accelerate launch` uses it for several ranks."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or LauncherInfo.current():
        return None
    return command_of(os.getppid()) or "torchrun"


def kill_timer() -> KillTimer | None:
    if (own := LauncherInfo.current()) and own.kill_after:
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
