"""Iterable datasets and plain iterables.

Each worker reads a stream of its own, so there is one cursor per worker. A stream with a
`state_dict`, on itself or on its iterator, resumes through that. Any other is read again up to its
cursor, under the same seeds.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from reprieve.errors import ReprieveError
from reprieve.pytorch.data import hugging_face
from reprieve.pytorch.data.seeding import derive, seed_all, seeded
from reprieve.pytorch.data.source import (
    Bookmark,
    Move,
    Seeds,
    copied,
    length_of,
    pins,
    rebuild,
    scaled,
    set_epoch,
)
from reprieve.pytorch.inexact import warn_inexact
from reprieve.pytorch.state.objects import is_stateful
from reprieve.util.log import log
from reprieve.util.progress_log import log_progress


@attrs.frozen(kw_only=True)
class _Cursor:
    count: int = 0  # batches delivered in this pass
    ended: bool = False
    state: Any = None


@attrs.frozen
class _Note:
    """Goes with each item from a worker. A class of its own, so that pinning leaves it alone."""

    worker: int
    cursor: _Cursor | None  # None: the item only keeps the worker's place in the round robin
    has_batch: bool = False


class _Reader(IterableDataset[Any]):
    """Reads one worker's stream, in that worker or in the main process."""

    def __init__(self, inner: Any, loader: DataLoader[Any] | None, noise: int) -> None:
        self.inner, self._noise = inner, noise
        self._collate = None if loader is None else loader.collate_fn
        self._size = None if loader is None else loader.batch_size
        self._drop_last = loader is not None and loader.drop_last
        self.number = torch.zeros(1, dtype=torch.int64, device="cpu")  # shared with the workers
        self.cursors: Sequence[_Cursor] = ()  # where the next pass starts, if not at the start
        self._iterator: Any = None
        self._just_loaded = False
        self.drops_a_buffer = hugging_face.drops_a_buffer(inner)

    def is_stateful(self) -> bool:
        return not self.drops_a_buffer and (is_stateful(self.inner) or is_stateful(self._iterator))

    def state(self) -> Any:
        if self.drops_a_buffer:
            return None
        holders = {"dataset": self.inner}
        if self._iterator is not self.inner:
            holders["iterator"] = self._iterator
        return {key: it.state_dict() for key, it in holders.items() if is_stateful(it)} or None

    def __iter__(self) -> Iterator[list[Any]]:
        info = get_worker_info()
        worker, number = (info.id if info else 0), int(self.number)
        cursors, self.cursors = self.cursors, ()
        cursor = cursors[worker] if cursors else _Cursor()
        noise = derive(self._noise, number, worker)

        def run(index: int, work: Callable[..., Any], *arguments: Any) -> Any:
            if info is None:
                return seeded(derive(noise, index), work, *arguments)
            seed_all(derive(noise, index))
            return work(*arguments)

        if cursor.ended:
            self._load(cursor, "dataset", self.inner)
            return
        first = 0 if cursor.state is None else cursor.count
        if first and first > min(other.count for other in cursors if not other.ended):
            yield [_Note(worker, None), None]  # it has had its turn in this round
        run(-1, self._open, number, cursor)
        for index in itertools.count(first):
            batches, more = run(index, self._read, index >= cursor.count)
            if self._just_loaded and index == 0 and not batches:
                # That state was from the end of the pass before. Only now does it start over.
                run(-1, self._open, number, _Cursor())
                batches, more = run(index, self._read, True)
            self._just_loaded = False
            if batches and index < cursor.count:
                yield [_Note(worker, None), None]
            else:
                # In the main process, the state can wait until a save needs it.
                state = copy.deepcopy(self.state()) if info else None
                now = _Cursor(count=index + len(batches), ended=not more, state=state)
                yield [_Note(worker, now, bool(batches)), batches[0] if batches else None]
            if not more:
                return

    def _load(self, cursor: _Cursor, key: str, holder: Any) -> None:
        if cursor.state is not None and key in cursor.state:
            holder.load_state_dict(copy.deepcopy(cursor.state[key]))
            self._just_loaded = True

    def _open(self, number: int, cursor: _Cursor) -> None:
        # In the order in which they happened: a new pass sets the epoch after the state arose.
        if cursor.count:
            set_epoch(number, self.inner)
        self._load(cursor, "dataset", self.inner)
        if not cursor.count:
            set_epoch(number, self.inner)
        self._iterator = iter(self.inner)
        if cursor.count:
            self._load(cursor, "iterator", self._iterator)

    def _read(self, wanted: bool) -> tuple[list[Any], bool]:
        """One batch or none, and whether the stream may have more."""
        items: list[Any] = []
        # Not islice: it calls iter() again, and some iterators start over when that happens.
        with contextlib.suppress(StopIteration):
            while len(items) < (self._size or 1):
                items.append(next(self._iterator))
        full = len(items) == (self._size or 1)
        if not items or (self._drop_last and not full):
            return [], False
        batch = items if self._size else items[0]
        return [self._collate(batch) if wanted and self._collate else batch], full


class StreamSource:
    """`loader` is the DataLoader around `inner`, or None if `inner` is read as it is."""

    KIND = "StreamSource"

    def __init__(
        self, inner: Any, loader: DataLoader[Any] | None, seeds: Seeds, label: str
    ) -> None:
        self._loader, self._label = loader, label
        # A stream orders itself, so what it draws decides the order as well as the noise.
        self._seed = seeds.noise if loader is not None else seeds.order
        self._reader = _Reader(inner, loader, self._seed)
        self._cursors: list[_Cursor] = []
        self._workers = self._wanted_workers = 0 if loader is None else loader.num_workers
        self._persistent: DataLoader[Any] | None = None
        self._live = False  # whether the readers are where the cursors say

    def batches(self, number: int, start: int) -> Generator[Any]:
        self._begin(number, start)
        replay = sum(c.count for c in self._cursors if c.state is None and not c.ended)
        if self._reader.drops_a_buffer and (replay or not number):
            log.warning(
                "%s has a shuffle buffer, which `datasets` does not save, so a resume reads its "
                "pass again up to where it was; if that takes too long, shuffle the files instead",
                self._label,
            )
        elif replay and not isinstance(self._reader.inner, (Sequence, torch.Tensor)):
            log.warning(
                "%s has no state_dict(), so it is read again up to batch %d; give the "
                "stream state_dict() and load_state_dict() to resume at once",
                *(self._label, replay),
            )
        items = iter(self._items(number))
        self._live, ended = True, False
        try:
            if replay:
                items = self._replay(items, replay)
            for note, batch in items:
                if note.cursor is not None:
                    self._cursors[note.worker] = note.cursor
                    if note.has_batch:
                        yield batch
            ended = True
        finally:
            if self._workers and not ended:
                self.close()  # they have read ahead of what was delivered

    def _begin(self, number: int, start: int) -> None:
        if not start:
            keeps = not self._workers or (
                self._loader is not None and self._loader.persistent_workers
            )
            carried = self._cursors if keeps and self._workers == self._wanted_workers else []
            if self._workers != self._wanted_workers:
                self._workers, self._persistent = self._wanted_workers, None
            self._cursors = [_Cursor(state=cursor.state) for cursor in carried]
            self._cursors = self._cursors or [_Cursor()] * max(1, self._workers)
        elif self._workers != self._wanted_workers:
            log.warning(
                "%s was saved with %d workers, and a stream is split by worker; it keeps that "
                "number until this pass ends",
                *(self._label, self._workers),
            )
        self._reader.cursors = () if self._live and not self._workers else list(self._cursors)
        self._reader.number.fill_(number)

    def _items(self, number: int) -> Any:
        loader, reader = self._loader, self._reader
        if loader is None or not (self._workers or pins(loader)):
            return reader
        if not (self._workers and loader.persistent_workers):
            return rebuild(
                loader, reader, seed=derive(self._seed, number), num_workers=self._workers
            )
        if self._persistent is None:
            reader.number.share_memory_()
            self._persistent = rebuild(loader, reader, seed=self._seed, num_workers=self._workers)
        return self._persistent

    def _replay(self, items: Iterator[Any], count: int) -> Iterator[Any]:
        held = []
        with log_progress(f"replaying {self._label}", count) as advance:
            for item in items:
                if item[0].cursor is None:
                    advance(1)
                    count -= 1
                else:
                    held.append(item)
                if not count:
                    break
        if count:
            warn_inexact("%s is shorter than it was, so this resume is not exact", self._label)
        yield from held
        yield from items

    def spread(self, number: int) -> dict[str, Any]:
        inner = self._reader.inner
        about = {
            "length": length_of(inner) if isinstance(inner, (Sequence, torch.Tensor)) else None
        }
        if type(inner).__name__ == "IterableDatasetShard":  # Accelerate's slices of one stream
            return about | {
                "stride": inner.batch_size * (1 if inner.split_batches else inner.num_processes)
            }
        return about | {"batch": None if self._loader is None else self._loader.batch_size}

    def move(self, move: Move) -> tuple[Mapping[str, Any], int]:
        old, new = move.spread, self.spread(move.number)
        cursors = [_Cursor(**cursor) for cursor in move.state["cursors"]]
        has_state = any(cursor.state is not None for cursor in cursors)
        if not move.is_open:
            cursors, position = cursors if move.alike else [], move.position
        elif new["length"] is not None and not has_state:
            position = scaled(move, new["length"], self._label)
            cursors = [_Cursor(count=position)]
        elif ("stride" in old or "stride" in new) and not has_state:
            was, now = (each.get("stride") or each.get("batch") or 1 for each in (old, new))
            cursors = [attrs.evolve(cursor, count=cursor.count * was // now) for cursor in cursors]
            position = sum(cursor.count for cursor in cursors)
        elif move.may_restart and not old.get("whole"):
            log.warning("%s starts its pass again, as the world size has changed", self._label)
            cursors, position = [], 0
        elif old.get("whole"):
            position = move.position
        elif move.alike and has_state:
            log.warning(
                "%s gets the state that all ranks had; unless that is a place in the whole stream, "
                "and not in one rank's share, samples are skipped or seen twice in this pass",
                self._label,
            )
            position = move.position
        else:
            raise ReprieveError(
                f"{self._label} is a stream with a place of its own on each rank, and the world "
                "size has changed in the middle of its pass. Start the job with the old size; or "
                "set per_rank='loader' to have the pass start again"
            )
        return {**move.state, "cursors": self._state(cursors)["cursors"]}, position

    def state_dict(self) -> dict[str, Any]:
        cursors = self._cursors
        if self._live and not self._workers:
            cursors = [attrs.evolve(cursors[0], state=self._reader.state())]
        return self._state(cursors)

    def _state(self, cursors: list[_Cursor]) -> dict[str, Any]:
        return {
            "workers": self._workers,
            "cursors": [attrs.asdict(cursor, recurse=False) for cursor in cursors],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.close()
        self._workers, self._live = state["workers"], False
        self._cursors = [_Cursor(**cursor) for cursor in state["cursors"]]

    def bookmark(self) -> Bookmark:
        if self._live and not self._workers and self._reader.is_stateful():
            return copied(self.state_dict())
        return functools.partial(self._state, list(self._cursors))

    def close(self) -> None:
        self._persistent = None
