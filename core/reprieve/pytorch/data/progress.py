"""Where a run is in its epochs and its data. This is saved beside the user's state."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from reprieve.errors import SettingError
from reprieve.pytorch import rng
from reprieve.pytorch.data.loader import Loader
from reprieve.runtime.counter import StepCounter
from reprieve.settings import Settings
from reprieve.util import units

T = TypeVar("T")


# It is given a loader and the function that draws the next batch, and returns what that returns.
DrawObserver = Callable[[Loader[Any], Callable[[], Any]], Any]


class Progress:
    """`hosted` means that a framework runs the loop, and that its adapter finds the place in it.

    `on_last_step` is called when a loop names the run's last step.
    """

    def __init__(
        self,
        counter: StepCounter,
        *,
        rank: int,
        settings: Settings,
        hosted: bool,
        on_last_step: Callable[[int], None],
        observe_draw: DrawObserver | None,
    ) -> None:
        self._counter, self.rank, self.settings, self.hosted = counter, rank, settings, hosted
        self.on_last_step, self.observe_draw = on_last_step, observe_draw
        self.seed = 0
        self.seeded_apart = False  # whether the script gave the ranks different seeds
        self.finished = False
        self.closed = False
        self.mid_epoch = False
        self.drawn_at = -1  # the step count when a training batch was last drawn
        self.idle_since = 0  # the step count when an epoch last began, or a pass last ended
        # The saved random state, if it is to come back only when the main loop starts.
        self.random_at_loop: Mapping[str, Any] | None = None
        self._epoch = 0  # the one under way, or the next
        self._in_epoch = False
        self._limit = 0  # the largest n that `epochs` was given
        self._left = 0  # `epochs(n)` was left for good, for any n up to this
        self._looped = False  # whether `epochs` or `cycle` has been used, in any attempt
        self._first_loop = True
        self._loops = 0  # how many of those two are running
        # The checkpoint is from inside such a loop, and this attempt has not got there yet.
        self.setting_up = False
        self._loaders: dict[str, Loader[Any]] = {}
        self._saved_loaders: dict[str, Any] = {}
        self._held: dict[str, Any] | None = None

    @property
    def steps(self) -> int:
        return self._counter.steps

    @property
    def epoch(self) -> int:
        return self._epoch

    @staticmethod
    def count(name: str, value: object) -> int:
        try:
            return units.whole(value, 0)
        except ValueError as error:
            raise SettingError(f"{name}={value!r} cannot be used: {error}") from None

    def loader(self, loader: Iterable[T], name: str | None, first_pass: int = 0) -> Loader[T]:
        if isinstance(loader, Loader):
            raise SettingError(
                "this loader is already wrapped; call run.loader once, before the loop"
            )
        if name is not None and (not isinstance(name, str) or not name):
            raise SettingError(f"a loader's name={name!r} cannot be used: give some text")
        key = name or ""
        if key in self._loaders:
            raise SettingError(
                f"there is already a loader named {name!r}; give each its own name"
                if name
                else "a second loader needs a name, as in run.loader(loader, name='validation')"
            )
        self._loaders[key] = Loader(loader, name, self, self._saved_loaders.get(key), first_pass)
        return self._loaders[key]

    def forget_loaders(self, *, but: set[str]) -> None:
        for name in self._loaders.keys() - but:
            self._loaders.pop(name)._close()
        self._saved_loaders = {k: v for k, v in self._saved_loaders.items() if k in but}

    def hold(self) -> None:
        self._held = copy.deepcopy(self._loader_states())

    def release(self) -> None:
        self._held = None

    def end_passes(self) -> None:
        self.release()
        for loader in self._loaders.values():
            loader._holder, loader._done = None, 0
            loader._end_pass()

    def _loader_states(self) -> dict[str, Any]:
        return {name: loader._state() for name, loader in self._loaders.items()}

    def note_resize(self, differing: Iterable[str]) -> None:
        """These are rank 0's loaders, from another world size. Each moves when it is wrapped."""
        for name, saved in self._saved_loaders.items():
            alike = not any(
                path.startswith(f".progress/loaders/{name}/source") for path in differing
            )
            saved["moved"] = {"alike": alike and saved.get("moved", {}).get("alike", True)}

    def repeats_passes(self) -> bool:
        """Whether the loop, entered from the top, is asking for passes that it has already had."""
        if self.hosted:
            return False
        if self.mid_epoch:
            # Inside a loop over another loader, the resume has already found its place.
            return not self.is_drawing()
        # A loop that knows nothing of epochs or steps must not train a finished run again.
        return self.finished and not self._looped and torch.is_grad_enabled()

    def enter_loop(self) -> None:
        """The main loop starts. Undo what the set-up code before it drew, as it ran once before."""
        if self._first_loop and self.steps == (self._counter.saved_step or 0):
            for loader in self._loaders.values():
                loader._rewind()
            self.drawn_at = -1
            if self.random_at_loop is not None:
                rng.restore(self.random_at_loop)
        self.setting_up, self._looped = False, True

    @contextlib.contextmanager
    def looping(self) -> Iterator[None]:
        self._loops += 1
        self._first_loop = False
        try:
            yield
        finally:
            self._loops -= 1

    def epochs(self, n: int, pause: Callable[[], None]) -> Iterator[int]:
        n = self.count("epochs", n)
        self.enter_loop()
        return self._epochs(n, pause)

    def _epochs(self, n: int, pause: Callable[[], None]) -> Iterator[int]:
        self._limit = max(self._limit, n)
        with self.looping():
            yield from self._each_epoch(n, pause)

    def _each_epoch(self, n: int, pause: Callable[[], None]) -> Iterator[int]:
        while self._left < n and self._epoch < n:
            self.begin_epoch()
            try:
                yield self._epoch
            except GeneratorExit:  # a `break`
                self._left = n
                raise
            finally:
                self.end_epoch()
            pause()

    def begin_epoch(self) -> None:
        self.mid_epoch = self._in_epoch
        if not self._in_epoch:
            self.idle_since = self.steps
            for loader in self._loaders.values():
                loader._done = loader._again = 0
            for saved in self._saved_loaders.values():
                saved["done"] = 0
        self._in_epoch = True

    def end_epoch(self) -> None:
        self._epoch += self._in_epoch
        self._in_epoch = self.mid_epoch = False

    def can_save(self, kind: str) -> bool:
        if kind != "step":
            return self.drawn_at != self.steps  # or else gradients may be pending
        # A lone step outside any batch loop (full-batch training, or a flush after the loop) would
        # be taken again when a resume enters its epoch from the top. The epoch's end comes next.
        lone = self._in_epoch and self.steps == self.idle_since + 1
        return not lone or any(loader._open for loader in self._loaders.values())

    def estimate_steps(self) -> float:
        """The last step of `epochs`, if all take as many batches as this attempt's first."""
        drawing = [loader for loader in self._loaders.values() if loader._holder is not None]
        if not (self._in_epoch and self._limit and drawing):
            return math.inf
        return self.steps + max(each._steps_left(self._limit - self._epoch) for each in drawing)

    def is_drawing(self) -> bool:
        return any(loader._holder is not None for loader in self._loaders.values())

    def concerns(self) -> list[str]:
        """What may be wrong with the loop, as far as a resumed run's position shows it."""
        if self._in_epoch and not self._saved_loaders:
            return [
                "the run stopped inside an epoch, but no loader went through run.loader; unless "
                "the loop finds its own place, that epoch starts over"
            ]
        return []

    def finish(self) -> None:
        self.end_epoch()
        self._left = self._limit
        self._loops += self._looped  # a later attempt may extend the loop

    def close(self) -> None:
        self.closed = True
        # Dropped, so that no cycle holds the user's loader: one with live workers stalls for
        # seconds if it is the garbage collector that frees it.
        while self._loaders:
            self._loaders.popitem()[1]._close()

    def state_dict(self) -> dict[str, Any]:
        return {
            "seed": self.seed,
            "seeded_apart": self.seeded_apart,
            "epoch": self._epoch,
            "in_epoch": self._in_epoch,
            "idle_since": self.idle_since,
            "limit": self._limit,
            "left": self._left,
            "looped": self._looped,
            "in_loop": self._loops > 0,
            # A loader that this attempt has not reached yet keeps its place.
            "loaders": self._saved_loaders | (self._held or self._loader_states()),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in self.state_dict().items():
            if type(state[name]) is not type(value):
                raise TypeError(f"its {name} is a {type(state[name]).__name__}")
        self.seed, self.seeded_apart = state["seed"], state["seeded_apart"]
        self._epoch, self._in_epoch = state["epoch"], state["in_epoch"]
        self.idle_since = state["idle_since"]
        self._limit, self._left, self._looped = state["limit"], state["left"], state["looped"]
        self._saved_loaders, self.setting_up = dict(state["loaders"]), state["in_loop"]
        self.mid_epoch = self._in_epoch
