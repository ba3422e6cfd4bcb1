"""Finds a rank that is steadily slower than the others.

Ranks that move in step all take equally long, so their times say nothing. The slow rank is the one
that is still working while the others wait for it.
"""

from __future__ import annotations

import collections
import statistics
from collections.abc import Mapping

import attrs

from reprieve.launcher.messages import Activity

# A rank is named once it has been slow for this many windows in a row, of this many heartbeats.
_WINDOWS = 4
_BEATS_PER_WINDOW = 50
# A slow rank's share of work exceeds the median by at least this much, and by at least this factor.
_LEAST_EXCESS = 0.25
_LEAST_FACTOR = 1.5


@attrs.frozen(kw_only=True)
class Straggler:
    rank: int
    busy_share: float  # The share of the time in which this rank works and does not wait.
    median_share: float


class StragglerDetector:
    def __init__(self) -> None:
        self._window_start: dict[int, Activity] = {}
        self._slow_windows: collections.Counter[int] = collections.Counter()
        self._reported: set[int] = set()

    def update(self, activity: Mapping[int, Activity]) -> list[Straggler]:
        """Take in the activity of each rank, and return the stragglers that are new."""
        shares = self._finish_window(activity)
        if not shares:
            return []
        median = statistics.median_low(shares.values())
        stragglers = []
        for rank, share in shares.items():
            is_slow = share > max(median + _LEAST_EXCESS, median * _LEAST_FACTOR)
            self._slow_windows[rank] = self._slow_windows[rank] + 1 if is_slow else 0
            if self._slow_windows[rank] >= _WINDOWS and rank not in self._reported:
                self._reported.add(rank)
                stragglers.append(Straggler(rank=rank, busy_share=share, median_share=median))
        return stragglers

    def _finish_window(self, activity: Mapping[int, Activity]) -> dict[int, float] | None:
        """If a window is complete, begin the next, and return each rank's share of work in it."""
        if len(activity) < 2:
            return None
        start = self._window_start
        if any(
            rank not in start or now.beats < start[rank].beats for rank, now in activity.items()
        ):
            self._window_start = dict(activity)  # These workers are new.
            return None
        beats = {rank: now.beats - start[rank].beats for rank, now in activity.items()}
        if min(beats.values()) < _BEATS_PER_WINDOW:
            return None
        self._window_start = dict(activity)
        return {rank: (now.busy - start[rank].busy) / beats[rank] for rank, now in activity.items()}
