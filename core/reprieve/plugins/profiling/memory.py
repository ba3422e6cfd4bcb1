"""Writes a memory profile: the allocator's history on a GPU, or a profiler's record on a CPU.

    Where the run is    On a GPU                 On a CPU
    Before the window   A short history          Nothing
    In the window       A long history           A profiler
    With no window      A short history          Profilers that hold the latest steps

If memory runs out while nothing is being recorded, the profile shows only what is allocated then.
"""

from __future__ import annotations

import collections
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from reprieve.event import Finding
from reprieve.hooks import hookimpl
from reprieve.plugins.profiling.tool import Tool, is_out_of_memory
from reprieve.settings import Settings

if TYPE_CHECKING:
    from reprieve.plugins.profiling.recording import Recording

_SHORT_HISTORY_ENTRIES = 100_000
_LONG_HISTORY_ENTRIES = 1_000_000
# A profiler cannot drop its oldest events. So with no window, a new profiler takes over after this
# many steps, and only the last two are kept.
_STEPS_PER_SEGMENT = 50


class _CudaRecorder:
    def __init__(self, entries: int) -> None:
        from reprieve.plugins.profiling import private_api

        # If the script keeps a history itself, that one is used and left as it is.
        self._owns_history = not private_api.has_cuda_history()
        if self._owns_history:
            private_api.keep_cuda_history(entries)

    def stop(self, tool: Tool, steps: range) -> None:
        from reprieve.plugins.profiling import private_api

        def export(path: Path) -> None:
            path.write_bytes(pickle.dumps(private_api.cuda_memory_profile()))

        try:
            if steps:
                tool.write(steps, "memory.pickle", export)
        finally:
            if self._owns_history:
                private_api.keep_cuda_history(0)


class _CpuRecorder:
    def __init__(self) -> None:
        # The first step of each segment, and its recording.
        self._segments: collections.deque[tuple[int, Recording]] = collections.deque(maxlen=2)

    def start_segment(self, step: int) -> bool:
        """Start a new profiler just before `step`. Return False if the script is running one."""
        from reprieve.plugins.profiling import recording

        for _, earlier in self._segments:
            earlier.stop()
        segment = recording.Recording(recording.kineto(memory=True))
        if not segment.start(step):
            return False
        self._segments.append((step, segment))
        return True

    def mark_step(self, step: int | None) -> None:
        _, newest = self._segments[-1]
        newest.mark_step(step)

    def stop(self, tool: Tool, steps: range) -> None:
        from reprieve.plugins.profiling import allocations

        if self._segments:
            first_step, _ = self._segments[0]
            _, newest = self._segments[-1]
            newest.stop()
            steps = newest.recorded_part_of(range(first_step, steps.stop))
        profilers = [segment.profiler for _, segment in self._segments]
        if steps:
            tool.write(steps, allocations.SUFFIX, lambda path: allocations.export(profilers, path))


class Plugin(Tool):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._recorder: _CudaRecorder | _CpuRecorder | None = None
        self._recorder_since = 0  # The first step of a recorder that runs outside the window.
        self._is_in_window = False

    @hookimpl
    def reprieve_on_step(self, step: int, save: Callable[[], None]) -> int | None:
        if not self._is_profiled:
            return None
        window = self._settings.profile_steps
        if self._recorder is None and (window is None or step + 1 < window[0]):
            self._start_outside_window(step + 1)
        if window is not None:
            return super().reprieve_on_step(step, save)
        if isinstance(self._recorder, _CpuRecorder) and self._recorder.start_segment(step + 1):
            # The steps in between are not marked. The launcher relaxes its limit on hangs around a
            # plugin's call, so a call in every step would relax that limit for the whole run.
            return step + _STEPS_PER_SEGMENT
        return None

    def _start_outside_window(self, step: int) -> None:
        import torch

        self._recorder_since = step
        if torch.cuda.is_initialized():
            # Memory may run out before the window, and CUDA's history is cheap enough to keep.
            self._recorder = _CudaRecorder(_SHORT_HISTORY_ENTRIES)
        elif self._settings.profile_steps is None:
            self._recorder = _CpuRecorder()

    def start(self, step: int) -> bool:
        import torch

        self._stop_recorder(range(0))  # What was recorded before the window is dropped.
        self._is_in_window = True
        if torch.cuda.is_initialized():
            self._recorder = _CudaRecorder(_LONG_HISTORY_ENTRIES)
        elif "torch" not in self._settings.profile_with:
            # With "torch", the profiler in `torch_profiler.py` writes the memory profile too.
            self._recorder = _CpuRecorder()
            if not self._recorder.start_segment(step):
                self._recorder = None
                self._is_in_window = False
        return self._is_in_window

    def mark_step(self, step: int | None) -> None:
        if isinstance(self._recorder, _CpuRecorder):
            self._recorder.mark_step(step)

    def stop(self, steps: range) -> None:
        self._is_in_window = False
        self._stop_recorder(steps)

    def _stop_recorder(self, steps: range) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            recorder.stop(self, steps)

    @hookimpl
    def reprieve_on_end(self, outcome: str, error: BaseException | None, step: int) -> None:
        import torch

        if self._is_in_window:
            super().reprieve_on_end(outcome, error, step)
        elif self._is_profiled and is_out_of_memory(error):
            failed_step = step + 1
            if self._recorder is None:
                # There is no timeline, but what is allocated now is still worth having.
                self._recorder = _CudaRecorder(0) if torch.cuda.is_initialized() else _CpuRecorder()
                self._recorder_since = failed_step
            self._stop_recorder(range(self._recorder_since, failed_step + 1))
        else:
            self._stop_recorder(range(self._recorder_since, step + 1))


def check(settings: Settings) -> list[Finding]:
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if "cudaMallocAsync" in os.environ.get(name, ""):
            problem = f"{name} has backend:cudaMallocAsync, for which torch has no memory profile"
            return [Finding("profile", problem, "leave that out while you profile memory")]
    return []
