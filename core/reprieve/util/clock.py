"""The launcher's time, which stands still while the job is suspended."""

from __future__ import annotations

import time

# The launcher looks at the clock several times a second, so a longer gap was not its to see.
_LONGEST_GAP_S = 1.0


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._ticked = time.monotonic()

    def tick(self) -> None:
        before, self._ticked = self._ticked, time.monotonic()
        self.now += min(self._ticked - before, _LONGEST_GAP_S)
