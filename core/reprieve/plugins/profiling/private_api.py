"""All that the profiling plugins use of torch's private API. Their tests fail if it changes."""

from __future__ import annotations

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch.autograd import profiler

from reprieve.util.patching import patched


def is_profiling() -> bool:
    """Whether a profiler is running on this thread, or is warming up on any thread."""
    if torch._C._autograd._profiler_enabled():
        return True
    # torch does not report a profiler in its warm-up, so that one has to be searched for.
    return any(
        type(each) is profiler.profile
        and getattr(each, "entered", False)
        and each.kineto_results is None
        for each in gc.get_objects()
    )


def before_any_profiler(callback: Callable[[], None]) -> AbstractContextManager[None]:
    """Within the block, call `callback` just before any profiler warms up or starts."""

    def start(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
        callback()
        original(*arguments, **options)

    return patched(profiler, _prepare_profiler=start, _enable_profiler=start)


class CpuEvent(NamedTuple):
    start_ns: int
    end_ns: int
    name: str
    allocated_bytes: int  # It is negative for a release, and zero for an operator.


def cpu_events(stopped: torch.profiler.profile) -> list[CpuEvent]:
    """Return a stopped profiler's events in order of time. Its public `events()` is far slower."""
    autograd_profiler: Any = stopped.profiler
    events = []
    for event in autograd_profiler.kineto_results.events():
        if event.device_type() == torch._C._autograd.DeviceType.CPU:
            start = event.start_ns()
            events.append(
                CpuEvent(start, start + event.duration_ns(), event.name(), event.nbytes())
            )
    return sorted(events)


def has_cuda_history() -> bool:
    """Whether CUDA's allocator is recording a history of allocations."""
    return bool(torch._C._cuda_isHistoryEnabled())


def keep_cuda_history(entries: int) -> None:
    """Clear the allocator's history, and keep its newest `entries` from now on. 0 turns it off."""
    torch.cuda.memory._record_memory_history(enabled=None)
    if entries:
        # C++ stacks are left out, since they take minutes to resolve.
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=entries)


def cuda_memory_profile() -> Any:
    """Return the allocator's blocks and history, in the form that torch's memory viewer reads."""
    return torch.cuda.memory._snapshot()
