"""The source for a stream, which is an iterable dataset or any other iterable.

Each worker reads a stream of its own, so there is one cursor for each worker. A stream that has a
`state_dict`, on itself or on its iterator, resumes through that state. Any other stream is
replayed: it is read again up to its cursor, under the same seeds and in the same batches, and a
digest of its samples shows whether it has given the same ones.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch.utils.data import DataLoader

from reprieve.errors import ReprieveError
from reprieve.pytorch.attributes.assignments import used_by
from reprieve.pytorch.data import accelerate, rebatch
from reprieve.pytorch.data.attribute_history import AttributeHistory
from reprieve.pytorch.data.attribute_state import Following, Snapshot
from reprieve.pytorch.data.rebatch import RebatchedPass
from reprieve.pytorch.data.rebuild import pins_memory, rebuild_loader
from reprieve.pytorch.data.seeding import derive
from reprieve.pytorch.data.source import (
    LazyState,
    NewPosition,
    SavedPosition,
    Seeds,
    batch_size_of,
    length_of,
    proportional_position,
    warn_of_own_batches,
    warn_of_unknown_split,
)
from reprieve.pytorch.data.stream_reader import Cursor, Mismatch, Remark, StreamReader, Stretch
from reprieve.pytorch.inexact import warn_inexact
from reprieve.pytorch.state.objects import is_stateful
from reprieve.util.log import log
from reprieve.util.progress_log import log_progress


@attrs.frozen(kw_only=True)
class _Extras:
    """What a stream needs of its attributes, beside their `AttributeHistory`. It is stored."""

    # In the main process, before the second batch. Lightning reads the first before its hooks.
    second: Snapshot | None = None
    # For each persistent worker, at the start and at the end of the pass.
    starts: Mapping[int, Snapshot] = attrs.field(factory=dict)
    ends: Mapping[int, Snapshot] = attrs.field(factory=dict)
    keeps_workers: bool = False  # Whether the workers of the latest pass go on to the next.
    unsaved: Sequence[str] = ()  # The unsaved attributes that had changed by the start of the pass.


class IterableSource:
    """`loader` is the DataLoader around `stream`, or None if `stream` yields the batches itself."""

    KIND = "StreamSource"  # Checkpoints store this name.

    def __init__(
        self,
        stream: Any,
        loader: DataLoader[Any] | None,
        seeds: Seeds,
        label: str,
        following: Following,
        read_ahead: int,
    ) -> None:
        self._stream = stream
        self._loader = loader
        self._label = label
        # A stream orders itself, so one seed decides both its order and its noise.
        self._seed = seeds.order if loader is None else seeds.noise
        whole = stream.dataset if accelerate.is_sliced(stream) else stream
        self._attributes = following.follow([whole, None if loader is None else loader.collate_fn])
        self._attributes.changed_unsaved()  # This takes them as they were built.
        self._history = AttributeHistory(self._attributes, following, read_ahead, restores=True)
        self._extras = _Extras()
        self._has_named_left_out = False
        self._reader = StreamReader(stream, loader, self._seed, self._attributes)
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
    def _is_persistent(self) -> bool:
        return self._loader is not None and self._loader.persistent_workers

    @property
    def _is_sequence(self) -> bool:
        return isinstance(self._stream, (Sequence, torch.Tensor))

    def batches(self, pass_number: int, start: int) -> Generator[Any]:
        # At a larger batch size, a pass that has begun may be at position 0.
        is_resumed = bool(start or (self._rebatched and self._rebatched.pass_number == pass_number))
        if not is_resumed:
            self._reset_cursors()
        elif self._workers != self._configured_workers:
            log.warning(
                "%s was saved with %d workers, and a stream is split by worker; it keeps that "
                "number until this pass ends",
                self._label,
                self._workers,
            )
        cursors = [cursor.for_resume() for cursor in self._cursors]
        self._reader.start_cursors = () if self._is_read_in_place else cursors
        self._reader.start_stretches = self._stretches
        self._reader.pass_number.fill_(pass_number)
        to_replay = sum(each.count for each in cursors if each.state is None and not each.ended)
        self._warn_of_replay(pass_number, to_replay)
        prepare_worker = self._prepare_attributes(is_resumed=is_resumed, replays=to_replay > 0)
        items = iter(self._items(pass_number, prepare_worker))
        self._has_started = True
        reached_end = False
        try:
            if to_replay:
                items = self._skip_replayed(items, to_replay)
            batches = self._delivered(items, is_first=not is_resumed or start == 1)
            if not self._workers:
                self._history.catch_up()
                batches = self._history.reading(batches)
            yield from batches
            reached_end = True
        finally:
            if self._workers and not reached_end:
                # The workers have read ahead of the cursors, so the next pass needs new workers.
                self.close()
        if self._persistent_loader is not None:
            self._extras = attrs.evolve(self._extras, keeps_workers=True)

    def _delivered(self, items: Iterator[Any], *, is_first: bool) -> Iterator[Any]:
        """`is_first` says that the pass has not yet read its second batch."""
        cursors = self._cursors
        awaits_second = is_first and not self._workers
        while True:
            if awaits_second and cursors[0].count:
                awaits_second = False
                self._extras = attrs.evolve(self._extras, second=self._attributes.capture())
            item = next(items, None)
            if item is None:
                return
            header, batch = item
            if header.cursor is not None:
                cursors[header.worker] = header.cursor
                if type(header) is Remark:
                    self._take_remark(header)
                if header.has_batch:
                    yield batch

    def _take_remark(self, remark: Remark) -> None:
        if remark.final is not None:
            ends = {**self._extras.ends, remark.worker: remark.final}
            self._extras = attrs.evolve(self._extras, ends=ends)
        if remark.left_out is not None and not self._has_named_left_out:
            self._has_named_left_out = True
            log.warning(
                "reading %s changes %r, which the stream's state_dict() leaves out, so a resume "
                "reads the pass again up to where it was. To resume at once, add it to that "
                "state, or set ignore=[%r] if a resume does not need it",
                self._label,
                remark.left_out,
                remark.left_out,
            )

    def _prepare_attributes(self, *, is_resumed: bool, replays: bool) -> Callable[[], None] | None:
        """Note or restore the attributes that a pass starts from. Return what its workers call."""
        history, extras = self._history, self._extras
        is_saved_pass = history.begin_pass(is_resumed=is_resumed)
        if not self._has_started:
            self._attributes.warn_if_lost(extras.unsaved)
        keeps_workers = extras.keeps_workers and self._is_persistent and not is_resumed
        if not is_resumed:
            starts = extras.ends if keeps_workers else {}
            self._extras = extras = _Extras(starts=starts, unsaved=self._name_unsaved())
        if not self._workers:
            if not is_saved_pass:
                history.start = self._attributes.capture()
            elif replays and history.start is not None:
                self._attributes.restore(history.start)
            return None
        self._reader.start_attributes = {**extras.starts, **extras.ends}
        return history.start_workers(as_saved=is_saved_pass or keeps_workers)

    def _name_unsaved(self) -> list[str]:
        """Warn of changes that cannot be saved. No resume repeats a stream's old passes."""
        paths = self._attributes.changed_unsaved()
        # What the stream makes anew in each pass needs no saving.
        whole = self._stream.dataset if accelerate.is_sliced(self._stream) else self._stream
        methods = ("__iter__", "__next__", "set_epoch")
        remade = {name for each in methods for name in used_by(type(whole), each).assigned}
        paths = [path for path in paths if path.split("/")[1] not in remade]
        self._attributes.warn_of_unsaved(paths)
        return paths

    def _reset_cursors(self) -> None:
        """Set the cursors for a new pass. A stream that outlives a pass keeps its state."""
        self._stretches, self._rebatched = [], None
        keeps_state = self._is_persistent or not self._workers
        if self._workers != self._configured_workers:
            self._workers = self._configured_workers
            self._persistent_loader = None
            self._extras = _Extras()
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
        elif to_replay and not self._is_sequence and not is_stateful(self._stream):
            log.warning(
                "%s has no state_dict(), so it is read again up to batch %d; give the "
                "stream state_dict() and load_state_dict() to resume at once",
                self._label,
                to_replay,
            )

    def _items(self, pass_number: int, prepare_worker: Callable[[], None] | None) -> Iterable[Any]:
        """Return the reader, inside a DataLoader if there are workers to run or batches to pin."""
        loader, reader, workers = self._loader, self._reader, self._workers
        if loader is None or not (workers or pins_memory(loader)):
            return reader
        if not (workers and loader.persistent_workers):
            seed = derive(self._seed, pass_number)
            return rebuild_loader(
                loader, reader, seed=seed, num_workers=workers, prepare_worker=prepare_worker
            )
        if self._persistent_loader is None:
            reader.pass_number.share_memory_()
            self._persistent_loader = rebuild_loader(
                loader, reader, seed=self._seed, num_workers=workers, prepare_worker=prepare_worker
            )
        return self._persistent_loader

    def _skip_replayed(self, items: Iterator[Any], to_replay: int) -> Iterator[Any]:
        """Read past the placeholders that stand for replayed batches, and return the rest."""
        # One worker may deliver a new batch while another one is still replaying.
        held_back = []
        second = None if self._workers else self._extras.second
        differs = False
        with log_progress(f"replaying {self._label}", to_replay) as advance:
            for header, batch in items:
                if header.cursor is None:
                    advance(1)
                    to_replay -= 1
                    differs = differs or isinstance(header, Mismatch)
                    if second is not None:
                        self._attributes.restore(second)
                        second = None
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
        return itertools.chain(held_back, _rest_of(items))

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
        new = self._new_position(saved)
        record = saved.state.get("attributes")
        if saved.is_resized and not (
            saved.same_attributes_on_all_ranks or saved.split_info.get("whole")
        ):
            record = None
            warn_inexact(
                "the attributes of %s differed between the ranks, and the world size has changed, "
                "so whatever training has changed in them is lost",
                self._label,
            )
        return attrs.evolve(new, state={**new.state, "attributes": record})

    def _new_position(self, saved: SavedPosition) -> NewPosition:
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
        return self._lazy_state(copies=False)()

    def lazy_state(self) -> LazyState:
        return self._lazy_state(copies=True)

    def _lazy_state(self, *, copies: bool) -> LazyState:
        cursors = list(self._cursors)
        if self._is_read_in_place and self._reader.has_usable_state():
            state = self._reader.stream_state()
            cursors = [attrs.evolve(cursors[0], state=copy.deepcopy(state) if copies else state)]
        place = functools.partial(
            _state_of, self._workers, cursors, self._stretches, self._rebatched
        )
        history, extras = self._history.lazy_record(is_read_ahead=copies), self._extras

        def with_attributes() -> dict[str, Any]:
            record = history()
            # Checkpoints store these keys, so they must never change. Earlier releases lack them.
            more = {"stream": attrs.asdict(extras, recurse=False)}
            return place() | {"attributes": record and record | more}

        return with_attributes

    def restore_layout(self, state: Mapping[str, Any]) -> None:
        now = (state.get("attributes") or {}).get("now", {})
        self._attributes.restore({key: now[key] for key in now if key.endswith("/batch_size")})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.close()
        self._has_started = False
        self._workers = state["workers"]
        self._cursors = [Cursor.from_state(cursor) for cursor in state["cursors"]]
        self._stretches = [Stretch.from_state(stretch) for stretch in state.get("stretches", [])]
        self._rebatched = RebatchedPass.from_state(state.get("rebatched"))
        record = state.get("attributes")
        self._history.load(record)
        self._extras = _Extras(**record["stream"]) if record else _Extras()

    def close(self) -> None:
        self._persistent_loader = None


def _rest_of(items: Iterator[Any]) -> Iterator[Any]:
    """Yield what is left. `iter` is not called, since it would start persistent workers over."""
    while (item := next(items, None)) is not None:
        yield item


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
