"""Stands in for a loader that had run out in the interrupted epoch, until that epoch ends."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any


class Lapped:
    """Lightning learns that a loader has run out only by seeing a pass end, so the first is empty.

    If the whole epoch is `over`, they all are.
    """

    def __init__(self, loader: Any, *, cycles: bool, over: bool) -> None:
        self._loader, self._cycles, self._over, self._first = loader, cycles, over, True
        self._rest: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        if self._over:
            return
        first, rest, self._first, self._rest = self._first, self._rest, False, None
        if not first:
            yield from rest or self._loader
        elif self._cycles:
            # Two empty passes in a row would end the epoch, so see if the open one has more.
            batches = iter(self._loader)
            if head := list(itertools.islice(batches, 1)):
                self._rest = itertools.chain(head, batches)
