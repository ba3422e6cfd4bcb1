"""Helper threads that cannot keep a process alive, and calls that cannot keep a thread."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from reprieve.util import linux

T = TypeVar("T")


def start(name: str, work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, name=f"reprieve-{name}", daemon=True)
    thread.start()
    return thread


def within(seconds: float, work: Callable[[], T]) -> T | None:
    """The result of `work`, or None if it raises or is still running after `seconds`.

    For the way out, where the disk, the store or a plugin may be what is broken.
    """
    results: list[T] = []

    def call() -> None:
        with contextlib.suppress(Exception):
            results.append(work())

    start("bounded", call).join(max(0.0, seconds))
    return results[0] if results else None


def each(work: Callable[[Any], T], items: Sequence[Any], workers: int) -> list[T]:
    """`work` on each item, on up to `workers` threads. The first error stops it, and is raised.

    Python joins the threads of concurrent.futures at exit, for ever if a disk hangs.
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
    """Block `signals` on this thread. A process started meanwhile inherits that."""
    if not linux.HAS_SIGNALS:
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
