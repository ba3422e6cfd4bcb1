"""Takes the state out of live objects: modules, optimizers, generators and stateful objects."""

from __future__ import annotations

import abc
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.parameter import is_lazy

from reprieve.checkpoint.tree import MAX_DEPTH, Codec, ObjectState
from reprieve.errors import describe
from reprieve.pytorch import private_api
from reprieve.pytorch.state import dtensor


class StateWithLiveTensors(abc.ABC):
    """A framework's state that can show a load the live tensors and optimizers inside it."""

    @abc.abstractmethod
    def live_state(self) -> Any:
        """Return them nested as in its `state_dict`. Other entries may be left out."""

    @abc.abstractmethod
    def can_load_in_place(self) -> bool:
        """Whether a load may read straight into the live tensors.

        That is safe only if none of the user's code gets to see both the live and the saved ones.
        """


def unwrap(module: torch.nn.Module) -> torch.nn.Module:
    """Return the module inside any DDP, DataParallel and `torch.compile` wrappers.

    Only that module is saved, so a script can add or remove a wrapper between attempts.
    """
    while True:
        is_parallel = isinstance(module, (DistributedDataParallel, DataParallel))
        inner = module.module if is_parallel else private_api.uncompiled(module)
        if inner is module:
            return module
        module = inner  # type: ignore[assignment]


def kind_of(value: object) -> str | None:
    """Return the kind of a live object, or None for plain data. Checkpoints store these words."""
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
    """Whether `value` is an instance that has `state_dict` and `load_state_dict`."""
    return not isinstance(value, type) and all(
        callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict")
    )


def is_restorable(value: object) -> bool:
    """Whether a load can change `value` in place."""
    return bool(kind_of(value)) or isinstance(value, (dict, list, torch.Tensor)) or is_array(value)


def is_array(value: object) -> bool:
    """Whether `value` is a NumPy array. NumPy is optional, so it is not imported."""
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def live_objects(value: object, depth: int = 0) -> Iterator[object]:
    """Yield the live objects and the tensors in nested dicts, lists and tuples."""
    if kind_of(value) or isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (dict, list, tuple)) and depth < MAX_DEPTH:
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from live_objects(item, depth + 1)


def capture(value: Any, path: tuple[str, ...], object_paths: list[str]) -> Any:
    """Return `value` with each live object replaced by its `ObjectState`.

    The paths of those objects are appended to `object_paths`.
    """
    if type(value) in (int, float, str):
        return value
    if len(path) > MAX_DEPTH:
        raise Codec.too_deep(path)
    if kind := kind_of(value):
        object_paths.append("/".join(path))
        try:
            return ObjectState(kind, _state_of(kind, value))
        except Exception as error:
            raise Codec.refusal(path, f"cannot give its state: {describe(error)}") from error
    if type(value) in (list, tuple):
        return type(value)(
            capture(item, (*path, str(index)), object_paths) for index, item in enumerate(value)
        )
    if isinstance(value, dict):
        items = {key: capture(item, (*path, str(key)), object_paths) for key, item in value.items()}
        return _with_items(value, items)
    return value


def _with_items(mapping: Any, items: dict[Any, Any]) -> Any:
    """Return `items` in a dict of the same type as `mapping`, so that a Counter stays a Counter."""
    if all(items[key] is mapping[key] for key in mapping):
        return mapping
    copy = mapping.copy()
    dict.update(copy, items)  # A Counter's own update() would add the values.
    return copy


def _state_of(kind: str, value: Any) -> Any:
    match kind:
        case "module":
            module = unwrap(value)
            return {"state": module.state_dict(), **switches(module)}
        case "optimizer":
            return {
                "state": dtensor.optimizer_state(value),
                "type": type(value).__name__,
                "shapes": parameter_shapes(value),
                "dtypes": parameter_dtypes(value),
            }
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
    """Return the names of the submodules in eval mode, and of the frozen parameters.

    A training loop may change either, and `state_dict` has neither.
    """
    parameters = module.named_parameters()
    return {
        "eval": [name for name, submodule in module.named_modules() if not submodule.training],
        "frozen": [name for name, parameter in parameters if not parameter.requires_grad],
    }


def parameter_shapes(optimizer: torch.optim.Optimizer) -> list[list[Any]]:
    """Return the shapes of each group's parameters, with None for one that is not initialised."""
    return [
        [None if is_lazy(parameter) else list(parameter.shape) for parameter in group["params"]]
        for group in optimizer.param_groups
    ]


def parameter_dtypes(optimizer: torch.optim.Optimizer) -> list[str]:
    groups = optimizer.param_groups
    return sorted({str(parameter.dtype) for group in groups for parameter in group["params"]})
