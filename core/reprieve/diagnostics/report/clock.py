"""Puts a run's events on a steady clock, which never goes back.

The times in a journal come from the clocks of many machines, and a line may be damaged. Clamping
them so that they never decrease would not do. One time far in the future would then swallow the
rest of the run, and so would a clock that was set back. So the steady clock adds up the intervals
between neighbouring events, and counts no time for an interval that it cannot believe.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from reprieve.checkpoint.event_details import as_number
from reprieve.checkpoint.history import AttemptRecord, is_plausible_time
from reprieve.event import Event

# Threads and nodes write their events a little out of order, by up to this much.
_JITTER_S = 2.0


@attrs.frozen(kw_only=True)
class SteadyAttempt:
    """An attempt whose events have their times on the steady clock, and usable steps."""

    record: AttemptRecord
    has_bad_time: bool  # Whether the written time of some event was not believed.
    written_start: float | None  # The first event's time as it was written, if that is believed.
    heartbeat_at: float | None  # The last heartbeat, on the steady clock, if it can be placed.


class _Reading(NamedTuple):
    """The time of one event on the steady clock, and whether its written time is believed."""

    steady: float
    is_believed: bool


def repair(attempts: Sequence[AttemptRecord]) -> list[SteadyAttempt]:
    """Return the attempts with their events on one steady clock."""
    readings = _readings([event.time for attempt in attempts for event in attempt.events])
    return [
        _repair_attempt(attempt, list(itertools.islice(readings, len(attempt.events))))
        for attempt in attempts
    ]


def _repair_attempt(attempt: AttemptRecord, readings: Sequence[_Reading]) -> SteadyAttempt:
    events = [
        Event(
            kind=event.kind,
            time=reading.steady,
            attempt=event.attempt,
            step=int(as_number(event.step) or 0),
            details=event.details,
        )
        for event, reading in zip(attempt.events, readings, strict=True)
    ]
    heartbeat_at = None
    if attempt.heartbeat and readings[-1].is_believed:
        after_last_event = max(0.0, attempt.heartbeat.time - attempt.events[-1].time)
        heartbeat_at = readings[-1].steady + after_last_event
    return SteadyAttempt(
        record=attrs.evolve(attempt, events=events),
        has_bad_time=not all(reading.is_believed for reading in readings),
        written_start=attempt.events[0].time if readings[0].is_believed else None,
        heartbeat_at=heartbeat_at,
    )


def _readings(times: Sequence[float]) -> Iterator[_Reading]:
    """Yield a reading for each written time. The steady clock starts at the first plausible one."""
    plausible = [time for time in times if is_plausible_time(time)]
    upcoming = iter(plausible[1:])
    previous = steady = plausible[0] if plausible else 0.0
    for time in times:
        if not is_plausible_time(time) or _is_outlier(previous, time, next(upcoming, None)):
            yield _Reading(steady, is_believed=False)
        elif time < previous - _JITTER_S:
            # The clock was set back. Later intervals are measured from its new setting.
            previous = time
            yield _Reading(steady, is_believed=False)
        else:
            steady += max(0.0, time - previous)
            previous = max(previous, time)
            yield _Reading(steady, is_believed=True)


def _is_outlier(previous: float, time: float, following: float | None) -> bool:
    """Return whether `time` is far ahead of, or far behind, two neighbours that are in order."""
    if following is None or following < previous:
        return False
    return not previous - _JITTER_S <= time <= following + _JITTER_S
