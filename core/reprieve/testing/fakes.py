"""Where the core touches its process, and what takes the place of that for ranks in memory.

The core's modules are patched while any `Ranks` is open. Only the threads of a `World` see the
difference, so a real guard may run beside them, and a step of one pays nothing for this kit.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from reprieve import hooks
from reprieve.checkpoint.timing import Pace
from reprieve.cluster import parent_launcher, requeue
from reprieve.cluster.detect import detect
from reprieve.cluster.preflight import filesystem, signal_delivery
from reprieve.cluster.worker_status import Launcher
from reprieve.runtime import attempt, driver, rank_sync, sources, startup, watchdog
from reprieve.runtime.kvstore import MemoryStore
from reprieve.runtime.time_limit import Countdown
from reprieve.testing import primitives
from reprieve.testing.simulator import Killed, World, current, running

_POLL_S = 0.25


class SharedStore(MemoryStore):
    """The store of one attempt's ranks."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self._changed = primitives.Condition()  # type: ignore[assignment]
        world.contents = self._values


def _poll(seconds: float) -> None:
    """Ranks that poll for each other look again as soon as there is news, so it takes no time."""
    contents = running().world.contents
    before = dict(contents)
    running().wait(lambda: contents != before, max(seconds, _POLL_S))


def _exit(code: int) -> None:
    running().process.exit_code = code
    raise Killed


_STAND_INS: list[tuple[object, str, Callable[..., Any]]] = [
    (watchdog, "exit_now", _exit),
    (driver, "exit_now", _exit),
    (attempt, "Pace", functools.partial(Pace, clock=primitives.monotonic)),
    (sources, "Countdown", functools.partial(Countdown, clock=primitives.monotonic)),
    (parent_launcher, "process_age", lambda: primitives.monotonic() - running().process.born),
    (attempt.Attempt, "_age", lambda _: parent_launcher.process_age()),
    # A test must never act on the job that it happens to run in, nor depend on it.
    (startup, "detect", functools.partial(detect, {})),
    (hooks, "_installed", list),
    (requeue, "leave_word", lambda *, again: None),
    (parent_launcher, "kill_timer", lambda: None),
    (Launcher, "current", lambda: None),
    (signal_delivery, "check_init", list),
    (filesystem, "check", lambda *_: []),
]


class _Module:
    def __init__(self, real: object, stand_ins: Mapping[str, object]) -> None:
        self._real, self._stand_ins = real, stand_ins

    def __getattr__(self, name: str) -> object:
        if name in self._stand_ins and current():
            return self._stand_ins[name]
        return getattr(self._real, name)


def _either(real: Callable[..., Any], stand_in: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: (stand_in if current() else real)(*args, **kwargs)


_lock = threading.Lock()
_undo = contextlib.ExitStack()
_users = 0


def _patch(owner: object, name: str, value: object) -> None:
    _undo.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, value)


def install() -> None:
    global _users
    with _lock:
        _users += 1
        if _users > 1:
            return
        for owner, name, stand_in in _STAND_INS:
            _patch(owner, name, _either(getattr(owner, name), stand_in))
        # A reading of the fake clock must not be left for a real guard to find.
        _patch(attempt, "_last_closed", attempt._last_closed)
        _patch(rank_sync, "time", _Module(time, primitives.TIME | {"sleep": _poll}))
        for path, module in list(sys.modules.items()):
            if path.startswith("reprieve.") and not path.startswith("reprieve.testing"):
                for real, stand_ins in ((time, primitives.TIME), (threading, primitives.THREADING)):
                    if getattr(module, real.__name__, None) is real:
                        _patch(module, real.__name__, _Module(real, stand_ins))


def remove(*, after: Sequence[threading.Thread] = ()) -> None:
    """A thread that is stuck in a plugin must not come back to the real `os._exit`."""
    global _users

    def later() -> None:
        for thread in after:
            thread.join()
        remove()

    if after:
        threading.Thread(target=later, name="reprieve-testing", daemon=True).start()
        return
    with _lock:
        _users -= 1
        if not _users:
            _undo.close()
