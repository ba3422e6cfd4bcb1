"""A guard's side of `reprieve drill`: it writes down each step, and brings on the planned faults.

A rank's trace has one JSON object per line. `at` says where it was made: at the `start` of an
attempt, at the first `draw` of a batch after a step, at a `step`, at a `fault`, or at the `end`.
"""

from __future__ import annotations

import gc
import inspect
import itertools
import json
import math
import os
import re
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import torch

from reprieve import dry_run
from reprieve.checkpoint.interfaces import Files, TensorIO, WritePlan
from reprieve.cluster import parent_launcher
from reprieve.notice import Notice
from reprieve.pytorch import private_api, rng
from reprieve.pytorch.data.loader import Loader
from reprieve.pytorch.data.progress import Progress
from reprieve.pytorch.data.source import length_of
from reprieve.pytorch.drill import digests, script_variables
from reprieve.pytorch.state.train_state import TorchState
from reprieve.runtime.driver import Driver

# With no number given: this many steps, or up to that many if an epoch's end then lies among them.
_STEPS, _MOST_STEPS, _INTO_NEXT_EPOCH = 30, 200, 4
_FOR_THE_GROUP_S = 30.0
_ENOUGH = Notice("the drill's last step", grace=3600, requeue=False)


@attrs.frozen(kw_only=True)
class Assignment:
    """What the drill wants of this attempt."""

    folder: Path
    plan: dry_run.Plan
    fault_number: int | None  # The first of the plan's faults that has not struck yet.

    @classmethod
    def read(cls) -> Assignment | None:
        """Call this before the ranks meet. Later on, one of them may have had its fault already."""
        folder = dry_run.scratch()
        if folder is None or (plan := dry_run.Plan.read(folder)) is None:
            return None
        ahead = (n for n in range(len(plan.faults)) if not (folder / f"struck-{n}").exists())
        return cls(folder=folder, plan=plan, fault_number=next(ahead, None))


class Probe:
    """The session passes each step, each draw of a batch and each write through this."""

    def __init__(
        self, assignment: Assignment, driver: Driver, state: TorchState, progress: Progress
    ) -> None:
        self._folder, self._plan = assignment.folder, assignment.plan
        self._driver, self._state, self._progress = driver, state, progress
        self._number = assignment.fault_number
        self._fault = None if self._number is None else self._plan.faults[self._number]
        self._last: dict[str, Any] = {}
        self._batches: dict[str, str] = {}
        self._looked_at = -1  # the step count at the last draw that was written down
        self._passes: dict[str, int] = {}
        self._first_epoch: object = None
        self._epoch_ends_at = math.inf
        self._expected_end = math.inf  # the same, as its loader's length suggests
        self._has_saved = self._has_cycle = False

    def after_write(self) -> None:
        if self._has_saved:
            self._strike(dry_run.IN_SAVE)

    def _write(self, at: str, **facts: Any) -> None:
        attempt = self._driver.attempt
        record = {
            "at": at,
            "step": attempt.counter.steps,
            "attempt": attempt.journal.attempt,
        } | facts
        with (self._folder / f"trace-{attempt.job.rank}.jsonl").open("a") as file:
            file.write("\n" + json.dumps(record) + "\n")  # a kill may have torn the line before

    def _marks(self) -> dict[str, Any]:
        live = self._state.live()
        trees = {key: root for key, root in live.metadata.trees.items() if key[0] != "."}
        # A key may be a file, as in Lightning's best_k_models. Each run has its own folder, and a
        # file that is written again after a kill gets a version.
        own = re.compile(rf"{re.escape(str(self._folder))}|-v\d+(?=\.ckpt)")
        found = {own.sub("", k): v for k, v in digests.of_trees(trees, live.tensors).items()}
        return found | {f".random/{k}": [digests.digest(v)] for k, v in rng.capture().items()}

    def _observe(self, at: str, **facts: Any) -> None:
        before, now = self._last, self._marks()
        with rng.kept():
            seen = script_variables.look(self._state.live_objects(), deep=at != "draw")
        if at == "draw":
            now = {path: mark for path, mark in now.items() if before.get(path) != mark}
        else:
            self._last = now
        self._write(at, state=now, epoch=self._progress.epoch, **seen, **facts)

    def start(self) -> None:
        attempt, timer = self._driver.attempt, parent_launcher.kill_timer()
        self._write(
            "start",
            host=socket.gethostname(),
            pid=os.getpid(),
            ranks=attempt.job.world_size,
            grace=min(attempt.settings.grace, timer.seconds if timer else math.inf),
            epoch=self._progress.epoch,
            state=self._marks(),
        )
        self._strike(dry_run.AFTER)

    def draw(self, loader: Loader[Any], next_batch: Callable[[], Any]) -> Any:
        name, progress = loader._name, self._progress
        trains = torch.is_grad_enabled() and not progress.setting_up
        if trains and not progress.hosted and self._looked_at != progress.steps:
            self._looked_at = progress.steps
            self._observe("draw")
        found = next_batch()
        if found and trains:
            self._passes[name] = loader._number
            self._batches[f"{name}/{loader._number}/{loader._position}"] = digests.digest(found[0])
            if progress.steps == _STEPS - 1:
                share = loader._position / (length_of(loader._loader) or math.inf)
                self._expected_end = _STEPS / share if share else math.inf
        return found

    def step(self, save: bool = False) -> None:
        driver, fault = self._driver, self._fault
        step = driver.attempt.counter.steps + 1
        if not self._last:
            self._has_cycle = _cycles_a_loader()
        epoch = [self._progress.epoch, *self._passes.values()]
        self._observe("step", step=step, lap=epoch, batches=self._batches, cycle=self._has_cycle)
        self._batches = {}
        if step >= self._last_step(step, epoch):
            self._write("end", step=step, finished=False)
            driver.notify(_ENOUGH)
        self._strike(dry_run.BEFORE, step)
        due = fault is not None and not self._has_saved and step >= (fault.saves_at or math.inf)
        self._has_saved |= due
        driver.step(save or due)
        if due:
            driver.checkpointer.wait()
        self._strike(dry_run.AFTER)

    def _last_step(self, step: int, epoch: object) -> float:
        if self._plan.steps is not None:
            return self._plan.steps
        self._first_epoch = self._first_epoch or epoch
        if epoch != self._first_epoch:
            self._epoch_ends_at = min(self._epoch_ends_at, step - 1)
        if self._epoch_ends_at < math.inf:
            return max(_STEPS, self._epoch_ends_at + _INTO_NEXT_EPOCH)
        return _MOST_STEPS if self._expected_end + _INTO_NEXT_EPOCH <= _MOST_STEPS else _STEPS

    def _strike(self, moment: str, step: int | None = None) -> None:
        attempt, fault = self._driver.attempt, self._fault
        step = attempt.counter.steps if step is None else step
        if fault is None or fault.moment != moment or step < fault.step:
            return
        self._fault = None
        if fault.rank >= 0 and fault.rank != attempt.job.rank:
            return
        if fault.kills and moment != dry_run.IN_SAVE:
            self._driver.checkpointer.wait()  # so that the same seed resumes from the same step
        (self._folder / f"struck-{self._number}").touch()
        self._write("fault", step=step, number=self._number, time=time.time())
        if fault.rank != dry_run.GROUP:
            os.kill(os.getpid(), signal.SIGKILL if fault.kills else signal.SIGTERM)
        # The drill signals the group when it reads that line. Small steps would be gone by then.
        give_up = time.monotonic() + (_FOR_THE_GROUP_S if fault.rank == dry_run.GROUP else 1)
        while not attempt.machine.current.stop and time.monotonic() < give_up:
            time.sleep(0.005)

    def finish(self) -> None:
        self._observe("end", finished=True)


def _cycles_a_loader() -> bool:
    def is_loader(inner: object) -> bool:
        own = inspect.isgenerator(inner) and inner.gi_code is Loader.__iter__.__code__
        return own or private_api.is_loader_iterator(inner)

    cycles = [each for each in gc.get_objects() if type(each) is itertools.cycle]
    return any(map(is_loader, gc.get_referents(*cycles)))


@attrs.frozen
class WatchedTensorIO:
    """A `TensorIO` that calls `written` when its files are there, and nothing is committed yet."""

    _plain: TensorIO
    _written: Callable[[], None]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def write(self, order: WritePlan) -> Files:
        files = self._plain.write(order)
        self._written()
        return files
