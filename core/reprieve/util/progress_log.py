"""Progress lines for slow work, such as a large load or the replay of a stream."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from reprieve.util import threads
from reprieve.util.log import log
from reprieve.util.units import show_seconds

PROGRESS_EVERY_S = 3.0


@contextlib.contextmanager
def log_progress(label: str, total: int, *, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Log a line every few seconds while the block runs. Yields a function that counts work."""
    done = 0
    began = time.monotonic()
    over = threading.Event()

    def advance(amount: int) -> None:
        nonlocal done
        done += amount

    def report() -> None:
        while shown and not over.wait(PROGRESS_EVERY_S):
            percent = min(100, 100 * done // max(total, 1))
            log.info("%s: %d%% after %s", label, percent, show_seconds(time.monotonic() - began))

    reporter = threads.start("progress", report)
    try:
        yield advance
    finally:
        over.set()
        reporter.join()
