"""One guarded attempt with torch in it. Every adapter is a thin layer over this."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from reprieve import dry_run
from reprieve.checkpoint.interfaces import Engine
from reprieve.errors import ReprieveError
from reprieve.event import Finding
from reprieve.hooks import CheckpointWriter
from reprieve.plugins import registry
from reprieve.pytorch import ddp, distributed, private_api, rng
from reprieve.pytorch.data import worker_signals
from reprieve.pytorch.data.progress import Progress
from reprieve.pytorch.data.seeding import derive
from reprieve.pytorch.drill.probe import Probe
from reprieve.pytorch.io import writers
from reprieve.pytorch.state import unsaved
from reprieve.pytorch.state.objects import unwrap
from reprieve.pytorch.state.train_state import TorchState
from reprieve.runtime.driver import Driver
from reprieve.runtime.startup import Backend
from reprieve.settings import resolve
from reprieve.util.log import attach, hear_of_inexactness, log


def _union(lists: list[list[str]]) -> list[str]:
    return sorted({item for items in lists for item in items})


class Session:
    driver: Driver

    def __init__(
        self,
        state: Mapping[str, object],
        settings: Mapping[str, Any],
        *,
        started_peers: bool = False,
    ) -> None:
        """Checks the arguments. Nothing is touched before `open`.

        `started_peers`: this rank launched the others on its node, and would kill the job if one
        of them exited with anything but 0.
        """
        self._started_peers = started_peers
        given, self._overrides = resolve(settings, os.environ)
        self.settings = dry_run.divert(given)
        self.progress = Progress()
        self.state = TorchState(state, {".progress": self.progress}, self.settings)
        self.estimate_steps: Callable[[], float] = self.progress.estimate_steps
        self._in_training: list[torch.nn.Module] = []
        self._borrowed: contextlib.ExitStack | None = None
        self._probe: Probe | None = None
        if (scratch := dry_run.scratch()) and (plan := dry_run.Plan.read(scratch)):
            self._probe = Probe(scratch, plan, self.state, self.progress)

    def open(self) -> None:
        if self._borrowed is not None:
            raise ReprieveError("a guard can be entered only once; call guard() again")
        borrowed = self._borrowed = contextlib.ExitStack()
        attach()
        rank, world_size = distributed.ranks()
        for note in self._overrides if rank == 0 else ():
            (log.warning if "is ignored" in note else log.info)("%s", note)
        backend = Backend(
            rank=rank,
            world_size=world_size,
            connect=distributed.connector(),
            count_collectives=private_api.count_collectives,
            may_be_in_collective=functools.partial(
                distributed.may_be_in_collective, threading.get_ident()
            ),
            waits_for_peers=functools.partial(distributed.waits_in_torch, threading.get_ident()),
            on_gpu=torch.cuda.is_initialized,
            writers=writers.built_in(),
            engine_of=functools.partial(self._engine_of, shown=rank == 0),
        )
        driver = self.driver = Driver(self.settings, backend, self.state)
        driver.after_first_step = self._after_first_step
        driver.pulse.is_evaluating = self._is_evaluating
        driver.can_save = self.progress.can_save
        self.progress.attempt = driver.attempt
        self.progress.on_last_step = self._check_total
        if self._probe:
            self._probe.attach(driver)
        hear_of_inexactness.append(lambda why: driver.attempt.report("inexact", reason=why))
        borrowed.callback(hear_of_inexactness.pop)
        borrowed.callback(self.state.stage.close)
        borrowed.callback(driver.close)
        borrowed.callback(self.progress.close)
        try:
            driver.start(self._prepare)
            borrowed.enter_context(worker_signals.raised(driver.signals.numbers))
            self._resumed()
            if self._probe:
                self._probe.start()
        except BaseException as error:
            self.close(error)
            raise

    def _engine_of(self, writer: CheckpointWriter, *, shown: bool) -> Engine:
        engine = writers.engine_of(writer, shown=shown)
        return self._probe.engine(engine) if self._probe else engine

    def _prepare(self) -> None:
        """What a new run needs. A checkpoint, if there is one, replaces the seeds."""
        attempt, progress = self.driver.attempt, self.progress
        first, progress.seeded_apart = attempt.peers.together(
            torch.initial_seed, lambda seeds: (seeds[0], len(set(seeds)) > 1)
        )
        progress.seed = first if self.settings.seed is None else self.settings.seed
        launched = attempt.peers.together(lambda: self._started_peers, any)
        attempt.stops_with_zero = launched and not self._started_peers
        self._own_entry = rng.capture()
        self.settle_ddp()

    def settle_ddp(self) -> None:
        if self.driver.attempt.job.world_size > 1:
            self.state.wrappers = ddp.find(self.state.live_objects())
        for wrapper in self.state.wrappers:
            if why := ddp.settle(wrapper):
                self._inexact(wrapper, why)

    def _resized(self, old: int, differing: frozenset[str]) -> None:
        progress, state = self.progress, self.state
        progress.note_resize(differing)
        if progress.rank >= old:
            rng.seed(derive(progress.seed, "rank", progress.rank, progress.steps))
            state.restored_random = rng.capture()
            # Where all ranks began alike, set-up code has to draw the same on this one too.
            if progress.seeded_apart:
                state.entry_random = self._own_entry

    def _resumed(self) -> None:
        loaded, progress = self.driver.loaded, self.progress
        if loaded is not None and self.state.differing is not None:
            self._resized(loaded.world_size, self.state.differing)
        peers = self.driver.attempt.peers
        for path in peers.together(lambda: self.state.not_kept, _union):
            problem = f"state {path!r} is not what was saved, right after it was loaded"
            remedy = "have load_state_dict() restore it, unless it does so on first use"
            self.driver.attempt.warn(Finding("state", problem, remedy))
        saved = self.state.restored_random
        progress.finished = loaded is not None and loaded.finished
        if saved is None:
            self.state.entry_random = rng.capture()
        elif progress.setting_up:
            # Set-up code, such as a random split, draws what it drew the first time.
            rng.restore(self.state.entry_random)
            progress.restore_random = lambda: rng.restore(saved)
        for concern in progress.concerns() if progress.rank == 0 else ():
            log.warning("%s", concern)
        if self.settings.seed not in (None, progress.seed) and progress.rank == 0:
            log.warning(
                "seed=%s is ignored: the run began with seed %s, and keeps it",
                *(self.settings.seed, progress.seed),
            )

    def _after_first_step(self) -> None:
        """Optimizer state and a stream's state exist only now. They too must fail early."""
        self.state.capture()
        modules = (each for each in self.state.live_objects() if isinstance(each, torch.nn.Module))
        self._in_training = [module for module in map(unwrap, modules) if module.training]
        if self.progress.rank == 0:
            for finding in unsaved.check(self.state.live_objects()):
                self.driver.attempt.warn(finding)
        if self.settings.profile_steps:
            total = math.inf
            with contextlib.suppress(Exception):  # it only serves a warning
                total = float(self.estimate_steps())
            # A framework may say -1 for a run with no end.
            self._check_total(total if total >= self.progress.steps else math.inf, exact=False)
        if self.progress.finished and self.progress.rank == 0:
            log.info("the run had finished, and is now being trained further")
        if self.driver.attempt.job.world_size > 2 and not self.state.wrappers:
            for wrapper in ddp.find(self.state.live_objects())[:1]:
                self._inexact(
                    wrapper, "the model was wrapped in DDP inside the guard, not before it"
                )

    def _check_total(self, total: float, *, exact: bool = True) -> None:
        for finding in registry.check_total(self.settings, total, exact=exact):
            self.driver.attempt.warn(finding)

    def _is_evaluating(self) -> bool:
        """Or between two passes over the data, which may take as long."""
        between = self.progress.idle_since == self.progress.steps
        return between or not all(module.training for module in self._in_training)

    def _inexact(self, wrapper: Any, why: str) -> None:
        if wrapper.process_group.size() > 2:
            line = f"{why}; a resumed run will be correct, but not the same bit for bit"
            self.driver.attempt.report("inexact", line, warn=True, reason=why)

    def _explain(self, error: BaseException) -> None:
        loaded, steps = self.driver.loaded, self.driver.attempt.steps
        if isinstance(error, (NameError, ZeroDivisionError)) and loaded and loaded.step == steps:
            log.warning(
                "after a resume the batch loop may have no batch left to run. If the code after "
                "it needs a value from inside it, such as the loss, keep that in a dict in state"
            )

    def close(self, error: BaseException | None) -> None:
        """Finish the run, or with `error` record how it ended. May raise `Preempted`."""
        assert self._borrowed is not None
        with self._borrowed:
            if error is not None:
                self._explain(error)
                self.driver.fail(error)
                return
            try:
                self.progress.finish()
                if self._probe:
                    self._probe.finish()
                else:
                    self._check_total(self.progress.steps)
                self.driver.finish()
            except BaseException as failure:
                self.driver.fail(failure)
                raise
        if self._probe:
            raise SystemExit(0)  # what follows may write or publish the model
