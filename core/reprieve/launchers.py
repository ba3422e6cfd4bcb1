"""How long the program that started this process waits between SIGTERM and SIGKILL."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

import attrs


@attrs.frozen(kw_only=True)
class KillTimer:
    launcher: str
    seconds: float
    remedy: str


def _parent_command() -> str:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{os.getppid()}/cmdline").read_bytes().decode(errors="replace")
    return ""


def kill_timer() -> KillTimer | None:
    command = _parent_command()
    if "TORCHELASTIC_RUN_ID" in os.environ:  # also `accelerate launch` with several processes
        flag = re.search(r"\0--shutdown[-_]timeout[\0=](\d+)\0", command)
        variables = ("PET_SHUTDOWN_TIMEOUT", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
        given = [flag[1] if flag else "", *(os.environ.get(name, "").strip() for name in variables)]
        return KillTimer(
            launcher="torchrun",
            seconds=float(next((text for text in given if text.isdecimal()), 30)),
            remedy="set TORCH_ELASTIC_SHUTDOWN_TIMEOUT, or use srun",
        )
    if re.search(
        r"\baccelerate(\0launch|-launch|\.commands\.(accelerate_cli\0)?launch)\0", command
    ):
        return KillTimer(launcher="accelerate launch", seconds=5, remedy="start it with python")
    return None
