"""The interface for an adapter to a training framework.

Adapters import nothing from the core but this module, `guard.py` and the public `reprieve` package.
An adapter for a framework that runs the loop does four things, and `__all__` is grouped by them:

1. It checks the installation and the user's configuration, before anything starts.
2. It describes the framework's state, as a mapping like the one that a user gives to a guard.
3. It patches the framework's loop, so as to tell a `FrameworkRun` of each step, epoch and
   evaluation. After a resume, it puts the loop back at the position that it saved in its state.
4. It has the framework draw its batches from `FrameworkRun.loader`.

The core does the rest: notices, agreement between ranks, saving, loading and the random state.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from reprieve.errors import SettingError
from reprieve.pytorch import rng
from reprieve.pytorch.adapter_support.attributes import AttributeTracker
from reprieve.pytorch.adapter_support.run_folder import RunFolderView, dry_run_folder
from reprieve.pytorch.adapter_support.state import (
    FrameworkState,
    capture_gradients,
    capture_modes,
    is_saveable,
    load_on_cpu,
    local_optimizer_state,
    restore_gradients,
    restore_modes,
)
from reprieve.pytorch.adapter_support.versions import require_extra, warn_if_untested
from reprieve.pytorch.data.loader import Loader, tracker_of
from reprieve.pytorch.data.source import length_of
from reprieve.pytorch.ddp import check_accelerator
from reprieve.pytorch.inexact import warn_changed
from reprieve.pytorch.session import Arguments, Framework, Session
from reprieve.pytorch.state.objects import is_stateful
from reprieve.util.log import log
from reprieve.util.patching import patched, skip

__all__ = [  # noqa: RUF022
    # 1. Before anything starts.
    "require_extra",
    "warn_if_untested",
    "check_accelerator",
    "RunFolderView",
    "dry_run_folder",
    "SettingError",
    "log",
    # 2. The framework's state.
    "FrameworkState",
    "AttributeTracker",
    "is_stateful",
    "is_saveable",
    "load_on_cpu",
    "local_optimizer_state",
    "capture_gradients",
    "restore_gradients",
    "capture_modes",
    "restore_modes",
    # 3. The framework's loop.
    "FrameworkRun",
    "patched",
    "skip",
    # 4. The framework's loaders.
    "length_of",
    "draw_on",
    "position",
    "passes_done",
    "was_moved",
    "warn_changed",
]

# An evaluation that takes at most this share of the grace period is waited for, not interrupted.
_SHORT_EVALUATION_SHARE = 1 / 20


class FrameworkRun:
    """One attempt of a run whose loop belongs to a framework. All ranks make the same calls.

    `state` and `settings` are as for a guard, and are checked at once. Nothing starts before
    `open`. The other arguments say what the core cannot find out from `state`:

    - `trained` returns the modules, optimizers, schedulers and scalers that are hidden inside a
      `FrameworkState`.
    - `per_rank` lists the paths in the state that may differ between ranks. They are added to the
      setting of that name.
    - `started_other_ranks` says that this process is the parent of other ranks, and kills the job
      if one of them exits with an error.
    - `estimate_steps` returns the run's last step. It is called on every rank after the attempt's
      first step, if a warning depends on it.
    """

    def __init__(
        self,
        state: Mapping[str, object],
        settings: Mapping[str, Any],
        *,
        trained: Callable[[], Iterable[object]] = tuple,
        per_rank: Iterable[str] = (),
        started_other_ranks: bool = False,
        estimate_steps: Callable[[], float] = lambda: math.inf,
    ) -> None:
        self._arguments = Arguments.check(state, settings)
        self._framework = Framework(
            trained=trained,
            per_rank=tuple(per_rank),
            started_other_ranks=started_other_ranks,
            estimate_steps=estimate_steps,
            can_save=self._can_save,
        )
        self._is_open = False
        self._evaluating = False
        self._longest_evaluation_s: float | None = None

    def open(self) -> None:
        """Start the attempt, and load the newest checkpoint into the state if there is one."""
        # The rest of the framework's set-up has to draw what it drew in the first attempt. So the
        # saved random state waits for `resume`.
        with rng.kept():
            self._session = Session(self._arguments, self._framework)
        self._progress = self._session.progress
        self._is_open = True

    def find_ddp(self) -> None:
        """Prepare the model's DDP wrappers. Call this if the framework wraps it after `open`."""
        self._session.find_ddp(self._session.driver.attempt)

    def resume(self) -> None:
        """Restore the random state. Call this after all set-up, just before training goes on."""
        self._session.state.restore_volatile()

    def step(self) -> None:
        """Mark the safe point after an optimizer step. This may save, and may raise `Preempted`."""
        self._session.step(False)

    def pause(self) -> None:
        """Mark a safe point that is no step, such as the end of an epoch."""
        self._session.driver.pause()

    def close(self, error: BaseException | None) -> None:
        """Finish the run, or record that `error` ended it. A run that is not open is left alone."""
        if self._is_open:
            self._is_open = False
            self._session.close(error)

    @property
    def finished(self) -> bool:
        """Whether an earlier attempt finished the run."""
        return self._progress.finished

    @property
    def resized(self) -> bool:
        """Whether the checkpoint is from another world size, which moves each loader's position."""
        return self._session.state.differing is not None

    def all_equal(self, value: Any) -> bool:
        """Return whether all ranks have passed an equal `value`, which must be fit for JSON."""
        ranks = self._session.driver.attempt.ranks
        return ranks.gather_decide(
            lambda: value, lambda values: all(other == values[0] for other in values)
        )

    def loader(self, loader: Iterable[Any], name: str, first_pass: int) -> Loader[Any]:
        """Wrap `loader` so that it resumes where it stopped.

        `name` is stored and goes into the loader's seeds, so it must never change between releases.
        `first_pass` is the number of the first pass, if the checkpoint has no loader of that name.
        """
        return self._progress.loader(loader, name, first_pass)

    def forget_loaders(self, *, but: Iterable[str]) -> None:
        """Close all loaders except the named ones, and leave them out of later checkpoints."""
        self._progress.forget_loaders(but=set(but))

    def hold_position(self) -> None:
        """Have checkpoints keep the loaders' present positions, as the framework reads ahead."""
        self._progress.hold()

    def release_position(self) -> None:
        """Undo `hold_position`, so that checkpoints follow the loaders again."""
        self._progress.release()

    def begin_epoch(self) -> None:
        """Mark the start of an epoch, or the return to the epoch that was interrupted."""
        self._progress.begin_epoch()

    def end_epoch(self) -> None:
        """Mark the end of an epoch. This also ends each loader's open pass."""
        self._progress.end_passes()
        self._progress.end_epoch()

    @contextlib.contextmanager
    def evaluation(self, *, timed: bool = True) -> Iterator[None]:
        """Run an evaluation that `pause_in_evaluation` can interrupt.

        A checkpoint that is made inside the block has the state as it was on entry, so a resume
        repeats the whole evaluation. Pass `timed=False` if this evaluation's duration says nothing
        about later ones.

        The random state is put back afterwards. A loader with persistent workers draws from it only
        in the first evaluation of each process, which would make a resumed run differ.
        """
        state = self._session.state
        began = time.monotonic()
        longest = self._longest_evaluation_s
        # Freezing reads every tensor, which is not worth it for a short evaluation.
        if longest is None or longest > self._session.settings.grace * _SHORT_EVALUATION_SHARE:
            state.freeze()
        self._evaluating = True
        try:
            with rng.kept():
                yield
        finally:
            self._evaluating = False
            state.thaw()
            if timed:
                self._longest_evaluation_s = max(longest or 0.0, time.monotonic() - began)

    def pause_in_evaluation(self) -> None:
        """Mark a safe point between two batches of an `evaluation`. Outside one, do nothing."""
        if self._evaluating:
            self.pause()

    def _can_save(self) -> bool:
        return not self._evaluating or self._session.state.is_still_frozen()


def draw_on(loader: Loader[Any]) -> Iterator[Any]:
    """Yield the rest of the open pass, or a new pass. Dropping the iterator leaves it open."""
    tracker = tracker_of(loader)
    while drawn := tracker.draw():
        yield drawn[0]


def position(loader: Loader[Any]) -> tuple[int, bool]:
    """Return how many batches the latest pass has delivered, and whether it is still open."""
    tracker = tracker_of(loader)
    return tracker.position, tracker.is_open


def was_moved(loader: Loader[Any]) -> bool:
    """Return whether the position was converted, for another batch size or world size."""
    return tracker_of(loader).was_moved


def passes_done(loader: Loader[Any]) -> int:
    """Return how many passes over the loader have ended in this epoch."""
    return tracker_of(loader).passes_done
