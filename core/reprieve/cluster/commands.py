"""What the schedulers share: running their commands, and reading their variables and times."""

from __future__ import annotations

import re
import shutil
import signal
import subprocess
import zlib
from collections.abc import Mapping, Sequence

from reprieve.errors import ReprieveError, describe
from reprieve.util import threads

# The port at which torch's ranks meet unless they are told another.
DEFAULT_PORT = 29500

_TIMEOUT_S = 10.0
# The signals are picked by name, because Windows lacks some of them.
_NOTICE_SIGNALS = [
    each for each in signal.Signals if each.name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2")
]


def run(*command: str, cwd: str | None = None, env: Mapping[str, str] | None = None) -> str:
    """Run a scheduler's command and return its output. Raises `ReprieveError` if it fails."""
    program = command[0]
    if shutil.which(program) is None:
        raise ReprieveError(f"{program} is not on PATH")
    # The arguments of qsub are those of the user's submission, and may hold a secret.
    shown = program if program == "qsub" else " ".join(command)
    try:
        # A scheduler signals every process of the job, and a requeue does so at once. The command
        # inherits the blocked signals, so that it lives to give its answer.
        with threads.blocking(_NOTICE_SIGNALS):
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
        message = " ".join((result.stderr or result.stdout).split())[:300]
        raise ReprieveError(f"`{shown}` failed: {message or result.returncode}")
    return result.stdout


def variable(environ: Mapping[str, str], *names: str) -> str | None:
    """Return the value of the first of these variables that is set and not blank."""
    for name in names:
        if value := environ.get(name, "").strip():
            return value
    return None


def int_variable(environ: Mapping[str, str], *names: str, default: int = 0) -> int:
    """Return `variable` as a number, or `default` if there is no value or it is not a number."""
    value = variable(environ, *names)
    return int(value) if value and value.isdecimal() else default


def clock_seconds(text: str) -> float | None:
    """Return the seconds in a time that LSF or PBS prints as HH:MM:SS, or None for other text.

    Slurm's durations have a grammar of their own, which `sbatch.duration` reads.
    """
    match = re.fullmatch(r"(\d{1,9}):(\d\d):(\d\d)", text.strip())
    if match is None:
        return None
    hours, minutes, seconds = map(int, match.groups())
    return float(hours * 3600 + minutes * 60 + seconds)


def first_host(hosts: Sequence[str]) -> str:
    """Return the host at which the ranks meet, which is this machine if no host is known."""
    return hosts[0] if hosts else "127.0.0.1"


def port_for(*identity: object) -> int:
    """Return a port that is the same on every rank, and seldom the same for two jobs on one node.

    The port lies below the ranges that the kernel and Kubernetes hand out.
    """
    return 20000 + zlib.crc32(repr(identity).encode()) % 10000
