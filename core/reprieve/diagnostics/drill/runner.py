"""One drill, from the undisturbed run to the verdict."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from reprieve import dry_run
from reprieve.diagnostics.drill import causes, faults
from reprieve.diagnostics.drill.causes import Cause
from reprieve.diagnostics.drill.traces import Comparison, Difference, Record, Trace
from reprieve.diagnostics.scratch_run import Scratch
from reprieve.util.units import show_seconds

_PROGRESS_EVERY_S = 5.0


@attrs.define(kw_only=True)
class Row:
    """What became of one fault."""

    fault: str
    step: int | None = None  # at which it struck
    rank: int | None = None
    resumed_from: int | None = None
    seconds: float | None = None  # from a notice to the exit
    result: str = "not tried"


class Failed(Exception):
    def __init__(
        self, cause: Cause, difference: Difference | None = None, output: Sequence[str] = ()
    ) -> None:
        self.cause, self.difference, self.output = cause, difference, output


class _Run:
    """A scratch run, and its trace."""

    def __init__(self, drill: Drill, plan: dry_run.Plan) -> None:
        folder = drill.folder / str(len([*drill.folder.iterdir()]))
        folder.mkdir()
        plan.write(folder)
        self._drill, self.plan = drill, plan
        self.scratch, self.trace = Scratch(folder, drill.command, drill.variables), Trace(folder)
        self.before = 0  # the last attempt before the latest launch
        self.status: int | None = None
        self.ended = self._said = 0.0

    def launch(self) -> None:
        self.before = max((event.attempt for event in self.scratch.events()), default=0)
        self._said = time.monotonic()
        self.status = self.scratch.launch(
            self._drill.timeout, self._follow, lambda: self.trace.processes(self.before)
        )
        self.ended = time.time()
        self.trace.poll()

    def _follow(self) -> bool:
        new = self.trace.poll()
        struck = [record for record in new if record["at"] == "fault"]
        for record in struck:
            if self.plan.faults[record["number"]].rank == dry_run.GROUP and record["rank"] == 0:
                self.scratch.signal_group(signal.SIGTERM)
        if new and time.monotonic() - self._said > _PROGRESS_EVERY_S:
            self._said = time.monotonic()
            self._drill.say(f"  at step {new[-1]['step']}")
        return bool(new)

    def fail(self, name: str, problem: str, remedy: str = "see its output") -> Failed:
        return Failed(Cause(name, problem, remedy), output=self.scratch.tail())

    def ending(self, attempt: int) -> Mapping[str, Any]:
        ends = (e for e in self.scratch.events() if (e.kind, e.attempt) == ("end", attempt))
        killed = {"outcome": "killed", "reason": f"it was killed (status {self.status})"}
        return next(({"time": end.time, **end.details} for end in ends), killed)

    def check_launch(self) -> None:
        """Each attempt has to end at its fault, or at the last step."""
        attempts = sorted({e.attempt for e in self.scratch.events() if e.attempt > self.before})
        if self.status is None:
            problem = f"the command made no step, and did not end, for {self._drill.patience}"
            raise self.fail("hang", problem, "call run.step() in its loop, or raise --timeout")
        if not attempts:
            raise self.fail("crash", f"the command ended with status {self.status} before a guard")
        for attempt in attempts:
            ending = self.ending(attempt)
            arrived = self.trace.at("end", attempt=attempt) and "time" in ending
            if self.trace.at("fault", attempt=attempt):
                continue
            if not arrived or ending["outcome"] not in ("finished", "preempted"):
                what = "the resumed run" if attempt > 1 else "the run"
                remedy = "see its output"
                if attempt > 1 and str(ending["reason"]).startswith(("Name", "Unbound", "ZeroDiv")):
                    remedy = (
                        "a resume may find no batch left in its epoch; keep what the code after "
                        "the batch loop needs in a dict in state"
                    )
                raise self.fail("crash", f"{what} ended early: {ending['reason']}", remedy)


@attrs.define(kw_only=True)
class Drill:
    command: Sequence[str]
    folder: Path
    variables: Mapping[str, str]
    steps: int | None
    seed: int
    wanted: Collection[str]
    comparison: Comparison
    timeout: float
    say: Callable[[str], None]
    rows: list[Row] = attrs.field(factory=list)
    notes: list[str] = attrs.field(factory=list)
    ranks: int = 0
    compared: int = 0  # steps
    grace: float | None = None
    _base: Trace = attrs.field(init=False)
    _asked: list[str] = attrs.field(init=False)  # the folder that the undisturbed run meant to use
    _again: Trace | None = attrs.field(init=False, default=None)

    @property
    def patience(self) -> str:
        return show_seconds(self.timeout)

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _plan(self, planned: Sequence[dry_run.Fault] = ()) -> dry_run.Plan:
        # One more for a run that finishes: it must do so again, and not be stopped.
        return dry_run.Plan(self._base.steps + self._base.finished, planned)

    def _undisturbed(self, plan: dry_run.Plan) -> _Run:
        run = _Run(self, plan)
        run.launch()
        run.check_launch()
        return run

    def carry_out(self) -> None:
        """Raises `Failed`."""
        self.say("running the command undisturbed")
        first = self._undisturbed(dry_run.Plan(self.steps))
        base = self._base = first.trace
        start = base.at("start")[0]
        self.ranks, self.grace, self._asked = start["ranks"], start["grace"], first.scratch.asked
        self.compared, self.steps = base.steps, base.steps + base.finished
        if base.steps < faults.FEWEST_STEPS:
            problem = f"the run took {base.steps} steps, and a drill needs {faults.FEWEST_STEPS}"
            raise first.fail("steps", problem, "call run.step() after each optimizer step")
        ahead = faults.place(
            self.wanted,
            seed=self.seed,
            steps=base.steps,
            ranks=self.ranks,
            epoch_end=base.epoch_end,
        )
        self.rows = [Row(fault=fault.name) for fault in ahead]
        left = list(zip(ahead, self.rows, strict=True))
        for name in [name for name in self.wanted if all(f.name != name for f in ahead)]:
            self.rows.append(Row(fault=name))
            self._note(f"no epoch ends early enough in {base.steps} steps; raise --steps for that")
        # A short run may be over before all have struck.
        while left and len(rest := self._interrupted(left)) < len(left):
            left = rest
        if left:
            self._note(f"some faults do not fit into {base.steps} steps; raise --steps for those")
        if any(record["cycle"] for record in base.at("step")):
            raise Failed(causes.CYCLE)  # it is certain to, after a whole pass
        if all(row.result == "not tried" for row in self.rows):
            raise Failed(Cause("steps", "none of the faults could be tried", "raise --steps"))

    def _interrupted(
        self, ahead: list[tuple[dry_run.Fault, Row]]
    ) -> list[tuple[dry_run.Fault, Row]]:
        """One run, launched until its last step. Returns the faults that are still to be tried."""
        run = _Run(self, self._plan([fault for fault, _ in ahead]))
        run.scratch.asked += self._asked
        struck: dict[int, Record] = {}  # by the fault's number
        while not run.trace.at("end"):
            if len(struck) < len(ahead):
                fault = ahead[len(struck)][0]
                about = f"{faults.KINDS[fault.name]}, step {fault.step}"
                self.say(f"fault {len(struck) + 1} of {len(ahead)}: {about}")
            else:
                self.say(f"resuming, up to step {self._base.steps}")
            run.launch()
            for record in sorted(run.trace.at("fault"), key=lambda record: -record["time"]):
                struck[record["number"]] = record
            try:
                self._judge(run, [(*ahead[number], struck[number]) for number in sorted(struck)])
            except Failed as failure:
                self._blame(failure, [(ahead[n][1], struck[n]) for n in sorted(struck)])
                raise
        tried = len(struck)
        # One that has struck as the run was ending had no resume, and so shows nothing.
        if struck and (row := ahead[tried - 1][1]).resumed_from is None:
            row.step = row.rank = row.seconds = None
            row.result, tried = "not tried", tried - 1
        return ahead[tried:]

    def _judge(self, run: _Run, struck: list[tuple[dry_run.Fault, Row, Record]]) -> None:
        for fault, row, record in struck:
            row.step, row.rank = record["step"], fault.rank if fault.rank >= 0 else None
            resumed = run.trace.at("start", attempt=record["attempt"] + 1)
            row.resumed_from = resumed[0]["step"] if resumed else None
            row.result = "passed"
        if finding := run.scratch.check_path():
            raise Failed(Cause(*attrs.astuple(finding)))
        self._compare(run)
        for fault, row, record in struck:
            if not fault.kills and record["attempt"] > run.before:
                self._check_stop(run, row, record)
        run.check_launch()

    @staticmethod
    def _blame(failure: Failed, struck: list[tuple[Row, Record]]) -> None:
        """The last fault before the failure. Those after it show nothing."""
        until = failure.difference.record["attempt"] if failure.difference else float("inf")
        unclear = failure.cause.name in ("unrepeatable", "path")
        earlier = [row for row, record in struck if record["attempt"] < until and not unclear]
        for row, _ in struck[len(earlier) :]:
            row.result = "not judged"
        for row in earlier[-1:]:
            row.result = "failed"

    def _check_stop(self, run: _Run, row: Row, record: Record) -> None:
        assert self.grace is not None
        attempt, events = record["attempt"], run.scratch.events()
        ending = run.ending(attempt)
        if ending["outcome"] == "finished" and record["step"] >= self._base.steps:
            return  # no safe point was left at which to stop
        if ending["outcome"] not in ("preempted", "finished"):
            problem = f"the run was not saved after the notice: {ending['reason']}"
            remedy = "enter the guard on the main thread, and give a grace for a step and a save"
            raise run.fail("notice", problem, remedy)
        if not any((e.attempt, e.details.get("reason")) == (attempt, "SIGTERM") for e in events):
            remedy = "have each wrapper pass SIGTERM on, and install no handler inside the guard"
            raise run.fail("notice", "the notice did not reach the guard", remedy)
        if ending["outcome"] == "finished":
            return
        relaunched = any(event.attempt > attempt for event in events)  # by the command's launcher
        row.seconds = round((ending["time"] if relaunched else run.ended) - record["time"], 3)
        if row.seconds > self.grace:
            took, grace = show_seconds(row.seconds), show_seconds(self.grace)
            problem = f"it took {took} from the notice to the exit, and the grace is {grace}"
            raise run.fail("slow", problem, "shorten what runs after the guard, or get more grace")
        if run.status == 0 and not relaunched:
            self._note(
                "the command exits with 0 after a notice, which a scheduler takes for a finished "
                "job; let reprieve.Preempted through, and pass the exit status on"
            )

    def _compare(self, run: _Run) -> None:
        base, other = self._base, run.trace
        if self._again is None and next(self.comparison.differences(base, other), None):
            self.say("the runs differ: running the command undisturbed once more")
            self._again = self._undisturbed(self._plan()).trace
            self._leave_out_the_unsteady(self._again)
        difference = next(self.comparison.differences(base, other), None)
        if difference is None:
            for record in other.at("step", rank=0):
                twin = base.twin(record)
                for change in self.comparison.counters(twin, record, "enumerate") if twin else ():
                    self._note(
                        f"`{change.path}` starts anew after a resume; use loader.enumerate()"
                    )
            return
        assert self._again is not None
        own = next(self.comparison.differences(base, self._again), None)
        if own is not None and own.record["step"] <= difference.record["step"]:
            exact = attrs.evolve(self.comparison, tolerance=0)
            raise Failed(causes.of_unrepeatable(base, self._again, own, exact), own)
        if difference.record["attempt"] == 1:
            problem = "the runs differ before any resume, although two undisturbed ones agree"
            remedy = "look for what depends on timing, or on the saves"
            raise Failed(Cause("unrepeatable", problem, remedy), difference)
        inquiry = causes.Inquiry(
            base=base,
            other=other,
            difference=difference,
            comparison=self.comparison,
            events=run.scratch.events(),
        )
        raise Failed(inquiry.cause(), difference)

    def _leave_out_the_unsteady(self, again: Trace) -> None:
        """Timings and the like. If they mattered, the tensors would differ too."""
        changes = [
            c for each in self.comparison.differences(self._base, again) for c in each.changes
        ]
        unsteady = {change.path for change in changes}
        if not all(change.is_of_numbers for change in changes):
            return
        if unsteady:
            self._note(f"{min(unsteady)} differs even between undisturbed runs, and is left out")
        for record in again.records:
            if "values" in record and (twin := self._base.twin(record)) and "values" in twin:
                found = self.comparison.changes(twin["values"], record["values"], common=True)
                unsteady |= {change.path for change in found}
        self.comparison = attrs.evolve(self.comparison, unsteady=frozenset(unsteady))
