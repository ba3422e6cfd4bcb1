"""Daemon threads, and calls with a timeout.

Every thread is a daemon, so that one that is stuck on a dead disk cannot keep the process alive.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from reprieve.errors import describe
from reprieve.util import linux
from reprieve.util.log import log

T = TypeVar("T")


def start(name: str, work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, name=f"reprieve-{name}", daemon=True)
    thread.start()
    return thread


def within(
    seconds: float, work: Callable[[], T], *, ignore: tuple[type[Exception], ...] = ()
) -> T | None:
    """Run `work` on a thread, and return its result, or None if it raises or takes too long.

    This is for the end of an attempt, when the disk, the store or a plugin may be what is broken.
    An exception is logged, unless the caller expects it and lists its class in `ignore`.
    """
    results: list[T] = []

    def call() -> None:
        try:
            results.append(work())
        except ignore:
            pass
        except Exception as error:
            log.warning("an unexpected error was ignored: %s", describe(error), exc_info=True)

    start("bounded", call).join(max(0.0, seconds))
    return results[0] if results else None


def each(work: Callable[[Any], T], items: Sequence[Any], workers: int) -> list[T]:
    """Map `work` over `items` on up to `workers` threads. The first error ends it, and is raised.

    A ThreadPoolExecutor would do the same, but Python joins its threads at exit, which never
    returns if a disk hangs.
    """
    results: dict[int, T] = {}
    errors: list[BaseException] = []
    indices = iter(range(len(items)))

    def serve() -> None:
        try:
            for index in indices:
                if not errors:
                    results[index] = work(items[index])
        except BaseException as error:
            errors.append(error)

    helpers = [start("stream", serve) for _ in range(min(workers, len(items)) - 1)]
    serve()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]


@contextlib.contextmanager
def blocking(signals: Iterable[int]) -> Iterator[None]:
    """Block `signals` on this thread. A process that is started meanwhile inherits the mask."""
    if not linux.HAS_SIGNALS:
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
