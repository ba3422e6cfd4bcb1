"""One guarded attempt with torch in it. It is the runtime's `TrainingLoop` for every adapter."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch

from reprieve import dry_run
from reprieve.checkpoint.interfaces import TensorIO
from reprieve.checkpoint.storage import Storage
from reprieve.event import Finding
from reprieve.hooks import CheckpointWriter
from reprieve.plugins import registry
from reprieve.pytorch import ddp, distributed, inexact, pipelining, rng
from reprieve.pytorch.attributes.tracker import attribute_path
from reprieve.pytorch.changes import environment
from reprieve.pytorch.changes.record import BuildRecord
from reprieve.pytorch.data import worker_signals
from reprieve.pytorch.data.passes import PassTracker
from reprieve.pytorch.data.persistent_workers import PersistentWorkerWatch
from reprieve.pytorch.data.progress import Progress
from reprieve.pytorch.data.seeding import derive
from reprieve.pytorch.drill.probe import Assignment, Probe, WatchedTensorIO
from reprieve.pytorch.gpu.rnn_dropout import RnnDropout
from reprieve.pytorch.io import writers
from reprieve.pytorch.load.own_run import open_sessions
from reprieve.pytorch.loop_events import LoopEvents
from reprieve.pytorch.optuna_trial import OptunaTrial
from reprieve.pytorch.outputs.tracker import OutputTracker
from reprieve.pytorch.recovery.last_safe_point import LastSafePoint
from reprieve.pytorch.script.inspector import ScriptInspector
from reprieve.pytorch.state import opaque, resumable, unsaved
from reprieve.pytorch.state.deepspeed import checks as deepspeed_checks
from reprieve.pytorch.state.deepspeed import engines
from reprieve.pytorch.state.entries import check_state
from reprieve.pytorch.state.gradients import PendingGradients
from reprieve.pytorch.state.objects import path_of, unwrap
from reprieve.pytorch.state.script_state import ScriptState
from reprieve.pytorch.state.train_state import TorchState
from reprieve.runtime import startup
from reprieve.runtime.attempt import Attempt
from reprieve.runtime.counter import SafePoint, StepCounter
from reprieve.settings import Settings, is_ignored, resolve
from reprieve.util.log import log, show_on_terminal


@attrs.frozen(kw_only=True)
class Arguments:
    """What a script gave to its guard. It is checked when it is given, before anything starts."""

    state: Mapping[str, object]
    settings: Settings
    overrides: list[
        str
    ]  # A line for each environment variable that changed a setting, or tried to.

    @classmethod
    def check(cls, state: Mapping[str, object], settings: Mapping[str, Any]) -> Arguments:
        resolved, overrides = resolve(settings, os.environ)
        diverted = dry_run.divert(resolved)
        return cls(state=check_state(state), settings=diverted, overrides=overrides)


@attrs.frozen(kw_only=True)
class Framework:
    """What an adapter says about a loop that belongs to a framework."""

    # Returns the modules, optimizers and so on inside the framework's own state, by path.
    trained: Callable[[], Mapping[str, object]]
    per_rank: tuple[str, ...]  # These are added to the setting of that name.
    started_other_ranks: bool  # As in `TrainingLoop`.
    estimate_steps: Callable[[], float]  # Returns the run's last step.
    can_save: Callable[[], bool]


class Session:
    """Constructing one starts the attempt, on all ranks together. The caller must `close` it."""

    def __init__(self, arguments: Arguments, framework: Framework | None = None) -> None:
        show_on_terminal()
        self.settings, self._framework = arguments.settings, framework
        self.started_other_ranks = framework is not None and framework.started_other_ranks
        self._rank = distributed.ranks()[0]
        if self._rank == 0:
            for note in arguments.overrides:
                (log.warning if "is ignored" in note else log.info)("%s", note)

        engines.discover()
        counter, self._drill = StepCounter(), Assignment.read()
        self.built = BuildRecord(self.settings)
        # The parts that it works on need it as their listener, so it reaches them through this.
        self.loop_events = LoopEvents(self, counter, hosted=framework is not None)
        self.progress = Progress(
            counter,
            rank=self._rank,
            settings=self.settings,
            hosted=framework is not None,
            listener=self.loop_events,
            observe_draw=self._draw_in_drill if self._drill else None,
        )
        script = ScriptState(
            arguments.state,
            self.progress,
            self.built,
            hidden=framework.trained if framework else dict,
            is_ignored=functools.partial(is_ignored, self.settings),
            waits_for_framework=framework is not None,
        )
        self.built.note_built(script.parts())
        self.gradients = PendingGradients(script, counter)
        self._trial = OptunaTrial.find()
        self.outputs = OutputTracker()
        self._rnn_dropout = RnnDropout(script.parts, is_strict=self.settings.strict)
        self.state = TorchState(
            script,
            {".progress": self.progress, ".batches": self.progress.batches, ".built": self.built}
            | {".outputs": self.outputs}
            # A framework's adapter knows when gradients are pending, and saves them itself.
            | ({} if framework else {".gradients": self.gradients})
            | ({".trial": self._trial} if self._trial else {})
            | ({".cudnn": self._rnn_dropout} if torch.backends.cuda.is_built() else {}),
            self.settings,
            per_rank=framework.per_rank if framework else (),
            before_save=self._before_save,
            before_read=self.outputs.with_own_paths,
        )
        self.last_safe_point = LastSafePoint(self.state)
        self._named_missing: set[int] = set()  # These objects have had a warning of their own.
        # A framework's loop keeps its variables in objects, which the state reaches.
        self._inspector: ScriptInspector | None = None
        if framework is None:
            self._inspector = ScriptInspector(
                self.progress,
                arguments.state,
                reached=self._reached,
                saved=self.state.live_objects,
                is_ignored=functools.partial(is_ignored, self.settings),
            )
        self._workers = PersistentWorkerWatch(
            is_in_set_up=lambda: self.loop_events.may_be_in_set_up or self.progress.setting_up,
            is_ignored=functools.partial(is_ignored, self.settings),
        )
        self._concerns: list[str] = []
        self._entry_random = rng.capture()
        # A load starts CUDA, which the script itself may do only inside the block.
        self._facts_at_entry = None if framework else environment.facts()
        self._in_training: list[torch.nn.Module] = []

        self._cleanup = contextlib.ExitStack()
        self._may_have_lost_peers = distributed.ranks()[1] > 1
        self._cleanup.callback(self.last_safe_point.close)
        self._cleanup.callback(self._close_stager)
        self._cleanup.callback(script.close)
        self._cleanup.callback(self.loop_events.stop_waiting_for_loop)
        self._cleanup.callback(self.gradients.close)
        try:
            backend = distributed.backend(writers.built_in(), self._tensor_io)
            self.driver = startup.start(self.settings, backend, self, counter)
        except BaseException:
            self._cleanup.close()
            raise
        script.end_start()
        self._cleanup.callback(self.driver.close)
        self._cleanup.callback(self.progress.close)
        open_sessions.append(self)
        self._cleanup.callback(open_sessions.remove, self)
        try:
            self._cleanup.enter_context(worker_signals.blocked(self.driver.signals.numbers))
            if framework is None:  # Under a framework, an evaluation leaves the random state alone.
                self._cleanup.enter_context(worker_signals.listening(self._on_worker_start))
            self._watches_pipelines = pipelining.is_imported()
            if self._watches_pipelines:
                self._cleanup.enter_context(pipelining.inference_undone(lambda: counter.steps > 0))
            self._after_load()
            self.step: Callable[[bool | str], None] = self.driver.step
            if self._drill:
                self._probe = Probe(self._drill, self.driver, self.state, self.progress)
                self.step = self._probe.step
                self._probe.start()
            if framework is None:
                self.loop_events.at_entry(is_resumed=self.driver.loaded is not None)
        except BaseException as error:
            self.close(error)
            raise

    def _close_stager(self) -> None:
        self.state.stager.close(may_wait_for_gpu=not self._may_have_lost_peers)

    def pause(self) -> None:
        """A safe point between two steps, such as the end of an epoch."""
        self._rnn_dropout.find_layers()
        self._rnn_dropout.reseed()
        self.driver.pause()

    def _reached(self) -> set[int]:
        """Return the ids of what the script's variables may hold without getting a warning."""
        plugins = set(map(id, self.settings.plugins))
        return self.state.reached() | self.progress.reached() | self._named_missing | plugins

    def _tensor_io(self, writer: CheckpointWriter, storage: Storage) -> TensorIO:
        tensor_io = writers.tensor_io(writer, storage, shown=self._rank == 0)
        if self._drill:
            return WatchedTensorIO(tensor_io, lambda: self._probe.after_write())
        return tensor_io

    def _draw_in_drill(self, tracker: PassTracker[Any], next_batch: Callable[[], Any]) -> Any:
        # The probe needs the driver, so it is built last. No batch is drawn before that.
        return self._probe.draw(tracker, next_batch)

    def _on_worker_start(self) -> None:
        if self._workers.on_worker_start():
            self.driver.attempt.counter.request_attention()

    def before_load(self, attempt: Attempt) -> None:
        """Pick the seeds of a new run. A checkpoint, if there is one, replaces them."""
        self._reporter = self._cleanup.enter_context(inexact.Reporter(attempt))
        self.outputs.open(attempt)
        first, seeded_apart = attempt.ranks.gather_decide(
            torch.initial_seed, lambda seeds: (seeds[0], len(set(seeds)) > 1)
        )
        seed = first if self.settings.seed is None else self.settings.seed
        self.progress.start_new_run(seed, seeded_apart=seeded_apart)
        self._check_state()
        self.find_ddp(attempt)
        self._measure_memory(attempt)

    def _measure_memory(self, attempt: Attempt) -> None:
        self.state.stager.memory.measure(world_size=attempt.job.world_size, nodes=attempt.nodes)

    def _check_state(self) -> None:
        """Refuse a state of which a save would miss a part, or that a resume would not take."""
        script = self.state.script
        entries = {path_of(keys): each for keys, each in script.structure.objects.items()}
        parts = script.parts()
        opaque.check(parts.values(), functools.partial(is_ignored, self.settings))
        deepspeed_checks.check(entries.values(), parts)
        resumable.check_modules(entries)

    def find_ddp(self, attempt: Attempt) -> None:
        """Find the model's DDP wrappers, and fix the order in which they sum gradients."""
        if attempt.job.world_size > 1:
            self.state.wrappers = ddp.find(self.state.live_objects())
        for wrapper in self.state.wrappers:
            if reason := ddp.fix_bucket_layout(wrapper):
                _warn_of_ddp(attempt, wrapper, reason)

    def _after_load(self) -> None:
        attempt, loaded, progress = self.driver.attempt, self.driver.loaded, self.progress
        if loaded is not None and self.state.differing is not None:
            self._after_resize(loaded.world_size, self.state.differing)
        for path in attempt.ranks.gather_decide(lambda: self.state.lost_on_load, _union):
            problem = f"state {path!r} is not what was saved, right after it was loaded"
            remedy = "have load_state_dict() restore it, unless it does so on first use"
            inexact.warn(Finding("state", problem, remedy))
        progress.finished = loaded is not None and loaded.finished
        if loaded is not None:
            self.built.begins_fork = loaded.begins_fork
            if loaded.skip:
                progress.batches.skip(*loaded.skip)
        if self._trial:
            self._trial.compare_parameters()
            self._trial.report_again()
        if self._framework is None:  # A framework has yet to build its optimizers and devices.
            self.gradients.restore()
            self.compare_script()
        elif self.settings.start_epoch and self._rank == 0:
            log.warning("start_epoch is ignored: start the framework from a checkpoint of its own")
        if self.state.restored_random is None:
            self.state.entry_random = rng.capture()
        elif progress.setting_up:
            # Set-up code, such as a random split, has to draw what it drew the first time. The
            # saved random state comes back when the loop starts.
            rng.restore(self.state.entry_random)
            progress.random_at_loop = self.state.restored_random
        if self._rank == 0:
            self._concerns = progress.concerns()
            if self._framework:
                self._name_concerns()
            if self.settings.seed not in (None, progress.seed):
                log.warning(
                    "seed=%s is ignored: the run began with seed %s, and keeps it",
                    self.settings.seed,
                    progress.seed,
                )

    def _name_concerns(self) -> None:
        """A script that asks for `run.mid_epoch` finds its own place, as in an episode."""
        for concern in () if self.loop_events.has_asked_mid_epoch else self._concerns:
            inexact.warn_inexact("%s", concern)

    def compare_script(self, *, is_rescaled: bool = False) -> None:
        """Name what this attempt was built with that the run was not."""
        self.built.compare(is_resumed=self.driver.loaded is not None, is_rescaled=is_rescaled)
        self.built.compare_environment(self._facts_at_entry or environment.facts())

    def _after_resize(self, old_world_size: int, differing: frozenset[str]) -> None:
        progress, state = self.progress, self.state
        if self.settings.strict:
            sizes = f"{old_world_size} to {self.driver.attempt.job.world_size}"
            inexact.warn_inexact("the world size has changed from %s", sizes)
        progress.note_resize(differing)
        named = {attribute_path(path) or path for path in differing}
        if paths := sorted(path for path in named if not path.startswith(".")):
            _warn_of_rank_zeros_values(paths)
        if self._rank >= old_world_size:
            # The label "rank" goes into the seed, so changing it would change released runs.
            rng.seed(derive(progress.seed, "rank", self._rank, progress.steps))
            state.restored_random = rng.capture()
            # If all ranks began with one seed, set-up code must draw the same on a new rank too, so
            # it keeps rank 0's state. Otherwise it keeps its own.
            if progress.seeded_apart:
                state.entry_random = self._entry_random

    def after_first_step(self) -> None:
        attempt, progress = self.driver.attempt, self.progress
        # The state of an optimizer or a stream exists only now. If it cannot be saved, that must
        # show now and not in an emergency.
        self.loop_events.after_first_step()
        self._name_concerns()
        if skip := progress.batches.unassigned:
            progress.batches.unassigned = 0
            inexact.warn_inexact(
                "the run was to skip %d batches, and has skipped none, since the loop draws none "
                "from a loader that went through run.loader",
                skip,
            )
        if self._trial:
            self._trial.compare_parameters()
            self._trial.is_pruned = False  # The run has been extended.
        if not self._watches_pipelines and pipelining.has_stages():
            inexact.warn_inexact(
                "torch.distributed.pipelining was imported inside the guard, so its shape "
                "inference changes the buffers again on each resume; import it before the guard"
            )
        deepspeed_checks.after_first_step(self.state.script.parts())
        self._rnn_dropout.find_layers(has_just_resumed=self.driver.loaded is not None)
        self.state.check_resumable()
        self._measure_memory(attempt)  # The optimizer and the loader workers now have theirs.
        objects = self.state.live_objects()
        modules = (unwrap(each) for each in objects if isinstance(each, torch.nn.Module))
        self._in_training = [module for module in modules if module.training]
        if self._rank == 0:
            for role, missing in unsaved.find(objects):
                self._named_missing.add(id(missing))
                inexact.warn(unsaved.finding(role, missing))
        if self.settings.profile_steps:
            self.check_total(self._estimate_steps(), exact=False)
        if progress.finished and self._rank == 0:
            log.info("the run had finished, and is now being trained further")
        if progress.finished:
            self.built.warn_of_endings()
        if attempt.job.world_size > 2 and not self.state.wrappers and (late := ddp.find(objects)):
            reason = "the model was wrapped in DDP inside the guard, not before it"
            _warn_of_ddp(attempt, late[0], reason)

    def at_slow_step(self) -> int | None:
        self._reporter.raise_postponed()
        self._workers.check()
        if self._framework is None:
            self.progress.note_training_loaders()
        self._rnn_dropout.reseed()
        due = (
            self.progress.steps + 1 if self._rnn_dropout.devices else None,
            self.loop_events.at_slow_step(),
            self._inspector.at_step() if self._inspector else None,
        )
        return min(filter(None, due), default=None)

    def _before_save(self) -> None:
        if hasattr(self, "_probe"):
            self._probe.before_save()
        if self._inspector:
            self._inspector.at_save(is_last=self._is_stopping)
        if hasattr(self, "driver") and self._is_stopping():
            self._workers.check()

    def _is_stopping(self) -> bool:
        return bool(self.driver.attempt.machine.current.stop)

    def _estimate_steps(self) -> float:
        total = math.inf
        with contextlib.suppress(Exception):  # The estimate serves only for a warning.
            total = float((self._framework or self.progress).estimate_steps())
        # A framework may say -1 for a run that has no end.
        return total if total >= self.progress.steps else math.inf

    def check_total(self, total: float, *, exact: bool = True) -> None:
        for finding in registry.check_total(self.settings, total, exact=exact):
            self.driver.attempt.warn(finding)

    def can_save(self, kind: SafePoint) -> bool:
        if not engines.are_between_steps(self.state.script.structure.objects.values()):
            return False
        return self._framework.can_save() if self._framework else self.progress.can_save(kind)

    def count_updates(self) -> int:
        return self.gradients.updates

    def training_batches(self) -> dict[str, int]:
        return self.progress.batches.of_training_loaders()

    def is_evaluating(self) -> bool:
        """The time between two passes over the data counts too, since it may take as long."""
        between_passes = self.progress.last_boundary == self.progress.steps
        return between_passes or not all(module.training for module in self._in_training)

    def close(self, error: BaseException | None) -> None:
        """Finish the run, or with `error` record how it ended. This may raise `Preempted`."""
        trial = self._trial
        with self._cleanup:
            if trial and self._is_pruning(error):
                trial.is_pruned = True
            elif error is not None:
                self._explain(error)
                self.driver.fail(error)
                return
            is_pruned = trial is not None and trial.is_pruned
            try:
                if self._has_only_looked() and not is_pruned:
                    self._leave_unfinished()
                    return
                if trial:
                    trial.compare_parameters()
                if self._inspector and not is_pruned:
                    self._inspector.at_exit(is_trial=trial is not None)
                self.progress.finish()
                self.loop_events.at_exit()
                if self._drill:
                    self._probe.finish()
                else:
                    self.check_total(self.progress.steps)
                self.driver.finish()
                self._may_have_lost_peers = False
            except BaseException as failure:
                self.driver.fail(failure)
                raise
        if self._drill:
            raise SystemExit(0)  # The code after the block may write or publish the model.
        if is_pruned and error is None:
            raise OptunaTrial.pruned_error()("an earlier attempt of this run was pruned")

    def _has_only_looked(self) -> bool:
        """Whether the block has restored an unfinished run, and has no training loop."""
        loaded, has_passed_safe_point = self.driver.loaded, self.driver.attempt.counter.point > 0
        if loaded is None or loaded.finished or has_passed_safe_point or self._framework:
            return False
        return not self.loop_events.has_training_loop()

    def _leave_unfinished(self) -> None:
        if self._rank == 0:
            log.warning(
                "the guarded block has no training loop, so the run stays unfinished at step %d. "
                "To read a checkpoint, use reprieve_torch.load, which works while a job is running",
                self.progress.steps,
            )
        self.driver.finish(has_only_looked=True)

    def _is_pruning(self, error: BaseException | None) -> bool:
        """Whether `error` is a pruner's verdict, with which the run can finish.

        Another rank may not have heard of it, and a framework may be anywhere in its loop.
        """
        is_alone = self._framework is None and self.driver.attempt.job.world_size == 1
        return is_alone and isinstance(error, OptunaTrial.pruned_error())

    def _explain(self, error: BaseException) -> None:
        loaded, steps = self.driver.loaded, self.progress.steps
        if isinstance(error, (NameError, ZeroDivisionError)) and loaded and loaded.step == steps:
            log.warning(
                "after a resume the batch loop may have no batch left to run. If the code after "
                "it needs a value from inside it, such as the loss, keep that in state"
            )


def _union(lists: list[list[str]]) -> list[str]:
    return sorted({item for items in lists for item in items})


def _warn_of_rank_zeros_values(paths: list[str]) -> None:
    named = ", ".join(map(repr, paths[:8]))
    more = f" and {len(paths) - 8} more" if len(paths) > 8 else ""
    problem = f"{named}{more} differed between the ranks, and all ranks now have rank 0's"
    remedy = f"if that will do, set per_rank={paths[0].rpartition('/')[0] or paths[0]!r}"
    inexact.warn(Finding("state", problem, remedy))


def _warn_of_ddp(attempt: Attempt, wrapper: Any, reason: str) -> None:
    # With two ranks the order of a sum makes no difference.
    if wrapper.process_group.size() > 2:
        line = f"{reason}; a resumed run will be correct, but not the same bit for bit"
        if attempt.settings.strict:
            inexact.warn_inexact("%s", line)
        attempt.report("inexact", line, warn=True, reason=reason)
