"""What the core uses of `threading` and `time`, for the threads of a `World`."""

from __future__ import annotations

from collections.abc import Callable

from reprieve.testing.simulator import Task, running

_EPOCH = 1_700_000_000.0


class Lock:
    """Re-entrant, so it serves for both kinds."""

    def __init__(self) -> None:
        self.owner: Task | None = None
        self.depth = 0

    def __enter__(self) -> None:
        task = running()
        task.wait(lambda: self.owner in (None, task))
        self.owner, self.depth = task, self.depth + 1

    def __exit__(self, *error: object) -> None:
        if self.owner is running():  # not so for one that was killed while it waited
            self.depth -= 1
            self.owner = self.owner if self.depth else None


class Condition:
    def __init__(self, lock: Lock | None = None) -> None:
        self._lock, self._notified = lock or Lock(), 0

    def __enter__(self) -> None:
        self._lock.__enter__()

    def __exit__(self, *error: object) -> None:
        self._lock.__exit__()

    def notify_all(self) -> None:
        self._notified += 1

    def wait(self, timeout: float | None = None) -> bool:
        before = self._notified
        return self.wait_for(lambda: self._notified > before, timeout)

    def wait_for(self, predicate: Callable[[], object], timeout: float | None = None) -> bool:
        lock, depth = self._lock, self._lock.depth
        lock.owner, lock.depth = None, 0
        met = running().wait(predicate, timeout)
        lock.__enter__()
        lock.depth = depth
        return met


class Event:
    def __init__(self) -> None:
        self._set = False

    def set(self) -> None:
        self._set = True

    def is_set(self) -> bool:
        return self._set

    def wait(self, timeout: float | None = None) -> bool:
        return running().wait(self.is_set, timeout)


class Thread:
    def __init__(self, *, target: Callable[[], object], name: str, daemon: bool) -> None:
        self._target = target

    def start(self) -> None:
        self._task = running().world.start(running().process, self._target)

    def is_alive(self) -> bool:
        return not self._task.done

    def join(self, timeout: float | None = None) -> None:
        running().wait(lambda: self._task.done, timeout)


def monotonic() -> float:
    return running().world.now


def sleep(seconds: float) -> None:
    running().wait(lambda: False, seconds)


THREADING = {"Lock": Lock, "RLock": Lock, "Condition": Condition, "Event": Event, "Thread": Thread}
TIME = {"monotonic": monotonic, "sleep": sleep, "time": lambda: _EPOCH + monotonic()}
