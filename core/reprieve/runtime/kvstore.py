"""What the ranks need from a key-value store, and such a store for a single process."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Protocol

from reprieve.errors import ReprieveError


class StoreLost(ReprieveError):
    """The store does not answer: the process that hosts it is gone, or the link to it."""


class Store(Protocol):
    """One connection to the store. Any call may raise `StoreLost`."""

    def put(self, key: str, value: str) -> None: ...

    def claim(self, key: str, value: str) -> str:
        """Set `key` unless it is set. Return the value that it has afterwards."""

    def add(self, key: str, amount: int) -> int: ...

    def peek(self, key: str) -> str | None: ...

    def fetch(self, keys: Sequence[str]) -> list[str]:
        """Return the values of `keys`, which must all be set."""

    def wait(self, key: str, timeout: float | None) -> str | None:
        """Block until `key` is set. It may stall every other call on this connection."""

    def delete(self, key: str) -> None: ...


class MemoryStore:
    """A store for the threads of one process."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}
        self._changed = threading.Condition()

    def put(self, key: str, value: str) -> None:
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def claim(self, key: str, value: str) -> str:
        with self._changed:
            self._changed.notify_all()
            return self._values.setdefault(key, value)

    def add(self, key: str, amount: int) -> int:
        with self._changed:
            total = int(self._values.get(key, 0)) + amount
            self.put(key, str(total))
            return total

    def peek(self, key: str) -> str | None:
        return self._values.get(key)

    def fetch(self, keys: Sequence[str]) -> list[str]:
        return [self._values[key] for key in keys]

    def wait(self, key: str, timeout: float | None) -> str | None:
        with self._changed:
            self._changed.wait_for(lambda: key in self._values, timeout)
            return self._values.get(key)

    def delete(self, key: str) -> None:
        with self._changed:
            self._values.pop(key, None)
