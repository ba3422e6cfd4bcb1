"""Keeps loader workers alive through a notice that is sent to every process of the job.

A worker that dies makes torch raise in the middle of a step, where nothing can be saved. Ignoring
the signals in the worker fails in three ways: torch installs handlers of its own afterwards, a
spawned worker is exposed while it imports, and `terminate()` then hangs the exit. So workers start
with the signals blocked, which fork and exec both keep, and `terminate()` sends another signal.

This is the only module that uses private parts of `multiprocessing`; `tests/test_workers.py` fails
if they change.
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

_DISMISS: int = getattr(signal, "SIGVTALRM", 0)

_plain_start = BaseProcess.start
_shielded: set[int] = set()
# Blocked in a fork server that was started for a worker, and so in all that it ever forks.
_blocked_in_server: set[int] = set()


@contextlib.contextmanager
def raised(numbers: Iterable[int]) -> Iterator[None]:
    """Shield the loader workers that start inside the block."""
    global _plain_start
    if BaseProcess.start is not _start:
        _plain_start = BaseProcess.start
        BaseProcess.start = _start  # type: ignore[method-assign, assignment]
    added = set(numbers) - _shielded
    _shielded.update(added)
    try:
        yield
    finally:
        _shielded.difference_update(added)
        if BaseProcess.start is _start and not _shielded and not _blocked_in_server:
            BaseProcess.start = _plain_start  # type: ignore[method-assign]


def start_tracker() -> None:
    """Start multiprocessing's resource tracker shielded, before a queue starts it exposed."""
    if _shielded:
        with threads.blocking(_shielded):
            resource_tracker.ensure_running()


def _start(process: Any) -> None:
    method = getattr(process, "_start_method", None) or multiprocessing.get_start_method()
    target: Any = getattr(process, "_target", None)
    if _shielded and private_api.is_worker_loop(target):
        process._target = functools.partial(_work, target, frozenset(_shielded))
        if method != "fork":
            start_tracker()  # starting it unblocks SIGTERM, so that must not happen below
        if method == "forkserver":
            _blocked_in_server.update({*_shielded, _DISMISS})
        with threads.blocking({*_shielded, _DISMISS}):
            _plain_start(process)
        # On the handle and not the process: multiprocessing's exit handler goes straight to it.
        process._popen.terminate = functools.partial(_dismiss, weakref.ref(process._popen))
    elif method == "forkserver" and _blocked_in_server:
        process._unblock = _Unblock(frozenset(_blocked_in_server))
        _plain_start(process)
    else:
        _plain_start(process)


class _Unblock:
    """Unblocks signals in the process that unpickles it, whatever that process goes on to run."""

    def __init__(self, numbers: frozenset[int]) -> None:
        self._numbers = numbers

    def __reduce__(self) -> tuple[Any, ...]:
        return signal.pthread_sigmask, (signal.SIG_UNBLOCK, self._numbers)


def _dismiss(handle: Callable[[], Any]) -> None:
    handle()._send_signal(_DISMISS)


def _work(loop: Callable[..., None], numbers: frozenset[int], *args: Any, **kwargs: Any) -> None:
    def exit_after(event: Callable[[], object]) -> None:
        event()
        os._exit(0)  # any other status makes torch raise in the parent

    # A fork server that was running before the guard did not pass the blocked signals on.
    signal.pthread_sigmask(signal.SIG_BLOCK, {_DISMISS, *numbers})
    threads.start("dismissal", lambda: exit_after(lambda: signal.sigwait({_DISMISS})))
    if parent := multiprocessing.parent_process():
        threads.start("orphan", lambda: exit_after(parent.join))
    loop(*args, **kwargs)
