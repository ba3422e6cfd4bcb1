"""How long this run's steps and saves take, and how often it fails, over all its attempts."""

from __future__ import annotations

import math
import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence

import attrs

from reprieve.checkpoint.journal import Event

# Attempts and saves further back are forgotten, so that one bad day does not count for ever.
_REMEMBERED = 5
# Until a save has been timed: a busy shared filesystem, and optimizer state that is still to come.
_GUESSED_BYTES_PER_S, _GUESSED_GROWTH = 200e6, 3
# Agreement, the requeue, Python's exit, and the second between two looks at the clock.
_SLACK_S = 6.0
_SUSPENDED_S = 3.0
_PHASES = ("startup", "step", "save", "evaluation")
# A run is taken to have failed once in the hour before it began.
_PRIOR_S = 3600.0
_FIRST_SAVE_S, _LEAST_INTERVAL_S, _LEAST_INTERVAL_IN_SAVES = 60.0, 10.0, 10


def best_interval(cost: float, between_failures: float) -> float:
    """Young's: from one save to the next, so that saving and redoing lose the least together."""
    return math.sqrt(2 * cost * between_failures)


def _numbers(events: Sequence[Event], detail: str) -> list[float]:
    values = (event.details.get(detail) for event in events)
    return [v for v in values if isinstance(v, (int, float)) and 0 <= v < math.inf]


@attrs.frozen(kw_only=True)
class History:
    """What the journal says of earlier attempts, in seconds."""

    longest_step: float = 0.0
    saves: Sequence[float] = ()
    holds: Sequence[float] = ()  # what periodic saves cost the training thread
    ran: float = 0.0
    failures: int = 0  # attempts that ended with no chance to save
    # For `reprieve run`: the longest time that it has seen in each phase, and the last hang's step.
    longest: Mapping[str, float] = attrs.field(factory=dict)
    hung_at: int = -1

    @classmethod
    def of(cls, events: Sequence[Event]) -> History:
        attempts: dict[int, list[Event]] = {}
        for event in events:
            attempts.setdefault(event.attempt, []).append(event)
        # One that did not get as far as training says nothing about training.
        started = [own for own in attempts.values() if any(e.kind == "start" for e in own)]
        recent = [event for own in started[-_REMEMBERED:] for event in own]
        saves = [event for event in events if event.kind == "save"]
        clean = ("finished", "preempted")
        limits = [event for event in events if event.kind == "limits"][-1:]
        return cls(
            longest={
                name: max(found) for name in _PHASES if (found := _numbers(limits, f"{name}_s"))
            },
            hung_at=max((event.step for event in events if event.kind == "hang"), default=-1),
            longest_step=max(_numbers(recent, "longest_step"), default=0.0),
            saves=_numbers(saves, "seconds")[-_REMEMBERED:],
            holds=_numbers(saves, "held")[-_REMEMBERED:],
            ran=sum(max(0.0, own[-1].time - own[0].time) for own in started),
            failures=sum(all(e.details.get("outcome") not in clean for e in o) for o in started),
        )


class Pace:
    """A step here is the time between two safe points, so an evaluation counts as one."""

    def __init__(self, history: History, clock: Callable[[], float] = time.monotonic) -> None:
        self._history, self._clock = history, clock
        self._saves, self._holds = list(history.saves), list(history.holds)
        self.own_longest_step = 0.0  # in this attempt
        self.bytes = 0  # of a checkpoint, as seen at start-up
        self.suspended = 0.0  # for how long, in all
        self._lock = threading.Lock()
        self._point = 0
        self._began = self._since = self._looked = clock()
        self._cpu = time.process_time()

    def look(self, point: int) -> None:
        """Sample the count of safe points, so that a quiet step never reads the clock.

        The count is 0 until the first step is over: that one compiles and warms up.
        """
        with self._lock:
            now, cpu = self._clock(), time.process_time()
            away = now - self._looked
            if away > _SUSPENDED_S and cpu - self._cpu < away / 10:
                self._since += away
                self.suspended += away
            if point > self._point:
                if self._point and self._looked > self._since:
                    self.own_longest_step = max(self.own_longest_step, round(now - self._since, 1))
                self._point, self._since = point, now
            self._looked, self._cpu = now, cpu

    def restart_step(self) -> None:
        """The time since the last safe point went into a save."""
        self._since = self._clock()

    def saved(self, seconds: float, held: float | None) -> None:
        self._saves = [*self._saves, seconds][-_REMEMBERED:]
        if held is not None:
            self._holds = [*self._holds, held][-_REMEMBERED:]

    @property
    def step(self) -> float:
        return max(self.own_longest_step, self._history.longest_step)

    @property
    def has_timed_a_save(self) -> bool:
        return bool(self._saves)

    @property
    def save(self) -> float:
        return max(self._saves, default=self.bytes * _GUESSED_GROWTH / _GUESSED_BYTES_PER_S)

    @property
    def margin(self) -> float:
        """How long before a kill to ask for a stop. A periodic save may be in flight then."""
        return 1.5 * self.step + 2 * self.save + _SLACK_S

    @property
    def _ran(self) -> float:
        return self._history.ran + self._clock() - self._began

    def between_snapshots(self, cost: float, share: float) -> float:
        """They keep within their share, until failures make more of them the smaller loss."""
        failures = self._history.failures
        best = best_interval(cost, self._ran / failures) if failures else math.inf
        return min(cost / share, max(best, cost * _LEAST_INTERVAL_IN_SAVES))

    @property
    def interval(self) -> float:
        """Between periodic saves: the one that loses least, by Young's and Daly's formula."""
        if not self._holds:
            return _FIRST_SAVE_S
        between_failures = (self._ran + _PRIOR_S) / (self._history.failures + 1)
        cost = statistics.median(self._holds)
        best = best_interval(cost, between_failures) - cost
        # A background save also takes cores and bandwidth, which `cost` does not see.
        least = _LEAST_INTERVAL_IN_SAVES * statistics.median(self._saves or [0])
        return max(best, least, _LEAST_INTERVAL_S)
