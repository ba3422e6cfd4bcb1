"""Runs one of torch's profilers so that it never clashes with a profiler of the script's.

torch can run only one profiler at a time. A second one cancels the first, and to stop or export a
cancelled profiler is a segfault. So the script's profiler always wins: a recording does not start
while that one runs, and ends just before that one starts.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Any

import torch

from reprieve.plugins.profiling import private_api
from reprieve.util.log import log

# torch's own schedule names a step's range in this way, and trace viewers look for the name.
STEP_PREFIX = "ProfilerStep#"
_REMEDY = "torch can run only one profiler, so turn one off"


def kineto(*, shapes: bool = False, memory: bool = False) -> torch.profiler.profile:
    """Return a `torch.profiler.profile`, not yet started, for the devices that are in use."""
    activities = set(torch.profiler.supported_activities())
    if not torch.cuda.is_initialized():
        # Otherwise a job on the CPU would take a GPU.
        activities.discard(torch.profiler.ProfilerActivity.CUDA)
    return torch.profiler.profile(
        activities=activities, record_shapes=shapes, profile_memory=memory
    )


class Recording:
    """One use of `profiler`, which is a `torch.profiler.profile` or an `emit_nvtx`."""

    def __init__(self, profiler: Any) -> None:
        self.profiler = profiler
        self._thread = threading.get_ident()
        self._is_running = False
        self._step = 0
        # What has happened if the script has started a profiler. On this thread, the recording
        # ended early in this step. On another thread, the recording was cancelled.
        self._ended_early_in: int | None = None
        self._is_cancelled = False
        self._cleanup = contextlib.ExitStack()
        self._step_range = contextlib.ExitStack()

    def start(self, step: int) -> bool:
        """Start just before `step`. Return False if another profiler is running."""
        if private_api.is_profiling():
            log.warning("step %d is not profiled, as another profiler is on; %s", step, _REMEDY)
            return False
        self.profiler.__enter__()
        self._cleanup.callback(self._turn_off)
        self._cleanup.enter_context(private_api.before_any_profiler(self._on_other_profiler))
        self._step = step
        self._is_running = True
        return True

    def mark_step(self, step: int | None) -> None:
        """Close the previous step's range in the trace, and open one for `step` if it is given."""
        self._step_range.close()
        if self._is_running and step is not None:
            self._step = step
            self._step_range.enter_context(torch.profiler.record_function(f"{STEP_PREFIX}{step}"))

    def _on_other_profiler(self) -> None:
        # Only the thread that has started a profiler can stop it.
        if threading.get_ident() == self._thread:
            self._ended_early_in = self._step
            self.stop()
            self._warn("ends")
            return
        is_intact = self._ended_early_in is None and not self._is_cancelled
        if is_intact and isinstance(self.profiler, torch.profiler.profile):
            self._is_cancelled = True
            self._warn("is lost")

    def _warn(self, fate: str) -> None:
        log.warning(
            "the profile %s in step %d, as another profiler starts; %s", fate, self._step, _REMEDY
        )

    def _turn_off(self) -> None:
        if self._is_cancelled:  # It cannot be stopped, so it is only told to collect no more.
            self.profiler.toggle_collection_dynamic(False, [torch.profiler.ProfilerActivity.CPU])
        else:
            self.profiler.__exit__(None, None, None)

    def stop(self) -> None:
        """Stop the profiler. It is harmless to call this again, or without `start`."""
        self.mark_step(None)
        self._is_running = False
        self._cleanup.close()

    def recorded_part_of(self, steps: range) -> range:
        """Return those of `steps` that the profiler holds and can export."""
        if self._is_cancelled:
            return range(0)
        if self._ended_early_in is None:
            return steps
        return range(steps.start, min(steps.stop, self._ended_early_in + 1))
