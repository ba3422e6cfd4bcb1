"""The memory record of a CPU, as a trace that Perfetto draws as a curve."""

from __future__ import annotations

import gc
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from reprieve.plugins.profiling import private_api
from reprieve.plugins.profiling.recording import STEP

KIND = "memory.json"
_LARGEST = 100


def _timeline(profiles: Iterable[torch.profiler.profile]) -> Iterator[dict[str, Any]]:
    events = [event for profile in profiles for event in private_api.events(profile)]
    total, step, around = 0, None, list[tuple[int, str]]()
    for start, end, name, size in events:
        around = [(until, op) for until, op in around if until >= start]
        if name.startswith(STEP):
            step = int(name.removeprefix(STEP))
        elif name == "[memory]":
            total += size
            yield {
                "ph": "C",
                "name": "CPU memory",
                "pid": 0,
                "ts": (start - events[0][0]) / 1000,
                "args": {"allocated": total},
                "bytes": size,
                "step": step,
                "ops": [op for _, op in around],
            }
        else:
            around.append((end, name))


def _largest_tensors() -> list[dict[str, Any]]:
    found: dict[int, dict[str, Any]] = {}
    for each in gc.get_objects():
        # Not isinstance, which would wake lazy modules and proxies.
        if type(each) in (torch.Tensor, torch.nn.Parameter) and each.is_cpu:
            try:
                storage = each.untyped_storage()
                facts = {
                    "bytes": storage.nbytes(),
                    "shape": [*each.shape],
                    "dtype": str(each.dtype),
                }
                found.setdefault(storage.data_ptr(), facts)
            except RuntimeError:  # a sparse or a nested one
                continue
    return sorted(found.values(), key=lambda facts: -facts["bytes"])[:_LARGEST]


def export(profiles: Iterable[torch.profiler.profile], path: Path) -> None:
    """The timeline has only what was allocated while it ran, so what is alive is listed too."""
    record = {"traceEvents": list(_timeline(profiles)), "largest_tensors": _largest_tensors()}
    path.write_text(json.dumps(record))
