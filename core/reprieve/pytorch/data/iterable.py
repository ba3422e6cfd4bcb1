"""The source for a stream, which is an iterable dataset or any other iterable.

Each worker reads a stream of its own, so there is one cursor for each worker. A stream that has a
`state_dict`, on itself or on its iterator, resumes through that state. Any other stream is
replayed: it is read again up to its cursor, under the same seeds and in the same batches, and a
digest of its samples shows whether it has given the same ones.
"""

from __future__ import annotations

import functools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch.utils.data import DataLoader

from reprieve.errors import ReprieveError
from reprieve.pytorch.data import accelerate, rebatch
from reprieve.pytorch.data.rebatch import RebatchedPass
from reprieve.pytorch.data.rebuild import pins_memory, rebuild_loader
from reprieve.pytorch.data.seeding import derive
from reprieve.pytorch.data.source import (
    LazyState,
    NewPosition,
    SavedPosition,
    Seeds,
    batch_size_of,
    copy_now,
    length_of,
    proportional_position,
    warn_of_own_batches,
    warn_of_unknown_split,
)
from reprieve.pytorch.data.stream_reader import Cursor, Mismatch, StreamReader, Stretch
from reprieve.pytorch.inexact import warn_inexact
from reprieve.util.log import log
from reprieve.util.progress_log import log_progress


class IterableSource:
    """`loader` is the DataLoader around `stream`, or None if `stream` yields the batches itself."""

    KIND = "StreamSource"  # Checkpoints store this name.

    def __init__(
        self, stream: Any, loader: DataLoader[Any] | None, seeds: Seeds, label: str
    ) -> None:
        self._stream = stream
        self._loader = loader
        self._label = label
        # A stream orders itself, so one seed decides both its order and its noise.
        self._seed = seeds.order if loader is None else seeds.noise
        self._reader = StreamReader(stream, loader, self._seed)
        self._cursors: list[Cursor] = []
        self._stretches: list[Stretch] = []  # What this pass has read at earlier batch sizes.
        self._rebatched: RebatchedPass | None = None
        self._configured_workers = 0 if loader is None else loader.num_workers
        self._workers = self._configured_workers  # A resumed pass keeps the number it began with.
        self._persistent_loader: DataLoader[Any] | None = None
        self._has_started = False  # Whether a pass has begun since a state was last loaded.

    @property
    def _is_read_in_place(self) -> bool:
        """Whether this process reads the stream itself, so that it is where its cursor says."""
        return self._has_started and not self._workers

    @property
    def _is_sequence(self) -> bool:
        return isinstance(self._stream, (Sequence, torch.Tensor))

    def batches(self, pass_number: int, start: int) -> Generator[Any]:
        # At a larger batch size, a pass that has begun may be at position 0.
        if not start and not (self._rebatched and self._rebatched.pass_number == pass_number):
            self._reset_cursors()
        elif self._workers != self._configured_workers:
            log.warning(
                "%s was saved with %d workers, and a stream is split by worker; it keeps that "
                "number until this pass ends",
                self._label,
                self._workers,
            )
        self._reader.start_cursors = () if self._is_read_in_place else list(self._cursors)
        self._reader.start_stretches = self._stretches
        self._reader.pass_number.fill_(pass_number)
        to_replay = sum(
            cursor.count for cursor in self._cursors if cursor.state is None and not cursor.ended
        )
        self._warn_of_replay(pass_number, to_replay)
        items = iter(self._items(pass_number))
        self._has_started = True
        reached_end = False
        try:
            if to_replay:
                items = self._skip_replayed(items, to_replay)
            for header, batch in items:
                if header.cursor is not None:
                    self._cursors[header.worker] = header.cursor
                    if header.has_batch:
                        yield batch
            reached_end = True
        finally:
            if self._workers and not reached_end:
                # The workers have read ahead of the cursors, so the next pass needs new workers.
                self.close()

    def _reset_cursors(self) -> None:
        """Set the cursors for a new pass. A stream that outlives a pass keeps its state."""
        self._stretches, self._rebatched = [], None
        has_persistent_workers = self._loader is not None and self._loader.persistent_workers
        keeps_state = has_persistent_workers or not self._workers
        if self._workers != self._configured_workers:
            self._workers = self._configured_workers
            self._persistent_loader = None
            keeps_state = False
        if keeps_state and self._cursors:
            self._cursors = [Cursor(state=cursor.state) for cursor in self._cursors]
        else:
            self._cursors = [Cursor()] * max(1, self._workers)

    def _warn_of_replay(self, pass_number: int, to_replay: int) -> None:
        if self._reader.has_shuffle_buffer and (to_replay or pass_number == 0):
            log.warning(
                "%s has a shuffle buffer, which `datasets` does not save, so a resume reads its "
                "pass again up to where it was; if that takes too long, shuffle the files instead",
                self._label,
            )
        elif to_replay and not self._is_sequence:
            log.warning(
                "%s has no state_dict(), so it is read again up to batch %d; give the "
                "stream state_dict() and load_state_dict() to resume at once",
                self._label,
                to_replay,
            )

    def _items(self, pass_number: int) -> Iterable[Any]:
        """Return the reader, inside a DataLoader if there are workers to run or batches to pin."""
        loader, reader, workers = self._loader, self._reader, self._workers
        if loader is None or not (workers or pins_memory(loader)):
            return reader
        if not (workers and loader.persistent_workers):
            seed = derive(self._seed, pass_number)
            return rebuild_loader(loader, reader, seed=seed, num_workers=workers)
        if self._persistent_loader is None:
            reader.pass_number.share_memory_()
            self._persistent_loader = rebuild_loader(
                loader, reader, seed=self._seed, num_workers=workers
            )
        return self._persistent_loader

    def _skip_replayed(self, items: Iterator[Any], to_replay: int) -> Iterator[Any]:
        """Yield `items` without the placeholders that stand for replayed batches."""
        # One worker may deliver a new batch while another one is still replaying.
        held_back = []
        differs = False
        with log_progress(f"replaying {self._label}", to_replay) as advance:
            for header, batch in items:
                if header.cursor is None:
                    advance(1)
                    to_replay -= 1
                    differs = differs or isinstance(header, Mismatch)
                else:
                    held_back.append((header, batch))
                if not to_replay:
                    break
        if to_replay:
            warn_inexact("%s is shorter than it was, so this resume is not exact", self._label)
        elif differs:
            warn_inexact(
                "%s was read again up to where it was, and did not give the samples that it gave "
                "before, so this resume is not exact: samples may be skipped or seen twice in this "
                "pass. Its data or its batches have changed, or it draws from a generator of its "
                "own, as webdataset's shuffle does. Seed that generator from the epoch in "
                "set_epoch(), use the global generators, or give the stream state_dict() and "
                "load_state_dict()",
                self._label,
            )
        yield from held_back
        yield from items

    def split_info(self, pass_number: int) -> dict[str, Any]:
        stream = self._stream
        # Checkpoints store these keys, so they must never change.
        info: dict[str, Any] = {"length": length_of(stream) if self._is_sequence else None}
        if accelerate.is_sliced(stream):
            # Accelerate has every rank read the whole stream, and keep a slice of each global
            # batch. The stride is the size of that global batch.
            info["stride"] = accelerate.global_batch_size(stream)
            info["slice"] = accelerate.own_slice(stream)
            info["batch"] = stream.batch_size
        else:
            info["batch"] = batch_size_of(stream if self._loader is None else self._loader)
        return info

    def reshard(self, saved: SavedPosition) -> NewPosition:
        old_split, new_split = saved.split_info, self.split_info(saved.pass_number)
        cursors = [Cursor.from_state(cursor) for cursor in saved.state["cursors"]]
        has_state = any(cursor.state is not None for cursor in cursors)
        if not saved.is_open:
            keeps_cursors = saved.same_on_all_ranks or not saved.is_resized
            return _at_cursors(saved, cursors if keeps_cursors else [], saved.position)
        if not saved.is_resized:
            return self._rebatch(saved, cursors)
        if new_split["length"] is not None and not has_state:
            is_unsplit = old_split.get("length") == new_split["length"]
            if not is_unsplit:
                warn_of_unknown_split(self._label)
            position = proportional_position(saved, new_split["length"])
            return _at_cursors(saved, [Cursor(count=position)], position, is_exact=is_unsplit)
        if ("stride" in old_split or "stride" in new_split) and not has_state:
            return self._rebatch(saved, cursors)
        if old_split.get("whole"):  # Rank 0 read for the whole job. See `AccelerateSource`.
            return self._rebatch(saved, cursors)
        if saved.may_restart:
            log.warning("%s starts its pass again, as the world size has changed", self._label)
            return _at_cursors(saved, [], 0, is_exact=False)
        if saved.same_on_all_ranks and has_state:
            log.warning(
                "%s had the same state on all ranks, and every rank resumes from that state; if it "
                "is a position in one rank's share and not in the whole stream, samples are "
                "skipped or seen twice in this pass",
                self._label,
            )
            return self._rebatch(saved, cursors)
        raise ReprieveError(
            f"{self._label} is a stream with a separate position on each rank, and the world size "
            "has changed in the middle of its pass. Start the job with the old size, or set "
            "per_rank='loader' to have the pass start again"
        )

    def _rebatch(self, saved: SavedPosition, cursors: list[Cursor]) -> NewPosition:
        """Continue after the last sample that was read, at whatever the batch size is now."""
        old_split, new_split = saved.split_info, self.split_info(saved.pass_number)
        old_size, new_size = _global_batch_size(old_split), _global_batch_size(new_split)
        if old_size == new_size and old_split.get("slice") == new_split.get("slice"):
            return NewPosition(state=saved.state, position=saved.position)
        if self._loader is None:
            return self._guess_position(saved, cursors, old_size, new_size)
        # The position is worked out without the cursors, which a dispatcher has only on rank 0.
        seen = rebatch.samples_seen(saved, old_size)
        whole = self._stream.dataset if accelerate.is_sliced(self._stream) else self._stream
        position = rebatch.position_after(seen, length_of(whole), new_size, self._loader.drop_last)
        rebatched = RebatchedPass(
            pass_number=saved.pass_number, samples_seen=seen, position=position
        )
        stretch = Stretch(
            ends=[cursor.count for cursor in cursors],
            size=old_size,
            kept=old_split.get("slice", [0, old_size]),
        )
        stretches = [*saved.state.get("stretches", []), stretch.to_state()]
        state = {**saved.state, "stretches": stretches, "rebatched": rebatched.to_state()}
        return NewPosition(state=state, position=position)

    def _guess_position(
        self, saved: SavedPosition, cursors: list[Cursor], old_size: int, new_size: int
    ) -> NewPosition:
        """Convert the position of an iterable that yields whole batches, which cannot be cut."""
        if not (saved.split_info.get("batch") and batch_size_of(self._stream)):
            return NewPosition(state=saved.state, position=saved.position)
        warn_of_own_batches(self._label, old_size)
        position = max(1, saved.position * old_size // new_size)
        cursors = [attrs.evolve(cursor, count=position, digest=None) for cursor in cursors]
        return _at_cursors(saved, cursors, position, is_exact=False)

    def state_dict(self) -> dict[str, Any]:
        if self._is_read_in_place:
            cursor = attrs.evolve(self._cursors[0], state=self._reader.stream_state())
            return _state_of(self._workers, [cursor], self._stretches, self._rebatched)
        return _state_of(self._workers, self._cursors, self._stretches, self._rebatched)

    def lazy_state(self) -> LazyState:
        if self._is_read_in_place and self._reader.has_usable_state():
            return copy_now(self.state_dict())
        return functools.partial(
            _state_of, self._workers, list(self._cursors), self._stretches, self._rebatched
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.close()
        self._has_started = False
        self._workers = state["workers"]
        self._cursors = [Cursor.from_state(cursor) for cursor in state["cursors"]]
        self._stretches = [Stretch.from_state(stretch) for stretch in state.get("stretches", [])]
        self._rebatched = RebatchedPass.from_state(state.get("rebatched"))

    def close(self) -> None:
        self._persistent_loader = None


def _state_of(
    workers: int, cursors: list[Cursor], stretches: list[Stretch], rebatched: RebatchedPass | None
) -> dict[str, Any]:
    # Checkpoints store these keys, so they must never change.
    return {
        "workers": workers,
        "cursors": [cursor.to_state() for cursor in cursors],
        # The checkpoints of earlier releases lack these two.
        "stretches": [stretch.to_state() for stretch in stretches],
        "rebatched": rebatched.to_state() if rebatched else None,
    }


def _at_cursors(
    saved: SavedPosition, cursors: list[Cursor], position: int, *, is_exact: bool = True
) -> NewPosition:
    state = {"workers": saved.state["workers"], "cursors": [each.to_state() for each in cursors]}
    return NewPosition(state=state, position=position, is_exact=is_exact)


def _global_batch_size(split_info: Mapping[str, Any]) -> int:
    """Return how many samples of the stream each delivered batch uses up."""
    size: int = split_info.get("stride") or split_info.get("batch") or 1
    return size
