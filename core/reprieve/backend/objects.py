"""Takes the state out of live objects, and puts it back into the same objects.

Restoring has two phases. `plan` checks everything and changes nothing; it returns the changes to
make. So state that does not fit leaves the job as it was.
"""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.parameter import is_lazy

from reprieve.backend import private
from reprieve.backend.codec import identity, is_plain
from reprieve.checkpoints.tree import DEEPEST, Captured, Codec
from reprieve.console import log
from reprieve.errors import ReprieveError, describe

Change = Callable[[], object]


def unwrap(module: torch.nn.Module) -> torch.nn.Module:
    """Without DDP and `torch.compile`, so that either can come or go between attempts."""
    while True:
        wrapped = isinstance(module, (DistributedDataParallel, DataParallel))
        inner = module.module if wrapped else private.uncompiled(module)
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
    return bool(kind_of(value)) or isinstance(value, (dict, list, torch.Tensor)) or _is_array(value)


def _is_array(value: object) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def live_objects(value: object, depth: int = 0) -> Iterator[object]:
    if kind_of(value) or isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (dict, list, tuple)) and depth < DEEPEST:
        for item in value.values() if isinstance(value, dict) else value:
            yield from live_objects(item, depth + 1)


def capture(value: Any, path: tuple[str, ...]) -> Any:
    if type(value) in (int, float, str):
        return value
    if len(path) > DEEPEST:
        raise Codec.refuse(path[:4], f"is nested more than {DEEPEST} deep, or contains itself")
    if kind := kind_of(value):
        try:
            return Captured(kind, _state_of(kind, value))
        except Exception as error:
            raise Codec.refuse(path, f"cannot give its state: {describe(error)}") from error
    if type(value) in (list, tuple):
        return type(value)(capture(item, (*path, str(i))) for i, item in enumerate(value))
    if isinstance(value, dict):
        captured = {key: capture(item, (*path, str(key))) for key, item in value.items()}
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
            module = unwrap(value)
            modes = [name for name, part in module.named_modules() if not part.training]
            return {"state": module.state_dict(), "eval": modes}
        case "optimizer":
            about = {
                "type": type(value).__name__,
                "shapes": _shapes(value),
                "dtypes": _dtypes(value),
            }
            return {"state": value.state_dict(), **about}
        case "torch generator":
            return value.get_state()
        case "Python generator":
            return value.getstate()
        case "NumPy generator":
            return value.bit_generator.state
        case "NumPy RandomState":
            return value.get_state(legacy=False)
    return value.state_dict()


def _shapes(optimizer: torch.optim.Optimizer) -> list[list[Any]]:
    return [
        [None if is_lazy(p) else list(p.shape) for p in group["params"]]
        for group in optimizer.param_groups
    ]


def _dtypes(optimizer: torch.optim.Optimizer) -> list[str]:
    return sorted({str(p.dtype) for group in optimizer.param_groups for p in group["params"]})


class Planner:
    def __init__(self) -> None:
        self.changes: list[tuple[str, Change]] = []
        self._filled: dict[tuple[object, ...], int] = {}

    def apply(self) -> None:
        for path, change in self.changes:
            try:
                change()
            except Exception as error:
                raise ReprieveError(f"{path!r} refused its state: {error}") from error

    def plan(self, live: Any, saved: Any, path: str, *, fixed: bool = True) -> Any:
        """Plan to restore `saved`. Returns what belongs where `live` is: `live`, if it is kept.

        A value inside a dict or a list is not `fixed`: where it cannot be kept, it is replaced.
        """
        kind = kind_of(live)
        if kind or isinstance(saved, Captured):
            was = saved.kind if isinstance(saved, Captured) else type(saved).__name__
            if kind != was:
                raise ReprieveError(f"{path!r} was saved as {was}, and is {kind or 'no such'} here")
            self.changes.append((path, self._load(was, live, saved.state, path)))
            return live
        if isinstance(live, dict) and isinstance(saved, dict):
            return self._dict(live, saved, path)
        if isinstance(live, (list, tuple)) and type(live) is type(saved):
            items = self._items(live, saved, path)
            if isinstance(live, tuple):
                return tuple(items)
            self.changes.append((path, functools.partial(live.__setitem__, slice(None), items)))
            return live
        if (isinstance(live, torch.Tensor) or _is_array(live)) and hasattr(saved, "shape"):
            return self._array(live, saved, path, fixed=fixed)
        if fixed:
            was, now = type(saved).__name__, type(live).__name__
            raise ReprieveError(f"{path!r} was saved as a {was}, and is a {now} here")
        # Only to refuse a saved object that has nothing here to go into.
        if isinstance(saved, dict):
            self._dict({}, saved, path)
        elif isinstance(saved, (list, tuple)):
            self._items([], saved, path)
        return saved

    def _items(self, live: Any, saved: Any, path: str) -> list[Any]:
        if any(kind_of(item) for item in live[len(saved) :]):
            raise ReprieveError(f"{path!r} was saved with {len(saved)} items, and has {len(live)}")
        return [
            self.plan(live[i] if i < len(live) else None, item, f"{path}/{i}", fixed=False)
            for i, item in enumerate(saved)
        ]

    def _dict(self, live: dict[Any, Any], saved: dict[Any, Any], path: str) -> Any:
        for key, item in live.items():
            if key not in saved and kind_of(item):
                raise ReprieveError(f"'{path}/{key}' is not in the checkpoint")
        items = {
            key: self.plan(live.get(key), item, f"{path}/{key}", fixed=False)
            for key, item in saved.items()
        }

        def fill() -> None:
            live.clear()
            for key, item in items.items():
                live[key] = item

        self.changes.append((path, fill))
        return live

    def _array(self, live: Any, saved: Any, path: str, *, fixed: bool) -> Any:
        tensor = isinstance(live, torch.Tensor)
        fixed = fixed or isinstance(live, torch.nn.Parameter)
        if tensor != isinstance(saved, torch.Tensor) or live.shape != saved.shape:
            if fixed:
                raise _misshapen(path, saved.shape, live.shape)
            return saved
        # Two entries may start as one tensor, and have become two by the time of the save.
        place = identity(live) if is_plain(live) else (id(live),)
        taken = self._filled.setdefault(place, id(saved)) != id(saved)
        if not fixed and (taken or live.dtype != saved.dtype):
            return saved

        def fill() -> None:
            if tensor:
                with torch.no_grad():
                    live.copy_(saved)
            else:
                live[...] = saved

        self.changes.append((path, fill))
        return live

    def _load(self, kind: str, live: Any, state: Any, path: str) -> Change:
        match kind:
            case "module":
                return _plan_module(unwrap(live), state, path)
            case "optimizer":
                return _plan_optimizer(live, state, path)
            case "torch generator" | "NumPy RandomState":
                return functools.partial(live.set_state, state)
            case "Python generator":
                return functools.partial(live.setstate, state)
            case "NumPy generator":
                return functools.partial(setattr, live.bit_generator, "state", state)
        return functools.partial(live.load_state_dict, state)


def _misshapen(path: str, saved: Any, live: Any) -> ReprieveError:
    return ReprieveError(
        f"{path!r} was saved with shape {tuple(saved)}, and has {tuple(live)} here"
    )


def _plan_module(module: torch.nn.Module, state: Mapping[str, Any], path: str) -> Change:
    saved, live = state["state"], module.state_dict()
    for label, keys in (
        ("not in the checkpoint", [key for key in live if key not in saved]),
        ("in the checkpoint, but not in the module", [key for key in saved if key not in live]),
    ):
        if keys:
            more = f" (and {len(keys) - 1} more)" if len(keys) > 1 else ""
            raise ReprieveError(f"'{path}/{keys[0]}'{more} is {label}")
    pairs = {
        key: (saved[key], live[key]) for key in live if is_plain(live[key]) and is_plain(saved[key])
    }
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for key, (old, new) in pairs.items():
        # Quantization observers start with empty buffers, and resize them as they load.
        if old.shape != new.shape and (key in parameters or new.numel() > 1):
            raise _misshapen(f"{path}/{key}", old.shape, new.shape)
    if cast := next((key for key, (old, new) in pairs.items() if old.dtype != new.dtype), None):
        old, new = pairs[cast]
        log.warning(
            "'%s/%s' was saved as %s and is %s here, so this resume is not exact",
            *(path, cast, old.dtype, new.dtype),
        )

    def load() -> None:
        module.load_state_dict(saved)
        evaluating = set(state["eval"])
        for name, part in module.named_modules():
            part.training = name not in evaluating

    return load


def _plan_optimizer(
    optimizer: torch.optim.Optimizer, state: Mapping[str, Any], path: str
) -> Change:
    # torch checks none of this, and would fail at the next step or not at all.
    if state["type"] != type(optimizer).__name__:
        raise ReprieveError(
            f"{path!r} was saved as {state['type']}, and is {type(optimizer).__name__} here"
        )
    saved, live = state["shapes"], _shapes(optimizer)
    if list(map(len, saved)) != list(map(len, live)):
        raise ReprieveError(
            f"{path!r} was saved with parameter groups of sizes {list(map(len, saved))}, and has "
            f"{list(map(len, live))} here"
        )
    for group, shapes in enumerate(zip(saved, live, strict=True)):
        for index, (old, new) in enumerate(zip(*shapes, strict=True)):
            if None not in (old, new) and old != new:
                raise _misshapen(f"{path}/param_groups/{group}/params/{index}", old, new)

    def load() -> None:
        optimizer.load_state_dict(state["state"])
        # Where the weights themselves changed dtype, torch's cast keeps the state usable.
        if state["dtypes"] == _dtypes(optimizer):
            _keep_dtypes(optimizer, state["state"])
        private.mark_stepped(optimizer)

    return load


def _keep_dtypes(optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> None:
    """torch casts loaded state to the parameter's dtype, which ruins fp32 moments of bf16."""
    if type(optimizer).load_state_dict is not torch.optim.Optimizer.load_state_dict:
        return
    for group, old_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, index in zip(group["params"], old_group["params"], strict=True):
            live, olds = optimizer.state.get(parameter, {}), saved["state"].get(index, {})
            for key, old in olds.items():
                new = live.get(key)
                if is_plain(old) and is_plain(new) and old.dtype != new.dtype:
                    live[key] = old.to(new.device)
