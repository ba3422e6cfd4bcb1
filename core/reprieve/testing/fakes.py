"""Gives ranks in memory a fake process, store, clock and threads.

Each rank gets a `SimulatedEnvironment`. In addition, the names `time` and `threading` in the core's
modules are replaced while any `Ranks` is open. Only simulated threads see the difference, so a real
guard may run beside them. A real step pays nothing for this package while no `Ranks` is open.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import NoReturn

from reprieve.event import Finding
from reprieve.runtime.environment import Environment
from reprieve.runtime.kvstore import MemoryStore
from reprieve.testing import primitives
from reprieve.testing.simulation import Killed, current_thread, is_simulated

# Each poll costs a real switch of threads. A change to the store ends the pause early in any case.
_SHORTEST_PAUSE_S = 0.25


class SimulatedStore(MemoryStore):
    """The key-value store that the ranks of one attempt share."""

    def __init__(self) -> None:
        super().__init__()
        self._changed = primitives.Condition()  # type: ignore[assignment]

    def wait_for_change(self, seconds: float) -> None:
        before = dict(self._values)
        current_thread().wait(lambda: self._values != before, seconds)


class SimulatedEnvironment(Environment):
    """Hides the real process, since a test must not act on the job that it happens to run in."""

    has_signal_handlers = False

    def __init__(self, store: SimulatedStore) -> None:
        super().__init__()
        self._store = store

    @property
    def variables(self) -> Mapping[str, str]:
        return {}

    def installed_plugins(self) -> list[object]:
        return []

    def process_age(self) -> float:
        return primitives.monotonic() - current_thread().process.started_at

    def kill_timer(self) -> None:
        return None

    def check_machine(self, *_: object, **__: object) -> list[Finding]:
        return []

    def pause_between_polls(self, seconds: float) -> None:
        """Return as soon as the store changes, so that an exchange takes no fake time."""
        self._store.wait_for_change(max(seconds, _SHORTEST_PAUSE_S))

    def exit(self, status: int) -> NoReturn:
        current_thread().process.exit(status)
        raise Killed


class _ModuleProxy:
    """Gives the stand-ins to simulated threads, and the real module's members to all others."""

    def __init__(self, original: ModuleType, stand_ins: Mapping[str, object]) -> None:
        self._original = original
        self._stand_ins = stand_ins

    def __getattr__(self, name: str) -> object:
        if name in self._stand_ins and is_simulated():
            return self._stand_ins[name]
        return getattr(self._original, name)


class _CorePatch:
    """Replaces `time` and `threading` in the core, from the first acquire to the last release."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = contextlib.ExitStack()

    def acquire(self) -> None:
        with self._lock:
            self._users += 1
            if self._users > 1:
                return
            for name, module in list(sys.modules.items()):
                if name.startswith("reprieve.") and not name.startswith("reprieve.testing"):
                    self._replace(module, time, primitives.TIME)
                    self._replace(module, threading, primitives.THREADING)

    def _replace(
        self, module: ModuleType, original: ModuleType, stand_ins: Mapping[str, object]
    ) -> None:
        name = original.__name__
        if getattr(module, name, None) is original:
            setattr(module, name, _ModuleProxy(original, stand_ins))
            self._undo.callback(setattr, module, name, original)

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()

    def release_after(self, stuck: Sequence[threading.Thread]) -> None:
        """Release once these threads have ended, without waiting for them here.

        A thread that is stuck in a plugin must not come back to the real clock and real threads.
        """
        if not stuck:
            self.release()
            return

        def join_and_release() -> None:
            for thread in stuck:
                thread.join()
            self.release()

        threading.Thread(target=join_and_release, name="reprieve-testing", daemon=True).start()


CORE_PATCH = _CorePatch()
