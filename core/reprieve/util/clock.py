"""A clock for timeouts that must not expire just because the job was suspended."""

from __future__ import annotations

import time


class AwakeClock:
    """Counts the seconds since it was made, leaving out time that the process spent suspended.

    Its owner calls `tick` often. A longer gap between two calls than `longest_gap_s` means that the
    process was not running, and counts as only that long.
    """

    def __init__(self, longest_gap_s: float = 1.0) -> None:
        self.now = 0.0
        self._longest_gap_s = longest_gap_s
        self._ticked = time.monotonic()

    def tick(self) -> float:
        before, self._ticked = self._ticked, time.monotonic()
        self.now += min(self._ticked - before, self._longest_gap_s)
        return self.now
