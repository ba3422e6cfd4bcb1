"""Stands in for a loader that had run out in the interrupted epoch, until that epoch ends."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any


class ExhaustedLoader:
    """Shows Lightning's CombinedLoader again that one of its loaders has run out.

    A CombinedLoader learns this only by seeing a pass end, so the first pass here is empty. Later
    passes are the real loader's. `cycles` says that the CombinedLoader starts a loader again when
    it runs out. If `epoch_is_over`, every pass is empty.
    """

    def __init__(self, loader: Any, *, cycles: bool, epoch_is_over: bool) -> None:
        self._loader = loader
        self._cycles = cycles
        self._epoch_is_over = epoch_is_over
        self._is_first_pass = True
        self._interrupted_pass: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        if self._epoch_is_over:
            return
        if self._is_first_pass:
            self._is_first_pass = False
            if self._cycles:
                self._interrupted_pass = self._rest_of_open_pass()
            return
        batches, self._interrupted_pass = self._interrupted_pass, None
        yield from self._loader if batches is None else batches

    def _rest_of_open_pass(self) -> Iterator[Any] | None:
        """Return None if no batch is left, since two empty passes in a row would end the epoch."""
        batches = iter(self._loader)
        first = list(itertools.islice(batches, 1))
        return itertools.chain(first, batches) if first else None
