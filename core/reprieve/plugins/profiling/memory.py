"""An allocation timeline: CUDA's snapshot on a GPU, and the profiler's record on a CPU."""

from __future__ import annotations

import collections
import os
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING

from reprieve.event import Finding
from reprieve.hooks import hookimpl
from reprieve.plugins.profiling import window
from reprieve.settings import Settings

if TYPE_CHECKING:
    from reprieve.plugins.profiling.recording import Recording

_ENTRIES, _ENTRIES_IN_WINDOW = 100_000, 1_000_000
# A profiler cannot forget, so with no window it is started anew this often.
_LAP = 50


class _Cuda:
    def __init__(self, entries: int) -> None:
        from reprieve.plugins.profiling import private_api

        # A history that the script keeps is used, and left as it is.
        self._owned = not private_api.has_cuda_history()
        if self._owned:
            private_api.keep_cuda_history(entries)

    def end(self, tool: window.Tool, steps: range) -> None:
        from reprieve.plugins.profiling import private_api

        try:
            if steps:
                snapshot = private_api.cuda_snapshot
                tool.write(
                    steps, "memory.pickle", lambda p: p.write_bytes(pickle.dumps(snapshot()))
                )
        finally:
            if self._owned:
                private_api.keep_cuda_history(0)


class _Cpu:
    def __init__(self) -> None:
        self.laps: collections.deque[tuple[int, Recording]] = collections.deque(maxlen=2)

    def lap(self, step: int) -> bool:
        from reprieve.plugins.profiling import recording

        for _, earlier in self.laps:
            earlier.stop()
        lap = recording.Recording(recording.kineto(memory=True))
        if lap.start(step):
            self.laps.append((step, lap))
        return lap.running

    def end(self, tool: window.Tool, steps: range) -> None:
        from reprieve.plugins.profiling import allocations

        if self.laps:
            self.laps[-1][1].stop()
            steps = self.laps[-1][1].part_of(range(self.laps[0][0], steps.stop))
        profiles = [lap.profiler for _, lap in self.laps]
        if steps:
            tool.write(steps, allocations.KIND, lambda path: allocations.export(profiles, path))


class Plugin(window.Tool):
    """With no window, the whole attempt is one, of which the newest part is kept."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._record: _Cuda | _Cpu | None = None
        self._since = 0  # the first step of that record
        self._in_window = False

    @hookimpl
    def reprieve_on_step(self, step: int, save: Callable[[], None]) -> int | None:
        import torch

        if not self.chosen:
            return None
        if self._record is None and step + 1 < self.first:
            # Memory may run out before the window, and CUDA's history is cheap enough for that.
            if torch.cuda.is_initialized():
                self._record, self._since = _Cuda(_ENTRIES), step + 1
            elif self.settings.profile_steps is None:
                self._record, self._since = _Cpu(), step + 1
        if self.settings.profile_steps is not None:
            return super().reprieve_on_step(step, save)
        if not (isinstance(self._record, _Cpu) and self._record.lap(step + 1)):
            return None
        # The steps between are not marked: a call in each would lift the limit on hangs for good.
        return step + _LAP

    def begin(self, step: int) -> bool:
        import torch

        self._finish(range(0))
        self._in_window = True
        if torch.cuda.is_initialized():
            self._record = _Cuda(_ENTRIES_IN_WINDOW)
        elif "torch" not in self.settings.profile_with:  # or else that tool's profiler serves
            self._record = _Cpu()
            self._in_window = self._record.lap(step)
        if not self._in_window:
            self._record = None
        return self._in_window

    def mark(self, step: int | None) -> None:
        if isinstance(self._record, _Cpu):
            self._record.laps[-1][1].mark(step)

    def end(self, steps: range) -> None:
        self._in_window = False
        self._finish(steps)

    def _finish(self, steps: range) -> None:
        record, self._record = self._record, None
        if record is not None:
            record.end(self, steps)

    @hookimpl
    def reprieve_on_end(self, outcome: str, error: BaseException | None, step: int) -> None:
        import torch

        if self._in_window:
            super().reprieve_on_end(outcome, error, step)
        elif self.chosen and window.is_out_of_memory(error):
            if self._record is None:  # what is alive now is still worth having
                self._record = _Cuda(0) if torch.cuda.is_initialized() else _Cpu()
                self._since = step + 1
            self._finish(range(self._since, step + 2))
        else:
            self._finish(range(self._since, step + 1))


def check(settings: Settings) -> list[Finding]:
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if "cudaMallocAsync" in os.environ.get(name, ""):
            problem = f"{name} has backend:cudaMallocAsync, of which torch takes no snapshot"
            return [Finding("profile", problem, "leave that out while you profile memory")]
    return []
