"""What takes the place of the process, the clock and the threads for ranks in memory.

Each rank gets a `SimulatedEnvironment`. In addition, the names `time` and `threading` in the core's
modules are replaced while any `Ranks` is open. Only the threads of a `World` see the difference, so
a real guard may run beside them, and a real step pays nothing for this kit.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import NoReturn

from reprieve.event import Finding
from reprieve.runtime.environment import Environment
from reprieve.runtime.kvstore import MemoryStore
from reprieve.testing import primitives
from reprieve.testing.simulator import Killed, World, current, running

_POLL_S = 0.25


class SharedStore(MemoryStore):
    """The store of one attempt's ranks."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self._changed = primitives.Condition()  # type: ignore[assignment]
        world.contents = self._values


class SimulatedEnvironment(Environment):
    """A test must never act on the job that it happens to run in, nor depend on it."""

    has_signal_handlers = False

    @property
    def variables(self) -> Mapping[str, str]:
        return {}

    def installed_plugins(self) -> list[object]:
        return []

    def process_age(self) -> float:
        return primitives.monotonic() - running().process.born

    def kill_timer(self) -> None:
        return None

    def check_machine(self, *_: object, **__: object) -> list[Finding]:
        return []

    def pause_between_polls(self, seconds: float) -> None:
        """Look again as soon as the store changes, so that an exchange takes no simulated time."""
        contents = running().world.contents
        before = dict(contents)
        running().wait(lambda: contents != before, max(seconds, _POLL_S))

    def exit(self, status: int) -> NoReturn:
        process = running().process
        if process.exit_code is None:
            process.exit_code = status
        raise Killed


class _Module:
    def __init__(self, real: object, stand_ins: Mapping[str, object]) -> None:
        self._real, self._stand_ins = real, stand_ins

    def __getattr__(self, name: str) -> object:
        if name in self._stand_ins and current():
            return self._stand_ins[name]
        return getattr(self._real, name)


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
        for path, module in list(sys.modules.items()):
            if path.startswith("reprieve.") and not path.startswith("reprieve.testing"):
                for real, stand_ins in ((time, primitives.TIME), (threading, primitives.THREADING)):
                    if getattr(module, real.__name__, None) is real:
                        _patch(module, real.__name__, _Module(real, stand_ins))


def remove(*, after: Sequence[threading.Thread] = ()) -> None:
    """A thread that is stuck in a plugin must not come back to the real clock and threads."""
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
