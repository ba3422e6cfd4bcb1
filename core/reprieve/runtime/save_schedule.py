"""Periodic saves by the clock."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable

from reprieve.checkpoint.journal import Event
from reprieve.hooks import hookimpl
from reprieve.notice import Notice


class SaveTimer:
    """For rank 0. Clocks differ, so one rank keeps the time and asks the others."""

    def __init__(self, interval: Callable[[], float]) -> None:
        self._interval = interval
        self._since = time.monotonic()
        self._count = itertools.count(1)

    @hookimpl
    def reprieve_on_event(self, event: Event) -> None:
        if event.kind == "save":
            self._since = time.monotonic()

    @hookimpl
    def reprieve_poll_notice(self) -> Notice | None:
        if time.monotonic() - self._since < self._interval():
            return None
        self._since = time.monotonic()
        return Notice(f"timer {next(self._count)}", stop=False)
