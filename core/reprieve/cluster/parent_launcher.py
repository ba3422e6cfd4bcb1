"""The launcher above this process, and how long it waits between SIGTERM and SIGKILL."""

from __future__ import annotations

import os
import re
from pathlib import PurePath

import attrs

from reprieve.cluster.worker_status import LauncherInfo
from reprieve.util.processes import ancestors, command_of, survives

SHELLS = ("sh", "bash", "dash", "ash", "zsh", "ksh", "busybox")

# How each launcher appears in a command line whose words are separated by spaces.
_LAUNCHERS = {
    "reprieve": r"(?<![\w.-])reprieve run\b",
    "torchrun": r"(?<![\w.-])torchrun(?!\S)|\btorch\.distributed\.(run|launch)\b",
    "accelerate": r"\baccelerate[ -]launch\b|\baccelerate\.commands\.launch\b",
    "deepspeed": r"(?:^|[ /])(?<!\.py )deepspeed (?=--|\S+\.py)",
}
# These two match a command from /proc, in which each word is followed by a NUL.
_ACCELERATE_LAUNCH = r"\baccelerate(\0launch|-launch|\.commands\.(accelerate_cli\0)?launch)\0"
_SHUTDOWN_TIMEOUT_FLAG = r"\0--shutdown[-_]timeout[\0=](\d+)\0"

_TORCHRUN_TIMER_S = 30.0
_ACCELERATE_TIMER_S = 5.0


@attrs.frozen(kw_only=True)
class KillTimer:
    """The time that a launcher or a scheduler allows between SIGTERM and SIGKILL."""

    launcher: str  # Who sends the kill, as the subject of a sentence in a warning.
    seconds: float
    remedy: str  # How the user can get more time.


def launcher_in(text: str) -> str | None:
    """Return the name of the launcher that a command line starts, if it starts one."""
    for name, pattern in _LAUNCHERS.items():
        if re.search(pattern, text):
            return name
    return None


def wrapper_killed_by(signal_number: int) -> str | None:
    """Return the name of a process between Slurm and this one that the signal would kill."""
    victim = None
    for pid in ancestors():
        program = command_of(pid).partition("\0")[0]
        name = PurePath(program).name
        if name.startswith("slurmstepd"):
            return victim
        if not survives(pid, signal_number):
            victim = name
    return None


def torchrun() -> str | None:
    """Return torchrun's command if torchrun is this process's launcher, or else None.

    `accelerate launch` counts too when it starts several ranks, since it uses torchrun for that.
    """
    # `reprieve run` sets the same variables as torchrun.
    if "TORCHELASTIC_RUN_ID" not in os.environ or LauncherInfo.current():
        return None
    return command_of(os.getppid()) or "torchrun"


def visible_status(status: int) -> int:
    """Return the status that the job ends with if this process exits with `status`."""
    # torchrun turns every status but 0 into 1.
    return 1 if status and torchrun() else status


def kill_timer() -> KillTimer | None:
    """Return the kill timer of this process's launcher, if there is a launcher that has one."""
    launcher = LauncherInfo.current()
    if launcher and launcher.kill_after:
        remedy = "drop --shutdown-timeout and TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
        return KillTimer(launcher="reprieve run", seconds=launcher.kill_after, remedy=remedy)
    if command := torchrun():
        remedy = "set TORCH_ELASTIC_SHUTDOWN_TIMEOUT, or use srun"
        return KillTimer(launcher="torchrun", seconds=_torchrun_timer_s(command), remedy=remedy)
    if re.search(_ACCELERATE_LAUNCH, command_of(os.getppid())):
        remedy = "start it with python"
        return KillTimer(launcher="accelerate launch", seconds=_ACCELERATE_TIMER_S, remedy=remedy)
    return None


def _torchrun_timer_s(command: str) -> float:
    """Return torchrun's shutdown timeout: that of its flag, of its variables, or its default."""
    if flag := re.search(_SHUTDOWN_TIMEOUT_FLAG, command):
        return float(flag[1])
    for name in ("PET_SHUTDOWN_TIMEOUT", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"):
        value = os.environ.get(name, "").strip()
        if value.isdecimal():
            return float(value)
    return _TORCHRUN_TIMER_S
