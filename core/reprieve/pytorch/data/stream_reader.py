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

from reprieve.pytorch.attributes import assignments, rules
from reprieve.pytorch.data import accelerate, hugging_face
from reprieve.pytorch.data.attribute_state import AttributeState, Snapshot, differences
from reprieve.pytorch.data.content import content_digest
from reprieve.pytorch.data.seeding import batch_seed, call_seeded, derive, seed_all
from reprieve.pytorch.data.source import set_epoch
from reprieve.pytorch.state.objects import is_stateful
from reprieve.util import linux

# Checkpoints store these two keys of `Cursor.state`, so they must never change.
_DATASET = "dataset"
_ITERATOR = "iterator"

# A stream is opened under the seed that a batch with this index would have.
_OPENING = -1
_READING = ("__iter__", "__next__")

# The content of a stream without state is checked in each of its first batches. The gaps then grow
# with the index, up to the longest one. Stored digests depend on both numbers.
_CHECKS_PER_GAP = 8
_LONGEST_GAP = 64


@attrs.frozen(kw_only=True)
class Cursor:
    """How far one worker's stream has got."""

    count: int = 0  # The batches that it has delivered in this pass.
    ended: bool = False
    state: Any = None  # What `StreamReader.stream_state` returned at that point.
    digest: int | None = None  # Of the samples that were checked so far, if there is no state.
    # The stream's state at the start of the pass, if it has to be replayed although it has a state.
    origin: Any = None

    def for_resume(self) -> Cursor:
        return self if self.origin is None or self.ended else attrs.evolve(self, state=None)

    def to_state(self) -> dict[str, Any]:
        # Checkpoints store these keys, so they must never change.
        return {
            "count": self.count,
            "ended": self.ended,
            "state": self.state,
            "digest": self.digest,
            "origin": self.origin,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Cursor:
        return cls(
            count=state["count"],
            ended=state["ended"],
            state=state["state"],
            digest=state.get("digest"),
            origin=state.get("origin"),
        )


@attrs.frozen(kw_only=True)
class Stretch:
    """A run of batches that a pass has read at an earlier batch size.

    A stream's random draws are seeded batch by batch, so a replay must read it in the same batches.
    """

    ends: Sequence[int]  # For each worker, the count of its cursor after these batches.
    size: int  # How many samples of the whole stream each batch used up.
    kept: Sequence[int]  # The start and the end of the part of them that the rank kept.

    def to_state(self) -> dict[str, Any]:
        # Checkpoints store these keys, so they must never change.
        return {"ends": list(self.ends), "size": self.size, "kept": list(self.kept)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Stretch:
        return cls(ends=state["ends"], size=state["size"], kept=state["kept"])


# Each batch makes one of these, and a frozen class takes longer to build.
@attrs.define
class Header:
    """Goes before each batch from a reader. It is no tuple or dict, so that pinning skips it."""

    worker: int
    cursor: Cursor | None  # None marks a placeholder, which only uses up a turn of the worker.
    has_batch: bool = False


@attrs.define
class Remark(Header):
    """A header with news about the attributes of the stream, which may be a worker's copy."""

    left_out: str | None = None  # Reading changes this one, and the stream's state lacks it.
    final: Snapshot | None = None  # As a persistent worker has them at the end of its pass.


@attrs.define
class Mismatch(Header):
    """The last placeholder of a replay that has not given the samples of the earlier attempt."""


class StreamReader(IterableDataset[Any]):
    """Yields `[header, batch]` for each batch of a stream. Each worker has a copy of the reader.

    `loader` says how samples are batched and collated. Without it, each item is a batch already.
    """

    def __init__(
        self, stream: Any, loader: DataLoader[Any] | None, seed: int, attributes: AttributeState
    ) -> None:
        self.user_dataset = stream
        self._attributes = attributes
        self._is_persistent = loader is not None and loader.persistent_workers
        # What the attributes of each worker's copy are to be, if its pass does not start afresh.
        self.start_attributes: Mapping[int, Snapshot] = {}
        self._seed = seed
        self._collate = None if loader is None else loader.collate_fn
        self._batch_size = None if loader is None else loader.batch_size
        self._drop_last = loader is not None and loader.drop_last
        # The number is a tensor so that it can be shared with persistent workers.
        self.pass_number = torch.zeros(1, dtype=torch.int64, device="cpu")
        # Where each worker starts the next pass. If empty, the stream is simply opened as it is.
        self.start_cursors: Sequence[Cursor] = ()
        self.start_stretches: Sequence[Stretch] = ()  # These lead up to `start_cursors`.
        self._iterator: Any = None
        self._just_loaded_state = False
        self._digest: int | None = None  # As in `Cursor`.
        self._next_check = -1  # The index of the next batch to check, or -1 if there is a state.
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
        stretches, self.start_stretches = self.start_stretches, ()
        cursor = cursors[worker] if cursors else Cursor()
        pass_seed = derive(self._seed, pass_number, worker)

        def with_seed(index: int, work: Callable[..., Any], *arguments: Any) -> Any:
            if info is None:
                return call_seeded(batch_seed(pass_seed, index), work, *arguments)
            seed_all(batch_seed(pass_seed, index))  # A worker has no random state to put back.
            return work(*arguments)

        snapshots, self.start_attributes = self.start_attributes, {}
        if worker in snapshots:
            self._attributes.restore(snapshots[worker])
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
        rebatched = stretches[-1].ends[worker] if stretches and cursor.state is None else 0
        opens_whole = rebatched > 0 and accelerate.is_sliced(self.user_dataset)
        before = None if first_index else self._attributes.capture()
        origin = with_seed(_OPENING, self._open, pass_number, cursor, opens_whole)
        self._digest = None
        has_state = self.has_usable_state()
        # A state that leaves out what reading changes is of no use. The first batch may show that,
        # and so may later ones at growing gaps.
        next_look = 0 if has_state and origin is not None and before is not None else -1
        replays_from = cursor.origin if cursor.count else None
        # A collator may draw or count, and a worker's copy cannot be restored from the outside.
        collates_all = info is not None and not rules.is_code(self._collate)
        self._next_check = -1 if has_state and cursor.digest is None else 0
        for index in range(rebatched):
            stretch = next(each for each in stretches if index < each.ends[worker])
            read = with_seed(index, self._replay_batch, index, stretch)
            if not read:
                return
            # Accelerate pads a short batch, so its samples are not those that were delivered.
            is_padded = read < stretch.size and stretch.kept[1] - stretch.kept[0] < stretch.size
            if is_padded:
                cursor = attrs.evolve(cursor, digest=None)
            yield [self._placeholder(worker, index, cursor), None]
        if opens_whole:
            self._iterator = accelerate.slice_rest(self.user_dataset, self._iterator)
        for index in itertools.count(first_index + rebatched):
            is_new = index >= cursor.count
            if index and index == next_look:
                before = self._attributes.capture()
            collates = is_new or collates_all
            batches, may_have_more = with_seed(index, self._read_batch, index, collates)
            if self._just_loaded_state and index == 0 and not batches:
                # The state was from the end of the previous pass, which the stream has only now
                # finished. Opening the stream once more starts the new pass.
                with_seed(_OPENING, self._open, pass_number, Cursor())
                batches, may_have_more = with_seed(index, self._read_batch, index, True)
            self._just_loaded_state = False
            left_out = None
            if index == next_look and before is not None:
                left_out = self._left_out_of_state(before, in_worker=info is not None)
                replays_from = origin if left_out else replays_from
                next_look = -1 if left_out else 4 * index + 1
            if batches and not is_new:
                yield [self._placeholder(worker, index, cursor), None]
            else:
                # In the main process, the state is taken only when a save needs it.
                takes_state = has_state and info is not None
                after = Cursor(
                    count=index + len(batches),
                    ended=not may_have_more,
                    state=copy.deepcopy(self.stream_state()) if takes_state else None,
                    digest=None if has_state else self._digest,
                    origin=replays_from,
                )
                header = Header(worker, after, bool(batches))
                keeps_copy = not may_have_more and self._is_persistent
                if left_out or keeps_copy:
                    final = self._attributes.capture() if keeps_copy else None
                    header = Remark(worker, after, bool(batches), left_out, final)
                yield [header, batches[0] if batches else None]
            if not may_have_more:
                return

    def _left_out_of_state(self, before: Snapshot, *, in_worker: bool) -> str | None:
        """Return an attribute that has changed since `before`, and that may decide a sample."""
        stream = (
            self.user_dataset.dataset
            if accelerate.is_sliced(self.user_dataset)
            else self.user_dataset
        )
        kind = type(stream)
        read = {name for each in _READING for name in assignments.used_by(kind, each).read}
        collator_reads = assignments.used_by(type(self._collate), "__call__").read
        for path in differences(before, self._attributes.capture()):
            root, name = path.split("/")[:2]
            # In the main process the collator is simply restored.
            if name in read if root == kind.__name__ else in_worker and name in collator_reads:
                return path
        return None

    def _placeholder(self, worker: int, index: int, target: Cursor) -> Header:
        """Return the header for a replayed batch. The last one tells how the replay compares."""
        differs = index == target.count - 1 and target.digest not in (None, self._digest)
        return Mismatch(worker, None) if differs else Header(worker, None)

    def _open(self, pass_number: int, cursor: Cursor, opens_whole: bool = False) -> Any:
        """Return the `origin` for this pass, or None if it is not known."""
        # The epoch and the state are applied in the order in which they first arose.
        stream = self.user_dataset
        if opens_whole:
            _set_epoch_in_turn(pass_number, stream)
            self._iterator = accelerate.open_whole_stream(stream)
            return None
        if cursor.count and cursor.state is not None:
            _set_epoch_in_turn(pass_number, stream)
            self._load_state(cursor, _DATASET, stream)
            self._iterator = iter(stream)
            self._load_state(cursor, _ITERATOR, self._iterator)
            return None
        # Any state is from the previous pass, whose iterator is of no further use.
        self._load_state(Cursor(state=cursor.origin) if cursor.count else cursor, _DATASET, stream)
        origin = cursor.origin if cursor.count else self._origin()
        _set_epoch_in_turn(pass_number, stream)
        self._iterator = iter(stream)
        return origin

    def _origin(self) -> dict[str, Any] | None:
        stream = self.user_dataset
        if not is_stateful(stream) or rules.is_handle_type(type(stream)):
            return {}
        try:
            return {_DATASET: copy.deepcopy(stream.state_dict())}
        except Exception:  # A stream may have a state only once it is open.
            return {}

    def _load_state(self, cursor: Cursor, key: str, target: Any) -> None:
        if cursor.state is not None and key in cursor.state:
            target.load_state_dict(copy.deepcopy(cursor.state[key]))
            self._just_loaded_state = True

    def _read_samples(self, count: int) -> list[Any]:
        # islice would call iter() again, and some iterators start over when that happens.
        return list(map(next, itertools.repeat(self._iterator, count)))

    def _check(self, index: int, samples: list[Any]) -> None:
        """Add samples to the digest, before collation or training can change them in place."""
        # Reading a device's tensor waits for that device, so only the first batch of a pass does.
        self._digest = derive(self._digest, content_digest(samples, read_devices=index == 0))
        self._next_check = index + min(1 + index // _CHECKS_PER_GAP, _LONGEST_GAP)

    def _replay_batch(self, index: int, stretch: Stretch) -> int:
        """Read a batch of an earlier size, and return how many samples it had."""
        samples = self._read_samples(stretch.size)
        if index == self._next_check:
            self._check(index, samples[stretch.kept[0] : stretch.kept[1]])
        return len(samples)

    def _read_batch(self, index: int, collate: bool) -> tuple[list[Any], bool]:
        """Return a list of one batch or of none, and whether the stream may have more."""
        size = self._batch_size or 1
        samples = self._read_samples(size)
        is_full = len(samples) == size
        if not samples or (self._drop_last and not is_full):
            return [], False
        if index == self._next_check:
            self._check(index, samples)
        batch = samples if self._batch_size else samples[0]
        if collate and self._collate:
            batch = self._collate(batch)
        return [batch], is_full


def _set_epoch_in_turn(pass_number: int, stream: Any) -> None:
    """Let one worker at a time call `set_epoch`.

    A stream of `datasets` keeps its epoch in memory that the workers share, and sets it by adding
    the difference. Two workers at once would add it twice, and read another epoch's files.
    """
    with linux.sibling_lock() if get_worker_info() else contextlib.nullcontext():
        set_epoch(pass_number, stream)
