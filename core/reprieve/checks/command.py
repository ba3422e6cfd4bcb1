"""Runs a user's command twice, to see it stop, find its folder again, and resume."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs

from reprieve import journal, trial
from reprieve.checks import folder
from reprieve.errors import ReprieveError, describe
from reprieve.findings import Finding
from reprieve.requeue import VERDICT_VARIABLE
from reprieve.settings import Settings
from reprieve.storage.disk import Disk
from reprieve.units import show_seconds

_TAIL_LINES, _TAIL_BYTES = 15, 4000


def check(
    command: Sequence[str], settings: Settings, timeout: float, say: Callable[[str], None]
) -> list[Finding]:
    # In the working directory, as the command may start ranks on other nodes.
    with tempfile.TemporaryDirectory(prefix=".reprieve-doctor-", dir=Path.cwd()) as name:
        scratch = Path(name)
        asked: list[str] = []
        for number, what in enumerate(("start and stop", "resume"), 1):
            say(f"running the command, to see it {what}")
            ended = _run(command, scratch, timeout)
            _remove_empty_folders(scratch)
            events = journal.read(Disk(scratch / trial.RUN))
            if failure := _failure([e for e in events if e.attempt == number], ended, timeout):
                tail = (scratch / "output").read_bytes()[-_TAIL_BYTES:].decode(errors="replace")
                for line in tail.splitlines()[-_TAIL_LINES:]:
                    say(f"  | {line}")
                return [failure]
            asked.append((scratch / trial.FOLDERS).read_text().partition("\0")[0])
            (scratch / trial.FOLDERS).unlink()

    found = [each for each in folder.recorded(events) if each.check != "storage"]
    found += (
        Finding("state", str(event.details.get("reason")), "a resume will not be bit for bit")
        for event in events
        if event.kind == "inexact"
    )
    if asked[0] != asked[1]:
        problem = f"the run's folder was {asked[0]} and then {asked[1]}, so a resume finds nothing"
        found.append(Finding("path", problem, "give a path that does not depend on the time"))
    elif re.search(time.strftime("%Y.?%m.?%d"), asked[0]) and not os.path.exists(asked[0]):
        problem = f"{asked[0]} has today's date in it, so a resume tomorrow may find nothing"
        found.append(Finding("path", problem, "give a path that does not depend on the date"))
    size = folder.last_size(events)
    return found + folder.check(attrs.evolve(settings, directory=asked[0]), size, say)


def _run(command: Sequence[str], scratch: Path, timeout: float) -> bool:
    """Returns whether it ended by itself."""
    environ = {name: value for name, value in os.environ.items() if name != VERDICT_VARIABLE}
    environ |= {trial.VARIABLE: str(scratch), "WANDB_MODE": "offline"}
    with (scratch / "output").open("wb") as output:
        try:
            process = subprocess.Popen(
                command,
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            raise ReprieveError(f"{command[0]} cannot be started: {describe(error)}") from None
    try:
        process.wait(timeout)
    except subprocess.TimeoutExpired:
        return False
    finally:
        # SIGTERM first: a launcher's workers have process groups of their own.
        for number in (signal.SIGTERM, signal.SIGKILL) if process.poll() is None else ():
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(35)
    return True


def _remove_empty_folders(scratch: Path) -> None:
    made = (scratch / trial.MADE).read_text() if (scratch / trial.MADE).exists() else ""
    for path in sorted(made.split("\0"), reverse=True):
        with contextlib.suppress(OSError):
            os.rmdir(path)


def _failure(events: Sequence[journal.Event], ended: bool, timeout: float) -> Finding | None:
    if not ended:
        problem = f"the command did not stop within {show_seconds(timeout)}"
        return Finding("state", problem, "call run.step() in its loop, or raise --timeout")
    if not events:
        return Finding("state", "the command ended before it entered a guard", "see its output")
    end = next((event.details for event in events if event.kind == "end"), {"reason": "killed"})
    if end.get("outcome") in ("preempted", "finished"):
        return None
    what = "be stopped and saved" if events[0].attempt == 1 else "resume"
    return Finding("state", f"the run could not {what}: {end.get('reason')}", "see its output")
