"""The source for a loader from Accelerate's `prepare`. Every use of its internals is here.

Accelerate's own iteration has to run. It moves batches to the device, distributes them over the
ranks, and sets `end_of_dataloader`, on which `gather_for_metrics` and the gradient sync of a short
last accumulation window depend. So only the DataLoader underneath it is replaced.

Accelerate reads ahead of what it delivers. The inner source's state is therefore remembered after
each read, and a save gets the state that belongs to the last batch that was delivered.

A *dispatcher* is the kind of prepared loader that reads on rank 0 alone, and sends each rank its
part of the batch.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import attrs
import torch

from reprieve.pytorch import rng
from reprieve.pytorch.data.rebatch import batch_count
from reprieve.pytorch.data.source import (
    LazyState,
    NewPosition,
    SavedPosition,
    Source,
    WrapperSource,
    copy_now,
    length_of,
)


def is_prepared(loader: object) -> bool:
    return _inherits_from(loader, "DataLoaderAdapter")


def slices_one_stream(loader: object) -> bool:
    """Whether every rank reads the same stream, and keeps its slice of each global batch."""
    return is_sliced(getattr(loader, "dataset", None))


def group_size(loader: Any) -> int:
    """Return how many batches a prepared loader reads for each batch that it delivers."""
    reads_for_all = _inherits_from(loader, "DataLoaderDispatcher") and not loader.split_batches
    return int(loader.state.num_processes) if reads_for_all else 1


def is_sliced(stream: object) -> bool:
    return _inherits_from(stream, "IterableDatasetShard")


def global_batch_size(sliced: Any) -> int:
    return int(sliced.batch_size * (1 if sliced.split_batches else sliced.num_processes))


def own_slice(sliced: Any) -> list[int]:
    """Return the start and the end of this rank's part of each global batch."""
    size = global_batch_size(sliced) // sliced.num_processes
    return [sliced.process_index * size, (sliced.process_index + 1) * size]


def open_whole_stream(sliced: Any) -> Iterator[Any]:
    """Open the stream inside a sliced one, just as Accelerate would open it."""
    generator = getattr(sliced.dataset, "generator", None)
    if isinstance(generator, torch.Generator) and not hasattr(sliced.dataset, "set_epoch"):
        generator.manual_seed(sliced.epoch)
    samples: Iterator[Any] = iter(sliced.dataset)
    return samples


def slice_rest(sliced: Any, samples: Iterator[Any]) -> Iterator[Any]:
    """Return this rank's part of what is left of an iterator from `open_whole_stream`."""
    sliced, end = copy.copy(sliced), object()
    # Accelerate calls iter() again, and some iterators start over when that happens.
    sliced.dataset = _until(end, lambda: next(samples, end))
    rest: Iterator[Any] = iter(sliced)
    return rest


def _until(end: object, draw: Callable[[], Any]) -> Iterator[Any]:
    # The built-in iter(draw, end) would compare each sample with ==, which an array cannot answer.
    while (sample := draw()) is not end:
        yield sample


def _inherits_from(value: object, class_name: str) -> bool:
    # Names are compared so that Accelerate need not be imported. `type` is used because the
    # `__class__` of a prepared loader claims to be that of the loader inside it.
    return any(
        base.__module__ == "accelerate.data_loader" and base.__name__ == class_name
        for base in type(value).__mro__
    )


class _BaseLoaderProxy:
    """Has the attributes of the DataLoader that it replaces, and yields the given batches."""

    def __init__(self, original: Any, batches: Iterator[Any]) -> None:
        self._original = original
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches

    def __len__(self) -> int:
        return len(self._original)

    def __getattr__(self, name: str) -> Any:
        if name == "state_dict":  # Accelerate would call it for every batch.
            raise AttributeError(name)
        return getattr(self._original, name)


class AccelerateSource(WrapperSource):
    KIND = "PreparedSource"  # Checkpoints store this name.

    def __init__(self, loader: Any, inner: Source) -> None:
        super().__init__(inner)
        self._loader = loader
        self._is_dispatcher = _inherits_from(loader, "DataLoaderDispatcher")
        # The number of ranks that this process reads for.
        self._ranks: int = loader.state.num_processes if self._is_dispatcher else 1
        self._group_size = group_size(loader)
        # A dispatcher pads a short last batch with the first rows of the pass. A resume does not
        # read those rows again, so they are saved.
        self._pads_last_batch = self._ranks > 1 and not loader._drop_last
        self._first_rows: list[Any] = []
        self._delivered_state: LazyState | None = None
        self._delivered_last_batch = False
        # After a change of world size or batch size, the batches that a pass has read may not make
        # up whole groups. This holds the number of that pass, and how many are over or short.
        self._extra_reads = [0, 0]
        self._converted_pass: int | None = None  # The pass in which such a change came.

    def batches(self, pass_number: int, start: int) -> Generator[Any]:
        inner_start = _batches_read(pass_number, start, self._group_size, self._extra_reads)
        is_resumed = inner_start > 0
        if is_resumed and self._delivered_last_batch:
            return
        loader, original = self._loader, self._loader.base_dataloader
        undelivered_states: collections.deque[LazyState] = collections.deque()
        reading = self._read(pass_number, inner_start, undelivered_states.append)
        loader.base_dataloader = _BaseLoaderProxy(original, reading)
        loader.iteration = pass_number
        # `gather_for_metrics` cuts the last batch to the remainder that a whole pass would have.
        # The rest of a converted pass ends in a short batch instead, of which nothing may be cut.
        has_other_remainder = pass_number == self._converted_pass and not (
            self._is_dispatcher or slices_one_stream(loader)
        )
        delivering = iter(loader)
        try:
            if is_resumed:
                # As it starts a pass, Accelerate may copy rank 0's random state to the other ranks.
                # The restored random state is from after that copy.
                with rng.kept():
                    dummies = 1 if self._pads_last_batch else 0  # See `_read`.
                    first = list(itertools.islice(delivering, dummies, dummies + 1))
            else:
                first = []
            for batch in itertools.chain(first, delivering):
                for _ in range(min(self._group_size, len(undelivered_states))):
                    self._delivered_state = undelivered_states.popleft()
                self._delivered_last_batch = loader.end_of_dataloader
                if has_other_remainder:
                    loader.remainder = 0
                yield batch
        finally:
            self._delivered_state = None
            delivering.close()
            reading.close()
            loader.end()  # Accelerate calls this itself only if the pass is read to its end.
            loader.base_dataloader = original

    def _read(
        self, pass_number: int, start: int, remember: Callable[[LazyState], None]
    ) -> Generator[Any]:
        """Yield the inner source's batches to Accelerate, and `remember` the state after each."""
        first_group: list[Any] = []
        with contextlib.closing(self.inner.batches(pass_number, start)) as batches:
            for index, batch in enumerate(batches):
                remember(self.inner.lazy_state())
                if self._pads_last_batch and start and index == 0:
                    if not self._first_rows:  # A change of world size has dropped the saved rows.
                        self._save_first_rows([batch] * self._group_size)
                    # The dispatcher pads with the first rows that it sees. So it first gets a dummy
                    # batch made of the saved rows, which `batches` throws away.
                    yield from [self._first_rows_shaped_like(batch)] * self._group_size
                if self._pads_last_batch and not start and index < self._group_size:
                    first_group.append(batch)
                    if len(first_group) == self._group_size:
                        self._save_first_rows(first_group)
                yield batch

    def _save_first_rows(self, group: list[Any]) -> None:
        """Keep one row for each rank, of each tensor in the global batch that `group` makes up."""
        from accelerate.utils import concatenate, recursively_apply, slice_tensors

        head = slice(self._ranks)
        global_batch = concatenate([slice_tensors(batch, head) for batch in group])
        rows: list[Any] = []
        recursively_apply(
            lambda tensor: rows.append(tensor.clone()), slice_tensors(global_batch, head)
        )
        self._first_rows = rows

    def _first_rows_shaped_like(self, batch: Any) -> Any:
        from accelerate.utils import recursively_apply

        rows = iter(self._first_rows)
        return recursively_apply(lambda _: next(rows), batch)

    def split_info(self, pass_number: int) -> dict[str, Any]:
        # Checkpoints store these keys, so they must never change. "whole" says that the position of
        # rank 0 is that of the whole job.
        info = {"group": self._group_size, "whole": self._is_dispatcher}
        return self.inner.split_info(pass_number) | info

    def reshard(self, saved: SavedPosition) -> NewPosition:
        old_group_size = saved.split_info.get("group", 1)
        old_extra_reads = saved.state.get("beyond", [0, 0])
        inner_saved = attrs.evolve(
            saved,
            state=saved.state["inner"],
            position=_batches_read(
                saved.pass_number, saved.position, old_group_size, old_extra_reads
            ),
            same_on_all_ranks=saved.same_on_all_ranks or self._is_dispatcher,
        )
        inner = self.inner.reshard(inner_saved)
        position = inner.position // self._group_size
        inner_length = length_of(self._loader.base_dataloader) if self._group_size > 1 else None
        if saved.is_open and inner_length is not None and 0 < inner.position <= inner_length:
            # The position is counted from the end, so that the last batch has the last index.
            inner_left = inner_length - inner.position
            left = batch_count(inner_left, self._group_size, self._loader._drop_last)
            position = len(self._loader) - left
        state = {
            **saved.state,
            "inner": inner.state,
            "first_rows": [],
            "beyond": [saved.pass_number, inner.position - position * self._group_size],
        }
        return attrs.evolve(inner, state=state, position=position)

    def state_dict(self) -> dict[str, Any]:
        if self._delivered_state is None or self._delivered_last_batch:
            inner_state = self.inner.state_dict()
        else:
            inner_state = self._delivered_state()
        # Checkpoints store these keys, so they must never change.
        return {
            "inner": inner_state,
            "ended": self._delivered_last_batch,
            "first_rows": self._first_rows,
            "beyond": self._extra_reads,
        }

    def lazy_state(self) -> LazyState:
        return copy_now(self.state_dict())

    def restore_layout(self, state: Mapping[str, Any]) -> None:
        self.inner.restore_layout(state["inner"])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._delivered_last_batch = state["ended"]
        self._first_rows = state["first_rows"]
        self._extra_reads = state.get("beyond", [0, 0])
        converted = state["inner"].get("rest") or state["inner"].get("rebatched")
        self._converted_pass = converted["pass"] if converted else None
        self.inner.load_state_dict(state["inner"])


def _batches_read(pass_number: int, delivered: int, group_size: int, extra_reads: list[int]) -> int:
    """Convert a position of the prepared loader into a position of the inner source."""
    resharded_pass, extra = extra_reads
    if pass_number == resharded_pass:
        return delivered * group_size + extra
    return delivered * group_size
