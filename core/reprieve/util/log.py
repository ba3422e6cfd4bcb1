"""The `reprieve` logger, through which everything reaches the terminal."""

from __future__ import annotations

import contextlib
import logging
import sys

from reprieve.util import redact

log = logging.getLogger("reprieve")


def _mask_secrets(record: logging.LogRecord) -> bool:
    """Mask secrets in the message and the traceback, before any handler sees them."""
    try:
        message = record.getMessage()
    except Exception:  # Logging never raises to its caller, not even for a broken __repr__.
        message = f"{record.msg} (the arguments of this message could not be formatted)"
    record.msg, record.args = redact.masked(message), ()
    if record.exc_info:
        # A formatter prints `exc_text`, if that is set, in place of formatting `exc_info`.
        record.exc_text = redact.masked(logging.Formatter().formatException(record.exc_info))
    return True


log.addFilter(_mask_secrets)


class _FallbackHandler(logging.Handler):
    """Prints to stderr, unless the program has configured handlers of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) > 1 or (log.propagate and logging.getLogger().handlers):
            return
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        # The signal that stops the job may also kill a `| tee`. The closed pipe must not cost the
        # checkpoint.
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stderr.write(f"reprieve: {level}{self.format(record)}\n")
            sys.stderr.flush()


def show_on_terminal() -> None:
    """Make messages visible in a program that has not configured logging."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not any(isinstance(handler, _FallbackHandler) for handler in log.handlers):
        log.addHandler(_FallbackHandler())


def printable(text: str) -> str:
    """Replace control characters, so that text from a job cannot drive the reader's terminal."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)
