"""Takes the state out of live objects."""

from __future__ import annotations

import abc
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.parameter import is_lazy

from reprieve.checkpoint.tree import DEEPEST, Codec, ObjectState
from reprieve.errors import describe
from reprieve.pytorch import private_api
from reprieve.pytorch.state import dtensor


class Guided(abc.ABC):
    """An adapter's state, which can show the live tensors and optimizers that it stands for."""

    @abc.abstractmethod
    def live_state(self) -> Any:
        """Shaped like its `state_dict`, as far as it goes."""

    @abc.abstractmethod
    def loads_plainly(self) -> bool:
        """Whether those may stand in for the saved ones, as no code of the user's sees both."""


def unwrap(module: torch.nn.Module) -> torch.nn.Module:
    """Without DDP and `torch.compile`, so that either can come or go between attempts."""
    while True:
        wrapped = isinstance(module, (DistributedDataParallel, DataParallel))
        inner = module.module if wrapped else private_api.uncompiled(module)
        if inner is module:
            return module
        module = inner  # type: ignore[assignment]


def kind_of(value: object) -> str | None:
    """How `value` gives up its state, or None if it is data."""
    if isinstance(value, torch.nn.Module):
        return "module"
    if isinstance(value, torch.optim.Optimizer):
        return "optimizer"
    if isinstance(value, torch.Generator):
        return "torch generator"
    if isinstance(value, random.Random):
        return "Python generator"
    if numpy_random := sys.modules.get("numpy.random"):
        if isinstance(value, numpy_random.Generator):
            return "NumPy generator"
        if isinstance(value, numpy_random.RandomState):
            return "NumPy RandomState"
    return "object" if is_stateful(value) else None


def is_stateful(value: object) -> bool:
    return not isinstance(value, type) and all(
        callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict")
    )


def is_restorable(value: object) -> bool:
    return bool(kind_of(value)) or isinstance(value, (dict, list, torch.Tensor)) or is_array(value)


def is_array(value: object) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def live_objects(value: object, depth: int = 0) -> Iterator[object]:
    if kind_of(value) or isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (dict, list, tuple)) and depth < DEEPEST:
        for item in value.values() if isinstance(value, dict) else value:
            yield from live_objects(item, depth + 1)


def capture(value: Any, path: tuple[str, ...], found: list[str]) -> Any:
    """`value` with each live object replaced by its state. Their paths are added to `found`."""
    if type(value) in (int, float, str):
        return value
    if len(path) > DEEPEST:
        raise Codec.refuse(path[:4], f"is nested more than {DEEPEST} deep, or contains itself")
    if kind := kind_of(value):
        found.append("/".join(path))
        try:
            return ObjectState(kind, _state_of(kind, value))
        except Exception as error:
            raise Codec.refuse(path, f"cannot give its state: {describe(error)}") from error
    if type(value) in (list, tuple):
        return type(value)(capture(item, (*path, str(i)), found) for i, item in enumerate(value))
    if isinstance(value, dict):
        captured = {key: capture(item, (*path, str(key)), found) for key, item in value.items()}
        # Left as it is where possible, so that a Counter stays a Counter.
        return (
            value if all(captured[key] is value[key] for key in value) else _like(value, captured)
        )
    return value


def _like(mapping: Any, items: dict[Any, Any]) -> Any:
    copy = mapping.copy()
    dict.update(copy, items)
    return copy


def _state_of(kind: str, value: Any) -> Any:
    match kind:
        case "module":
            return {"state": unwrap(value).state_dict(), **switches(unwrap(value))}
        case "optimizer":
            about = {
                "type": type(value).__name__,
                "shapes": parameter_shapes(value),
                "dtypes": parameter_dtypes(value),
            }
            return {"state": dtensor.optimizer_state(value), **about}
        case "torch generator":
            return value.get_state()
        case "Python generator":
            return value.getstate()
        case "NumPy generator":
            return value.bit_generator.state
        case "NumPy RandomState":
            return value.get_state(legacy=False)
    return value.state_dict()


def switches(module: torch.nn.Module) -> dict[str, list[str]]:
    """What a loop may have changed about a module, and `state_dict` leaves out."""
    return {
        "eval": [name for name, part in module.named_modules() if not part.training],
        "frozen": [name for name, p in module.named_parameters() if not p.requires_grad],
    }


def parameter_shapes(optimizer: torch.optim.Optimizer) -> list[list[Any]]:
    return [
        [None if is_lazy(p) else list(p.shape) for p in group["params"]]
        for group in optimizer.param_groups
    ]


def parameter_dtypes(optimizer: torch.optim.Optimizer) -> list[str]:
    return sorted({str(p.dtype) for group in optimizer.param_groups for p in group["params"]})


def family(kind: Any) -> Iterator[type]:
    """`kind` and all its subclasses."""
    yield kind
    for subclass in kind.__subclasses__():
        yield from family(subclass)
