"""Warnings that a resume is not exact, which rank 0 also writes to its guard's journal.

The code that finds such a cause may be a sampler on a prefetching thread, far from any guard. So
the open guards are listed here, and are not passed down to each such place.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from reprieve.util.log import log

_recorders: list[Callable[[str], None]] = []


@contextlib.contextmanager
def recording(record: Callable[[str], None]) -> Iterator[None]:
    """While the block runs, `record` is called with the text of each warning."""
    _recorders.append(record)
    try:
        yield
    finally:
        _recorders.remove(record)


def warn_inexact(message: str, *arguments: object) -> None:
    log.warning(message, *arguments)
    if _recorders:
        _recorders[-1](message % arguments)
