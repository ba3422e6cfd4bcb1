"""Loaders from Accelerate's `prepare`. All use of the inside of those is here.

Accelerate's own iteration has to run: it places batches, deals them out to the ranks, and sets
`end_of_dataloader`, on which the sync of a short last window and `gather_for_metrics` depend. So
only the loader under it is replaced. It reads ahead of what it delivers, so the state that is saved
is the one that was marked when the last delivered batch was read.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import attrs

from reprieve.pytorch import rng
from reprieve.pytorch.data.source import Bookmark, Layer, Move, Source


def _is(value: object, name: str) -> bool:
    # Not isinstance: these claim the class of the loader inside them.
    kinds = type(value).__mro__
    return any(
        (kind.__module__, kind.__name__) == ("accelerate.data_loader", name) for kind in kinds
    )


def is_prepared(loader: object) -> bool:
    return _is(loader, "DataLoaderAdapter")


def slices_one_stream(loader: object) -> bool:
    return _is(getattr(loader, "dataset", None), "IterableDatasetShard")


class _StandIn:
    """Looks like the loader that it replaces, and yields our batches."""

    def __init__(self, original: Any, batches: Iterator[Any]) -> None:
        self._original, self._batches = original, batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches

    def __len__(self) -> int:
        return len(self._original)

    def __getattr__(self, name: str) -> Any:
        if name == "state_dict":  # Accelerate would ask for it on every batch
            raise AttributeError(name)
        return getattr(self._original, name)


class PreparedSource(Layer):
    KIND = "PreparedSource"

    def __init__(self, loader: Any, inner: Source) -> None:
        super().__init__(inner)
        self._loader = loader
        dispatches = _is(loader, "DataLoaderDispatcher")
        self._dispatches = dispatches
        self._ranks: int = loader.state.num_processes if dispatches else 1
        # How many batches are read for each one that is delivered.
        self._group = 1 if not dispatches or loader.split_batches else self._ranks
        # A dispatcher pads a short last batch with the first rows of the pass.
        self._pads = self._ranks > 1 and not loader._drop_last
        self._first_rows: list[Any] = []
        self._delivered: Bookmark | None = None
        self._ended = False
        # After a change of world size: a pass, and the batches read beyond its whole groups.
        self._beyond = [0, 0]

    @staticmethod
    def _batches_read(number: int, delivered: int, group: int, beyond: list[int]) -> int:
        return delivered * group + (beyond[1] if beyond[0] == number else 0)

    def batches(self, number: int, start: int) -> Generator[Any]:
        start = self._batches_read(number, start, self._group, self._beyond)
        if start and self._ended:
            return
        loader, original = self._loader, self._loader.base_dataloader
        marks: collections.deque[Bookmark] = collections.deque()
        reading = self._read(number, start, marks.append)
        loader.base_dataloader = _StandIn(original, reading)
        loader.iteration = number
        delivering = iter(loader)
        try:
            # It may copy rank 0's random state to the others as it starts. That has been done.
            with rng.kept() if start else contextlib.nullcontext():
                first = list(
                    itertools.islice(delivering, *((1, 2) if start and self._pads else (1,)))
                )
            for batch in itertools.chain(first, delivering):
                for _ in range(min(self._group, len(marks))):
                    self._delivered = marks.popleft()
                self._ended = loader.end_of_dataloader
                yield batch
        finally:
            self._delivered = None
            delivering.close()
            reading.close()
            loader.end()  # it does so itself only when it is read to its end
            loader.base_dataloader = original

    def _read(self, number: int, start: int, mark: Callable[[Bookmark], None]) -> Generator[Any]:
        first_group: list[Any] = []
        with contextlib.closing(self.inner.batches(number, start)) as batches:
            for index, batch in enumerate(batches):
                mark(self.inner.bookmark())
                if self._pads and start and not index:
                    if not self._first_rows:  # the world size has changed
                        self._note_first_rows([batch] * self._group)
                    # A batch to be thrown away, so that the dispatcher sees those rows first.
                    yield from [self._like(batch)] * self._group
                if self._pads and not start and index < self._group:
                    first_group.append(batch)
                    if len(first_group) == self._group:
                        self._note_first_rows(first_group)
                yield batch

    def _note_first_rows(self, group: list[Any]) -> None:
        from accelerate.utils import concatenate, recursively_apply, slice_tensors

        self._first_rows = rows = []
        first = slice_tensors(
            concatenate([slice_tensors(b, slice(self._ranks)) for b in group]), slice(self._ranks)
        )
        recursively_apply(lambda tensor: rows.append(tensor.clone()), first)

    def _like(self, batch: Any) -> Any:
        from accelerate.utils import recursively_apply

        rows = iter(self._first_rows)
        return recursively_apply(lambda _: next(rows), batch)

    def spread(self, number: int) -> dict[str, Any]:
        # A dispatcher reads on rank 0 alone, so that rank's place is the whole job's.
        return self.inner.spread(number) | {"group": self._group, "whole": self._dispatches}

    def move(self, move: Move) -> tuple[Mapping[str, Any], int]:
        saved, group = move.state, move.spread.get("group", 1)
        read = self._batches_read(move.number, move.position, group, saved.get("beyond", [0, 0]))
        alike = move.alike or self._dispatches
        inner, read = self.inner.move(
            attrs.evolve(move, state=saved["inner"], position=read, alike=alike)
        )
        position, beyond = divmod(read, self._group)
        return {
            **saved,
            "inner": inner,
            "first_rows": [],
            "beyond": [move.number, beyond],
        }, position

    def state_dict(self) -> dict[str, Any]:
        ahead = None if self._ended else self._delivered
        inner = ahead() if ahead else self.inner.state_dict()
        own = {"ended": self._ended, "first_rows": self._first_rows, "beyond": self._beyond}
        return {"inner": inner, **own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._ended, self._first_rows = state["ended"], state["first_rows"]
        self._beyond = state.get("beyond", [0, 0])
        self.inner.load_state_dict(state["inner"])
