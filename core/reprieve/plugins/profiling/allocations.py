"""Writes the memory profile of a CPU, as a trace that Perfetto draws as a curve."""

from __future__ import annotations

import gc
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from reprieve.plugins.profiling import private_api
from reprieve.plugins.profiling.private_api import CpuEvent
from reprieve.plugins.profiling.recording import STEP_PREFIX

SUFFIX = "memory.json"
_MOST_TENSORS = 100


def export(profilers: Iterable[torch.profiler.profile], path: Path) -> None:
    """Write the allocations that these stopped profilers have seen, one profiler after another.

    The timeline lacks what was allocated earlier, so the largest live tensors are listed too.
    """
    events = [event for profiler in profilers for event in private_api.cpu_events(profiler)]
    profile = {"traceEvents": list(_timeline(events)), "largest_tensors": _largest_tensors()}
    path.write_text(json.dumps(profile))


def _timeline(events: list[CpuEvent]) -> Iterator[dict[str, Any]]:
    """Yield a counter event of the Chrome trace format for each allocation and each release."""
    allocated = 0
    step = None
    open_operators: list[CpuEvent] = []
    for event in events:
        open_operators = [each for each in open_operators if each.end_ns >= event.start_ns]
        if event.name.startswith(STEP_PREFIX):
            step = int(event.name.removeprefix(STEP_PREFIX))
        elif event.name == "[memory]":
            allocated += event.allocated_bytes
            yield {
                "ph": "C",
                "name": "CPU memory",
                "pid": 0,
                "ts": (event.start_ns - events[0].start_ns) / 1000,
                "args": {"allocated": allocated},
                "bytes": event.allocated_bytes,
                "step": step,
                "ops": [operator.name for operator in open_operators],
            }
        else:
            open_operators.append(event)


def _largest_tensors() -> list[dict[str, Any]]:
    """Describe the largest CPU tensors that Python holds. Views of one storage count once."""
    by_address: dict[int, dict[str, Any]] = {}
    for each in gc.get_objects():
        # isinstance would read each object's `__class__`, which makes a lazy module or proxy load.
        if type(each) not in (torch.Tensor, torch.nn.Parameter) or not each.is_cpu:
            continue
        try:
            storage = each.untyped_storage()
            entry = {"bytes": storage.nbytes(), "shape": list(each.shape), "dtype": str(each.dtype)}
            by_address.setdefault(storage.data_ptr(), entry)
        except RuntimeError:  # A sparse tensor has no storage, and a nested one has no shape.
            continue
    return sorted(by_address.values(), key=lambda entry: -entry["bytes"])[:_MOST_TENSORS]
