"""Stand-ins for the parts of `threading` and `time` that the core uses, for simulated threads.

Only one simulated thread runs at a time, so none of these classes needs a real lock. If the core
starts to use another blocking part of either module, that part needs a stand-in here.
"""

from __future__ import annotations

from collections.abc import Callable

from reprieve.testing.simulation import SimulatedThread, current_thread

_EPOCH = 1_700_000_000.0  # What `time.time()` returns while the fake clock is at zero.


class Lock:
    """It is re-entrant, so it stands in for both `Lock` and `RLock`."""

    def __init__(self) -> None:
        self.holder: SimulatedThread | None = None
        self.depth = 0

    def __enter__(self) -> None:
        thread = current_thread()
        thread.wait(lambda: self.holder in (None, thread))
        self.holder = thread
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        # A thread that is killed in `Condition.wait` leaves the block without holding the lock.
        if self.holder is current_thread():
            self.depth -= 1
            if self.depth == 0:
                self.holder = None


class Condition:
    def __init__(self, lock: Lock | None = None) -> None:
        self._lock = lock or Lock()
        self._notifications = 0

    def __enter__(self) -> None:
        self._lock.__enter__()

    def __exit__(self, *error: object) -> None:
        self._lock.__exit__()

    def notify_all(self) -> None:
        self._notifications += 1

    def wait(self, timeout: float | None = None) -> bool:
        before = self._notifications
        return self.wait_for(lambda: self._notifications > before, timeout)

    def wait_for(self, predicate: Callable[[], object], timeout: float | None = None) -> bool:
        # The lock is released completely for the wait, and then taken again at the same depth.
        lock = self._lock
        depth = lock.depth
        lock.holder = None
        lock.depth = 0
        is_met = current_thread().wait(predicate, timeout)
        lock.__enter__()
        lock.depth = depth
        return is_met


class Event:
    def __init__(self) -> None:
        self._is_set = False

    def set(self) -> None:
        self._is_set = True

    def is_set(self) -> bool:
        return self._is_set

    def wait(self, timeout: float | None = None) -> bool:
        return current_thread().wait(self.is_set, timeout)


class Thread:
    def __init__(self, *, target: Callable[[], object], name: str, daemon: bool) -> None:
        self._target = target

    def start(self) -> None:
        parent = current_thread()
        self._thread = parent.simulation.start_thread(parent.process, self._target)

    def is_alive(self) -> bool:
        return not self._thread.is_done

    def join(self, timeout: float | None = None) -> None:
        current_thread().wait(lambda: self._thread.is_done, timeout)


def monotonic() -> float:
    return current_thread().simulation.now


def time() -> float:
    return _EPOCH + monotonic()


def sleep(seconds: float) -> None:
    current_thread().wait(lambda: False, seconds)


THREADING = {"Lock": Lock, "RLock": Lock, "Condition": Condition, "Event": Event, "Thread": Thread}
TIME = {"monotonic": monotonic, "sleep": sleep, "time": time}
