"""Surveys the frames between a guard and the safe point at which the training thread is."""

from __future__ import annotations

import collections
import gc
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType, GeneratorType
from typing import Any

import attrs

from reprieve.pytorch.script import fingerprint, loops, values
from reprieve.pytorch.script.carried import Suspect, Variables
from reprieve.pytorch.script.expressions import GLOBAL, Call, Operation, Path
from reprieve.pytorch.script.loops import Level
from reprieve.pytorch.script.losses import Loss, RestartedLoop
from reprieve.pytorch.script.place import Place
from reprieve.pytorch.script.restored import Restored
from reprieve.pytorch.script.scope import Scope

_MAX_GENERATORS = 8


def _stack() -> list[FrameType]:
    """Return this thread's frames, outermost first, without those of Reprieve and of Python."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not (values.is_reprieve(frame.f_globals) or values.is_standard(frame.f_code)):
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def script_frames(own_package: str) -> list[FrameType]:
    return [frame for frame in _stack() if values.is_script(frame.f_globals, own_package)]


@attrs.frozen
class Entry:
    """Where a guard was entered. It holds no frame, since that would keep its variables alive."""

    package: str
    offsets: dict[tuple[int, CodeType], int]

    @classmethod
    def here(cls, *, hosted: bool) -> Entry:
        """`hosted` means that it is a framework that enters the guard, and not the script."""
        frames = _stack()
        package = values.package_of(frames[-1].f_globals) if frames and not hosted else "__main__"
        return cls(package, {(id(frame), frame.f_code): frame.f_lasti for frame in frames})

    def offset_in(self, frame: FrameType) -> int | None:
        return self.offsets.get((id(frame), frame.f_code))

    def frames(self) -> list[FrameType]:
        """Return the script's frames from the one with the guarded block inward."""
        frames = script_frames(self.package)
        for position, frame in enumerate(frames):
            # The frames further out still wait where they did. This one has moved on.
            if self.offset_in(frame) != frame.f_lasti:
                return frames[position:]
        return []


@attrs.define(eq=False)
class _Watch:
    """A suspect, and how it looked the last time."""

    code: CodeType
    suspect: Suspect
    seen: fingerprint.Fingerprint | None = None
    identity: int = 0
    moment: tuple[int, object] = (0, None)


class Survey:
    """All that is known of one safe point in the script. Building it analyses the code.

    A *moment* is the run's step, and something that changes whenever an epoch or a pass begins.
    """

    def __init__(self, entry: Entry, frames: Sequence[FrameType], restored: Restored) -> None:
        self._package = entry.package
        self._codes = [frame.f_code for frame in frames]  # `Surveys` relies on their ids.
        self._restored = restored
        self._generators: list[weakref.ref[Any]] = []
        self._watches: collections.deque[_Watch] = collections.deque()
        self._indices: dict[RestartedLoop, tuple[int, object]] = {}
        self._looks = 0
        self.losses: list[Loss] = []
        self.state_name = "state", True

        places: list[Place] = []
        for frame in frames:
            caller = places[-1].waiting_call() if places else None
            entered_at = None if places else entry.offset_in(frame)
            places.append(Place(Scope(frame, entry.package), restored, caller, entered_at))
        if places:
            self.state_name = _state_name(places[0])
        self.is_in_loop = any(place.loops for place in places)
        self._add(places, [], [])

    @property
    def has_suspects(self) -> bool:
        """Whether some object that a resume would lose may yet be seen to change."""
        return bool(self._watches)

    def _add(self, places: Sequence[Place], outer: list[Level], inner: list[Level]) -> None:
        own = [level for place in places for level in loops.levels_of(place)]
        chain = outer + own + inner
        replayed = []
        for level in own:
            position = chain.index(level)
            around, inside = chain[:position], chain[position + 1 :]
            if loops.is_replayed(level, inside):
                replayed.append(level.loop)
            self._add_loop(level, around, inside)
        for place in places:
            variables = Variables(place, replayed)
            self.losses += variables.lost()
            self._watches += (_Watch(place.scope.code, each) for each in variables.suspects())
            for level in loops.iterators_of(place):
                self._add_loop(level, [], [])

    def _add_loop(self, level: Level, outer: list[Level], inner: list[Level]) -> None:
        if loss := loops.judge(level, outer, inner):
            self.losses.append(loss)
        for layer in level.layers:
            if (
                layer.code is None
                or len(self._generators) >= _MAX_GENERATORS
                or level.has("restored")
            ):
                continue
            generator = _waiting_generator(layer.code, layer.use.value)
            if generator and all(known() is not generator for known in self._generators):
                self._generators.append(weakref.ref(generator))
                scope = Scope(generator.gi_frame, self._package)
                self._add([Place(scope, self._restored, layer.use)], outer, [])

    def scopes(self, frames: Sequence[FrameType]) -> dict[CodeType, Scope]:
        """Return the variables of these frames, and of the generators that they draw from."""
        waiting = [each.gi_frame for known in self._generators if (each := known())]
        return {frame.f_code: Scope(frame, self._package) for frame in [*waiting, *frames] if frame}

    def look(
        self,
        frames: Sequence[FrameType],
        moment: tuple[int, object],
        restored_now: Callable[[], Restored],
        seconds: float,
    ) -> None:
        """Add what has changed to `losses`. What does not fit into `seconds` is first next time."""
        self._looks += 1
        if not self._watches and self._looks > 2:
            return
        deadline, scopes = time.perf_counter() + seconds, self.scopes(frames)
        self._drop_single_steps(scopes, moment[0])
        is_fresh = self._looks == 1
        for _ in range(len(self._watches)):
            watch = self._watches.popleft()
            scope = scopes.get(watch.code)
            value = scope.value(watch.suspect.path) if scope else values.MISSING
            if scope is None or value is values.MISSING:
                self._watches.append(watch)
                continue
            seen = fingerprint.take(value, self._restored)
            if self._differs(watch, value, seen, moment):
                if not is_fresh:  # The script may have added to its state since.
                    self._restored, is_fresh = restored_now(), True
                    seen = fingerprint.take(value, self._restored)
                is_kept = any(each in self._restored for each in scope.trail(watch.suspect.path))
                if self._differs(watch, value, seen, moment) and not is_kept:
                    self.losses.append(watch.suspect.loss)
                    continue
            watch.seen, watch.identity, watch.moment = seen, id(value), moment
            self._watches.append(watch)
            if time.perf_counter() > deadline:
                break

    @staticmethod
    def _differs(
        watch: _Watch, value: object, seen: fingerprint.Fingerprint, moment: tuple[int, object]
    ) -> bool:
        is_next_step = moment == (watch.moment[0] + 1, watch.moment[1])
        is_comparable = watch.suspect.is_lasting or (is_next_step and id(value) == watch.identity)
        return (
            is_comparable and watch.seen is not None and fingerprint.has_changed(watch.seen, seen)
        )

    def _drop_single_steps(self, scopes: dict[CodeType, Scope], step: int) -> None:
        """Acquit a loop over micro-batches, which reaches the safe point only in its last round."""
        for loss in list(self.losses):
            if (
                isinstance(loss, RestartedLoop)
                and loss.may_be_one_step
                and loss.origin.code in scopes
            ):
                index = scopes[loss.origin.code].value(loss.index)
                if type(index) is int and self._indices.setdefault(loss, (step, index)) == (
                    step - 1,
                    index,
                ):
                    self.losses.remove(loss)

    def all_suspected(self) -> list[Loss]:
        return [*self.losses, *(watch.suspect.loss for watch in self._watches)]

    def likely_losses(self) -> Iterator[Loss]:
        return (watch.suspect.loss for watch in self._watches if watch.suspect.is_likely)


class Surveys:
    """The surveys of one guarded block, which may have several safe points."""

    def __init__(self, restored: Callable[[], Restored], *, hosted: bool = False) -> None:
        self.entry, self._restored = Entry.here(hosted=hosted), restored
        self._by_site: dict[object, Survey] = {}

    def look(self, moment: tuple[int, object], seconds: float) -> Survey:
        """Bring the survey of the present safe point up to date, and return it."""
        frames = self.entry.frames()
        # A code object is slow to hash.
        site = tuple((id(frame.f_code), frame.f_lasti) for frame in frames)
        if site not in self._by_site:
            # The analysis makes enough small objects to set off a full collection, which would
            # take longer than all the rest.
            was_collecting = gc.isenabled()
            gc.disable()
            try:
                self._by_site[site] = Survey(self.entry, frames, self._restored())
            finally:
                if was_collecting:
                    gc.enable()
        survey = self._by_site[site]
        survey.look(frames, moment, self._restored, seconds)
        return survey


def _waiting_generator(code: CodeType, holder: object) -> Any:
    def waits(value: Any) -> bool:
        if type(value) is not GeneratorType or value.gi_code is not code:
            return False
        return value.gi_frame is not None and not value.gi_running

    held = next(filter(waits, values.layers(holder)), None)
    # The iterator of a `for` statement is on the interpreter's stack, where no variable names it.
    return held or next(filter(waits, reversed(gc.get_referrers(code))), None)


def _state_name(place: Place) -> tuple[str, bool]:
    """Return a name for the dict that the script gave to its guard, and whether it is its own."""
    for block in place.flow.blocks.values():
        for event in block.events:
            if isinstance(call := event.subject, Call) and call.name == "guard":
                arguments = call.positional
                match arguments:
                    case [Operation("starred", (Operation("display", unstarred), *_))]:
                        arguments = unstarred
                given = call.named.get("state", next(iter(arguments[1:]), None))
                if isinstance(given, Path):
                    return str(given), True
    is_taken = (
        place.scope.value(Path("state")) is not values.MISSING
        or place.scope.value(Path("state", GLOBAL)) is not values.MISSING
    )
    return "guard_state" if is_taken else "state", False
