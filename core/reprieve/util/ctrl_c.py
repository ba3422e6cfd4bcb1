"""Tells a second press of Ctrl-C from a duplicate of the first."""

from __future__ import annotations

import math
import time

# A wrapper may forward SIGINT to a child that also gets it from the terminal. The two copies
# arrive within this time.
DUPLICATE_S = 0.1


class CtrlCCounter:
    """Takes no lock, so a signal handler may use it."""

    def __init__(self) -> None:
        self._first = math.inf

    def press(self) -> bool:
        """Note one SIGINT, and return whether the user has now pressed Ctrl-C more than once."""
        now = time.monotonic()
        self._first = min(self._first, now)
        return now - self._first > DUPLICATE_S
