"""What DistributedDataParallel needs for an exact resume, and what it lets a save share.

DDP lays its gradient buckets out again after its first iteration, and the order in which a
reduction adds the ranks up depends on the layout. So the first step after a resume would round
differently from the same step in an undisturbed run. Two ranks hide this, since a + b is b + a.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from reprieve.errors import SettingError
from reprieve.pytorch import private_api
from reprieve.pytorch.state import dtensor
from reprieve.pytorch.state.encode import identity, is_plain
from reprieve.pytorch.state.objects import family


def find(objects: Iterable[object]) -> list[DistributedDataParallel]:
    """The wrappers that train any parameter of `objects`, in the same order on every rank.

    Scripts often give the guard `model.module`, so the wrapper is looked for in the process.
    """
    order: dict[int, int] = {}
    for item in objects:
        for parameter in _parameters(item):
            order.setdefault(id(parameter), len(order))

    def scan() -> list[tuple[int, DistributedDataParallel]]:
        classes = list(family(DistributedDataParallel))
        return [
            (min(places), found)
            for found in gc.get_referrers(*classes)
            if type(found) in classes and "module" in found._modules
            if (places := [order[id(p)] for p in found.parameters() if id(p) in order])
        ]

    if not scan():
        return []
    gc.collect()  # a discarded wrapper may linger on some ranks only
    return [found for _, found in sorted(scan(), key=lambda pair: pair[0])]


def _parameters(item: object) -> Iterable[torch.Tensor]:
    if isinstance(item, torch.nn.Module):
        return item.parameters()
    if isinstance(item, torch.optim.Optimizer):
        return (parameter for group in item.param_groups for parameter in group["params"])
    return [item] if isinstance(item, torch.Tensor) else []


def settle(ddp: DistributedDataParallel) -> str | None:
    """Fix the bucket layout now. If that cannot be done, say why."""
    if not private_api.buckets_can_move(ddp):
        return None
    if ddp.static_graph:
        # It learns the graph from its first backward pass, so a made-up one would mislead it.
        return "DDP with static_graph=True cannot have its gradient buckets fixed in advance"
    parameters = [parameter for parameter in _managed(ddp) if parameter.requires_grad]
    embeddings = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    sparse = {id(m.weight) for m in ddp.modules() if isinstance(m, embeddings) and m.sparse}
    gradients = [parameter.grad for parameter in parameters]

    def backward() -> None:
        # Autograd visits these last first, as it does a model's layers. That order is what lets
        # DDP reduce one bucket while the next is being computed.
        with torch.enable_grad():
            sums = [_touch(parameter, id(parameter) in sparse) for parameter in parameters]
            torch.autograd.backward(sums, [torch.zeros_like(total) for total in sums])

    for parameter in parameters:
        parameter.grad = None
    try:
        rebuilt = private_api.rebuild_buckets(ddp, backward, parameters)
    finally:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
    return None if rebuilt else "this DDP wrapper's gradient buckets cannot be fixed in advance"


def _managed(ddp: DistributedDataParallel) -> list[torch.Tensor]:
    return [p for name, p in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]


def _touch(parameter: torch.Tensor, sparse: bool) -> torch.Tensor:
    if sparse:
        first = torch.zeros(1, dtype=torch.long, device=parameter.device)
        return torch.nn.functional.embedding(first, parameter, sparse=True).sum()
    return parameter.sum()


def replicated(
    wrappers: Iterable[DistributedDataParallel], objects: Iterable[object]
) -> set[tuple[object, ...]]:
    """The identities of the tensors that DDP keeps equal on all ranks. Buffers are not."""
    parameters: list[torch.Tensor] = [
        parameter
        for ddp in wrappers
        if dist.is_initialized() and ddp.process_group.size() == dist.get_world_size()
        for parameter in _managed(ddp)
    ]
    tensors = list(parameters)
    for item in objects:
        if isinstance(item, torch.optim.Optimizer) and dtensor.zero_inside(item) is None:
            for parameter in parameters:
                tensors += item.state.get(parameter, {}).values()
    return {identity(tensor) for tensor in tensors if is_plain(tensor)}


def check_accelerator(accelerator: Any) -> None:
    """Refuse an Accelerator that keeps the model in anything but plain tensors or DTensors."""
    kind = accelerator.distributed_type.name
    if kind != "NO" and not kind.startswith("MULTI_") and not accelerator.is_fsdp2:
        kind = "FSDP with fsdp_version=1" if kind == "FSDP" else kind
        raise SettingError(f"Accelerate's {kind} is not supported; use one process, DDP or FSDP2")
