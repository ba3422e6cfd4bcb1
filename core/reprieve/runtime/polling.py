"""Polls every signal source on a thread of its own, so that a slow one delays no other."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Iterable

from reprieve.notice import Notice
from reprieve.util import threads
from reprieve.util.log import log

INTERVAL_S = 1.0


class Pollers:
    def __init__(self, notify: Callable[[Notice], None]) -> None:
        self._notify = notify
        self._closing = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self, sources: Iterable[Callable[[], object]]) -> None:
        self._threads = [
            threads.start("source", functools.partial(self._poll, source)) for source in sources
        ]

    def _poll(self, source: Callable[[], object]) -> None:
        last: object = None
        while not self._closing.is_set():
            found = source()
            if isinstance(found, Notice):
                # A source reports a condition for as long as it lasts: that is one notice.
                if found != last:
                    self._notify(found)
            elif found and type(found) is not type(last):
                log.warning("a signal source returned %r; return a reprieve.Notice or None", found)
            last = found
            self._closing.wait(INTERVAL_S)

    def close(self) -> None:
        self._closing.set()
        # A source that is stuck is left behind. It touches nothing of ours when it returns.
        give_up = time.monotonic() + 0.5
        for thread in self._threads:
            thread.join(max(0.0, give_up - time.monotonic()))
