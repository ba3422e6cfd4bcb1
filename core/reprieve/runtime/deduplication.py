"""Spreads the writing of replicated tensors over the ranks, so that each is written once."""

from __future__ import annotations

import heapq
import itertools
from typing import Any

from reprieve.checkpoint.interfaces import StateMetadata
from reprieve.checkpoint.shards import Box, stored_name

# A smaller part of a tensor costs more in requests and headers than it saves.
SMALLEST_PART = 4 << 20


def assign(metadata: StateMetadata, world_size: int) -> dict[str, Any]:
    """Return a manifest's `shared`. The largest remaining part goes to the least loaded rank."""
    shared: dict[str, Any] = {}
    # Idle tensors are assigned separately. They then stay with their ranks when the rest of the
    # state grows, so their files can be reused, and the tensors that do change are balanced too.
    for idle in (True, False):
        names = [name for name in metadata.replicated if (name in metadata.idle) == idle]
        fair = sum(metadata.sizes[name] for name in names) / world_size
        parts: list[tuple[float, str, int, int]] = []
        for name in names:
            size, rows = metadata.sizes[name], metadata.replicated[name]
            count = max(1, min(rows, int(size // max(SMALLEST_PART, fair / 8))))
            edges = [rows * index // count for index in range(count + 1)]
            parts += [(-size / count, name, *span) for span in itertools.pairwise(edges)]
        loads = [(0.0, rank) for rank in range(world_size)]
        for negative, name, start, end in sorted(parts):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load - negative, rank))
            if end - start == metadata.replicated[name]:
                shared[name] = rank
            else:
                shared.setdefault(name, []).append([start, end, rank])
    return shared


def parts_of(
    metadata: StateMetadata, shared: dict[str, Any], rank: int
) -> dict[str, tuple[str, Box]]:
    """Return what `rank` writes: for each stored name, a tensor and a box of that tensor."""
    parts: dict[str, tuple[str, Box]] = {}
    for name in metadata.sizes:
        where = shared.get(name, rank)
        if where == rank:
            parts[name] = name, ()
        elif isinstance(where, list):
            boxes = [((start, end),) for start, end, writer in where if writer == rank]
            parts |= {stored_name(name, box): (name, box) for box in boxes}
    return parts
