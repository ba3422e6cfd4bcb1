"""A trace of the window from `torch.profiler`, on any device."""

from __future__ import annotations

from reprieve.event import Finding
from reprieve.plugins.profiling import window
from reprieve.settings import Settings

_MOST_STEPS = 1000


class Plugin(window.Tool):
    def begin(self, step: int) -> bool:
        import torch

        from reprieve.plugins.profiling import recording

        tools = self.settings.profile_with
        # On a CPU the memory record needs a profiler too, and there can be only one.
        self._for_memory = "memory" in tools and not torch.cuda.is_initialized()
        profiler = recording.kineto(shapes="shapes" in tools, memory="memory" in tools)
        self._recording = recording.Recording(profiler)
        return self._recording.start(step)

    def mark(self, step: int | None) -> None:
        self._recording.mark(step)

    def end(self, steps: range) -> None:
        from reprieve.plugins.profiling import allocations

        self._recording.stop()
        profiler, steps = self._recording.profiler, self._recording.part_of(steps)
        if steps:
            self.write(steps, "pt.trace.json", lambda path: profiler.export_chrome_trace(str(path)))
        if steps and self._for_memory:
            self.write(steps, allocations.KIND, lambda path: allocations.export([profiler], path))


def check(settings: Settings) -> list[Finding]:
    first, last = settings.profile_steps or (0, 0)
    if last - first < _MOST_STEPS:
        return []
    problem = f"profile_steps={first}-{last} has {last - first + 1} steps, all kept in memory"
    return [Finding("profile", problem, f"choose at most {_MOST_STEPS}; ten are usually enough")]
