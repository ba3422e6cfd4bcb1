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

from reprieve.checkpoint.event_details import number_in
from reprieve.checkpoint.history import History
from reprieve.event import Event

# Only this many of the latest attempts and saves count, so that one bad day is soon forgotten.
_REMEMBERED = 5
# Until a save has been timed, its time is guessed for a busy shared filesystem, and for a state
# that grows when the optimizer takes its first step.
_GUESSED_BYTES_PER_S = 200e6
_GUESSED_GROWTH = 3
# This covers the agreement, the requeue, Python's exit, and the second between two polls.
_SLACK_S = 6.0
# A longer gap between two samples counts as a suspension, if the process used little CPU time.
_SUSPENDED_S = 3.0
# `reprieve run` has a time limit for each of these phases.
_PHASES = ("startup", "step", "save", "evaluation")
# The estimated rate of failures starts from the assumption of one failure in this time.
_PRIOR_S = 3600.0
# This is the interval of `save_every="auto"` until the hold of a periodic save has been timed.
_FIRST_SAVE_S = 60.0
_LEAST_INTERVAL_S = 10.0
# An interval is at least this many times as long as the save or snapshot itself.
_LEAST_INTERVAL_IN_SAVES = 10
# A failure is taken to lose this much more if the last step has not been published.
_LOST_WITHOUT_PUBLICATION_S = 10.0
_MOST_FOR_PUBLICATIONS = 0.01
# About this share of all kills come during the optimizer's step, where only a snapshot helps.
_DECLINED_SHARE = 0.1


def best_interval(cost: float, between_failures: float) -> float:
    """Return the interval at which saving and redoing lose the least time, by Young's formula."""
    return math.sqrt(2 * cost * between_failures)


def _numbers(events: Sequence[Event], detail: str) -> list[float]:
    values = (number_in(event, detail) for event in events)
    return [value for value in values if value is not None]


def _latest_numbers(events: Sequence[Event], detail: str) -> list[float]:
    """Return the last few values of a detail, oldest first, without reading all earlier events."""
    values: list[float] = []
    for event in reversed(events):
        if (value := number_in(event, detail)) is not None:
            values.insert(0, value)
        if len(values) == _REMEMBERED:
            break
    return values


def _longest_phases(history: History) -> dict[str, float]:
    """Return the longest time in each phase. The last `limits` event covers all attempts."""
    latest = history.of_kind("limits")[-1:]
    return {phase: times[0] for phase in _PHASES if (times := _numbers(latest, f"{phase}_s"))}


@attrs.frozen(kw_only=True)
class PastTimings:
    """The timings of earlier attempts."""

    longest_step: float = 0.0
    saves: Sequence[float] = ()  # How long each of the latest saves took.
    holds: Sequence[float] = ()  # How long each periodic save held the training thread.
    runtime_s: float = 0.0  # How long the attempts ran, in all.
    failures: int = 0  # How many of the attempts ended with no chance to save.
    recoveries: int = 0  # How many further ones failed, and had their last safe point saved.
    # These two are for `reprieve run`: the longest time that it has seen in each phase, and the
    # furthest step at which the run has hung.
    longest: Mapping[str, float] = attrs.field(factory=dict)
    hung_at: int = -1

    @classmethod
    def of(cls, history: History) -> PastTimings:
        # An attempt that did not get as far as training says nothing about training.
        started = [attempt for attempt in history.attempts if attempt.start]
        recent_events = [event for attempt in started[-_REMEMBERED:] for event in attempt.events]
        saves = history.of_kind("save")
        return cls(
            longest_step=max(_numbers(recent_events, "longest_step"), default=0.0),
            saves=_latest_numbers(saves, "seconds"),
            holds=_latest_numbers(saves, "held"),
            runtime_s=sum(attempt.duration_s for attempt in started),
            failures=sum(not (each.ended_cleanly or each.was_recovered) for each in started),
            recoveries=sum(each.was_recovered and not each.ended_cleanly for each in started),
            longest=_longest_phases(history),
            hung_at=max((event.step for event in history.of_kind("hang")), default=-1),
        )


class Timings:
    """Measures this attempt, and combines the result with the timings of earlier attempts.

    A step's time is the time between two safe points, so it includes any evaluation between them.
    """

    def __init__(self, past: PastTimings, clock: Callable[[], float] | None = None) -> None:
        self.past = past
        self.attempt_longest_step = 0.0  # This one leaves earlier attempts out.
        self.checkpoint_bytes = 0  # The checkpointer estimates this at start-up.
        self.suspended = 0.0  # For how long the process has been suspended, in all.
        self._clock = clock or time.monotonic
        self._saves = list(past.saves)
        self._holds = list(past.holds)
        self._lock = threading.Lock()
        self._point = 0
        self._began = self._step_began = self._sampled_at = self._clock()
        self._cpu_time = time.process_time()

    def sample(self, point: int) -> None:
        """Note the count of safe points. A timer does this, so that a step never reads the clock.

        The count is 0 until the first step is over, since that step compiles and warms up.
        """
        with self._lock:
            now, cpu_time = self._clock(), time.process_time()
            gap = now - self._sampled_at
            if gap > _SUSPENDED_S and cpu_time - self._cpu_time < gap / 10:
                self._step_began += gap
                self.suspended += gap
            if point > self._point:
                # The time counts only if an earlier sample fell inside the same step. Otherwise
                # any number of short steps may have passed.
                if self._point and self._sampled_at > self._step_began:
                    seconds = round(now - self._step_began, 1)
                    self.attempt_longest_step = max(self.attempt_longest_step, seconds)
                self._point, self._step_began = point, now
            self._sampled_at, self._cpu_time = now, cpu_time

    def restart_step(self) -> None:
        """Do not count the time since the last safe point, which a save or a plugin has taken."""
        self._step_began = self._clock()

    def note_save(self, seconds: float, held: float | None) -> None:
        self._saves = [*self._saves, seconds][-_REMEMBERED:]
        if held is not None:
            self._holds = [*self._holds, held][-_REMEMBERED:]

    @property
    def step_s(self) -> float:
        """The longest step of this attempt and of the recent ones."""
        return max(self.attempt_longest_step, self.past.longest_step)

    @property
    def has_timed_a_save(self) -> bool:
        return bool(self._saves)

    @property
    def save_s(self) -> float:
        """The longest of the recent saves, or a guess if no save has been timed."""
        guess = self.checkpoint_bytes * _GUESSED_GROWTH / _GUESSED_BYTES_PER_S
        return max(self._saves, default=guess)

    @property
    def stop_lead_s(self) -> float:
        """How long before a kill to ask for a stop. It allows for a background save to finish."""
        return 1.5 * self.step_s + 2 * self.save_s + _SLACK_S

    @property
    def _runtime_s(self) -> float:
        return self.past.runtime_s + self._clock() - self._began

    def snapshot_interval(self, cost: float, share: float) -> float:
        """Return the interval between snapshots that each cost `cost` seconds.

        Snapshots keep within `share` of the time, unless failures are so frequent that more
        snapshots lose less time.
        """
        failures = max(self.past.failures, _DECLINED_SHARE * self.past.recoveries)
        best = best_interval(cost, self._runtime_s / failures) if failures else math.inf
        return min(cost / share, max(best, cost * _LEAST_INTERVAL_IN_SAVES))

    def publication_share(self) -> float:
        """Return the share of the time that is worth spending on publishing every step.

        One failure is assumed beyond those seen, since a young run has yet to prove sound.
        """
        failures = 1 + self.past.failures + self.past.recoveries
        at_stake = _LOST_WITHOUT_PUBLICATION_S * failures / max(self._runtime_s, 1.0)
        return min(at_stake, _MOST_FOR_PUBLICATIONS)

    @property
    def save_interval(self) -> float:
        """The interval for `save_every="auto"`, by the formula of Young and Daly."""
        if not self._holds:
            return _FIRST_SAVE_S
        between_failures = (self._runtime_s + _PRIOR_S) / (self.past.failures + 1)
        cost = statistics.median(self._holds)
        best = best_interval(cost, between_failures) - cost
        # A background save also takes cores and bandwidth, which `cost` does not include.
        least = _LEAST_INTERVAL_IN_SAVES * statistics.median(self._saves or [0])
        return max(best, least, _LEAST_INTERVAL_S)
