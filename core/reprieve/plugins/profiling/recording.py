"""One of torch's profilers, run so that it never clashes with one of the script's."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

import torch

from reprieve.plugins.profiling import private_api
from reprieve.util.log import log

STEP = "ProfilerStep#"  # as torch's own schedule names them, for the viewers that look for it
_LOST = -1


def kineto(*, shapes: bool = False, memory: bool = False) -> torch.profiler.profile:
    activities = set(torch.profiler.supported_activities())
    if not torch.cuda.is_initialized():  # or else a job on the CPU would take a GPU
        activities.discard(torch.profiler.ProfilerActivity.CUDA)
    return torch.profiler.profile(
        activities=activities, record_shapes=shapes, profile_memory=memory
    )


class Recording:
    """Only one profiler can run at a time, and the script's has the right of way."""

    def __init__(self, profiler: Any) -> None:
        self.profiler = profiler
        self.running = False
        self._step, self._thread = 0, threading.get_ident()
        self._last: int | None = None  # the last step that it holds, if it gave way
        self._stack, self._marked = contextlib.ExitStack(), contextlib.ExitStack()

    def start(self, step: int) -> bool:
        if private_api.is_profiling():
            log.warning("step %d is not profiled: another profiler is on; turn one off", step)
            return False
        self.profiler.__enter__()
        self._stack.callback(self._turn_off)
        self._stack.enter_context(private_api.before_any_profiler(self._give_way))
        self._step, self.running = step, True
        return True

    def mark(self, step: int | None) -> None:
        """Each step gets a range of its own."""
        self._marked.close()
        if self.running and step is not None:
            self._step = step
            self._marked.enter_context(torch.profiler.record_function(f"{STEP}{step}"))

    def _give_way(self) -> None:
        # Only the thread that has started a profiler can stop it.
        if threading.get_ident() == self._thread:
            self._last, fate = self._last or self._step, "ends"
            self.stop()
        elif isinstance(self.profiler, torch.profiler.profile) and self._last is None:
            self._last, fate = _LOST, "is lost"
        else:
            return
        log.warning("the profile %s in step %d: another one starts; turn one off", fate, self._step)

    def _turn_off(self) -> None:
        if self._last == _LOST:  # to stop it now would be a segfault
            self.profiler.toggle_collection_dynamic(False, [torch.profiler.ProfilerActivity.CPU])
        else:
            self.profiler.__exit__(None, None, None)

    def stop(self) -> None:
        self.mark(None)
        self.running = False
        self._stack.close()

    def part_of(self, steps: range) -> range:
        return steps if self._last is None else range(steps.start, min(steps.stop, self._last + 1))
