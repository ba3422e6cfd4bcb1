"""Works out where each attempt's time went.

The run's *wall time* counts from 0 at the start of its first process. It is cut into spans that
follow one another with no gap, so the parts always add up to the whole. The spans of an attempt
come in a fixed order, and any of them may be missing:

    waiting, starting, training, redone, hung, saving

Saves that held training are then taken out of the spans that they fall in. Events have their times
on the steady clock of `clock.py`, and an attempt's `origin` converts those to wall time.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from reprieve.checkpoint.event_details import integer_in, number_in, text_in
from reprieve.checkpoint.history import AttemptOutcome, AttemptRecord
from reprieve.diagnostics.report import assumptions
from reprieve.diagnostics.report.assumptions import PARTS, Assumption
from reprieve.diagnostics.report.clock import SteadyAttempt
from reprieve.event import Event

# An attempt with one of these outcomes has lost no step.
HEALTHY = (AttemptOutcome.FINISHED, AttemptOutcome.PREEMPTED, AttemptOutcome.RUNNING)
# A process that claims to be older than this has a bad `age`.
_LONGEST_START_S = 30 * 86400.0
# A shorter span than this is a rounding error.
_SHORTEST_SPAN_S = 1e-5


@attrs.frozen(kw_only=True)
class Span:
    """An interval of the wall time. A span of steps includes the saves that held those steps."""

    part: str
    begin: float
    end: float


class StepTime(NamedTuple):
    """The time at which an attempt had reached a step."""

    time: float
    step: int


@attrs.frozen(kw_only=True)
class AttemptBreakdown:
    """The figures of one attempt. The names of the fields are keys of `reprieve report --json`."""

    number: int
    time: float | None  # When the attempt took the folder, in seconds since the epoch.
    host: str | None
    job_id: str | None
    world_size: int | None
    outcome: AttemptOutcome
    reason: str | None
    first_step: int | None
    last_step: int
    steps_lost: int
    seconds: Mapping[str, float]  # By part. `waiting` is the wait before this attempt.
    spans: Sequence[Span]
    progress: Sequence[StepTime]  # In wall time.
    # The fields from here on are left out of the JSON.
    record: AttemptRecord
    assumptions: Collection[Assumption]
    origin: float  # Subtract this from the time of one of the record's events to get wall time.


@attrs.frozen(kw_only=True)
class _Phases:
    """When each part of an attempt ended, from `starting` on, by the steady clock."""

    ends: Mapping[str, float]
    ended: float  # When the last of the parts ended.
    progress: Sequence[StepTime] = ()
    is_interpolated: bool = False  # Whether the end of `training` had to be interpolated.


def break_down(attempts: Sequence[SteadyAttempt]) -> list[AttemptBreakdown]:
    """Return the figures of each attempt."""
    records = [attempt.record for attempt in attempts]
    takeovers = [*(record.events[0].time for record in records[1:]), math.inf]
    breakdowns: list[AttemptBreakdown] = []
    wall, previous_end = 0.0, -math.inf
    for attempt, takeover, kept in zip(attempts, takeovers, _last_kept_steps(records), strict=True):
        record = attempt.record
        # The age may be that of a launcher, which is older than the attempts that it restarts.
        began = max(record.events[0].time - (_process_age(record) or 0.0), previous_end)
        # Nobody waits for a run that has finished, and the wait before the first is not known.
        has_waited = bool(breakdowns) and breakdowns[-1].outcome is not AttemptOutcome.FINISHED
        origin = (previous_end if has_waited else began) - wall
        phases = _phases(attempt, takeover, kept)
        spans = []
        for part, end in {"waiting": began, **phases.ends}.items():
            if end - origin > wall + _SHORTEST_SPAN_S:
                spans.append(Span(part=part, begin=wall, end=end - origin))
                wall = end - origin
        breakdowns.append(_breakdown(attempt, phases, kept, spans, origin))
        previous_end = phases.ended
    return breakdowns


def _reported_outcome(record: AttemptRecord) -> AttemptOutcome:
    """Return the attempt's outcome, with `failed` counted as a crash or as a hang."""
    if record.outcome is not AttemptOutcome.FAILED:
        return record.outcome
    has_hung = record.failure is not None and record.failure.kind == "hang"
    return AttemptOutcome.HUNG if has_hung else AttemptOutcome.CRASHED


def _process_age(record: AttemptRecord) -> float | None:
    """Return how long the process had been running when the attempt wrote its first event."""
    age = number_in(record.events[0], "age")
    return None if age is None or age > _LONGEST_START_S else age


def _last_kept_steps(records: Sequence[AttemptRecord]) -> list[int]:
    """Return, for each attempt, the last of its steps that does not have to be taken again."""
    kept_steps = []
    earliest_resume: int | None = None  # The lowest step from which a later attempt has started.
    for record in reversed(records):
        start = record.start
        if earliest_resume is not None:
            kept = earliest_resume
        elif record.outcome in HEALTHY:
            kept = record.last_step
        else:
            kept = max([start.step if start else 0, *(save.step for save in record.saves)])
        kept_steps.append(min(kept, record.last_step))
        if start and (earliest_resume is None or start.step < earliest_resume):
            earliest_resume = start.step
    return kept_steps[::-1]


def _ranks_ended_at(attempt: SteadyAttempt, takeover: float) -> float:
    """Return when the attempt's ranks ended. The next attempt took the folder at `takeover`."""
    if ending := attempt.record.first("end", "crash", "hang"):
        return ending.time
    if attempt.heartbeat_at is not None:
        return min(takeover, attempt.heartbeat_at)
    return attempt.record.events[-1].time


def _phases(attempt: SteadyAttempt, takeover: float, kept: int) -> _Phases:
    """Return when each part ended, given that the steps after `kept` are lost."""
    record = attempt.record
    ranks_ended = _ranks_ended_at(attempt, takeover)
    # A launcher may commit a snapshot after the ranks have ended.
    late_saves = [save for save in record.saves if save.time > ranks_ended]
    late_saving = sum(number_in(save, "seconds") or 0 for save in late_saves)
    ended = max(ranks_ended, min(ranks_ended + late_saving, record.events[-1].time))

    has_hung = _reported_outcome(record) is AttemptOutcome.HUNG
    progress_ended = ranks_ended
    if has_hung and record.failure:
        progress_ended -= number_in(record.failure, "limit") or 0.0

    start = record.start
    if start is None:
        ends = {"starting": progress_ended, "hung": ended} if has_hung else {"starting": ended}
        return _Phases(ends=ends, ended=ended)

    steps_began = min(start.time, ranks_ended)
    steps_ended = max(steps_began, progress_ended)
    # The time of a saved step is known exactly, and the times of the other steps are not.
    saved_at = {
        save.step: min(max(_hold_interval(save)[1], steps_began), steps_ended)
        for save in record.guard_saves
    }
    progress = [
        StepTime(steps_began, start.step),
        *sorted(StepTime(time, step) for step, time in saved_at.items()),
        StepTime(steps_ended, record.last_step),
    ]
    is_interpolated = False
    if record.outcome in HEALTHY and kept >= record.last_step:
        training_ended = steps_ended
    elif kept <= start.step:
        training_ended = steps_began
    elif kept in saved_at:
        training_ended = saved_at[kept]
    else:
        training_ended, is_interpolated = _interpolate_time(kept, progress), True
    ends = {
        "starting": steps_began,
        "training": training_ended,
        "redone": steps_ended,
        "hung": ranks_ended,
        "saving": ended,
    }
    return _Phases(ends=ends, ended=ended, progress=progress, is_interpolated=is_interpolated)


def _hold_interval(save: Event) -> tuple[float, float]:
    """Return from when to when a save held training. A background save holds only at its start."""
    seconds = number_in(save, "seconds") or 0.0
    held = number_in(save, "held")
    began = save.time - seconds
    return began, began + (seconds if held is None else min(held, seconds))


def _interpolate_time(step: int, progress: Sequence[StepTime]) -> float:
    """Return when `step` was reached, if the steps between two known times took equally long."""
    for before, after in itertools.pairwise(progress):
        if before.step < step <= after.step:
            elapsed = after.time - before.time
            return before.time + elapsed * (step - before.step) / (after.step - before.step)
    return progress[0].time if step <= progress[0].step else progress[-1].time


def _seconds_by_part(
    record: AttemptRecord, spans: Sequence[Span], origin: float
) -> dict[str, float]:
    """Add the spans up. The time for which saves held the steps of a span counts as saving."""
    seconds = dict.fromkeys(PARTS, 0.0)
    holds = [_hold_interval(save) for save in record.saves]
    for span in spans:
        length, held = span.end - span.begin, 0.0
        if span.part in ("training", "redone"):
            interval = (span.begin + origin, span.end + origin)
            held = min(length, sum(_overlap(interval, hold) for hold in holds))
        seconds[span.part] += length - held
        seconds["saving"] += held
    return seconds


def _overlap(first: tuple[float, float], second: tuple[float, float]) -> float:
    return max(0.0, min(first[1], second[1]) - max(first[0], second[0]))


def _assumptions_made(attempt: SteadyAttempt, phases: _Phases) -> Iterator[Assumption]:
    record = attempt.record
    outcome = _reported_outcome(record)
    if _process_age(record) is None:
        yield assumptions.NO_PROCESS_AGE
    if outcome is AttemptOutcome.KILLED and record.heartbeat:
        yield assumptions.ENDED_AT_HEARTBEAT
    if outcome is AttemptOutcome.KILLED and not record.heartbeat:
        yield assumptions.ENDED_AT_LAST_EVENT
    if phases.is_interpolated:
        yield assumptions.EVEN_STEPS
    if outcome is AttemptOutcome.HUNG:
        yield assumptions.HUNG_FOR_LIMIT
    if any("held" not in save.details for save in record.saves):
        yield assumptions.HELD_THROUGHOUT
    if attempt.has_bad_time:
        yield assumptions.BAD_TIME


def _breakdown(
    attempt: SteadyAttempt, phases: _Phases, kept: int, spans: Sequence[Span], origin: float
) -> AttemptBreakdown:
    record = attempt.record
    first_event, start = record.events[0], record.start
    cause_of_end = record.failure or record.end or record.first("notice")
    return AttemptBreakdown(
        number=record.number,
        time=attempt.written_start,
        host=text_in(first_event, "host"),
        job_id=text_in(first_event, "job_id"),
        world_size=integer_in(first_event, "world_size"),
        outcome=_reported_outcome(record),
        reason=text_in(cause_of_end, "reason") if cause_of_end else None,
        first_step=start.step if start else None,
        last_step=record.last_step,
        steps_lost=record.last_step - max(kept, start.step) if start else 0,
        seconds=_seconds_by_part(record, spans, origin),
        spans=spans,
        progress=[StepTime(time - origin, step) for time, step in phases.progress],
        record=record,
        assumptions=list(_assumptions_made(attempt, phases)),
        origin=origin,
    )
