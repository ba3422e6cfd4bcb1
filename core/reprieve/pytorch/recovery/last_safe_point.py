"""The runtime's `LastSafePoint` for PyTorch: it publishes a safe point, and keeps it."""

from __future__ import annotations

import collections
import contextlib
import queue
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from reprieve.checkpoint.publication import Declined, Encoded
from reprieve.pytorch import inexact, private_api, updates
from reprieve.pytorch.gpu import graphs
from reprieve.pytorch.recovery import layout as layouts
from reprieve.pytorch.recovery.baseline import Baseline, StepCapture
from reprieve.pytorch.recovery.checks import Checks
from reprieve.pytorch.recovery.host_copy import Copier, sampler
from reprieve.pytorch.recovery.kept_step import WHOLE_SAMPLE_BYTES, Copies, KeptStep, StepNames
from reprieve.pytorch.recovery.layout import MOST_COPIED_BYTES, Layout
from reprieve.pytorch.state import dtensor
from reprieve.pytorch.state.encode import is_dense
from reprieve.pytorch.state.train_state import TorchState
from reprieve.util import threads
from reprieve.util.garbage import gc_paused

# Copying this much takes no longer than showing that it need not be copied.
_ALWAYS_COPIED_BYTES = 1 << 18
_KEPT_STEPS = 2
_POLL_S = 0.002
_FOR_CHECK_S = 5.0
_LOST_PEER = re.compile(r"gloo/transport|Connection (closed|reset) by peer")
_MOVED = "the script moves or replaces parameters or moments between steps"


class LastSafePoint:
    def __init__(self, state: TorchState) -> None:
        self._state = state
        self._baseline: Baseline | None = None
        self._layout: Layout | None = None
        self._publications = 0
        self._untouched = Copier([])  # It samples the tensors in attributes that are not saved.
        self._first_untouched = self._untouched_now = self._untouched.copy()
        self._restless: set[str] = set()
        self._is_baseline_new = False  # Whether it was built for the last publication.
        self._checks = Checks()
        self._kept: collections.deque[KeptStep] = collections.deque(maxlen=_KEPT_STEPS)
        self._gpu_memory: list[Callable[[], object]] | None = None
        self._refusal: str | None = None  # Why no publication can be made, in this attempt.
        self.constant_bytes = 0
        self.check_s = 0.0  # How long the last check took.
        # The optimizer cannot begin a step while another thread has this.
        self._updating = threading.Lock()
        self._landing: queue.Queue[tuple[KeptStep, Callable[[Encoded], None]] | None] | None = None
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(register_optimizer_step_pre_hook(self._before_step).remove)

    @property
    def can_be_whole(self) -> bool:
        return self.constant_bytes <= MOST_COPIED_BYTES

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self._kept:
            return None
        return updates.before_update(self._before_update, args, kwargs)

    def _before_update(self) -> None:
        with self._updating:
            if self._checks.is_open:
                self._end_check(before_update=True)
            for kept in self._kept:
                kept.before_update()

    def _end_check(self, *, before_update: bool) -> None:
        baseline, began = self._baseline, time.perf_counter()
        if baseline is None or (baseline.gpu and torch.cuda.is_current_stream_capturing()):
            self._checks.cancel()
            return
        self._state.stager.wait()
        if baseline.constants.has_moved():
            self._checks.end_after_move()  # The old memory may have been freed.
        else:
            self._checks.end(before_update=before_update)
        self.check_s += time.perf_counter() - began

    @gc_paused()
    def publish(
        self,
        about: Mapping[str, Any],
        labels: Mapping[str, Any],
        *,
        whole: bool,
        check: bool,
        deliver: Callable[[Encoded], None] | None,
    ) -> None:
        if self._refusal is not None:
            raise Declined(self._refusal)
        self._state.stager.wait()
        if self._checks.is_open:
            self._end_check(before_update=False)
        if not self._has_steady_gpu_memory():
            return
        self._publications += 1
        is_thorough = check and self._publications > 2
        collectives = private_api.count_collectives_of_all_groups()
        with inexact.saving():
            if is_thorough:
                self._state.warn_as_a_save_would()
            baseline, capture = self._capture(rebuild=is_thorough)
        # The ranks decide apart from each other when to publish.
        if private_api.count_collectives_of_all_groups() != collectives:
            self._refuse("a state_dict of the state runs a collective")
        kept = self._keep(baseline, capture, about, labels, whole=whole, check=check)
        self._kept.append(kept)
        if deliver is not None and baseline.gpu is None:
            deliver(kept.encode())
        elif deliver is not None:
            self._deliver_once_landed(kept, deliver)

    def _has_steady_gpu_memory(self) -> bool:
        """Watch one step first. A baseline would hold on to GPU memory that the script frees."""
        if self._gpu_memory is None:
            self._gpu_memory = [weakref.ref(each) for each in _gpu_storages(self._state)]
            return not self._gpu_memory
        memory, self._gpu_memory = self._gpu_memory, []
        if any(reference() is None for reference in memory):
            self._refuse(_MOVED)
        return True

    def _refuse(self, reason: str) -> None:
        self._refusal = reason
        self.release()
        raise Declined(reason)

    def _capture(self, *, rebuild: bool) -> tuple[Baseline, StepCapture]:
        baseline = self._baseline
        was_new, self._is_baseline_new = self._is_baseline_new, False
        if baseline is not None and not (rebuild or baseline.is_stale()):
            self._untouched_now = self._untouched.copy()
            # From a GPU the samples land later, and `KeptStep.encode` compares them.
            if baseline.gpu or self._untouched_now.to_bytes() == self._first_untouched.to_bytes():
                capture = baseline.capture()
                if not baseline.has_new_changes():
                    return baseline, capture
        if baseline is not None:
            if was_new:
                self._restless |= baseline.changed_originals()
            if baseline.gpu and baseline.constants.has_moved():
                self._refuse(_MOVED)
            # The attributes' tracker frees what nothing else refers to, so the watch goes first.
            baseline.stop_watching()
        baseline = self._baseline = self._layout = None
        baseline = Baseline(self._state, self._restless)
        self._baseline, self._is_baseline_new = baseline, True
        self._checks.follow(baseline.parameters)
        self._untouched = sampler((e.value for e in baseline.untouched), WHOLE_SAMPLE_BYTES)
        self._first_untouched = self._untouched_now = self._untouched.copy()
        return baseline, baseline.take_first()

    def _keep(
        self,
        baseline: Baseline,
        capture: StepCapture,
        about: Mapping[str, Any],
        labels: Mapping[str, Any],
        *,
        whole: bool,
        check: bool,
    ) -> KeptStep:
        of_step, constant = (
            layouts.tensors_of(capture.encoder),
            baseline.roles.constant_between_steps,
        )
        further = {n: of_step.pop(n) for n, t in list(of_step.items()) if t.data_ptr() in constant}
        layout = self._layout_for(baseline, further, capture.encoder.shards, whole=whole)
        layouts.check_copyable(of_step, layout.room)
        fingerprints = None
        if layout.has_references and (self._checks.is_needed(layout, about["step"]) or check):
            began = time.perf_counter()
            fingerprints = self._checks.begin(layout, about["step"])
            self.check_s = time.perf_counter() - began
        copier = Copier(list(of_step.values()))
        return KeptStep(
            step=about["step"],
            baseline=baseline,
            layout=layout,
            checks=self._checks,
            varying={
                "about": about,
                "labels": labels,
                "trees": capture.trees,
                "boxes": capture.encoder.boxes,
                "copied": layouts.table_of(of_step, copier),
                "references": {
                    "fingerprints": self._checks.fingerprints,
                    "since": self._checks.since,
                },
            },
            names=StepNames.of(capture.encoder, baseline, layout),
            copies=Copies(
                trained=layout.trained.copy(),
                others=layout.others.copy(),
                of_step=copier.copy(),
                plain_samples=layout.plain_sampler.copy(),
                shard_samples=layout.shard_sampler.copy(),
                untouched_samples=self._untouched_now,
            ),
            first_untouched=self._first_untouched,
            fingerprints=fingerprints,
        )

    def _layout_for(
        self,
        baseline: Baseline,
        further: layouts.Tensors,
        shards: Mapping[str, object],
        *,
        whole: bool,
    ) -> Layout:
        if self._layout is None:
            tensors = layouts.tensors_of(baseline.encoder) | further
            constant = baseline.roles.constant_between_steps
            self.constant_bytes = sum(
                t.nbytes for t in tensors.values() if t.data_ptr() in constant
            )
        if self._checks.failure and not self.can_be_whole:
            self._refuse(self._checks.failure)
        whole |= bool(self._checks.failure) or self.constant_bytes <= _ALWAYS_COPIED_BYTES
        if self._layout is None or not self._layout.fits(further, is_whole=whole):
            self._layout = Layout(baseline, further, shards, is_whole=whole)
        return self._layout

    def _deliver_once_landed(self, kept: KeptStep, deliver: Callable[[Encoded], None]) -> None:
        """The training thread does not wait for its GPU, so another thread writes the slot."""
        if self._landing is None:
            landing: queue.Queue[Any] = queue.Queue()
            self._landing = landing
            self._cleanup.enter_context(graphs.before_each_capture(landing.join))
            self._cleanup.callback(landing.put, None)

            def serve() -> None:
                while item := landing.get():
                    # A step that cannot be written is not published, and must not end this thread.
                    with contextlib.suppress(Exception):
                        # Under NCCL the GPU may never get there, and a wait could not be ended.
                        while not (item[0].is_on_host or self._landing is None):
                            time.sleep(_POLL_S)
                        if self._landing is not None:
                            item[1](item[0].encode())
                    landing.task_done()

            threads.start("publications", serve)
        self._landing.put((kept, deliver))

    @contextlib.contextmanager
    def holding(self, is_worth_waiting: Callable[[int], bool]) -> Iterator[list[KeptStep]]:
        while self._updating.acquire(timeout=_FOR_CHECK_S):
            try:
                kept = list(self._kept)[::-1]
                if not (kept and kept[0].is_overtaken and is_worth_waiting(kept[0].step)):
                    yield list(self._kept)[::-1]
                    return
            finally:
                self._updating.release()
            time.sleep(_POLL_S)
        raise Declined("a check is waiting for a GPU that is stuck")

    def is_lost_peer(self, error: Exception) -> bool:
        """gloo raises a plain RuntimeError, which only its text tells apart."""
        return isinstance(error, RuntimeError) and (
            type(error).__name__.startswith("Dist") or _LOST_PEER.search(str(error)) is not None
        )

    def release(self) -> None:
        self._kept.clear()
        self._checks.cancel()
        self._checks.follow(())
        self._baseline = self._layout = None
        self._untouched = Copier([])

    def release_gpu_memory(self) -> None:
        if self._baseline is not None and self._baseline.gpu is not None:
            self.release()

    def close(self) -> None:
        self._landing = None
        self._cleanup.close()
        self.release()


def _gpu_storages(state: TorchState) -> Iterator[torch.UntypedStorage]:
    for part in state.live_objects() if torch.cuda.is_initialized() else ():
        tensors: list[Any] = list(part.parameters()) if isinstance(part, torch.nn.Module) else []
        if isinstance(part, torch.optim.Optimizer):
            entries = (each for each in part.state.values() if isinstance(each, dict))
            tensors += (value for entry in entries for value in entry.values())
        local = (dtensor.local(each) for each in tensors if is_dense(each))
        yield from (each.untyped_storage() for each in local if each.is_cuda)
