"""What each tensor is to the training, as far as the live modules and optimizers show it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import attrs
import torch

from reprieve.pytorch.state import dtensor
from reprieve.pytorch.state.encode import is_plain


@attrs.frozen(kw_only=True)
class Roles:
    """Tensors by their addresses. A wrong guess here costs time, and never correctness."""

    buffers: set[int]
    steady: set[int]  # expected to change only in an optimizer's step
    idle: set[int]  # not expected to change at all


def _addresses(values: Iterable[Any]) -> set[int]:
    found = set()
    for value in values:
        if is_plain(value) or is_plain(value := dtensor.local(value)):
            found.add(value.data_ptr())
    return found


def find(objects: list[object]) -> Roles:
    modules = [item for item in objects if isinstance(item, torch.nn.Module)]
    optimizers = [item for item in objects if isinstance(item, torch.optim.Optimizer)]
    stepped = [p for each in optimizers for group in each.param_groups for p in group["params"]]
    states = [dtensor.own_optimizer(each).state for each in optimizers]
    moments = [
        value
        for state in states
        for entry in state.values()
        if isinstance(entry, dict)
        for value in entry.values()
    ]
    parameters = [parameter for module in modules for parameter in module.parameters()]
    trained = {id(p) for p in (stepped if optimizers else parameters) if p.requires_grad}
    weights = {id(p): p for p in parameters + stepped}
    idle = _addresses(p for key, p in weights.items() if key not in trained)
    moving = _addresses([*(p for key, p in weights.items() if key in trained), *moments])
    return Roles(
        buffers=_addresses(buffer for module in modules for buffer in module.buffers()),
        steady=idle | moving if optimizers else set(),
        idle=idle,
    )
