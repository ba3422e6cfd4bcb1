"""Keeps loader workers alive through a notice that is sent to every process of the job.

A worker that dies makes torch raise in the middle of a step, where nothing can be saved. Ignoring
the signals in the worker fails in three ways: torch installs handlers of its own afterwards, a
spawned worker is exposed while it imports, and `terminate()` then hangs the exit. So workers start
with the signals blocked, since both fork and exec keep the signal mask, and `terminate()` is made
to send another signal.

This is the only module that uses private parts of `multiprocessing`.
`tests/integration/test_workers.py` fails if they change.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import signal
import weakref
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

from reprieve.pytorch import private_api
from reprieve.util import threads

# A protected worker gets this signal from `terminate()`, in place of SIGTERM. Windows lacks it.
_EXIT_SIGNAL: int = getattr(signal, "SIGVTALRM", 0)

_original_start = BaseProcess.start
_blocked_in_workers: set[int] = set()
# A fork server that is started for a worker inherits the blocked signals. It passes them on to
# every process that it ever forks, even after the guard has ended.
_blocked_in_fork_server: set[int] = set()
_listeners: list[Callable[[], None]] = []


@contextlib.contextmanager
def blocked(signals: Iterable[int]) -> Iterator[None]:
    """Block `signals` in every loader worker that starts inside the `with` block."""
    global _original_start
    if BaseProcess.start is not _start:
        _original_start = BaseProcess.start
        BaseProcess.start = _start  # type: ignore[method-assign, assignment]
    added = set(signals) - _blocked_in_workers
    _blocked_in_workers.update(added)
    try:
        yield
    finally:
        _blocked_in_workers.difference_update(added)
        is_still_needed = _blocked_in_workers or _blocked_in_fork_server
        if BaseProcess.start is _start and not is_still_needed:
            BaseProcess.start = _original_start  # type: ignore[method-assign]


@contextlib.contextmanager
def listening(on_worker_start: Callable[[], None]) -> Iterator[None]:
    """Call `on_worker_start` before each loader worker starts. Use this inside `blocked`."""
    _listeners.append(on_worker_start)
    try:
        yield
    finally:
        _listeners.remove(on_worker_start)


def start_resource_tracker() -> None:
    """Start multiprocessing's tracker with the signals blocked, before a queue starts it."""
    if _blocked_in_workers:
        with threads.blocking(_blocked_in_workers):
            resource_tracker.ensure_running()


def _start(process: Any) -> None:
    """The replacement for `BaseProcess.start`."""
    start_method = getattr(process, "_start_method", None) or multiprocessing.get_start_method()
    is_worker = private_api.is_worker_loop(getattr(process, "_target", None))
    if is_worker and _listeners:
        _listeners[-1]()
    if is_worker and _blocked_in_workers:
        _start_worker(process, start_method)
        return
    if start_method == "forkserver" and _blocked_in_fork_server:
        process._unblock = _UnblockOnUnpickling(frozenset(_blocked_in_fork_server))
    _original_start(process)


def _start_worker(process: Any, start_method: str | None) -> None:
    signals = frozenset({*_blocked_in_workers, _EXIT_SIGNAL})
    process._target = functools.partial(_run_worker, process._target, signals)
    if start_method != "fork":
        # Starting the tracker unblocks SIGTERM, so that must not happen in the block below.
        start_resource_tracker()
    if start_method == "forkserver":
        _blocked_in_fork_server.update(signals)
    with threads.blocking(signals):
        _original_start(process)
    # multiprocessing's exit handler bypasses `process.terminate`, so the handle is patched.
    process._popen.terminate = functools.partial(_send_exit_signal, weakref.ref(process._popen))


class _UnblockOnUnpickling:
    """Unblocks signals in the process that unpickles it, whatever that process goes on to run."""

    def __init__(self, signals: frozenset[int]) -> None:
        self._signals = signals

    def __reduce__(self) -> tuple[Any, ...]:
        return signal.pthread_sigmask, (signal.SIG_UNBLOCK, self._signals)


def _send_exit_signal(popen_reference: Callable[[], Any]) -> None:
    popen_reference()._send_signal(_EXIT_SIGNAL)


def _run_worker(
    worker_loop: Callable[..., None], signals: frozenset[int], *args: Any, **kwargs: Any
) -> None:
    """Run torch's worker loop, and exit on `_EXIT_SIGNAL` or when the parent dies."""

    def exit_after(wait: Callable[[], object]) -> None:
        wait()
        os._exit(0)  # Any other status makes torch raise in the parent.

    # A fork server that was already running before the guard has not passed the mask on.
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    threads.start("exit-signal", lambda: exit_after(lambda: signal.sigwait({_EXIT_SIGNAL})))
    if parent := multiprocessing.parent_process():
        threads.start("parent-exit", lambda: exit_after(parent.join))
    worker_loop(*args, **kwargs)
