"""Writes a trace of the window with `torch.profiler`, on any device."""

from __future__ import annotations

from reprieve.event import Finding
from reprieve.plugins.profiling.tool import Tool
from reprieve.settings import Settings

_MOST_STEPS = 1000


class Plugin(Tool):
    def start(self, step: int) -> bool:
        import torch

        from reprieve.plugins.profiling import recording

        tools = self._settings.profile_with
        # On a CPU the memory profile needs a profiler too. Only one can run, so this one serves.
        self._writes_memory_profile = "memory" in tools and not torch.cuda.is_initialized()
        profiler = recording.kineto(shapes="shapes" in tools, memory="memory" in tools)
        self._recording = recording.Recording(profiler)
        return self._recording.start(step)

    def mark_step(self, step: int | None) -> None:
        self._recording.mark_step(step)

    def stop(self, steps: range) -> None:
        from reprieve.plugins.profiling import allocations

        self._recording.stop()
        steps = self._recording.recorded_part_of(steps)
        if not steps:
            return
        profiler = self._recording.profiler
        self.write(steps, "pt.trace.json", lambda path: profiler.export_chrome_trace(str(path)))
        if self._writes_memory_profile:
            self.write(steps, allocations.SUFFIX, lambda path: allocations.export([profiler], path))


def check(settings: Settings) -> list[Finding]:
    assert settings.profile_steps is not None
    first, last = settings.profile_steps
    count = last - first + 1
    if count <= _MOST_STEPS:
        return []
    problem = f"profile_steps={first}-{last} has {count} steps, all kept in memory"
    return [Finding("profile", problem, f"choose at most {_MOST_STEPS}; ten are usually enough")]
