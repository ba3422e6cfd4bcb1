"""What Reprieve needs from the place that holds a run."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


class Storage(abc.ABC):
    """Names are relative to the run's folder, with `/` between their parts. Faults are OSErrors."""

    streams: int  # how many files are best read or written at once

    def __init__(self, location: Path | str) -> None:
        self.location = location
        self.deadline: Callable[[], float] = lambda: math.inf  # of the stop, on the monotonic clock

    def show(self, name: str) -> str:
        return f"{self.location}/{name}"

    @abc.abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """What lies directly in `folder`. Nothing, if there is no such folder."""

    @abc.abstractmethod
    def sizes(self, folder: str, names: Iterable[str]) -> dict[str, int]:
        """Of those of `names` that are ordinary files."""

    @abc.abstractmethod
    def read(self, name: str, most: int | None = None) -> bytes:
        """The file, or its first `most` bytes."""

    @abc.abstractmethod
    def put(self, name: str, data: bytes) -> None:
        """Write or replace a small file. A reader sees all of it or none."""

    @abc.abstractmethod
    def create(self, name: str, data: bytes) -> None:
        """Write a small file durably, or raise FileExistsError."""

    @abc.abstractmethod
    def remove(self, name: str) -> None:
        """A file or a whole folder, if it is there."""

    @abc.abstractmethod
    def reading(self, name: str) -> AbstractContextManager[Any]:
        """A file with `readinto`."""

    @abc.abstractmethod
    def writing(self, name: str, size: int) -> AbstractContextManager[Callable[[Any], object]]:
        """Yields the function that appends to a new file, which is durable when the block ends."""

    @abc.abstractmethod
    def reuse(self, old: str, new: str) -> None:
        """Give `new` the bytes of `old` without sending them. Removing either leaves the other."""

    def retry(self, work: Callable[[], T]) -> T:
        """`work()`, again if it meets a fault that may pass."""
        return work()

    def await_visible(self, name: str, size: int | None = None) -> None:  # noqa: B027
        """Wait until this node sees what another has said that it wrote."""

    def free_bytes(self) -> float:
        return math.inf
