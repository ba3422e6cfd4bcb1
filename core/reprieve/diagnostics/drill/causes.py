"""Names the likeliest reason why a run differs from the baseline."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from reprieve.diagnostics.drill.comparison import ENUMERATE, RANGE, Change, Comparison, Difference
from reprieve.diagnostics.drill.traces import RANDOM_PREFIX, Record, Trace
from reprieve.event import Event

_MAX_NAMES = 3  # A message names this many variables at most.
_KERNEL_NOISE = 1e-3  # A relative difference below this may be from non-deterministic kernels.


@attrs.frozen
class Cause:
    """Why a drill failed. `name` is public: it is in the JSON output, and the manual lists it."""

    name: str
    problem: str
    remedy: str


CYCLE = Cause(
    "cycle",
    "itertools.cycle repeats the batches that it has seen, and after a resume it has seen "
    "different ones",
    "use loader.cycle(steps=n) on the loader from run.loader",
)


def explain_unrepeatable(
    baseline: Trace, rerun: Trace, difference: Difference, comparison: Comparison
) -> Cause:
    """Return the reason for a `difference` between the baseline and a second undisturbed run."""
    rank = difference.record["rank"]
    start_changes = attrs.evolve(comparison, tolerance=0).changes(
        _initial_state(baseline, rank), _initial_state(rerun, rank), shared_only=True
    )
    sizes = [change.size for change in difference.changes]
    if any(not change.path.startswith(RANDOM_PREFIX) for change in start_changes):
        how = "they begin with other values"
        remedy = "seed torch before the model is made"
    elif _batches_differ(baseline, rerun, difference):
        how = "their batches differ"
        remedy = "seed whatever makes or splits the data, and sort any set or listing of files"
    elif all(size is not None and size < _KERNEL_NOISE for size in sizes):
        how = "by as little as non-deterministic kernels would cause"
        remedy = "call torch.use_deterministic_algorithms(True), or give a --tolerance such as 1e-3"
    else:
        how = "from the same values and batches"
        unseeded = ", ".join(change.path.removeprefix(RANDOM_PREFIX) for change in start_changes)
        if unseeded:
            remedy = f"seed the generators that are in use; these are not seeded: {unseeded}"
        else:
            remedy = "seed every generator, and use deterministic kernels"
    problem = f"two undisturbed runs differ too ({how}), so this says nothing of the resume"
    return Cause("unrepeatable", problem, remedy)


@attrs.frozen(kw_only=True)
class Diagnosis:
    """Explains the first `difference` of an interrupted run, whose journal has these `events`."""

    baseline: Trace
    interrupted: Trace
    difference: Difference
    comparison: Comparison
    events: Sequence[Event]

    def suspects(self) -> list[str]:
        """Return the names of the script's variables that a trial can put back."""
        names = [
            name
            for name, each in self._described().items()
            if each["kind"] in ("variable", *ENUMERATE) and name != each["kind"]
        ]
        # Under a framework the code is not analysed. After a step, values such as the loss differ
        # as a mere result of the real cause, and it is the trials that weed those out.
        first_step = self._first_in_attempt("step")
        names += [change.path for change in self._changes_in(first_step, "values")]
        if self.difference.record["values"]:
            names += self._unsaved_names()
        return list(dict.fromkeys(names))

    def cause(self, confirmed: Sequence[str]) -> Cause:
        """`confirmed` are the suspects without whose loss the runs agree."""
        if confirmed:
            return self._confirmed_cause(confirmed)
        unknown = Cause(
            "unknown",
            "nothing that the drill can see or confirm was lost in the resume",
            "look for what changes in training and is not in state",
        )
        return next(self._observed_causes(), unknown)

    def _described(self) -> dict[str, Record]:
        """Return what the guard's analysis has found, on the rank that differs."""
        rank = self.difference.record["rank"]
        records = self.baseline.select("step", rank=rank)
        return {name: each for record in records for name, each in record["suspects"].items()}

    def _confirmed_cause(self, names: Sequence[str]) -> Cause:
        described, roles = self._described(), self.difference.record["roles"]
        counts = [name for name in names if described.get(name, {}).get("kind") in ENUMERATE]
        objects = [name for name in names if name in roles]
        variables = [name for name in names if name not in counts + objects]
        problems = [self._missing(objects).problem] if objects else []
        if variables:
            problems.append(f"a resume resets {', '.join(variables)}, which no checkpoint holds")
        if counts:
            restarted = self._restarted_counters(ENUMERATE)
            problems.append(next(restarted, described[counts[0]]["problem"]))
        remedies = (
            described.get(name, {}).get("remedy", f"keep {name} in state") for name in names
        )
        problem = f"{', and '.join(problems)}; with that put back, the runs agree"
        if objects:
            return Cause("missing", problem, "; ".join(remedies))
        if variables:
            return Cause("variable", problem, "; ".join(remedies))
        return Cause("enumerate", problem, "; ".join(remedies))

    def _observed_causes(self) -> Iterator[Cause]:
        """Yield the causes that the traces show. One that would explain later ones comes first."""
        if names := self._unsaved_names():
            yield self._missing(names)
        yield from self._findings("missing")
        if self.difference.record.get("cycle"):
            yield CYCLE
        yield from self._restarted_data()
        yield from self._findings("state")
        for problem in self._restarted_counters(RANGE):
            loops = (each for each in self._described().values() if each["kind"] in RANGE)
            remedy = next((each["remedy"] for each in loops), "use run.epochs(n)")
            yield Cause("range", problem, remedy)
        yield from self._code_around_the_batch_loop()
        if _batches_differ(self.baseline, self.interrupted, self.difference):
            yield Cause(
                "data",
                "the same place in the data gives another batch after a resume",
                "have the dataset draw from the global generators, which are seeded for each "
                "batch, and keep no count, cache or generator of its own",
            )
        for event in self.events:
            if event.kind == "inexact":
                remedy = "change that, or give a --tolerance"
                yield Cause("inexact", event.details["reason"], remedy)

    def _findings(self, check: str) -> Iterator[Cause]:
        """Yield what the guard itself has warned of. Such a cause is named after the check."""
        for event in self.events:
            if event.kind == "finding" and event.details["check"] == check:
                yield Cause(check, event.details["problem"], event.details["remedy"])

    def _unsaved_names(self) -> list[str]:
        """Return the models, optimizers and the like outside the state that themselves differ."""
        record = self.difference.record
        changed = {change.path.partition("/")[0] for change in self._changes_in(record, "unsaved")}
        return sorted(changed & record["roles"].keys())

    def _missing(self, names: Sequence[str]) -> Cause:
        roles = self.difference.record["roles"]
        # These roles are named first, because other objects differ as a result of their loss.
        first_roles = ("optimizer", "scheduler", "scaler")
        names = sorted(names, key=lambda name: roles[name] not in first_roles)
        subject = " and ".join(f"the {roles[name]} `{name}`" for name in names[:_MAX_NAMES])
        verb, pronoun = ("are", "them") if len(names) > 1 else ("is", "it")
        problem = f"{subject} {verb} not in state, so a resume resets {pronoun}"
        return Cause("missing", problem, f"add {pronoun} to the guard's state")

    def _restarted_data(self) -> Iterator[Cause]:
        record = self.difference.record
        steps = self.baseline.select("step", rank=record["rank"])
        is_guarded = any(step["batches"] for step in steps)
        expected = self.baseline.counterpart(record) or {}
        is_elsewhere = expected.get("epoch_and_passes") != record.get("epoch_and_passes")
        for each in self._described().values():
            if each["kind"] == "iter" and not is_guarded:
                yield Cause("loader", each["problem"], each["remedy"])
            elif each["kind"] in ("islice", "zip") and is_elsewhere:
                yield Cause("islice", each["problem"], each["remedy"])

    def _restarted_counters(self, functions: Sequence[str]) -> Iterator[str]:
        """Describe each loop over one of these functions whose count differs."""
        record = self.difference.record
        expected = self.baseline.counterpart(record)
        if expected is None or "counters" not in expected:
            return
        for change in self.comparison.counter_changes(expected, record, functions):
            name = functions[0]
            yield f"the built-in {name} counts from the start again after a resume: {change}"

    def _code_around_the_batch_loop(self) -> Iterator[Cause]:
        """Check the way from the saved step to the next batch, on which a resume runs other code.

        The baseline runs the rest of the iteration after `run.step()`. A resume skips that, and
        runs the code at the top of the epoch a second time instead.
        """
        start, draw = self._first_in_attempt("start"), self._first_in_attempt("draw")
        if start is None or draw is None:
            return
        rank = draw["rank"]
        saved_step = self.baseline.get(rank, "step", draw["step"])
        baseline_draw = self.baseline.counterpart(draw)
        if saved_step is None or baseline_draw is None or start["epoch"] != saved_step["epoch"]:
            return
        # A generator that has no seed differs between any two runs, from their very start.
        start_changes = self.comparison.changes(
            _initial_state(self.baseline, rank), _initial_state(self.interrupted, rank)
        )
        unseeded = {change.path for change in start_changes}
        # The baseline's draw has only what changed after the step. The resumed draw has everything.
        changed_after_step = baseline_draw["state"]
        changes = self.comparison.changes(saved_step["state"] | changed_after_step, draw["state"])
        changes = [change for change in changes if change.path not in unseeded]
        if skipped := [change for change in changes if change.path in changed_after_step]:
            problem = f"a resume skips the code after run.step(), which changes {_paths(skipped)}"
            yield Cause("after-step", problem, "make run.step() the last statement of the step")
        if changes:
            problem = f"the code before the batch loop ran twice, and changes {_paths(changes)}"
            yield Cause("epoch-start", problem, "put it under `if not run.mid_epoch:`")

    def _first_in_attempt(self, at: str) -> Record | None:
        """Return the first such record of the rank and the attempt in which the runs differ."""
        record = self.difference.record
        records = self.interrupted.select(at, rank=record["rank"], attempt=record["attempt"])
        return records[0] if records else None

    def _changes_in(self, record: Record | None, field: str) -> list[Change]:
        """Compare one field of a record with the baseline, if both runs have it."""
        if record is None:
            return []
        expected = self.baseline.counterpart(record)
        if expected is None or field not in expected or field not in record:
            return []
        return self.comparison.changes(expected[field], record[field], shared_only=True)


def _initial_state(trace: Trace, rank: int) -> Record:
    state: Record = trace.select("start", rank=rank)[0]["state"]
    return state


def _paths(changes: Sequence[Change]) -> str:
    shown = ", ".join(change.path for change in changes[:_MAX_NAMES])
    if len(changes) > _MAX_NAMES:
        return f"{shown} and {len(changes) - _MAX_NAMES} more"
    return shown


def _batches_differ(baseline: Trace, other: Trace, difference: Difference) -> bool:
    """Whether some position of a loader gave different batches in two runs, up to `difference`."""
    expected = _batch_hashes(baseline, difference.record)
    actual = _batch_hashes(other, difference.record)
    return any(expected[place] != actual[place] for place in expected.keys() & actual.keys())


def _batch_hashes(trace: Trace, last: Record) -> dict[str, str]:
    hashes: dict[str, str] = {}
    for record in trace.select("step", rank=last["rank"]):
        if record["step"] <= last["step"]:
            hashes |= record["batches"]
    return hashes
