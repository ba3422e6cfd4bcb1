"""One run of the drilled command in a scratch folder, over as many launches as it takes."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from reprieve import dry_run
from reprieve.diagnostics.drill.causes import Cause
from reprieve.diagnostics.drill.results import DrillFailure
from reprieve.diagnostics.drill.traces import Trace
from reprieve.diagnostics.scratch_run import Scratch
from reprieve.util.units import show_seconds

_PROGRESS_EVERY_S = 5.0
# The code after a batch loop raises errors with these prefixes if the loop has run no batch.
_EMPTY_LOOP_ERRORS = ("Name", "Unbound", "ZeroDiv")


@attrs.frozen(kw_only=True)
class Command:
    """The user's command, and how to run it."""

    arguments: Sequence[str]
    variables: Mapping[str, str]  # These are added to the environment.
    folder: Path  # Each run gets a scratch folder in this one.
    timeout_s: float  # How long the command may take no step before it counts as hung.
    show_progress: Callable[[str], None]


class TracedRun:
    """One launch may make several attempts, if the command is a launcher that restarts ranks."""

    def __init__(self, command: Command, plan: dry_run.Plan) -> None:
        run_number = len(list(command.folder.iterdir()))
        folder = command.folder / str(run_number)
        folder.mkdir()
        plan.write(folder)
        self._command = command
        self._plan = plan
        self._progress_shown_at = 0.0
        self.scratch = Scratch(folder, command.arguments, command.variables)
        self.trace = Trace(folder)
        # The next three describe the latest launch.
        self.previous_attempt = 0  # The last attempt before the launch.
        self.exit_status: int | None = None  # None means that the command hung.
        self.exited_at = 0.0

    def launch(self) -> None:
        """Start the command, and follow its trace until it exits or hangs."""
        self.previous_attempt = self.scratch.history().last_attempt
        self._progress_shown_at = time.monotonic()
        self.exit_status = self.scratch.launch(
            self._command.timeout_s,
            self._follow_trace,
            lambda: self.trace.local_pids(self.previous_attempt),
        )
        self.exited_at = time.time()
        self.trace.poll()

    def _follow_trace(self) -> bool:
        """Act on the new records, and return whether there were any."""
        records = self.trace.poll()
        for record in records:
            if record["at"] != "fault" or record["rank"] != 0:
                continue
            # The ranks are waiting for this signal, which comes from outside as a scheduler's does.
            if self._plan.faults[record["number"]].rank == dry_run.PROCESS_GROUP:
                self.scratch.signal_group(signal.SIGTERM)
        if records and time.monotonic() - self._progress_shown_at > _PROGRESS_EVERY_S:
            self._progress_shown_at = time.monotonic()
            self._command.show_progress(f"  at step {records[-1]['step']}")
        return bool(records)

    def failure(self, name: str, problem: str, remedy: str = "see its output") -> DrillFailure:
        """Return a failure that shows the end of the command's output."""
        return DrillFailure(Cause(name, problem, remedy), output=self.scratch.tail())

    def ending(self, attempt: int) -> Mapping[str, Any]:
        """Return an attempt's outcome and reason, and its time if the journal has its end."""
        record = self.scratch.history().attempt(attempt)
        if record and record.end:
            return {"time": record.end.time, **record.end.details}
        return {"outcome": "killed", "reason": f"it was killed (status {self.exit_status})"}

    def check_launch(self) -> None:
        """Check that each attempt of the latest launch ended at a fault or at the last step."""
        if self.exit_status is None:
            timeout = show_seconds(self._command.timeout_s)
            problem = f"the command made no step, and did not end, for {timeout}"
            raise self.failure("hang", problem, "call run.step() in its loop, or raise --timeout")
        all_attempts = [record.number for record in self.scratch.history().attempts]
        attempts = sorted(attempt for attempt in all_attempts if attempt > self.previous_attempt)
        if not attempts:
            problem = f"the command ended with status {self.exit_status} before it entered a guard"
            raise self.failure("crash", problem)
        for attempt in attempts:
            if not self.trace.select("fault", attempt=attempt):
                self._check_reached_last_step(attempt)

    def _check_reached_last_step(self, attempt: int) -> None:
        ending = self.ending(attempt)
        is_orderly = ending["outcome"] in ("finished", "preempted")
        if is_orderly and self.trace.select("end", attempt=attempt):
            return
        if attempt <= 1:
            raise self.failure("crash", f"the run ended early: {ending['reason']}")
        problem = f"the resumed run ended early: {ending['reason']}"
        if str(ending["reason"]).startswith(_EMPTY_LOOP_ERRORS):
            remedy = (
                "a resume may find no batch left in its epoch; keep what the code after the batch "
                "loop needs in a dict in state"
            )
            raise self.failure("crash", problem, remedy)
        raise self.failure("crash", problem)
