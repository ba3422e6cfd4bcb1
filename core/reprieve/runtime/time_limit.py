"""Kills that are known in advance. Training goes on until only a step and a save still fit."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import attrs

from reprieve.checkpoint.timing import Timings
from reprieve.notice import TIME_LIMIT, Notice, with_grace

# A notice with at least this much grace is worth training through.
LONG_S = 300.0


@attrs.frozen
class _Deadline:
    notice: Notice  # It is raised when the deadline draws near.
    at: float
    overtime: float = 0.0  # The scheduler kills the job this long after the limit.
    # A scheduler's clock stops while the job is suspended. This is how long the job had been
    # suspended, in all, when the deadline was set. It is None for a clock that keeps running.
    suspended: float | None = None


class Countdown:
    """Counts down to the earliest of several deadlines. Any thread may set one."""

    def __init__(
        self, timings: Timings, grace: float, clock: Callable[[], float] | None = None
    ) -> None:
        self._timings, self._grace, self._clock = timings, grace, clock or time.monotonic
        self._began = self._clock()
        self._deadlines: dict[str, _Deadline] = {}

    def set_limit(
        self, whose: str, left: float | None, overtime: float = 0.0, *, pauses: bool = False
    ) -> None:
        """Set a time limit `left` seconds ahead, replacing the last from `whose`. None lifts it."""
        at = math.inf if left is None else self._clock() + left
        suspended = self._timings.suspended if pauses else None
        self._deadlines[f"limit/{whose}"] = _Deadline(TIME_LIMIT, at, overtime, suspended)

    def holds(self, notice: Notice) -> bool:
        return f"notice/{notice.reason}" in self._deadlines

    def postpone(self, notice: Notice) -> bool:
        """Keep a stop notice for later if its grace is long, and return whether it was kept.

        A source may repeat a long notice with less and less grace. Those repeats are kept too.
        """
        if not (notice.stop and notice.requeue) or notice.grace in (None, math.inf):
            return False
        assert notice.grace is not None
        key, at = f"notice/{notice.reason}", self._clock() + notice.grace
        known = self._deadlines.get(key)
        if known is None and notice.grace < max(LONG_S, 2 * self._timings.stop_lead_s):
            return False
        self._deadlines[key] = _Deadline(notice, min(at, known.at) if known else at)
        return True

    def withdraw(self, reason: str) -> bool:
        return self._deadlines.pop(f"notice/{reason}", None) is not None

    def time_to_train(self) -> float:
        at = self._earliest().at
        # The margin takes at most half of the attempt, or a run could requeue and never train.
        return at - min(self._timings.stop_lead_s, max(0.0, at - self._began) / 2) - self._clock()

    def due(self) -> Notice | None:
        """Return the notice of the earliest deadline, if it is time to stop for it."""
        if self.time_to_train() > 0:
            return None
        earliest = self._earliest()
        left = earliest.at + earliest.overtime - self._clock()
        # If the moment has been missed, a late save is still better than none.
        least = min(self._timings.stop_lead_s, self._grace)
        return with_grace(earliest.notice, round(max(left, least), 1))

    def _earliest(self) -> _Deadline:
        deadlines = [
            each
            if each.suspended is None
            else attrs.evolve(each, at=each.at + self._timings.suspended - each.suspended)
            for each in list(self._deadlines.values())
        ]
        return min(deadlines, key=lambda each: each.at, default=_Deadline(TIME_LIMIT, math.inf))
