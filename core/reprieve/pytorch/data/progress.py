"""Where a run is in its epochs and its data. This is saved beside the user's state.

A resumed script enters its guarded block from the top, so `Progress` has to lead it back to the
place of the checkpoint. The *main loop* is a loop over `run.epochs` or `loader.cycle`, and *set-up
code* is whatever the block runs before it. Set-up code runs again in every attempt. It must draw
the same batches and random numbers each time, and must not disturb the main loop.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from reprieve.errors import SettingError
from reprieve.pytorch import rng
from reprieve.pytorch.data.loader import Loader
from reprieve.pytorch.data.passes import DrawObserver, PassTracker, RunContext
from reprieve.runtime.counter import SafePoint, StepCounter
from reprieve.settings import Settings
from reprieve.util import units

T = TypeVar("T")


class Progress:
    """The epoch of a run, and the trackers of all its loaders.

    `hosted` means that a framework runs the loop, and that its adapter finds the place in it.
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
        self._counter = counter
        self._rank = rank
        self._settings = settings
        self.hosted = hosted
        self.on_last_step = on_last_step
        self._observe_draw = observe_draw

        self.seed = 0
        self.seeded_apart = False  # Whether the script gave the ranks different seeds.
        self.finished = False  # Whether an earlier attempt reached the end of the block.
        self.closed = False
        self.last_boundary = 0  # The step count when an epoch last began or a pass last ended.
        self._last_draw: int | None = None  # The step count when a training batch was last drawn.

        self.mid_epoch = False  # Whether an earlier attempt began the epoch that is under way.
        self._epoch = 0  # The epoch that is under way, or else the next one.
        self._in_epoch = False
        self._epoch_limit = 0  # The largest n that `epochs(n)` has been given.
        # The loop broke out of `epochs(n)` for this n, or the run finished. From then on,
        # `epochs(m)` yields nothing for m <= n.
        self._ended_epoch_limit = 0

        # Whether the checkpoint is from inside a main loop that this attempt has not yet reached.
        self.setting_up = False
        # The saved random state, if it is to be restored only when the main loop starts.
        self.random_at_loop: Mapping[str, Any] | None = None
        self._has_main_loop = False  # Whether this attempt or an earlier one has entered one.
        self._has_run_main_loop = False  # Whether this attempt has begun to iterate over one.
        self._running_main_loops = 0

        self._trackers: dict[str, PassTracker[Any]] = {}
        self._saved_loaders: dict[str, Any] = {}  # The trackers' states in the checkpoint.
        self._held_loaders: dict[str, Callable[[], Any]] | None = None  # See `hold`.

    @property
    def steps(self) -> int:
        return self._counter.steps

    @property
    def epoch(self) -> int:
        return self._epoch

    def start_new_run(self, seed: int, *, seeded_apart: bool) -> None:
        """Set the seed that the ranks have settled on. A checkpoint that is loaded replaces it."""
        self.seed, self.seeded_apart = seed, seeded_apart

    @staticmethod
    def check_count(name: str, value: object) -> int:
        """Return a number of steps or epochs that the script gave, or raise if it is none."""
        try:
            return units.whole(value, 0)
        except ValueError as error:
            raise SettingError(f"{name}={value!r} cannot be used: {error}") from None

    # Loaders

    def loader(self, loader: Iterable[T], name: str | None, first_pass: int = 0) -> Loader[T]:
        """Wrap a loader, and put it where the checkpoint left the loader of that name."""
        self._check_new_loader(loader, name)
        key = name or ""
        context = RunContext(
            seed=self.seed,
            rank=self._rank,
            seeded_apart=self.seeded_apart,
            # The word "loader" in this setting is no path in the state. It allows such a restart.
            may_restart_streams="loader" in self._settings.per_rank,
            on_training_batch=self._note_training_batch,
            observe_draw=self._observe_draw,
        )
        saved = self._saved_loaders.get(key)
        self._trackers[key] = PassTracker(loader, name, context, saved=saved, first_pass=first_pass)
        return Loader(self._trackers[key], self)

    def _check_new_loader(self, loader: object, name: str | None) -> None:
        if isinstance(loader, Loader):
            raise SettingError(
                "this loader is already wrapped; call run.loader once, before the loop"
            )
        if name is not None and (not isinstance(name, str) or not name):
            raise SettingError(f"a loader's name={name!r} cannot be used: give some text")
        if name is None and "" in self._trackers:
            raise SettingError(
                "a second loader needs a name, as in run.loader(loader, name='validation')"
            )
        if name in self._trackers:
            raise SettingError(f"there is already a loader named {name!r}; give each its own name")
        if not hasattr(loader, "__iter__") and not hasattr(loader, "__getitem__"):
            raise SettingError(
                f"run.loader needs something to iterate, not a {type(loader).__name__}"
            )

    def _note_training_batch(self) -> None:
        self._last_draw = self._counter.steps

    def forget_loaders(self, *, but: set[str]) -> None:
        """Close every loader whose name is not in `but`, and leave it out of later checkpoints."""
        for name in self._trackers.keys() - but:
            self._trackers.pop(name).close()
        self._saved_loaders = {
            name: state for name, state in self._saved_loaders.items() if name in but
        }

    def hold(self) -> None:
        """Until `release`, save the loaders as they are now, whatever is drawn from them."""
        self._held_loaders = {name: each.lazy_state() for name, each in self._trackers.items()}

    def release(self) -> None:
        self._held_loaders = None

    def end_passes(self) -> None:
        """End the pass of every loader, for a framework that has come to the end of an epoch."""
        self.release()
        for tracker in self._trackers.values():
            tracker.active_loop = None
            tracker.passes_done = 0
            tracker.end_pass()

    def _loader_states(self) -> dict[str, Any]:
        if self._held_loaders:
            return {name: state() for name, state in self._held_loaders.items()}
        return {name: tracker.state_dict() for name, tracker in self._trackers.items()}

    def _drawing_trackers(self) -> list[PassTracker[Any]]:
        return [tracker for tracker in self._trackers.values() if tracker.active_loop is not None]

    def note_resize(self, differing: Iterable[str]) -> None:
        """Mark the saved loaders as those of rank 0 on another world size.

        `differing` has the paths at which the old ranks' states differed. Each loader is resharded
        when it is wrapped, which may be only in a later attempt.
        """
        for name, saved in self._saved_loaders.items():
            source_path = f".progress/loaders/{name}/source"
            is_same = not any(path.startswith(source_path) for path in differing)
            was_same = saved.get("moved", {}).get("alike", True)
            samplers_alike = saved.get("moved", {}).get("samplers_alike", True) and not any(
                path.startswith(source_path) and "/sampler/states" in path for path in differing
            )
            # Checkpoints store these keys, so they must never change.
            saved["moved"] = {"alike": is_same and was_same, "samplers_alike": samplers_alike}

    def is_repeating_passes(self) -> bool:
        """Whether the script, entered from the top, is asking for passes that it has had."""
        if self.hosted:
            return False
        if self.mid_epoch:
            # Inside a loop over another loader, the resume has already found its place.
            return not self._drawing_trackers()
        # A loop that counts neither epochs nor steps must not train a finished run again.
        return self.finished and not self._has_main_loop and torch.is_grad_enabled()

    # The main loop and its epochs

    def enter_main_loop(self) -> None:
        """Undo what the set-up code drew, if this is the first main loop of the attempt."""
        if not self._has_run_main_loop and self.steps == (self._counter.saved_step or 0):
            for tracker in self._trackers.values():
                tracker.rewind_to_start_of_attempt()
            self._last_draw = None
            if self.random_at_loop is not None:
                rng.restore(self.random_at_loop)
        self.setting_up = False
        self._has_main_loop = True

    @contextlib.contextmanager
    def in_main_loop(self) -> Iterator[None]:
        self._running_main_loops += 1
        self._has_run_main_loop = True
        try:
            yield
        finally:
            self._running_main_loops -= 1

    def epochs(self, n: int, pause: Callable[[], None]) -> Iterator[int]:
        """Return the epochs below `n` that are still to do. `pause` is the safe point after each.

        This is not a generator itself, so that the call takes effect before the first iteration.
        """
        n = self.check_count("epochs", n)
        self.enter_main_loop()
        return self._epochs(n, pause)

    def _epochs(self, n: int, pause: Callable[[], None]) -> Iterator[int]:
        self._epoch_limit = max(self._epoch_limit, n)
        with self.in_main_loop():
            while self._ended_epoch_limit < n and self._epoch < n:
                self.begin_epoch()
                try:
                    yield self._epoch
                except GeneratorExit:  # The script has left the loop, as by a `break`.
                    self._ended_epoch_limit = n
                    raise
                finally:
                    self.end_epoch()
                pause()

    def begin_epoch(self) -> None:
        """Begin the next epoch, or continue the epoch in which the checkpoint was saved."""
        self.mid_epoch = self._in_epoch
        if self._in_epoch:
            return
        self._in_epoch = True
        self.last_boundary = self.steps
        for tracker in self._trackers.values():
            tracker.passes_done = tracker.passes_to_skip = 0
        for saved in self._saved_loaders.values():
            saved["done"] = 0  # This is `passes_done`, for a loader that is not yet wrapped.

    def end_epoch(self) -> None:
        if self._in_epoch:
            self._epoch += 1
        self._in_epoch = self.mid_epoch = False

    def can_save(self, kind: SafePoint) -> bool:
        """Whether a resume could continue exactly from the safe point that the loop is at."""
        if kind != "step":
            # If a training batch has been drawn since the last step, gradients may be pending.
            return self._last_draw != self.steps
        if any(tracker.is_open for tracker in self._trackers.values()):
            return True
        # A single step outside any batch loop would be taken again when a resume enters its epoch
        # from the top. Full-batch training has such steps, and so has a flush after the batch loop.
        # The end of the epoch comes next, and the save is made there.
        return not (self._in_epoch and self.steps == self.last_boundary + 1)

    def estimate_steps(self) -> float:
        """Estimate the last step of `epochs`, right after the first step of the attempt."""
        drawing = self._drawing_trackers()
        if not (self._in_epoch and self._epoch_limit and drawing):
            return math.inf
        epochs_left = self._epoch_limit - self._epoch
        return self.steps + max(tracker.estimate_steps_left(epochs_left) for tracker in drawing)

    def concerns(self) -> list[str]:
        """Return a warning for each mistake in the loop that the restored position reveals."""
        if self._in_epoch and not self._saved_loaders:
            return [
                "the run stopped inside an epoch, but no loader went through run.loader; unless "
                "the loop finds its own place, that epoch starts over"
            ]
        return []

    # The end of the attempt, and the checkpoint

    def finish(self) -> None:
        """Prepare the last checkpoint, once the guarded block has come to its end."""
        self.end_epoch()
        self._ended_epoch_limit = self._epoch_limit
        if self._has_main_loop:
            # A later attempt may extend the main loop, and has to get past the set-up code first.
            # So the checkpoint counts as one from inside the loop.
            self._running_main_loops += 1

    def close(self) -> None:
        self.closed = True
        # The trackers are dropped, so that no reference cycle holds the user's loader. A loader
        # with live workers stalls for seconds if it is the garbage collector that frees it.
        while self._trackers:
            _, tracker = self._trackers.popitem()
            tracker.close()

    def state_dict(self) -> dict[str, Any]:
        # Checkpoints store these keys, so they must never change.
        return {
            "seed": self.seed,
            "seeded_apart": self.seeded_apart,
            "epoch": self._epoch,
            "in_epoch": self._in_epoch,
            "idle_since": self.last_boundary,
            "limit": self._epoch_limit,
            "left": self._ended_epoch_limit,
            "looped": self._has_main_loop,
            "in_loop": self._running_main_loops > 0,
            # A loader that this attempt has not yet wrapped keeps its saved position.
            "loaders": self._saved_loaders | self._loader_states(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, example in self.state_dict().items():
            if type(state[key]) is not type(example):
                raise TypeError(f"its {key} is a {type(state[key]).__name__}")
        self.seed = state["seed"]
        self.seeded_apart = state["seeded_apart"]
        self._epoch = state["epoch"]
        self._in_epoch = self.mid_epoch = state["in_epoch"]
        self.last_boundary = state["idle_since"]
        self._epoch_limit = state["limit"]
        self._ended_epoch_limit = state["left"]
        self._has_main_loop = state["looped"]
        self.setting_up = state["in_loop"]
        self._saved_loaders = dict(state["loaders"])
