"""A run whose loop belongs to a framework. The adapter says where it is; this does the rest."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from reprieve.pytorch import rng
from reprieve.pytorch.data.loader import Loader
from reprieve.pytorch.session import Arguments, Framework, Session


class HostedRun:
    """`trained` returns the modules and optimizers whose state the framework's own state holds.

    `per_rank` adds to the setting of that name. `total` estimates the run's last step, and is
    called on every rank after the attempt's first.
    """

    def __init__(
        self,
        state: Mapping[str, object],
        settings: Mapping[str, Any],
        *,
        trained: Callable[[], Iterable[object]] = tuple,
        per_rank: Iterable[str] = (),
        started_peers: bool = False,
        total: Callable[[], float] = lambda: math.inf,
    ) -> None:
        self._arguments = Arguments.check(state, settings)
        self._framework = Framework(
            trained=trained,
            per_rank=tuple(per_rank),
            started_other_ranks=started_peers,
            estimate_steps=total,
            can_save=lambda: not self._evaluating or self._session.state.is_still_frozen(),
        )
        self._is_open = self._evaluating = False
        self._longest_evaluation_s: float | None = None

    def open(self) -> None:
        # The framework has its set-up still to do. `resume` puts the saved random state in place.
        with rng.kept():
            self._session = Session(self._arguments, self._framework)
        self._progress = self._session.progress
        self._is_open = True

    def step(self) -> None:
        self._session.step(False)

    def pause(self) -> None:
        self._session.driver.pause()

    def close(self, error: BaseException | None) -> None:
        if self._is_open:
            self._is_open = False
            self._session.close(error)

    @property
    def finished(self) -> bool:
        return self._progress.finished

    @property
    def resized(self) -> bool:
        """The checkpoint is from another world size, so each loader has a new position."""
        return self._session.state.differing is not None

    def settle(self) -> None:
        """The model has been wrapped for DDP, if it ever will be."""
        self._session.find_ddp(self._session.driver.attempt)

    def resume(self) -> None:
        """Training is about to go on from where it was saved."""
        self._session.state.restore_volatile()

    def all_equal(self, value: Any) -> bool:
        ranks = self._session.driver.attempt.ranks
        return ranks.gather_decide(
            lambda: value, lambda values: all(v == values[0] for v in values)
        )

    def loader(self, loader: Iterable[Any], name: str, first_pass: int) -> Loader[Any]:
        return self._progress.loader(loader, name, first_pass)

    def forget_loaders(self, *, but: Iterable[str]) -> None:
        self._progress.forget_loaders(but=set(but))

    def hold_position(self) -> None:
        """The framework is about to read a batch ahead. Save the loaders as they are now."""
        self._progress.hold()

    def release_position(self) -> None:
        self._progress.release()

    def begin_epoch(self) -> None:
        self._progress.begin_epoch()

    def end_epoch(self) -> None:
        self._progress.end_passes()
        self._progress.end_epoch()

    @contextlib.contextmanager
    def evaluation(self, *, timed: bool = True) -> Iterator[None]:
        """Inside this, a `pause` saves the state as it was on entry, so a resume evaluates anew.

        The training's random state is put back afterwards. A loader with persistent workers draws
        from it only in the first evaluation of each process, which would make a resume differ.
        """
        state, began = self._session.state, time.monotonic()
        longest = self._longest_evaluation_s
        # Freezing costs a look at every tensor. A short evaluation is simply waited for.
        if longest is None or longest > self._session.settings.grace / 20:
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
        if self._evaluating:
            self.pause()


def draw_on(loader: Loader[Any]) -> Iterator[Any]:
    """The rest of the open pass, or a new one. Dropping this iterator leaves the pass open."""
    while found := loader._draw():
        yield found[0]


def position(loader: Loader[Any]) -> tuple[int, bool]:
    """How many batches the latest pass has delivered, and whether it is still open."""
    return loader._position, loader._open


def passes_done(loader: Loader[Any]) -> int:
    """In this epoch."""
    return loader._done
