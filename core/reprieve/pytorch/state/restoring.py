"""Puts saved state back into the live objects that it came from.

There are two phases. Planning checks everything and changes nothing, so state that does not fit
leaves the job as it was.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from reprieve.checkpoint.tree import ObjectState
from reprieve.errors import ReprieveError
from reprieve.pytorch import private_api
from reprieve.pytorch.inexact import warn_inexact
from reprieve.pytorch.state import roundtrip
from reprieve.pytorch.state.dtensor import local
from reprieve.pytorch.state.encode import identity, is_plain
from reprieve.pytorch.state.objects import (
    is_array,
    kind_of,
    parameter_dtypes,
    parameter_shapes,
    unwrap,
)
from reprieve.util.log import log

Change = Callable[[], object]
Origin = Callable[[Any], object]  # equal for two saved tensors that were one
Owners = dict[tuple[object, ...], object]


def check(live: Mapping[str, Any], saved: Mapping[str, Any], origin: Origin) -> Owners:
    """Raise if `saved` does not fit. Its tensors may be stand-ins.

    An entry may start as a view of a parameter (`best = model.state_dict()`), and have become a
    copy by the time of the save. Filling it in place would overwrite the model. So this also finds
    out which memory belongs to whom.
    """
    owners: Owners = {}
    _plan(live, saved, origin, owners)
    return owners


def restore(
    live: Mapping[str, Any], saved: Mapping[str, Any], origin: Origin, owners: Owners
) -> list[str]:
    """Returns the paths of state that an object was given, and did not keep."""
    planner = _plan(live, saved, origin, owners)
    planner.apply()
    return [path + lost for path, check in planner.checks.items() if (lost := check()) is not None]


def _plan(
    live: Mapping[str, Any], saved: Mapping[str, Any], origin: Origin, owners: Owners
) -> _Planner:
    planner = _Planner(owners, origin)
    for key, value in live.items():
        planner.plan(value, saved[key], key)
    return planner


def set_switches(module: torch.nn.Module, saved: Mapping[str, Any], path: str) -> None:
    evaluating, frozen = set(saved["eval"]), set(saved["frozen"])
    for name, part in module.named_modules():
        part.training = name not in evaluating
    changed = [
        (name, p) for name, p in module.named_parameters() if p.requires_grad == (name in frozen)
    ]
    for name, parameter in changed:
        parameter.requires_grad = name not in frozen
    if changed:
        log.info(
            "restored requires_grad of %d parameters, such as '%s/%s'",
            len(changed),
            path,
            changed[0][0],
        )


class _Planner:
    def __init__(self, owned: Owners, origin: Origin) -> None:
        self._owned, self._origin = owned, origin
        self.changes: list[tuple[str, Change]] = []
        self.checks: dict[str, Callable[[], str | None]] = {}
        self._filled: dict[tuple[object, ...], object] = dict(owned)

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
        if kind or isinstance(saved, ObjectState):
            was = saved.kind if isinstance(saved, ObjectState) else type(saved).__name__
            if kind is None:
                raise ReprieveError(
                    f"{path!r} was saved as {was}, and needs one there to be restored into"
                )
            if kind != was:
                raise ReprieveError(f"{path!r} was saved as {was}, and is {kind} here")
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
        if (isinstance(live, torch.Tensor) or is_array(live)) and hasattr(saved, "shape"):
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
        place = identity(local(live)) if _is_dense(live) else (id(live),)
        origin = self._origin(saved)
        taken = self._filled.setdefault(place, origin) != origin
        if fixed:
            self._owned[place] = origin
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
                module = unwrap(live)
                current = module.state_dict()
                for key, tensor in current.items():
                    if _is_dense(tensor) and key in state["state"]:
                        self._owned[identity(local(tensor))] = self._origin(state["state"][key])
                return _plan_module(module, current, state, path)
            case "optimizer":
                return _plan_optimizer(live, state, path)
            case "torch generator" | "NumPy RandomState":
                return functools.partial(live.set_state, state)
            case "Python generator":
                return functools.partial(live.setstate, state)
            case "NumPy generator":
                return functools.partial(setattr, live.bit_generator, "state", state)
        # An adapter's state settles only once its framework's loop is under way.
        if type(live).__module__.startswith("reprieve"):
            return functools.partial(live.load_state_dict, state)

        def load() -> None:
            self.checks[path] = roundtrip.load(live, state)

        return load


def _is_dense(value: object) -> bool:
    return is_plain(local(value))


def _misshapen(path: str, saved: Any, live: Any) -> ReprieveError:
    return ReprieveError(
        f"{path!r} was saved with shape {tuple(saved)}, and has {tuple(live)} here"
    )


def _plan_module(
    module: torch.nn.Module, live: Mapping[str, Any], state: Mapping[str, Any], path: str
) -> Change:
    saved = state["state"]
    for label, keys in (
        ("not in the checkpoint", [key for key in live if key not in saved]),
        ("in the checkpoint, but not in the module", [key for key in saved if key not in live]),
    ):
        if keys:
            more = f" (and {len(keys) - 1} more)" if len(keys) > 1 else ""
            raise ReprieveError(f"'{path}/{keys[0]}'{more} is {label}")
    pairs = {
        key: (saved[key], live[key])
        for key in live
        if _is_dense(live[key]) and _is_dense(saved[key])
    }
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for key, (old, new) in pairs.items():
        # Quantization observers start with empty buffers, and resize them as they load.
        if old.shape != new.shape and (key in parameters or new.numel() > 1):
            raise _misshapen(f"{path}/{key}", old.shape, new.shape)

    def load() -> None:
        if cast := next((key for key, (old, new) in pairs.items() if old.dtype != new.dtype), None):
            warn_inexact(
                "'%s/%s' was saved as %s and is %s here, so this resume is not exact",
                *(path, cast, *(tensor.dtype for tensor in pairs[cast])),
            )
        module.load_state_dict(saved)
        set_switches(module, state, path)

    return load


def _plan_optimizer(
    optimizer: torch.optim.Optimizer, state: Mapping[str, Any], path: str
) -> Change:
    # torch checks none of this, and would fail at the next step or not at all.
    if state["type"] != type(optimizer).__name__:
        raise ReprieveError(
            f"{path!r} was saved as {state['type']}, and is {type(optimizer).__name__} here"
        )
    saved, live = state["shapes"], parameter_shapes(optimizer)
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
        if state["dtypes"] == parameter_dtypes(optimizer):
            _keep_dtypes(optimizer, state["state"])
        private_api.mark_stepped(optimizer)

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
                if _is_dense(old) and _is_dense(new) and old.dtype != new.dtype:
                    live[key] = old.to(new.device)
