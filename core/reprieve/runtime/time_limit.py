"""Kills that are known in advance. Training goes on until only a step and a save still fit."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import attrs

from reprieve.checkpoint.timing import Pace
from reprieve.notice import TIME_LIMIT, Notice

# A notice of this length is worth training through.
LONG_S = 300.0


@attrs.frozen
class _Deadline:
    reason: str
    at: float
    overtime: float = 0.0  # from then to the kill
    # For a clock that stops while the job is suspended: how long it had been, when this was set.
    suspended: float | None = None


class Countdown:
    """Any thread may set a deadline. `grace` is the setting of that name."""

    def __init__(
        self, pace: Pace, grace: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._pace, self._grace, self._clock = pace, grace, clock
        self._began = clock()
        self._deadlines: dict[str, _Deadline] = {}

    def set_limit(
        self, whose: str, left: float | None, overtime: float = 0.0, *, pauses: bool = False
    ) -> None:
        """A time limit. It replaces the last one from `whose`; None lifts it."""
        at = math.inf if left is None else self._clock() + left
        suspended = self._pace.suspended if pauses else None
        self._deadlines[f"limit/{whose}"] = _Deadline(TIME_LIMIT, at, overtime, suspended)

    def holds(self, notice: Notice) -> bool:
        return f"notice/{notice.reason}" in self._deadlines

    def postpone(self, notice: Notice) -> bool:
        """Take a stop notice over if it is long, or is a long one that its source counts down."""
        if not (notice.stop and notice.requeue) or notice.grace in (None, math.inf):
            return False
        assert notice.grace is not None
        key, at = f"notice/{notice.reason}", self._clock() + notice.grace
        known = self._deadlines.get(key)
        if known is None and notice.grace < max(LONG_S, 2 * self._pace.margin):
            return False
        self._deadlines[key] = _Deadline(notice.reason, min(at, known.at) if known else at)
        return True

    def withdraw(self, reason: str) -> bool:
        return self._deadlines.pop(f"notice/{reason}", None) is not None

    def _first(self) -> _Deadline:
        deadlines = [
            each
            if each.suspended is None
            else attrs.evolve(each, at=each.at + self._pace.suspended - each.suspended)
            for each in list(self._deadlines.values())
        ]
        return min(deadlines, key=lambda each: each.at, default=_Deadline("", math.inf))

    def time_to_train(self) -> float:
        at = self._first().at
        # A margin as long as the attempt would leave a run that requeues and never trains.
        return at - min(self._pace.margin, max(0.0, at - self._began) / 2) - self._clock()

    def due(self) -> Notice | None:
        if self.time_to_train() > 0:
            return None
        first = self._first()
        left = first.at + first.overtime - self._clock()
        # If the moment has been missed, a late save is still better than none.
        return Notice(first.reason, grace=round(max(left, min(self._pace.margin, self._grace)), 1))
