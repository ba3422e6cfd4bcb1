"""Leads one drill: the baseline first, and then runs with faults, each compared with it."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import attrs

from reprieve import dry_run
from reprieve.diagnostics.drill import causes, faults
from reprieve.diagnostics.drill.causes import Cause
from reprieve.diagnostics.drill.comparison import Comparison, Difference
from reprieve.diagnostics.drill.results import (
    FAILED,
    NOT_JUDGED,
    NOT_TRIED,
    PASSED,
    DrillFailure,
    FaultResult,
    Results,
)
from reprieve.diagnostics.drill.traced_run import Command, TracedRun
from reprieve.diagnostics.drill.traces import Record, Trace
from reprieve.diagnostics.drill.trials import Trials
from reprieve.util.units import show_seconds


def run_drill(
    command: Command,
    *,
    steps: int | None,
    seed: int,
    kinds: Collection[str],
    comparison: Comparison,
) -> Results:
    """Try these kinds of fault on a command. Without `steps`, the guard picks a number."""
    results = Results(step_limit=steps)
    try:
        baseline = _run_baseline(command, steps, results)
        _Drill(command, baseline, comparison, results).try_faults(kinds, seed)
    except DrillFailure as failure:
        results.failure = failure
    return results


def _run_undisturbed(command: Command, steps: int | None) -> TracedRun:
    run = TracedRun(command, dry_run.Plan(steps))
    run.launch()
    run.check_launch()
    return run


def _run_baseline(command: Command, steps: int | None, results: Results) -> TracedRun:
    command.show_progress("running the command undisturbed")
    run = _run_undisturbed(command, steps)
    start = run.trace.select("start")[0]
    results.ranks = start["ranks"]
    results.grace = start["grace"]
    results.steps = run.trace.steps
    # If the baseline finished by itself, the other runs must get to do so too, and not be stopped.
    results.step_limit = results.steps + 1 if run.trace.finished else results.steps
    if results.steps < faults.FEWEST_STEPS:
        problem = f"the run took {results.steps} steps, and a drill needs {faults.FEWEST_STEPS}"
        raise run.failure("steps", problem, "call run.step() after each optimizer step")
    return run


@attrs.frozen
class _Case:
    """A planned fault, and its row in the results."""

    fault: dry_run.Fault
    row: FaultResult


@attrs.frozen
class _Injection:
    """A case whose fault has been injected, and the trace's record of that."""

    case: _Case
    record: Record


class _Drill:
    """The part of a drill that follows the baseline. Any method may raise `DrillFailure`."""

    def __init__(
        self, command: Command, baseline: TracedRun, comparison: Comparison, results: Results
    ) -> None:
        self._command = command
        self._baseline = baseline.trace
        self._baseline_folders = baseline.scratch.asked
        self._comparison = comparison
        self._results = results
        self._rerun: Trace | None = None  # A second undisturbed run, made only if runs differ.

    def try_faults(self, kinds: Collection[str], seed: int) -> None:
        results, steps = self._results, self._baseline.steps
        planned = faults.place(
            kinds, seed=seed, steps=steps, ranks=results.ranks, epoch_end=self._baseline.epoch_end
        )
        cases = [_Case(fault, FaultResult(fault=fault.name)) for fault in planned]
        results.faults = [case.row for case in cases]
        for kind in kinds:
            if all(fault.name != kind for fault in planned):
                results.faults.append(FaultResult(fault=kind))
                results.add_note(
                    f"no epoch ends early enough in {steps} steps; raise --steps for that"
                )
        # A short run may be over before all faults have been injected. The rest get another run.
        while cases:
            tried = self._run_with_faults(cases)
            if not tried:
                results.add_note(
                    f"some faults do not fit into {steps} steps; raise --steps for those"
                )
                break
            cases = cases[tried:]
        if any(record["cycle"] for record in self._baseline.select("step")):
            # The runs have agreed so far, but they are certain to differ after a whole pass.
            raise DrillFailure(causes.CYCLE)
        if all(row.result == NOT_TRIED for row in results.faults):
            raise DrillFailure(Cause("steps", "none of the faults could be tried", "raise --steps"))

    def _run_with_faults(self, cases: Sequence[_Case]) -> int:
        """Launch one run until it reaches its last step. Return how many cases it has tried."""
        plan = dry_run.Plan(self._results.step_limit, [case.fault for case in cases])
        run = TracedRun(self._command, plan)
        # The script has to ask for the same run folder as it did in the baseline.
        run.scratch.asked += self._baseline_folders
        injections: list[_Injection] = []
        while not run.trace.select("end"):
            self._announce_launch(cases, len(injections))
            run.launch()
            injections = _injections(run.trace, cases)
            try:
                self._check(run, injections)
            except DrillFailure as failure:
                _assign_blame(failure, injections)
                raise
        if injections and injections[-1].case.row.resumed_from is None:
            # The last fault came as the run was ending. No resume followed, so it shows nothing.
            row = injections.pop().case.row
            row.step = row.rank = row.seconds = None
            row.result = NOT_TRIED
        return len(injections)

    def _announce_launch(self, cases: Sequence[_Case], injected: int) -> None:
        if injected < len(cases):
            fault = cases[injected].fault
            description = f"{faults.KINDS[fault.name]}, step {fault.step}"
            self._command.show_progress(f"fault {injected + 1} of {len(cases)}: {description}")
        else:
            self._command.show_progress(f"resuming, up to step {self._baseline.steps}")

    def _check(self, run: TracedRun, injections: Sequence[_Injection]) -> None:
        """Fill in the rows of the faults so far, and check the run after its latest launch."""
        for injection in injections:
            row, record = injection.case.row, injection.record
            resumes = run.trace.select("start", attempt=record["attempt"] + 1)
            row.step = record["step"]
            row.rank = injection.case.fault.single_rank
            row.resumed_from = resumes[0]["step"] if resumes else None
            row.result = PASSED
        if finding := run.scratch.check_path():
            raise DrillFailure(Cause(finding.check, finding.problem, finding.remedy))
        self._compare(run)
        for injection in injections:
            is_from_latest_launch = injection.record["attempt"] > run.previous_attempt
            if is_from_latest_launch and not injection.case.fault.kills:
                self._check_stop(run, injection)
        run.check_launch()

    def _check_stop(self, run: TracedRun, injection: _Injection) -> None:
        """Check that a notice reached the guard, and led to a save and an exit within the grace."""
        record, grace = injection.record, self._results.grace
        assert grace is not None
        attempt, events = record["attempt"], run.scratch.events()
        ending = run.ending(attempt)
        if ending["outcome"] == "finished" and record["step"] >= self._baseline.steps:
            return  # No safe point was left at which to stop.
        if ending["outcome"] not in ("preempted", "finished"):
            problem = f"the run was not saved after the notice: {ending['reason']}"
            remedy = (
                "enter the guard on the main thread, and give a grace that is long enough for a "
                "step and a save"
            )
            raise run.failure("notice", problem, remedy)
        reasons = [event.details.get("reason") for event in events if event.attempt == attempt]
        if "SIGTERM" not in reasons:
            remedy = "have each wrapper pass SIGTERM on, and install no handler inside the guard"
            raise run.failure("notice", "the notice did not reach the guard", remedy)
        if ending["outcome"] == "finished":
            return

        # If the command's launcher started another attempt, the command's exit came much later.
        was_restarted = any(event.attempt > attempt for event in events)
        exited_at = ending["time"] if was_restarted else run.exited_at
        seconds = injection.case.row.seconds = round(exited_at - record["time"], 3)
        if seconds > grace:
            problem = (
                f"it took {show_seconds(seconds)} from the notice to the exit, and the grace is "
                f"{show_seconds(grace)}"
            )
            remedy = "shorten what runs after the guard, or get more grace"
            raise run.failure("slow", problem, remedy)
        if run.exit_status == 0 and not was_restarted:
            self._results.add_note(
                "the command exits with 0 after a notice, which a scheduler takes for a finished "
                "job; let reprieve.Preempted through, and pass the exit status on"
            )

    def _compare(self, run: TracedRun) -> None:
        """Check that a run agrees with the baseline, as far as it has got."""
        difference = self._comparison.first_difference(self._baseline, run.trace)
        if difference is not None and self._rerun is None:
            self._command.show_progress(
                "the runs differ: running the command undisturbed once more"
            )
            self._rerun = _run_undisturbed(self._command, self._results.step_limit).trace
            self._ignore_unrepeatable_numbers(self._rerun)
            difference = self._comparison.first_difference(self._baseline, run.trace)
        if difference is not None:
            raise self._explain(run, difference)
        self._note_lost_variables(run)

    def _ignore_unrepeatable_numbers(self, rerun: Trace) -> None:
        """Stop comparing the numbers, such as timings, that differ between undisturbed runs.

        If such a number mattered, the tensors would differ too. In that case nothing is ignored.
        """
        differences = self._comparison.differences(self._baseline, rerun)
        changes = [change for difference in differences for change in difference.changes]
        if not all(change.is_of_numbers for change in changes):
            return
        paths = {change.path for change in changes}
        if paths:
            self._results.add_note(
                f"{min(paths)} differs even between undisturbed runs, and is left out"
            )
        # The script's variables never fail a drill, but they must not be blamed for a failure.
        for record in rerun.records:
            expected = self._baseline.counterpart(record)
            if "values" in record and expected is not None and "values" in expected:
                changes = self._comparison.changes(
                    expected["values"], record["values"], shared_only=True
                )
                paths.update(change.path for change in changes)
        self._comparison = attrs.evolve(self._comparison, unrepeatable=frozenset(paths))

    def _explain(self, run: TracedRun, difference: Difference) -> DrillFailure:
        baseline, rerun, comparison = self._baseline, self._rerun, self._comparison
        assert rerun is not None
        undisturbed = comparison.first_difference(baseline, rerun)
        if undisturbed is not None and undisturbed.record["step"] <= difference.record["step"]:
            cause = causes.explain_unrepeatable(baseline, rerun, undisturbed, comparison)
            return DrillFailure(cause, undisturbed)
        if difference.record["attempt"] == 1:
            problem = "the runs differ before any resume, although two undisturbed ones agree"
            remedy = "look for what depends on timing, or on the saves"
            return DrillFailure(Cause("unrepeatable", problem, remedy), difference)
        diagnosis = causes.Diagnosis(
            baseline=baseline,
            interrupted=run.trace,
            difference=difference,
            comparison=comparison,
            events=run.scratch.events(),
        )
        trials = Trials(
            command=self._command,
            baseline=baseline,
            interrupted=run.trace,
            difference=difference,
            comparison=comparison,
        )
        suspects = diagnosis.suspects()
        confirmed = trials.confirm(suspects)
        if suspects and not confirmed:
            self._results.add_note(
                f"a resume may also lose {', '.join(suspects)}; that is not confirmed as a cause, "
                "since the runs still differ when the values are put back"
            )
        return DrillFailure(diagnosis.cause(confirmed), difference)

    def _note_lost_variables(self, run: TracedRun) -> None:
        """Mention what the guard has warned of, though the runs agree so far without it."""
        for event in run.scratch.events():
            is_finding = event.kind == "finding" and event.details["check"] == "variable"
            if is_finding and run.trace.select("end"):
                problem, remedy = event.details["problem"], event.details["remedy"]
                self._results.add_note(f"the runs agree in these steps, but {problem}; {remedy}")
                return


def _injections(trace: Trace, cases: Sequence[_Case]) -> list[_Injection]:
    """Return the faults injected so far, in order. Each has the record of its earliest rank."""
    earliest: dict[int, Record] = {}
    for record in sorted(trace.select("fault"), key=lambda record: record["time"]):
        earliest.setdefault(record["number"], record)
    return [_Injection(cases[number], earliest[number]) for number in sorted(earliest)]


def _assign_blame(failure: DrillFailure, injections: Sequence[_Injection]) -> None:
    """Mark the last fault before a failure as failed. The faults after it show nothing."""
    if failure.cause.name in ("unrepeatable", "path"):
        earlier = []  # These causes have nothing to do with any fault.
    else:
        failed_attempt = failure.difference.record["attempt"] if failure.difference else math.inf
        earlier = [each for each in injections if each.record["attempt"] < failed_attempt]
    if earlier:
        earlier[-1].case.row.result = FAILED
    for injection in injections[len(earlier) :]:
        injection.case.row.result = NOT_JUDGED
