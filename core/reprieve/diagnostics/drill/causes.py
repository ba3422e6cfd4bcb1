"""The likeliest reason why a run differs from the undisturbed one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from reprieve.diagnostics.drill.traces import Change, Comparison, Difference, Record, Trace
from reprieve.event import Event

_NAMED = 3


@attrs.frozen
class Cause:
    """`name` is one of those in `docs/drill.md`."""

    name: str
    problem: str
    remedy: str


CYCLE = Cause(
    "cycle",
    "itertools.cycle repeats the batches that it has seen, and a resume has seen others",
    "use loader.cycle(steps=n) on the loader from run.loader",
)


def _names(changes: Sequence[Change]) -> str:
    more = f" and {len(changes) - _NAMED} more" if len(changes) > _NAMED else ""
    return ", ".join(change.path for change in changes[:_NAMED]) + more


def _other_data(base: Trace, other: Trace, difference: Difference) -> bool:
    one, two = (
        {
            place: digest
            for record in trace.at("step", rank=difference.record["rank"])
            for place, digest in record["batches"].items()
            if record["step"] <= difference.record["step"]
        }
        for trace in (base, other)
    )
    return any(one[place] != two[place] for place in one.keys() & two.keys())


def of_unrepeatable(base: Trace, again: Trace, difference: Difference, exact: Comparison) -> Cause:
    """`again` is a second undisturbed run. `exact` has no tolerance."""
    one, other = (trace.at("start", rank=difference.record["rank"])[0] for trace in (base, again))
    at_start = exact.changes(one["state"], other["state"], common=True)
    sizes = [change.size for change in difference.changes]
    if any(not change.path.startswith(".random/") for change in at_start):
        how, remedy = "they begin with other values", "seed torch before the model is made"
    elif _other_data(base, again, difference):
        how = "their batches differ"
        remedy = "seed whatever makes or splits the data, and sort any set or listing of files"
    elif all(size is not None and size < 1e-3 for size in sizes):
        how = "by as little as non-deterministic kernels would cause"
        remedy = "call torch.use_deterministic_algorithms(True), or give a --tolerance such as 1e-3"
    else:
        unseeded = ", ".join(change.path.removeprefix(".random/") for change in at_start)
        how = "from the same values and batches"
        remedy = f"seed the generators that are in use; these are not: {unseeded}"
        remedy = remedy if unseeded else "seed every generator, and use deterministic kernels"
    problem = f"two undisturbed runs differ too ({how}), so this says nothing of the resume"
    return Cause("unrepeatable", problem, remedy)


@attrs.frozen(kw_only=True)
class Inquiry:
    base: Trace
    other: Trace
    difference: Difference
    comparison: Comparison
    events: Sequence[Event]

    def cause(self) -> Cause:
        return next(self._suspects())

    def _first(self, place: str) -> Record | None:
        """In the attempt that differs."""
        own = {key: self.difference.record[key] for key in ("rank", "attempt")}
        return next(iter(self.other.at(place, **own)), None)

    def _lost(self, record: Record | None, part: str) -> list[Change]:
        twin = record and self.base.twin(record)
        if not record or not twin or part not in twin:
            return []
        return self.comparison.changes(twin[part], record[part], common=True)

    def _suspects(self) -> Iterator[Cause]:
        """Those that would also explain the others come first."""
        record = self.difference.record
        twin, roles = self.base.twin(record), record["roles"]
        yield from self._outside(record)
        if record.get("cycle"):
            yield CYCLE
        drew = any(each["batches"] for each in self.base.at("step", rank=record["rank"]))
        if not drew and (loaders := [name for name in roles if roles[name] in ("loader", "cycle")]):
            problem = f"`{loaders[0]}` does not go through run.loader, so a resume starts it anew"
            yield Cause("loader", problem, f"write `{loaders[0]} = run.loader({loaders[0]})`")
        for event in self.events:
            if event.kind == "finding" and event.details["check"] == "state":
                yield Cause("state", event.details["problem"], event.details["remedy"])
        for name, remedy in (
            ("range", "use run.epochs(n), or `while run.steps < n`"),
            ("enumerate", "use loader.enumerate()"),
        ):
            by = (name, "trange") if name == "range" else (name,)
            known = twin and "counters" in twin
            for change in self.comparison.counters(twin, record, *by) if twin and known else ():
                problem = (
                    f"the built-in {name} counts from the start again after a resume: {change}"
                )
                if name == "enumerate":  # it may serve only for logging
                    yield from self._around_the_loop()
                yield Cause(name, problem, remedy)
        yield from self._around_the_loop()
        yield from self._variables(roles)
        if _other_data(self.base, self.other, self.difference):
            problem = "the same place in the data gives another batch after a resume"
            remedy = (
                "have the dataset draw from the global generators, which are seeded for each "
                "batch, and keep no count, cache or generator of its own"
            )
            yield Cause("data", problem, remedy)
        for event in self.events:
            if event.kind == "inexact":
                yield Cause(
                    "inexact", event.details["reason"], "change that, or give a --tolerance"
                )
        problem = "nothing that the drill can see was lost in the resume"
        yield Cause("unknown", problem, "look for what changes in training and is not in state")

    def _outside(self, record: Record) -> Iterator[Cause]:
        roles = record["roles"]
        lost = dict.fromkeys(c.path.partition("/")[0] for c in self._lost(record, "outside"))
        # With one of the first kinds missing, the others differ as a result.
        order = ("optimizer", "scheduler", "scaler")
        found = sorted(lost.keys() & roles.keys(), key=lambda n: (roles[n] not in order, n))
        if found:
            named = " and ".join(f"the {roles[name]} `{name}`" for name in found[:_NAMED])
            verb, them = ("are", "them") if len(found) > 1 else ("is", "it")
            problem = f"{named} {verb} not in state, so a resume resets {them}"
            yield Cause("missing", problem, f"add {them} to the guard's state")
        for event in self.events:
            if event.kind == "finding" and event.details["check"] == "missing":
                yield Cause("missing", event.details["problem"], event.details["remedy"])

    def _around_the_loop(self) -> Iterator[Cause]:
        """From the step that was saved to the next batch, a resume takes another way."""
        start, draw = self._first("start"), self._first("draw")
        saved = draw and self.base.get(draw["rank"], "step", draw["step"])
        twin = draw and self.base.twin(draw)
        if not (start and draw and saved and twin) or start["epoch"] != saved["epoch"]:
            return
        # A generator that has no seed differs between any two runs.
        first = (
            each.at("start", rank=draw["rank"])[0]["state"] for each in (self.base, self.other)
        )
        unseeded = {change.path for change in self.comparison.changes(*first)}
        changes = self.comparison.changes(saved["state"] | twin["state"], draw["state"])
        changes = [change for change in changes if change.path not in unseeded]
        if skipped := [change for change in changes if change.path in twin["state"]]:
            problem = f"a resume skips the code after run.step(), which changes {_names(skipped)}"
            yield Cause("after-step", problem, "make run.step() the last statement of the step")
        if changes:
            problem = f"the code before the batch loop ran twice, and changes {_names(changes)}"
            yield Cause("epoch-start", problem, "put it under `if not run.mid_epoch:`")

    def _variables(self, roles: dict[str, str]) -> Iterator[Cause]:
        # After a step, the loss and its like differ as a result. Counts seldom do.
        late = self._lost(self._first("step"), "values")
        late = [c for c in late if type(c.found) is int or roles.get(c.path) == "generator"]
        lost = self._lost(self._first("draw"), "values") or late
        for change in lost:
            if roles.get(change.path) == "generator":
                problem = f"the generator `{change.path}` is not in state, so a resume resets it"
                remedy = "add it to the guard's state; in a dataset, use the global generators"
                yield Cause("missing", problem, remedy)
        if lost:
            problem = f"a resume resets {_names(lost)}, which no checkpoint holds"
            yield Cause("variable", problem, "keep what training depends on in a dict in state")
