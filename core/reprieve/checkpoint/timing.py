"""How long a run's steps and saves take, and how often it fails, over all its attempts.

These decide how early to stop before a time limit, and how often to save. All times are in seconds.
"""

from __future__ import annotations

import math
import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence

import attrs

from reprieve.checkpoint.history import History
from reprieve.event import Event

# Older attempts and saves than this many are forgotten, so that one bad day does not count for
# ever.
_REMEMBERED = 5
# Until a save has been timed, its time is guessed for a busy shared filesystem, and for a state
# that grows when the optimizer takes its first step.
_GUESSED_BYTES_PER_S = 200e6
_GUESSED_GROWTH = 3
# This covers the agreement, the requeue, Python's exit, and the second between two polls.
_SLACK_S = 6.0
# A longer gap between two samples, in which the process used little CPU time, was a suspension.
_SUSPENDED_S = 3.0
_PHASES = ("startup", "step", "save", "evaluation")
# The rate of failures starts from the assumption of one failure in this time.
_PRIOR_S = 3600.0
_FIRST_SAVE_S = 60.0
_LEAST_INTERVAL_S = 10.0
_LEAST_INTERVAL_IN_SAVES = 10


def best_interval(cost: float, between_failures: float) -> float:
    """Young's formula for the interval at which saving and redoing lose the least time together."""
    return math.sqrt(2 * cost * between_failures)


def _numbers(events: Sequence[Event], detail: str) -> list[float]:
    values = (event.details.get(detail) for event in events)
    return [v for v in values if isinstance(v, (int, float)) and 0 <= v < math.inf]


@attrs.frozen(kw_only=True)
class PastTimings:
    """The timings of earlier attempts."""

    longest_step: float = 0.0
    saves: Sequence[float] = ()
    holds: Sequence[float] = ()  # How long each periodic save held the training thread.
    ran: float = 0.0
    failures: int = 0  # The attempts that ended with no chance to save.
    # These two are for `reprieve run`: the longest time that it has seen in each phase, and the
    # step of the last hang.
    longest: Mapping[str, float] = attrs.field(factory=dict)
    hung_at: int = -1

    @classmethod
    def of(cls, history: History) -> PastTimings:
        # An attempt that did not get as far as training says nothing about training.
        started = [own for own in history.by_attempt() if any(e.kind == "start" for e in own)]
        recent = [event for own in started[-_REMEMBERED:] for event in own]
        saves, limits = history.of_kind("save"), history.of_kind("limits")[-1:]
        clean = ("finished", "preempted")
        return cls(
            longest={
                name: max(found) for name in _PHASES if (found := _numbers(limits, f"{name}_s"))
            },
            hung_at=max((event.step for event in history.of_kind("hang")), default=-1),
            longest_step=max(_numbers(recent, "longest_step"), default=0.0),
            saves=_numbers(saves, "seconds")[-_REMEMBERED:],
            holds=_numbers(saves, "held")[-_REMEMBERED:],
            ran=sum(max(0.0, own[-1].time - own[0].time) for own in started),
            failures=sum(all(e.details.get("outcome") not in clean for e in o) for o in started),
        )


class Timings:
    """Measures this attempt. A step is the time between two safe points, even if it evaluates."""

    def __init__(self, past: PastTimings, clock: Callable[[], float] | None = None) -> None:
        self.past, self._clock = past, clock or time.monotonic
        self._saves, self._holds = list(past.saves), list(past.holds)
        self.own_longest_step = 0.0  # Of this attempt alone.
        self.checkpoint_bytes = 0  # As estimated at start-up.
        self.suspended = 0.0  # For how long the process has been suspended, in all.
        self._lock = threading.Lock()
        self._point = 0
        self._began = self._step_began = self._sampled = self._clock()
        self._cpu = time.process_time()

    def sample(self, point: int) -> None:
        """Note the count of safe points. A timer does this, so that a step never reads the clock.

        The count is 0 until the first step is over, since that step compiles and warms up.
        """
        with self._lock:
            now, cpu = self._clock(), time.process_time()
            gap = now - self._sampled
            if gap > _SUSPENDED_S and cpu - self._cpu < gap / 10:
                self._step_began += gap
                self.suspended += gap
            if point > self._point:
                if self._point and self._sampled > self._step_began:
                    seconds = round(now - self._step_began, 1)
                    self.own_longest_step = max(self.own_longest_step, seconds)
                self._point, self._step_began = point, now
            self._sampled, self._cpu = now, cpu

    def restart_step(self) -> None:
        """Do not count the time since the last safe point, which a save or a plugin has taken."""
        self._step_began = self._clock()

    def note_save(self, seconds: float, held: float | None) -> None:
        self._saves = [*self._saves, seconds][-_REMEMBERED:]
        if held is not None:
            self._holds = [*self._holds, held][-_REMEMBERED:]

    @property
    def step_s(self) -> float:
        return max(self.own_longest_step, self.past.longest_step)

    @property
    def has_timed_a_save(self) -> bool:
        return bool(self._saves)

    @property
    def save_s(self) -> float:
        guess = self.checkpoint_bytes * _GUESSED_GROWTH / _GUESSED_BYTES_PER_S
        return max(self._saves, default=guess)

    @property
    def margin_s(self) -> float:
        """How long before a kill to ask for a stop. It allows for a background save to finish."""
        return 1.5 * self.step_s + 2 * self.save_s + _SLACK_S

    @property
    def _ran(self) -> float:
        return self.past.ran + self._clock() - self._began

    def snapshot_interval(self, cost: float, share: float) -> float:
        """Keep snapshots within their share of the time, unless failures make more worthwhile."""
        failures = self.past.failures
        best = best_interval(cost, self._ran / failures) if failures else math.inf
        return min(cost / share, max(best, cost * _LEAST_INTERVAL_IN_SAVES))

    @property
    def save_interval(self) -> float:
        """The interval for `save_every="auto"`, by the formula of Young and Daly."""
        if not self._holds:
            return _FIRST_SAVE_S
        between_failures = (self._ran + _PRIOR_S) / (self.past.failures + 1)
        cost = statistics.median(self._holds)
        best = best_interval(cost, between_failures) - cost
        # A background save also takes cores and bandwidth, which `cost` does not include.
        least = _LEAST_INTERVAL_IN_SAVES * statistics.median(self._saves or [0])
        return max(best, least, _LEAST_INTERVAL_S)
