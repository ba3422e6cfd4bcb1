"""The figures of a whole run, which is all that a report says except for its advice.

The names of the fields here are keys of `reprieve report --json`, which `docs/reference/cli.md`
describes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import attrs

from reprieve.checkpoint.event_details import as_lines, as_number, integer_in, number_in, text_in
from reprieve.checkpoint.history import AttemptOutcome, History
from reprieve.diagnostics.report import assumptions, clock
from reprieve.diagnostics.report.assumptions import PARTS
from reprieve.diagnostics.report.time_breakdown import HEALTHY, AttemptBreakdown, break_down
from reprieve.event import Event

# The kind of failure that each outcome stands for, where no launcher has recorded the failure.
_FAILURE_KINDS = {
    AttemptOutcome.CRASHED: "crash",
    AttemptOutcome.KILLED: "kill",
    AttemptOutcome.CUT_SHORT: "cut short",
}


@attrs.frozen(kw_only=True)
class Moment:
    """Something that happened at one point of the run."""

    attempt: int
    step: int
    at: float  # In seconds of the run's wall time.
    reason: str | None


@attrs.frozen(kw_only=True)
class ReceivedNotice(Moment):
    cause: str | None
    grace: float | None
    result: str  # One of `saved`, `missed` and `pending`.
    saved_after: float | None  # The seconds from the notice until the state was safe.
    margin: float | None  # The seconds of the grace that were left by then.


@attrs.frozen(kw_only=True)
class Stack:
    """A traceback, and the ranks that share it."""

    ranks: Sequence[int]
    lines: Sequence[str]


@attrs.frozen(kw_only=True)
class Failure(Moment):
    kind: str  # One of `crash`, `hang`, `kill` and `cut short`.
    stacks: Sequence[Stack]
    log: str | None = None


@attrs.frozen(kw_only=True)
class Save(Moment):
    seconds: float | None
    held: float | None
    bytes: int | None
    written: int | None


@attrs.frozen(kw_only=True)
class Estimate:
    """An assumption, with the attempts for which it was made and the parts that it affects."""

    why: str
    attempts: Sequence[int]
    parts: Sequence[str]


@attrs.frozen(kw_only=True)
class RunSummary:
    state: AttemptOutcome
    step: int  # The last step that is not lost.
    wall: float
    seconds: Mapping[str, float]  # By part.
    goodput: float | None
    goodput_while_running: float | None
    estimates: Sequence[Estimate]
    attempts: Sequence[AttemptBreakdown]
    notices: Sequence[ReceivedNotice]
    failures: Sequence[Failure]
    saves: Sequence[Save]

    @property
    def events(self) -> list[Event]:
        return [event for attempt in self.attempts for event in attempt.record.events]

    @property
    def steps_lost(self) -> int:
        return sum(attempt.steps_lost for attempt in self.attempts)

    def of_kind(self, kind: str) -> list[Event]:
        return [event for attempt in self.attempts for event in attempt.record.of_kind(kind)]

    def is_estimate(self, part: str) -> bool:
        """Return whether the figure for a part of the time rests on an assumption."""
        return any(part in estimate.parts for estimate in self.estimates)

    def share(self, part: str) -> float:
        """Return the fraction of the wall time that a part took."""
        return self.seconds[part] / self.wall if self.wall else 0.0


def summarize(history: History) -> RunSummary:
    """Return the figures of a run. `history` must have at least one event."""
    attempts = break_down(clock.repair(history.attempts))
    seconds = {part: sum(attempt.seconds[part] for attempt in attempts) for part in PARTS}
    wall = sum(seconds.values())
    running = sum(spent for part, spent in seconds.items() if part != "waiting")
    started = [attempt for attempt in attempts if attempt.first_step is not None]
    return RunSummary(
        state=attempts[-1].outcome,
        step=started[-1].last_step - started[-1].steps_lost if started else 0,
        wall=wall,
        seconds=seconds,
        goodput=seconds["training"] / wall if wall else None,
        goodput_while_running=seconds["training"] / running if running else None,
        estimates=list(_estimates(attempts)),
        attempts=attempts,
        notices=[notice for attempt in attempts for notice in _notices(attempt)],
        failures=[failure for attempt in attempts for failure in _failures(attempt)],
        saves=[save for attempt in attempts for save in _saves(attempt)],
    )


def _estimates(attempts: Sequence[AttemptBreakdown]) -> Iterator[Estimate]:
    for assumption in assumptions.ALL:
        numbers = [attempt.number for attempt in attempts if assumption in attempt.assumptions]
        if numbers:
            yield Estimate(why=assumption.why, attempts=numbers, parts=assumption.parts)


def _notices(attempt: AttemptBreakdown) -> Iterator[ReceivedNotice]:
    requeue = attempt.record.first("requeue")
    cause_of_stop = text_in(requeue, "cause") if requeue else None
    for notice in attempt.record.of_kind("notice", "deadline"):
        grace = number_in(notice, "grace")
        saved_after = margin = None
        if safe := _event_that_made_safe(attempt, notice):
            result = "saved"
            saved_after = max(0.0, safe.time - notice.time)
            margin = None if grace is None else grace - saved_after
        elif attempt.outcome is AttemptOutcome.RUNNING:
            result = "pending"
        else:
            result = "missed"
        yield ReceivedNotice(
            attempt=notice.attempt,
            step=notice.step,
            at=notice.time - attempt.origin,
            reason=text_in(notice, "reason"),
            cause="advance warning" if notice.kind == "deadline" else cause_of_stop,
            grace=grace,
            result=result,
            saved_after=saved_after,
            margin=margin,
        )


def _event_that_made_safe(attempt: AttemptBreakdown, notice: Event) -> Event | None:
    """Return the event at which the state was safe after a notice, or None if it never was."""
    record = attempt.record
    end, saves = record.end, record.guard_saves
    later_saves = [save for save in saves if save.time >= notice.time]
    if notice.kind == "deadline":
        # After a long notice, the run saves once and trains on.
        return later_saves[0] if later_saves else None
    if end and (attempt.outcome in HEALTHY or (saves and number_in(end, "steps_lost") == 0)):
        # A save that was already in the background may have come before the save for the stop. If
        # no step was taken since the last save, the stop needed no save at all.
        return later_saves[-1] if later_saves else end
    # The kill may have come after the commit, and before the `end` event.
    stop_reasons = {text_in(stop, "reason") for stop in record.of_kind("notice")}
    return next((save for save in later_saves if text_in(save, "reason") in stop_reasons), None)


def _failures(attempt: AttemptBreakdown) -> Iterator[Failure]:
    """Yield the failures that the launcher recorded, or else the one that the outcome implies."""
    record = attempt.record
    end = record.end
    ended_at = attempt.spans[-1].end if attempt.spans else record.events[-1].time - attempt.origin
    for event in record.of_kind("crash", "hang"):
        stacks = _stacks(event)
        is_first_crash = event is record.failure and event.kind == "crash"
        if is_first_crash and end and integer_in(end, "rank") == integer_in(event, "rank"):
            # The guard's traceback includes the chain of causes. The launcher has only the last
            # traceback in the rank's log.
            stacks = _stacks(end) or stacks
        yield Failure(
            kind=event.kind,
            attempt=event.attempt,
            step=event.step,
            at=min(ended_at, event.time - attempt.origin),
            reason=text_in(event, "reason"),
            stacks=stacks,
            log=text_in(event, "log"),
        )
    if record.failure is None and attempt.outcome in _FAILURE_KINDS:
        yield Failure(
            kind=_FAILURE_KINDS[attempt.outcome],
            attempt=attempt.number,
            step=attempt.last_step,
            at=ended_at,
            reason=text_in(end, "reason") if end else "it was killed before it could record why",
            stacks=_stacks(end) if end else [],
        )


def _stacks(event: Event) -> list[Stack]:
    """Return the one traceback of an `end` or a `crash`, or the stacks of all ranks in a `hang`."""
    if lines := as_lines(event.details.get("traceback")):
        rank = integer_in(event, "rank")
        return [Stack(ranks=[] if rank is None else [rank], lines=lines)]
    pairs = event.details.get("stacks")
    if not isinstance(pairs, list):
        return []
    stacks = []
    for pair in pairs:
        match pair:
            case [list(ranks), frames]:
                ranks = [int(rank) for rank in ranks if as_number(rank) is not None]
                stacks.append(Stack(ranks=ranks, lines=as_lines(frames)))
    return stacks


def _saves(attempt: AttemptBreakdown) -> Iterator[Save]:
    for save in attempt.record.saves:
        yield Save(
            attempt=save.attempt,
            step=save.step,
            at=save.time - attempt.origin,
            reason=text_in(save, "reason"),
            seconds=number_in(save, "seconds"),
            held=number_in(save, "held"),
            bytes=integer_in(save, "bytes"),
            written=integer_in(save, "written"),
        )
