"""Reads one stream batch by batch, in a loader worker or in the main process.

This is the half of `iterable.py` that may run in a worker. Each batch is read under a seed of its
own, and goes to the main process together with the cursor that follows it.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from reprieve.pytorch.data import hugging_face
from reprieve.pytorch.data.seeding import call_seeded, derive, seed_all
from reprieve.pytorch.data.source import set_epoch
from reprieve.pytorch.state.objects import is_stateful

# Checkpoints store these two keys of `Cursor.state`, so they must never change.
_DATASET = "dataset"
_ITERATOR = "iterator"

# A stream is opened under the seed that a batch with this index would have.
_OPENING = -1


@attrs.frozen(kw_only=True)
class Cursor:
    """How far one worker's stream has got."""

    count: int = 0  # The batches that it has delivered in this pass.
    ended: bool = False
    state: Any = None  # What `StreamReader.stream_state` returned at that point.

    def to_state(self) -> dict[str, Any]:
        # Checkpoints store these keys, so they must never change.
        return {"count": self.count, "ended": self.ended, "state": self.state}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Cursor:
        return cls(count=state["count"], ended=state["ended"], state=state["state"])


@attrs.frozen
class Header:
    """Goes before each batch from a reader. It is no tuple or dict, so that pinning skips it."""

    worker: int
    cursor: Cursor | None  # None marks a placeholder, which only uses up a turn of the worker.
    has_batch: bool = False


class StreamReader(IterableDataset[Any]):
    """Yields `[header, batch]` for each batch of a stream. Each worker has a copy of the reader.

    `loader` says how samples are batched and collated. Without it, each item is a batch already.
    """

    def __init__(self, stream: Any, loader: DataLoader[Any] | None, seed: int) -> None:
        self.user_dataset = stream
        self._seed = seed
        self._collate = None if loader is None else loader.collate_fn
        self._batch_size = None if loader is None else loader.batch_size
        self._drop_last = loader is not None and loader.drop_last
        # The number is a tensor so that it can be shared with persistent workers.
        self.pass_number = torch.zeros(1, dtype=torch.int64, device="cpu")
        # Where each worker starts the next pass. If empty, the stream is simply opened as it is.
        self.start_cursors: Sequence[Cursor] = ()
        self._iterator: Any = None
        self._just_loaded_state = False
        self.has_shuffle_buffer = hugging_face.has_shuffle_buffer(stream)

    def has_usable_state(self) -> bool:
        if self.has_shuffle_buffer:
            return False
        return is_stateful(self.user_dataset) or is_stateful(self._iterator)

    def stream_state(self) -> dict[str, Any] | None:
        """Return the states of the dataset and of its iterator, or None if neither is usable."""
        if self.has_shuffle_buffer:
            return None
        state = {}
        if is_stateful(self.user_dataset):
            state[_DATASET] = self.user_dataset.state_dict()
        if self._iterator is not self.user_dataset and is_stateful(self._iterator):
            state[_ITERATOR] = self._iterator.state_dict()
        return state or None

    def __iter__(self) -> Iterator[list[Any]]:
        info = get_worker_info()
        worker = 0 if info is None else info.id
        pass_number = int(self.pass_number)
        # The cursors are for one pass only. A persistent worker gets no new ones after it.
        cursors, self.start_cursors = self.start_cursors, ()
        cursor = cursors[worker] if cursors else Cursor()
        pass_seed = derive(self._seed, pass_number, worker)

        def with_seed(index: int, work: Callable[..., Any], *arguments: Any) -> Any:
            if info is None:
                return call_seeded(derive(pass_seed, index), work, *arguments)
            seed_all(derive(pass_seed, index))  # A worker has no random state to put back.
            return work(*arguments)

        if cursor.ended:
            # Nothing is left of this pass, but the next pass may depend on the state.
            self._load_state(cursor, _DATASET, self.user_dataset)
            return
        # A stream that has no state is replayed from its start.
        first_index = 0 if cursor.state is None else cursor.count
        # A DataLoader asks its workers in turn, and always begins with the first. A worker that is
        # ahead of another has had its turn in the round that was interrupted.
        if first_index and first_index > min(other.count for other in cursors if not other.ended):
            yield [Header(worker, None), None]
        with_seed(_OPENING, self._open, pass_number, cursor)
        for index in itertools.count(first_index):
            is_new = index >= cursor.count
            batches, may_have_more = with_seed(index, self._read_batch, is_new)
            if self._just_loaded_state and index == 0 and not batches:
                # The state was from the end of the previous pass, which the stream has only now
                # finished. Opening the stream once more starts the new pass.
                with_seed(_OPENING, self._open, pass_number, Cursor())
                batches, may_have_more = with_seed(index, self._read_batch, True)
            self._just_loaded_state = False
            if batches and not is_new:
                yield [Header(worker, None), None]
            else:
                # In the main process, the state is taken only when a save needs it.
                state = None if info is None else copy.deepcopy(self.stream_state())
                after = Cursor(count=index + len(batches), ended=not may_have_more, state=state)
                yield [Header(worker, after, bool(batches)), batches[0] if batches else None]
            if not may_have_more:
                return

    def _open(self, pass_number: int, cursor: Cursor) -> None:
        # The epoch and the state are applied in the order in which they first arose.
        if cursor.count:
            set_epoch(pass_number, self.user_dataset)
            self._load_state(cursor, _DATASET, self.user_dataset)
            self._iterator = iter(self.user_dataset)
            self._load_state(cursor, _ITERATOR, self._iterator)
        else:
            # Any state is from the previous pass, whose iterator is of no further use.
            self._load_state(cursor, _DATASET, self.user_dataset)
            set_epoch(pass_number, self.user_dataset)
            self._iterator = iter(self.user_dataset)

    def _load_state(self, cursor: Cursor, key: str, target: Any) -> None:
        if cursor.state is not None and key in cursor.state:
            target.load_state_dict(copy.deepcopy(cursor.state[key]))
            self._just_loaded_state = True

    def _read_batch(self, collate: bool) -> tuple[list[Any], bool]:
        """Return a list of one batch or of none, and whether the stream may have more."""
        size = self._batch_size or 1
        samples: list[Any] = []
        # islice would call iter() again, and some iterators start over when that happens.
        with contextlib.suppress(StopIteration):
            while len(samples) < size:
                samples.append(next(self._iterator))
        is_full = len(samples) == size
        if not samples or (self._drop_last and not is_full):
            return [], False
        batch = samples if self._batch_size else samples[0]
        if collate and self._collate:
            batch = self._collate(batch)
        return [batch], is_full
