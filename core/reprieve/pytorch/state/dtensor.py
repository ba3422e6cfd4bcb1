"""State that the ranks hold between them: DTensors, and ZeroRedundancyOptimizer."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
import torch.distributed as dist
import xxhash

from reprieve.checkpoint.shards import Box
from reprieve.checkpoint.tree import Scattered
from reprieve.pytorch import private_api


def is_dtensor(value: object) -> bool:
    # Not imported here: that takes a second, and a job that has one has done it.
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(value, getattr(module, "DTensor", ()))


def local(tensor: Any) -> torch.Tensor:
    """This rank's part of a tensor of any kind."""
    return private_api.local_tensor(tensor) if is_dtensor(tensor) else tensor


@attrs.frozen(kw_only=True)
class Layout:
    """How a tensor of some shape is spread over a mesh, and this rank's place in that."""

    name: str
    mesh: str
    mesh_size: int
    placements: tuple[str, ...]
    box: Box | None  # None: it holds nothing
    fills_all: bool  # no rank of the mesh holds nothing
    copies: int  # how many ranks hold each shard
    copy: int  # which of those this one is


_layouts: dict[object, Layout] = {}


def layout_of(tensor: Any) -> Layout:
    """Raises ValueError, with the rest of a sentence about the tensor."""
    key = tensor.device_mesh, tensor.placements, tensor.shape, dist.get_rank()
    if key not in _layouts:
        _layouts[key] = _layout(tensor)
    return _layouts[key]


def _layout(tensor: Any) -> Layout:
    mesh, placements = tensor.device_mesh, tensor.placements
    if any(placement.is_partial() for placement in placements):
        raise ValueError("is a partial sum; redistribute it to Replicate() or Shard() first")
    ranks, place = mesh.mesh, mesh.get_coordinate()
    box, holders = None, []
    if place is not None:
        whole = [placement.is_replicate() for placement in placements]
        index = tuple(slice(None) if same else at for same, at in zip(whole, place, strict=True))
        holders = sorted(ranks[index].flatten().tolist())
        starts, sizes = private_api.shard_place(tensor)
        if tuple(sizes) != local(tensor).shape:
            raise ValueError("is sharded in a way that its placements do not describe")
        if all(sizes):
            box = tuple((start, start + size) for start, size in zip(starts, sizes, strict=True))
    words = tuple(map(_word, placements))
    name = _short(ranks.tolist())
    return Layout(
        name=_short((name, repr(placements), tuple(tensor.shape))),
        mesh=name,
        mesh_size=ranks.numel(),
        placements=words,
        box=box,
        fills_all=_fills_all(tensor),
        copies=max(1, len(holders)),
        copy=holders.index(dist.get_rank()) if holders else -1,
    )


def _fills_all(tensor: Any) -> bool:
    smallest = list(tensor.shape)
    for placement, count in zip(tensor.placements, tensor.device_mesh.shape, strict=True):
        if (dim := getattr(placement, "dim", None)) is not None:
            smallest[dim] -= -(-smallest[dim] // count) * (count - 1)  # torch.chunk's last
            if smallest[dim] <= 0:
                return False
    return all(smallest)


def _word(placement: Any) -> str:
    if placement.is_replicate():
        return "replicate"
    return f"shard {placement.dim}" if type(placement).__name__ == "Shard" else "other"


def _short(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())


def example(shape: Sequence[int], mesh: Any, words: Sequence[str]) -> Any:
    """A DTensor with these saved placements on `mesh`, or None if they do not suit it."""
    import torch.distributed.tensor as kinds

    if len(words) != mesh.ndim or "other" in words:
        return None
    placements = [kinds.Replicate() if w == "replicate" else kinds.Shard(int(w[6:])) for w in words]
    return kinds.empty(tuple(shape), dtype=torch.uint8, device_mesh=mesh, placements=placements)


def wrap(part: torch.Tensor, like: Any) -> torch.Tensor:
    found: torch.Tensor = sys.modules["torch.distributed.tensor"].DTensor.from_local(
        part,
        like.device_mesh,
        like.placements,
        run_check=False,
        shape=like.shape,
        stride=like.stride(),
    )
    return found


def zero_inside(optimizer: Any) -> Any:
    """The ZeroRedundancyOptimizer that `optimizer` is or wraps, or None."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    kind = getattr(module, "ZeroRedundancyOptimizer", ())
    candidates = optimizer, getattr(optimizer, "optimizer", None)
    return next((each for each in candidates if isinstance(each, kind)), None)


def own_optimizer(optimizer: Any) -> Any:
    """The one whose state and parameters are this rank's."""
    return getattr(zero_inside(optimizer), "optim", optimizer)


def optimizer_state(optimizer: Any) -> Mapping[str, Any]:
    """Its `state_dict`. ZeRO's own would first gather everything on one rank."""
    zero = zero_inside(optimizer)
    if zero is None:
        return optimizer.state_dict()  # type: ignore[no-any-return]
    if not isinstance(getattr(zero, "optim", None), torch.optim.Optimizer):
        raise ValueError("overlap_with_ddp keeps its state out of reach; turn it off")
    parameters = (parameter for group in zero.param_groups for parameter in group["params"])
    own = {i: zero.optim.state[p] for i, p in enumerate(parameters) if p in zero.optim.state}
    return torch.optim.Optimizer.state_dict(zero) | {"state": Scattered(own)}
