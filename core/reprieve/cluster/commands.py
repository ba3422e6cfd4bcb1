"""What the schedulers' files share: running their commands, and reading their variables."""

from __future__ import annotations

import shutil
import signal
import subprocess
import zlib
from collections.abc import Mapping

from reprieve.errors import ReprieveError, describe
from reprieve.util import threads

_TIMEOUT_S = 10.0
_NOTICES = [each for each in signal.Signals if each.name[3:] in ("TERM", "INT", "USR1", "USR2")]


def run(*command: str, cwd: str | None = None, env: Mapping[str, str] | None = None) -> str:
    if shutil.which(command[0]) is None:
        raise ReprieveError(f"{command[0]} is not on PATH")
    # A submission's arguments may hold somebody's secret.
    shown = command[0] if command[0] == "qsub" else " ".join(command)
    try:
        # A scheduler signals every process of the job, and a requeue does so at once.
        with threads.blocking(_NOTICES):
            result = subprocess.run(
                command,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT_S,
                check=False,
            )
    except subprocess.TimeoutExpired:
        raise ReprieveError(f"`{shown}` gave no answer in {_TIMEOUT_S:g} s") from None
    except OSError as error:
        raise ReprieveError(f"`{shown}` failed: {describe(error)}") from None
    if result.returncode:
        said = " ".join((result.stderr or result.stdout).split())[:300]
        raise ReprieveError(f"`{shown}` failed: {said or result.returncode}")
    return result.stdout


def text(environ: Mapping[str, str], *names: str) -> str | None:
    """The first of these variables that has a value."""
    return next(filter(None, (environ.get(name, "").strip() for name in names)), None)


def number(environ: Mapping[str, str], *names: str, default: int = 0) -> int:
    value = text(environ, *names)
    return int(value) if value and value.isdecimal() else default


def port_for(*identity: object) -> int:
    """The same on every rank, and seldom the same for two jobs on one node.

    It lies below the ports that the kernel and Kubernetes hand out.
    """
    return 20000 + zlib.crc32(repr(identity).encode()) % 10000
