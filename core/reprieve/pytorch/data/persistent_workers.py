"""Names the loaders with persistent workers that Reprieve does not seed.

Such a loader draws its workers' seed from torch's global generator only in its first pass. A resume
makes it draw again, which shifts all later draws, and gives the workers a new random state.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import attrs
import torch

from reprieve.event import Finding
from reprieve.pytorch import inexact, private_api

_IGNORED_AS = "persistent_workers"


@attrs.frozen(kw_only=True)
class _Started:
    iterator: weakref.ref[Any]
    where: str
    # Torch's random state after the seed was drawn. It is None for a loader inside `run.loader`.
    random_state: torch.Tensor | None


class PersistentWorkerWatch:
    """`is_in_set_up` says whether the script is in code that each attempt runs before its loop."""

    def __init__(
        self, *, is_in_set_up: Callable[[], bool], is_ignored: Callable[[str], bool]
    ) -> None:
        self._is_in_set_up, self._is_ignored = is_in_set_up, is_ignored(_IGNORED_AS)
        self._started: dict[str, _Started] = {}

    def on_worker_start(self) -> bool:
        """Return whether the worker that is now starting calls for a `check`."""
        # With this frame in the list, a cycle would keep the loader and its workers alive.
        frames = list(_frames(sys._getframe(1)))
        found = next(filter(None, map(private_api.loader_being_started, frames)), None)
        if found is None or self._is_ignored:
            return False
        loader, iterator = found
        if not loader.persistent_workers or type(loader.dataset).__module__.startswith("reprieve."):
            return False
        outside = [f for f in frames if _package_of(f) not in ("reprieve", "multiprocessing")]
        caller = next((f for f in outside if _package_of(f) != "torch"), frames[-1])
        readers = [f for f in frames if f.f_globals.get("__name__") == f"{__package__}.passes"]
        if readers and frames.index(readers[0]) < frames.index(caller):
            return False  # `run.loader` was given this very loader, and has said what it can.
        if not readers and (loader.generator is not None or self._is_in_set_up()):
            return False
        # A line of a library's wrapper would not tell the script's loaders apart.
        own = (f for f in outside if "-packages" + os.sep not in f.f_code.co_filename)
        caller = next((f for f in own if _package_of(f) not in sys.stdlib_module_names), caller)
        where = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
        self._started[where] = _Started(
            iterator=weakref.ref(iterator),
            where=where,
            random_state=None if readers else torch.get_rng_state(),
        )
        return True

    def check(self) -> None:
        """Call this at a safe point from which training goes on."""
        for started in list(self._started.values()):
            state = started.random_state
            is_alive = started.iterator() is not None
            if is_alive and state is not None and state.equal(torch.get_rng_state()):
                continue  # So far nothing has drawn a number that the seed would shift.
            del self._started[started.where]
            if is_alive:  # A loader that is built for each pass draws its seed each time.
                inexact.warn(_finding(started))


def _finding(started: _Started) -> Finding:
    problem = f"the DataLoader that is read at {started.where} has persistent workers"
    if started.random_state is None:
        problem += (
            ", and is hidden inside what run.loader was given. No checkpoint holds their random "
            "state, so a resume would get other batches"
        )
        other_way = "give run.loader that DataLoader itself"
    else:
        problem += (
            ". It draws their seed from torch's global generator once in each process, so a resume "
            "would shift the random numbers of the training"
        )
        other_way = 'wrap it before the loop, as in `run.loader(loader, name="validation")`'
    remedy = (
        f"give it `persistent_workers=False`, or {other_way}; if that does not matter, pass "
        f'`ignore=["{_IGNORED_AS}"]` to the guard'
    )
    return Finding("loop", problem, remedy)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
