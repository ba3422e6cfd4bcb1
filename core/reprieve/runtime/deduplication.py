"""Which rank writes what of the tensors that all of them have."""

from __future__ import annotations

import heapq
import itertools
from typing import Any

from reprieve.checkpoint.interfaces import Inventory
from reprieve.checkpoint.shards import Box, stored_name

# Below this, a part costs more in requests and headers than it saves.
SMALLEST_PART = 4 << 20


def share_out(inventory: Inventory, world_size: int) -> dict[str, Any]:
    """A manifest's `shared`: the largest left goes to the least loaded rank."""
    shared: dict[str, Any] = {}
    # Idle tensors are dealt first and on their own. So they stay with their ranks as the rest
    # grows, and what does have to be written is even too.
    for idle in (True, False):
        names = [name for name in inventory.replicated if (name in inventory.idle) == idle]
        fair = sum(inventory.sizes[name] for name in names) / world_size
        parts: list[tuple[float, str, int, int]] = []
        for name in names:
            size, rows = inventory.sizes[name], inventory.replicated[name]
            count = max(1, min(rows, int(size // max(SMALLEST_PART, fair / 8))))
            edges = [rows * index // count for index in range(count + 1)]
            parts += [(-size / count, name, *span) for span in itertools.pairwise(edges)]
        loads = [(0.0, rank) for rank in range(world_size)]
        for negative, name, start, end in sorted(parts):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load - negative, rank))
            if end - start == inventory.replicated[name]:
                shared[name] = rank
            else:
                shared.setdefault(name, []).append([start, end, rank])
    return shared


def parts_of(inventory: Inventory, shared: dict[str, Any], rank: int) -> dict[str, tuple[str, Box]]:
    """What `rank` writes: for each stored name, a tensor and a box of it."""
    parts: dict[str, tuple[str, Box]] = {}
    for name in inventory.sizes:
        where = shared.get(name, rank)
        if where == rank:
            parts[name] = name, ()
        elif isinstance(where, list):
            boxes = [((start, end),) for start, end, writer in where if writer == rank]
            parts |= {stored_name(name, box): (name, box) for box in boxes}
    return parts
