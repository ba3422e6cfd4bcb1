"""Small stand-ins for values, by which a drill compares two runs.

A number stands for itself. A tensor's mark is its hash, its sum and its norm: the last two say by
about how much two tensors differ. Text has no mark, as it is mostly paths and dates.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import xxhash

from reprieve.checkpoint import tree
from reprieve.checkpoint.checksums import checksum
from reprieve.pytorch.io import buffers
from reprieve.pytorch.state import objects
from reprieve.pytorch.state.encode import Encoder

_AT_ONCE = 1 << 22


def of_tensor(tensor: torch.Tensor) -> list[Any]:
    digest = checksum(buffers.Bounce().out_of(tensor))[:16]
    if not tensor.is_floating_point():
        return [digest]
    total = squares = 0.0
    for part in tensor.reshape(-1).split(_AT_ONCE):
        wide = part.to("cpu" if part.is_mps else part.device).double()
        total, squares = total + wide.sum().item(), squares + wide.dot(wide).item()
    return [digest, total, squares**0.5]


def of_trees(trees: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    own = {name: of_tensor(t) for name, t in tensors.items() if name.partition("/")[0] in trees}
    found: dict[str, Any] = {}
    for key, root in trees.items():
        for path, node in tree.leaves(root, key):
            if isinstance(node, (int, float)):
                found[path] = node
            elif isinstance(node, dict) and node.get("$") == "tensor" and node["name"] in own:
                found[path] = own[node["name"]]  # one tensor in two places may come back as two
            elif isinstance(node, dict) and node.get("$") in ("numpy", "float", "int", "deque"):
                found[path] = [xxhash.xxh3_64_hexdigest(repr(node).encode())]
    return found | own


def of(name: str, value: object) -> dict[str, Any]:
    """Nothing, for what a checkpoint could not hold."""
    encoder = Encoder()
    try:
        root = encoder.encode(objects.capture(value, (name,), []), (name,))
        return of_trees({name: root}, encoder.tensors)
    except Exception:
        return {}


def digest(value: object) -> str:
    """One mark for a batch, or for the state of a generator."""
    plain = dict(value) if isinstance(value, Mapping) else value
    found = [mark[0] if isinstance(mark, list) else mark for mark in of("value", plain).values()]
    return xxhash.xxh3_64_hexdigest(repr(found).encode())
