"""Runs a user's command twice, to see it stop, ask for the same folder again, and resume."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs

from reprieve.checkpoint.history import AttemptRecord
from reprieve.diagnostics.doctor import folder
from reprieve.diagnostics.scratch_run import Scratch
from reprieve.event import Finding
from reprieve.settings import Settings
from reprieve.util.units import show_seconds


def check(
    command: Sequence[str], settings: Settings, timeout: float, say: Callable[[str], None]
) -> list[Finding]:
    """Return what is wrong with a command, and with the run folder that it asks for."""
    # The scratch folder is in the working directory, since ranks on other nodes must see it too.
    with tempfile.TemporaryDirectory(prefix=".reprieve-doctor-", dir=Path.cwd()) as name:
        scratch = Scratch(Path(name), command, {"REPRIEVE_SIMULATE": "TERM@2,TERM@4"})
        for number, purpose in enumerate(("start and stop", "resume"), 1):
            say(f"running the command, to see it {purpose}")
            has_exited = scratch.launch(timeout) is not None
            history = scratch.history()
            failure = _check_ending(history.attempt(number)) if has_exited else _timed_out(timeout)
            if failure:
                for line in scratch.tail():
                    say(f"  | {line}")
                return [failure]

    # A guard's finding on storage is about the scratch folder. The real folder is checked below.
    findings = [
        finding
        for attempt in history.attempts
        for finding in attempt.findings
        if finding.check != "storage"
    ]
    for event in history.of_kind("inexact"):
        problem = str(event.details.get("reason"))
        findings.append(Finding("state", problem, "a resume will not be bit for bit"))
    if unstable_path := scratch.check_path():
        findings.append(unstable_path)
    real_settings = attrs.evolve(settings, directory=scratch.asked[0])
    return findings + folder.check(real_settings, history.last_checkpoint_bytes, say)


def _timed_out(timeout: float) -> Finding:
    problem = f"the command did not stop within {show_seconds(timeout)}"
    return Finding("state", problem, "call run.step() in its loop, or raise --timeout")


def _check_ending(attempt: AttemptRecord | None) -> Finding | None:
    """Check that a launch entered a guard, and then saved and stopped or else finished."""
    if attempt is None:
        return Finding("state", "the command ended before it entered a guard", "see its output")
    if attempt.ended_cleanly:
        return None
    purpose = "be stopped and saved" if attempt.number == 1 else "resume"
    reason = attempt.end.details.get("reason") if attempt.end else attempt.outcome.value
    return Finding("state", f"the run could not {purpose}: {reason}", "see its output")
