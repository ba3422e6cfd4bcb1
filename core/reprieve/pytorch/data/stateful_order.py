"""The order of a custom sampler, whose state and attributes training may change at any time.

A `state_dict` does not say how it is meant to be resumed. One sampler draws a whole order in
`__iter__`, one draws each index from its present weights, and one keeps its position in its state.
Some also leave a part of their state out, or take each load as a request to continue a pass. So a
resume first replays the sampler as if it had no state, and loads a saved state only where the
replay has not arrived at it. How a pass is best continued from there is found by experiment.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs

from reprieve.pytorch.data.key_digest import RunningDigest
from reprieve.pytorch.data.sampler import LazyRecord, SamplerOrder, nested_samplers
from reprieve.pytorch.data.sampler_state import SamplerState, Snapshot
from reprieve.pytorch.data.source import batch_size_of, length_of, set_epoch
from reprieve.pytorch.state.encode import is_saveable

# A sampler without a length may have no end, so an experiment draws only this many of its batches.
_LONGEST_TRIAL = 10_000
# After so many batches of a pass, a look shows whether the next step changes what is not saved.
_LOOKS = frozenset(8**power for power in range(8))


@attrs.frozen(kw_only=True)
class _Record:
    """What a checkpoint holds of the sampler, and of the latest pass that it began."""

    first: Snapshot  # Before the run's first pass.
    start: Snapshot  # Before the latest pass.
    now: Snapshot  # At the save.
    pass_number: int
    drawn: int  # The batches that the sampler has given, which includes those read ahead.
    ended: bool  # Whether the sampler has found the pass to be over.
    digest: int | None  # Of the keys of those batches, unless they were another rank's.
    recent: list[Any]  # The keys of the last of them, some of which may not have been delivered.

    def to_state(self) -> dict[str, Any]:
        # Checkpoints store these keys, so they must never change.
        return {
            "states": {"first": self.first, "start": self.start, "now": self.now},
            "pass": self.pass_number,
            "drawn": self.drawn,
            "ended": self.ended,
            "digest": self.digest,
            "recent": self.recent if is_saveable(self.recent) else [],
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> _Record:
        return cls(
            **state["states"],
            pass_number=state["pass"],
            drawn=state["drawn"],
            ended=state["ended"],
            digest=state["digest"],
            recent=state["recent"],
        )


def moved_record(state: Mapping[str, Any] | None, position: int) -> dict[str, Any] | None:
    """Return a record for a pass that goes on from `position`, in other batches than it had."""
    if state is None:
        return None
    return {**state, "drawn": position, "ended": False, "digest": None, "recent": []}


@attrs.define(kw_only=True)
class _Pass:
    """A pass as it is drawn. The fields are those of `_Record`."""

    number: int
    start: Snapshot
    recent: collections.deque[Any]
    drawn: int = 0
    ended: bool = False
    digest: RunningDigest = attrs.field(factory=RunningDigest)
    final: Snapshot | None = None  # The state from which the next pass began.


class StatefulOrder(SamplerOrder):
    """`read_ahead` is how many batches may have been drawn, and not yet have been trained on."""

    def __init__(
        self, sampler: Any, seed: int, label: str, state: SamplerState, read_ahead: int
    ) -> None:
        super().__init__(sampler, seed, label)
        self._state = state
        self._read_ahead = read_ahead
        self._first: Snapshot | None = None
        self._pass: _Pass | None = None
        self._saved: _Record | None = None  # Until the first draw after a load.
        self._as_built: Snapshot | None = None  # Before that load.
        self._as_loaded: Snapshot = {}  # After it. Some samplers apply a load only in `__iter__`.
        self._has_unused_load = False  # Whether no `__iter__` has followed the latest load.
        self._has_stale_position = False  # Whether it may have held a position in an earlier pass.
        self._lacks_attributes = False  # If so, a load may have left a request to continue a pass.

    def reset(
        self,
        partial_passes: Mapping[int, int],
        earlier_sizes: Mapping[int, int],
        record: Mapping[str, Any] | None = None,
    ) -> None:
        super().reset(partial_passes, earlier_sizes)
        self._first = self._pass = self._saved = None
        self._has_stale_position = False
        if record is not None:
            if self._as_built is None:
                self._as_built = {**self._state.capture(), **self._state.as_built}
            self._saved = _Record.from_state(record)
            self._lacks_attributes = "attributes" not in self._saved.now
            self._load(self._saved.now)  # The script may use the sampler before the first draw.
            self._as_loaded = self._state.capture()
        elif self._as_built is not None:
            self._load(self._as_built)  # Set-up code is to draw what it first drew.

    def lazy_record(self) -> LazyRecord:
        if self._saved is not None:
            return functools.partial(self._loaded_record, self._saved)
        return functools.partial(self._record, self._pass)

    def _loaded_record(self, saved: _Record) -> dict[str, Any]:
        now = self._present(saved) if saved is self._saved else saved.now
        return attrs.evolve(saved, now=now).to_state()

    def _record(self, current: _Pass | None) -> dict[str, Any] | None:
        if current is None or self._first is None:
            return None
        self._state.attributes.check_unsaved()
        return _Record(
            first=self._first,
            start=current.start,
            now=self._state.capture() if current.final is None else current.final,
            pass_number=current.number,
            drawn=current.drawn,
            ended=current.ended,
            digest=current.digest.value,
            recent=list(current.recent),
        ).to_state()

    def _present(self, saved: _Record) -> Snapshot:
        """Return the saved state, with whatever the script has done to it since the load."""
        if self._state.equals(self._as_loaded):
            return saved.now
        return {**self._state.capture(), "unsaved": saved.now.get("unsaved", [])}

    def keys(self, pass_number: int) -> Iterator[Any]:
        attributes = self._state.attributes
        attributes.unmark()
        self._catch_up(pass_number)
        saved, current = self._begin(pass_number)
        batch_keys = self._open(pass_number)
        if saved is not None:
            for keys in itertools.islice(batch_keys, saved.drawn - len(saved.recent)):
                self._count(current, keys)
                yield keys
            # This must come before any batch is trained on, as that may change the state again.
            for keys in itertools.islice(batch_keys, len(saved.recent)):
                self._count(current, keys)
            batch_keys = self._continue(saved, batch_keys, current.digest.value)
            current.drawn, current.ended = saved.drawn, saved.ended
            current.recent.extend(saved.recent)
            self.partial_passes[pass_number] = saved.drawn
            if saved.ended:
                del self.partial_passes[pass_number]
            yield from saved.recent
        for keys in batch_keys:
            self._count(current, keys)
            current.recent.append(keys)
            if current.drawn in _LOOKS:
                attributes.mark()
                yield keys
                attributes.unmark()
            else:
                yield keys
        current.ended = True
        self.partial_passes.pop(pass_number, None)
        # The script may call `set_epoch`, and a replay repeats whatever that changes.
        if not any(hasattr(each, "set_epoch") for each in nested_samplers(self._sampler)):
            attributes.mark()

    def _count(self, current: _Pass, keys: Any) -> None:
        current.drawn += 1
        current.digest.add(keys)
        self.partial_passes[current.number] = current.drawn

    def _catch_up(self, pass_number: int) -> None:
        """Bring the sampler into the state from which this pass begins, or once began."""
        saved = self._saved
        if saved is None:
            if self._first is None:
                self._first = self._state.capture()
            elif self._has_stale_position:
                self._state.restore(self._state.capture(), continues=self._lacks_attributes)
                self._has_unused_load = True
            super()._catch_up(pass_number)
            return
        if self._state.hosted:  # Its hooks have gone on from the checkpoint, and repeated nothing.
            saved = self._saved = attrs.evolve(saved, now=self._present(saved))
        target = saved.start if saved.pass_number == pass_number else self._present(saved)
        self._first = saved.first
        self._load(saved.first)
        self._has_unused_load = not pass_number
        super()._catch_up(pass_number)
        if not self._state.equals(target):
            set_epoch(pass_number, self._sampler)  # A framework may have called this beforehand.
            if not self._state.equals(target):
                self._load(target)
        self._state.warn_if_lost(target)
        if saved.pass_number != pass_number:
            self._saved = attrs.evolve(saved, now=target)

    def _begin(self, pass_number: int) -> tuple[_Record | None, _Pass]:
        """Start to count a pass. Also return its record, if it is the one that was interrupted."""
        saved, self._saved = self._saved, None
        if saved is None:
            start = self._state.capture()
        elif saved.pass_number == pass_number:
            start = saved.start
        else:
            start, saved = saved.now, None
        if self._pass is not None:
            self._pass.final = start
        # After a change of batch size, each delivered batch may be made of several drawn ones.
        delivered, drawn = map(batch_size_of, (self._sampler, self._sampler_for(pass_number)))
        kept = self._read_ahead * (1 + (delivered or 0) // (drawn or 1))
        self._pass = _Pass(number=pass_number, start=start, recent=collections.deque(maxlen=kept))
        self._next_pass, self._has_stale_position, self.is_repeated = pass_number + 1, False, None
        return saved, self._pass

    def _load(self, snapshot: Snapshot) -> None:
        self._state.restore(snapshot)
        self._has_unused_load = True

    def _open(self, pass_number: int) -> Iterator[Any]:
        """Yield a pass from its start."""
        sampler, is_empty = self._sampler_for(pass_number), True
        was_loaded, self._has_unused_load = self._has_unused_load, False
        for keys in self._custom_keys(sampler, pass_number):
            is_empty = False
            yield keys
        if is_empty and was_loaded:
            # The state was from the end of the previous pass, which the sampler has only now left.
            yield from self._custom_keys(sampler, pass_number)

    def _continue(self, saved: _Record, replay: Iterator[Any], digest: int) -> Iterator[Any]:
        """Return the rest of the saved pass. `replay` has given as many batches as it had."""
        is_repeated = saved.digest in (None, digest)
        if saved.ended:
            next(replay, None)  # The sampler may do something as a pass ends.
            if not self._state.equals(saved.now):
                self._load(saved.now)
            self.is_repeated = True if saved.recent else None
            return iter(())
        is_unchanged = self._state.equals(saved.now)
        if not is_unchanged:
            self._load(saved.now)
        if is_repeated and (is_unchanged or self._state.equals(saved.now)):
            self.is_repeated, self._has_stale_position = True, not is_unchanged
            return replay
        return self._continue_by_trial(
            saved, replay, is_unchanged=is_unchanged, is_repeated=is_repeated
        )

    def _continue_by_trial(
        self, saved: _Record, replay: Iterator[Any], *, is_unchanged: bool, is_repeated: bool
    ) -> Iterator[Any]:
        """Continue a pass whose replay gave other keys, or did not take the saved state."""
        length = length_of(self._sampler_for(saved.pass_number))
        limit = _LONGEST_TRIAL if length is None else length + 1
        after_replay = _outcome(replay, limit)
        after_load = _outcome(self._from_state_alone(saved), limit)
        batches_left = after_replay.count if length is None else length - saved.drawn
        holds_position = after_load.count == batches_left < limit
        if holds_position and (after_load == after_replay or not is_repeated):
            self.is_repeated = after_load == _outcome(self._from_state_alone(saved), limit)
            return self._from_state_alone(saved)
        # A sampler that draws from weights which training has changed gives other keys in a replay.
        # That does no harm if the rest of its pass does not depend on what the replay drew.
        is_memoryless = not (is_repeated or is_unchanged) and after_replay == _outcome(
            self._after_replay(saved, saved.now)[0], limit
        )
        rest, digest = self._after_replay(saved, saved.start)
        self.is_repeated = is_memoryless or saved.digest in (None, digest)
        self._has_stale_position = holds_position
        return rest

    def _from_state_alone(self, saved: _Record) -> Iterator[Any]:
        """Continue as a sampler that keeps its position expects: by a load, and a new iterator."""
        set_epoch(saved.pass_number, self._sampler)
        self._state.restore(saved.now, continues=True)
        self._has_unused_load = False
        sampler = self._sampler_for(saved.pass_number)
        return self._draw(sampler, saved.pass_number, saved.drawn)

    def _after_replay(self, saved: _Record, origin: Snapshot) -> tuple[Iterator[Any], int]:
        """Replay from `origin`, and load the saved state. Return the rest and the digest."""
        self._load(origin)
        rest = self._open(saved.pass_number)
        digest = _outcome(rest, saved.drawn).digest
        self._load(saved.now)
        return rest, digest

    def note_whole_pass(self, pass_number: int) -> None:
        super().note_whole_pass(pass_number)
        if self._saved is not None:
            self._first = self._saved.first
        saved, current = self._begin(pass_number)
        current.ended = True
        if saved is None:
            return
        # The sampler is to keep what training has changed, but no position in this pass.
        length = length_of(self._sampler) or 0
        if _outcome(self._from_state_alone(saved), length + 1).count >= length:
            self._load(saved.now)


@attrs.frozen
class _Outcome:
    count: int
    digest: int


def _outcome(batch_keys: Iterable[Any], limit: int) -> _Outcome:
    count, digest = 0, RunningDigest()
    for keys in itertools.islice(batch_keys, limit):
        count += 1
        digest.add(keys)
    return _Outcome(count, digest.value)
