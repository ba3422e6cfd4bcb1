"""Calls functions about once a second, each on its own thread, so a slow one delays no other."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from reprieve.errors import describe
from reprieve.notice import Notice
from reprieve.util import threads
from reprieve.util.log import log

INTERVAL_S = 1.0


class Pollers:
    def __init__(self) -> None:
        self._closing = threading.Event()
        self._threads: list[threading.Thread] = []

    def repeat(self, name: str, what: str, work: Callable[[], None]) -> None:
        """Call `work` until `close`. `what` describes it in the warning about an exception."""

        def serve() -> None:
            # What fails once is likely to fail every second for days.
            reported: set[type[Exception]] = set()
            while not self._closing.is_set():
                try:
                    work()
                except Exception as error:
                    if type(error) not in reported:
                        reported.add(type(error))
                        log.warning("%s failed: %s", what, describe(error), exc_info=True)
                self._closing.wait(INTERVAL_S)

        self._threads.append(threads.start(name, serve))

    def poll_source(self, source: Callable[[], object], notify: Callable[[Notice], None]) -> None:
        """Poll one implementation of `reprieve_poll_notice`."""
        last: object = None

        def poll() -> None:
            nonlocal last
            found = source()
            if isinstance(found, Notice):
                # A source reports a condition for as long as it lasts, and that is one notice.
                if found != last and not self._closing.is_set():
                    notify(found)
            elif found and type(found) is not type(last):
                log.warning("a signal source returned %r; return a reprieve.Notice or None", found)
            last = found

        self.repeat("source", "passing a notice on", poll)

    def close(self) -> None:
        self._closing.set()
        # A source that is stuck is left behind. What it returns later is dropped.
        give_up = time.monotonic() + 0.5
        for thread in self._threads:
            thread.join(max(0.0, give_up - time.monotonic()))
