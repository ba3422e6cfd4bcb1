"""Runs a user's command twice, to see it stop, find its folder again, and resume."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs

from reprieve.diagnostics.doctor import folder
from reprieve.diagnostics.scratch_run import Scratch
from reprieve.event import Event, Finding
from reprieve.settings import Settings
from reprieve.util.units import show_seconds


def check(
    command: Sequence[str], settings: Settings, timeout: float, say: Callable[[str], None]
) -> list[Finding]:
    # In the working directory, as the command may start ranks on other nodes.
    with tempfile.TemporaryDirectory(prefix=".reprieve-doctor-", dir=Path.cwd()) as name:
        scratch = Scratch(Path(name), command, {"REPRIEVE_SIMULATE": "TERM@2,TERM@4"})
        for number, what in enumerate(("start and stop", "resume"), 1):
            say(f"running the command, to see it {what}")
            ended = scratch.launch(timeout) is not None
            events = scratch.events()
            if failure := _failure([e for e in events if e.attempt == number], ended, timeout):
                for line in scratch.tail():
                    say(f"  | {line}")
                return [failure]

    found = [each for each in folder.recorded(events) if each.check != "storage"]
    found += (
        Finding("state", str(event.details.get("reason")), "a resume will not be bit for bit")
        for event in events
        if event.kind == "inexact"
    )
    found += filter(None, [scratch.check_path()])
    real = attrs.evolve(settings, directory=scratch.asked[0])
    return found + folder.check(real, folder.last_size(events), say)


def _failure(events: Sequence[Event], ended: bool, timeout: float) -> Finding | None:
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
