"""Notices a wrapper around a loader that reads ahead of the training, which a resume would skip."""

from __future__ import annotations

import itertools
import sys
import threading
import types

from reprieve.event import Finding
from reprieve.pytorch import inexact

_STEPS = 3  # How many steps of a pass are compared.


class PrefetchWatch:
    """Watches the first steps of one pass. Make it in the call that draws the first batch."""

    def __init__(self, label: str, position: int) -> None:
        self._label = label
        self._thread = threading.get_ident()
        self._reader = next(iter(_callers()), None)
        self._positions = [position]

    def at_step(self, position: int) -> bool:
        """Take the position of the pass at a step, and return whether the watch is over."""
        if threading.get_ident() != self._thread:
            self._warn("another thread")
            return True
        self._positions.append(position)
        if len(self._positions) <= _STEPS:
            return False
        first, *later = (end - start for start, end in itertools.pairwise(self._positions))
        # A loop that draws for itself may rightly spend its first batches on something else.
        is_wrapped = all(code is not self._reader for code in _callers())
        if self._reader and is_wrapped and first > later[0] > 0 and len(set(later)) == 1:
            self._warn(f"{self._reader.co_name}()")
        return True

    def _warn(self, reader: str) -> None:
        problem = (
            f"{reader} reads {self._label} ahead of the training, so a resume would skip the "
            "batches that it holds"
        )
        remedy = "iterate over the loader directly, and let its num_workers and pin_memory prefetch"
        inexact.warn(Finding("loop", problem, remedy))


def _callers() -> list[types.CodeType]:
    """Return the running code outside Reprieve, innermost first.

    No frame is kept, since a reference cycle through one would keep the script's workers alive.
    """
    found = []
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith("reprieve."):
            found.append(frame.f_code)
        frame = frame.f_back
    return found
