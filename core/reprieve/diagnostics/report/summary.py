"""The figures of a whole run, which is all that a report says except for its advice.

The names of the fields here are keys of `reprieve report --json`, which `docs/reference/cli.md`
describes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import attrs

from reprieve.checkpoint.event_details import as_lines, as_number, integer_in, number_in, text_in
from reprieve.checkpoint.history import AttemptOutcome, History
from reprieve.diagnostics.report import assumptions, clock, curves, landmarks, setbacks
from reprieve.diagnostics.report.assumptions import PARTS
from reprieve.diagnostics.report.curves import Curve
from reprieve.diagnostics.report.landmarks import Best, Divergence, Fork, Moment, Pin, Rewind
from reprieve.diagnostics.report.outcomes import HEALTHY, Outcome, ReportOutcome
from reprieve.diagnostics.report.setbacks import Setback
from reprieve.diagnostics.report.stored import Stored
from reprieve.diagnostics.report.time_breakdown import AttemptBreakdown, break_down
from reprieve.diagnostics.report.wording import shown
from reprieve.event import Event

# The kind of failure that each outcome stands for, where no launcher has recorded the failure.
_FAILURE_KINDS: Mapping[Outcome, str] = {
    AttemptOutcome.CRASHED: "crash",
    AttemptOutcome.KILLED: "kill",
    AttemptOutcome.CUT_SHORT: "cut short",
}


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
    state: Outcome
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
    metrics: Sequence[Curve]
    best: Sequence[Best]
    pins: Sequence[Pin]
    rewinds: Sequence[Rewind]
    fork: Fork | None
    divergences: Sequence[Divergence]
    diverged_step: int | None  # The parameters have not been finite since this step.
    last_finite_step: int | None
    # This field is left out of the JSON.
    folder_problem: str | None  # Why the checkpoints and marks could not be read.

    @property
    def working_attempts(self) -> list[AttemptBreakdown]:
        return _working(self.attempts)

    @property
    def events(self) -> list[Event]:
        return [event for attempt in self.attempts for event in attempt.record.events]

    @property
    def steps_lost(self) -> int:
        return sum(attempt.steps_lost for attempt in self.attempts)

    @property
    def steps_abandoned(self) -> int:
        return sum(attempt.steps_abandoned for attempt in self.attempts)

    def of_kind(self, kind: str) -> list[Event]:
        return [event for attempt in self.attempts for event in attempt.record.of_kind(kind)]

    def is_estimate(self, part: str) -> bool:
        """Return whether the figure for a part of the time rests on an assumption."""
        return any(part in estimate.parts for estimate in self.estimates)

    def share(self, part: str) -> float:
        """Return the fraction of the wall time that a part took."""
        return self.seconds[part] / self.wall if self.wall else 0.0


def summarize(history: History, stored: Stored) -> RunSummary:
    """Return the figures of a run. A fork may have no attempt yet."""
    events = [*history.events, *stored.missing_from(history.events)]
    steady = clock.repair(history.attempts)
    records = [attempt.record for attempt in steady]
    following = setbacks.find(events, records)
    attempts = break_down(steady, following)
    rewinds, fork = list(landmarks.rewinds(events, attempts)), landmarks.fork(events)
    seconds = {part: sum(attempt.seconds[part] for attempt in attempts) for part in PARTS}
    wall = sum(seconds.values())
    running = sum(spent for part, spent in seconds.items() if part != "waiting")
    return RunSummary(
        state=_state(attempts, following, is_fork=fork is not None),
        step=_step(attempts, rewinds, fork),
        wall=wall,
        seconds=seconds,
        goodput=seconds["training"] / wall if wall else None,
        goodput_while_running=seconds["training"] / running if running else None,
        estimates=list(_estimates(attempts)),
        attempts=attempts,
        notices=[notice for attempt in attempts for notice in _notices(attempt)],
        failures=[failure for attempt in attempts for failure in _failures(attempt)],
        saves=[save for attempt in attempts for save in _saves(attempt)],
        metrics=curves.collect(records, following, stored.checkpoints),
        best=list(landmarks.best(stored)),
        pins=list(landmarks.pins(stored)),
        rewinds=rewinds,
        fork=fork,
        divergences=list(landmarks.divergences(attempts)),
        diverged_step=landmarks.diverged_step(attempts, stored),
        last_finite_step=landmarks.last_finite_step(stored),
        folder_problem=stored.problem and shown(stored.problem),
    )


def _working(attempts: Sequence[AttemptBreakdown]) -> list[AttemptBreakdown]:
    """Leave out the attempts that only looked at the state."""
    return [attempt for attempt in attempts if attempt.outcome is not AttemptOutcome.LOOKED]


def _state(
    attempts: Sequence[AttemptBreakdown], following: Sequence[Sequence[Setback]], *, is_fork: bool
) -> Outcome:
    """Return the outcome of the last attempt that did more than look, unless a rewind followed."""
    for attempt, later in zip(reversed(attempts), reversed(following), strict=True):
        if any(each.rewind for each in later) and attempt.outcome is not AttemptOutcome.RUNNING:
            return ReportOutcome.REWOUND
        if attempt.outcome is not AttemptOutcome.LOOKED:
            return attempt.outcome
    if is_fork:
        return ReportOutcome.NOT_STARTED
    return AttemptOutcome.LOOKED if attempts else AttemptOutcome.UNKNOWN


def _step(
    attempts: Sequence[AttemptBreakdown], rewinds: Sequence[Rewind], fork: Fork | None
) -> int:
    for attempt in reversed(attempts):
        if attempt.first_step is not None:
            return attempt.kept_step
    return rewinds[-1].step if rewinds else fork.step if fork else 0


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
        # After a long notice, the run saves once and trains on. A rewind leaves nothing to save.
        unsaved = end if attempt.outcome is ReportOutcome.REWOUND else None
        return later_saves[0] if later_saves else unsaved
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
    reasons: dict[str, str | None] = {}  # Masking is slow, and most saves have the same reason.
    for save in attempt.record.saves:
        if (raw := repr(save.details.get("reason"))) not in reasons:
            reasons[raw] = text_in(save, "reason")
        yield Save(
            attempt=save.attempt,
            step=save.step,
            at=save.time - attempt.origin,
            reason=reasons[raw],
            seconds=number_in(save, "seconds"),
            held=number_in(save, "held"),
            bytes=integer_in(save, "bytes"),
            written=integer_in(save, "written"),
        )
