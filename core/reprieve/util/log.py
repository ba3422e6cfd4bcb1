"""What Reprieve says on the terminal. It goes through the `reprieve` logger."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator

from reprieve.util import threads
from reprieve.util.units import show_seconds

log = logging.getLogger("reprieve")

PROGRESS_EVERY_S = 3.0

# The guards that are open. Code that finds a resume to be inexact may be far from any.
hear_of_inexactness: list[Callable[[str], None]] = []


class _UnlessConfigured(logging.Handler):
    """Prints to stderr, unless the program has handlers of its own that will."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) > 1 or (log.propagate and logging.getLogger().handlers):
            return
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        # A closed pipe (`| tee`, killed by the same signal) must not cost the checkpoint.
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stderr.write(f"reprieve: {level}{self.format(record)}\n")
            sys.stderr.flush()


def inexact(message: str, *arguments: object) -> None:
    log.warning(message, *arguments)
    for hear in hear_of_inexactness[-1:]:
        hear(message % arguments)


def printable(text: str) -> str:
    # A reason is somebody's text, and must not be able to drive the terminal.
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)


def attach() -> None:
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not any(isinstance(handler, _UnlessConfigured) for handler in log.handlers):
        log.addHandler(_UnlessConfigured())


@contextlib.contextmanager
def progress(label: str, total: int, *, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Log a line every few seconds while the block runs. Yields a function that counts work."""
    done = 0
    began = time.monotonic()
    over = threading.Event()

    def advance(amount: int) -> None:
        nonlocal done
        done += amount

    def report() -> None:
        while shown and not over.wait(PROGRESS_EVERY_S):
            share = min(100, 100 * done // max(total, 1))
            log.info("%s: %d%% after %s", label, share, show_seconds(time.monotonic() - began))

    reporter = threads.start("progress", report)
    try:
        yield advance
    finally:
        over.set()
        reporter.join()
