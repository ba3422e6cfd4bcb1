"""The profiling plugins' use of private parts of torch. Their tests fail if one changes."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import profiler

_STARTS = ("_prepare_profiler", "_enable_profiler")


def is_profiling() -> bool:
    """Whether a profiler runs on this thread, or is warming up, which torch does not show."""
    return torch._C._autograd._profiler_enabled() or any(
        type(each) is profiler.profile
        and getattr(each, "entered", False)
        and each.kineto_results is None
        for each in gc.get_objects()
    )


@contextlib.contextmanager
def before_any_profiler(give_way: Callable[[], None]) -> Iterator[None]:
    """A profiler that starts inside another cancels it, and to export that one is a segfault."""
    plain = {name: getattr(profiler, name) for name in _STARTS}

    def guarded(start: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: Any, **options: Any) -> None:
            give_way()
            start(*arguments, **options)

        return call

    vars(profiler).update({name: guarded(start) for name, start in plain.items()})
    try:
        yield
    finally:
        vars(profiler).update(plain)


def events(stopped: torch.profiler.profile) -> list[tuple[int, int, str, int]]:
    """Start and end in ns, name, and bytes allocated, by time. `events()` is far slower."""
    results: Any = stopped.profiler
    return sorted(
        (event.start_ns(), event.start_ns() + event.duration_ns(), event.name(), event.nbytes())
        for event in results.kineto_results.events()
        if event.device_type() == torch._C._autograd.DeviceType.CPU
    )


def has_cuda_history() -> bool:
    return bool(torch._C._cuda_isHistoryEnabled())


def keep_cuda_history(entries: int) -> None:
    """Forget it, and keep the newest `entries` from now on. C++ stacks take minutes to resolve."""
    torch.cuda.memory._record_memory_history(enabled=None)
    if entries:
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=entries)


def cuda_snapshot() -> Any:
    return torch.cuda.memory._snapshot()
