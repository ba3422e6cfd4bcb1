"""Puts saved state back into the live objects that it came from.

There are two phases. Planning checks everything and changes nothing, so that state which does not
fit leaves the job as it was. The planned changes are then applied in order.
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
from reprieve.pytorch.state.encode import Identity, identity, is_plain
from reprieve.pytorch.state.objects import (
    is_array,
    kind_of,
    parameter_dtypes,
    parameter_shapes,
    unwrap,
)
from reprieve.util.log import log

Change = Callable[[], object]
# Returns a key that is equal for two saved tensors that were tied when they were saved.
OriginOf = Callable[[Any], object]
# For each live tensor that cannot be replaced, the origin of the saved tensor that must fill it.
Reservations = dict[Identity, object]


def check(live: Mapping[str, Any], saved: Mapping[str, Any], origin_of: OriginOf) -> Reservations:
    """Raise if `saved` does not fit `live`. The saved tensors may be placeholders.

    The result is for `restore`. An entry may start as a view of a parameter, as in
    `best = model.state_dict()`, and have become a copy by the time of the save. Filling that entry
    in place would overwrite the model, so the parameter's memory is reserved for the parameter.
    """
    reserved: Reservations = {}
    _plan(live, saved, origin_of, reserved)
    return reserved


def restore(
    live: Mapping[str, Any], saved: Mapping[str, Any], origin_of: OriginOf, reserved: Reservations
) -> list[str]:
    """Restore `saved`, and return the paths of values that an object was given but did not keep."""
    planner = _plan(live, saved, origin_of, reserved)
    planner.apply()
    return planner.lost_paths()


def _plan(
    live: Mapping[str, Any], saved: Mapping[str, Any], origin_of: OriginOf, reserved: Reservations
) -> _RestorePlanner:
    planner = _RestorePlanner(reserved, origin_of)
    for key, value in live.items():
        planner.plan(value, saved[key], key, replaceable=False)
    return planner


def set_switches(module: torch.nn.Module, saved: Mapping[str, Any], path: str) -> None:
    """Restore which submodules are in eval mode, and which parameters are frozen."""
    evaluating, frozen = set(saved["eval"]), set(saved["frozen"])
    for name, submodule in module.named_modules():
        submodule.training = name not in evaluating
    changed = []
    for name, parameter in module.named_parameters():
        requires_grad = name not in frozen
        if parameter.requires_grad != requires_grad:
            parameter.requires_grad = requires_grad
            changed.append(name)
    if changed:
        log.info(
            "restored requires_grad of %d parameters, such as '%s/%s'",
            len(changed),
            path,
            changed[0],
        )


class _RestorePlanner:
    """Walks the live and the saved state side by side, and adds what it learns to `reserved`."""

    def __init__(self, reserved: Reservations, origin_of: OriginOf) -> None:
        self._reserved, self._origin_of = reserved, origin_of
        self._changes: list[tuple[str, Change]] = []
        self._roundtrip_checks: dict[str, roundtrip.Check] = {}
        # The origin of the saved tensor that fills each live tensor, whether reserved or not.
        self._assigned: Reservations = dict(reserved)

    def apply(self) -> None:
        for path, change in self._changes:
            try:
                change()
            except Exception as error:
                raise ReprieveError(f"{path!r} refused its state: {error}") from error

    def lost_paths(self) -> list[str]:
        """Return the path of one lost value for each user's object that has lost any."""
        paths = []
        for object_path, find_lost in self._roundtrip_checks.items():
            if (inner_path := find_lost()) is not None:
                paths.append(object_path + inner_path)
        return paths

    def plan(self, live: Any, saved: Any, path: str, *, replaceable: bool) -> Any:
        """Plan to restore `saved`, and return the value that belongs where `live` is.

        That is `live` itself if it can be restored in place. Otherwise it is a replacement, which
        only an item of a dict, a list or a tuple can have.
        """
        if kind_of(live) or isinstance(saved, ObjectState):
            _check_kind(live, saved, path)
            self._changes.append((path, self._plan_object(saved.kind, live, saved.state, path)))
            return live
        if isinstance(live, dict) and isinstance(saved, dict):
            return self._plan_dict(live, saved, path)
        if isinstance(live, (list, tuple)) and type(live) is type(saved):
            items = self._plan_items(live, saved, path)
            if isinstance(live, tuple):
                return tuple(items)
            self._changes.append((path, functools.partial(live.__setitem__, slice(None), items)))
            return live
        if (isinstance(live, torch.Tensor) or is_array(live)) and hasattr(saved, "shape"):
            return self._plan_array(live, saved, path, replaceable=replaceable)
        if not replaceable:
            raise ReprieveError(
                f"{path!r} was saved as a {type(saved).__name__}, and is a "
                f"{type(live).__name__} here"
            )
        # The replacement is walked only to refuse any object's state in it, which has no live
        # object to go into.
        if isinstance(saved, dict):
            self._plan_dict({}, saved, path)
        elif isinstance(saved, (list, tuple)):
            self._plan_items([], saved, path)
        return saved

    def _plan_items(self, live: Any, saved: Any, path: str) -> list[Any]:
        if any(kind_of(item) for item in live[len(saved) :]):
            raise ReprieveError(f"{path!r} was saved with {len(saved)} items, and has {len(live)}")
        items = []
        for index, saved_item in enumerate(saved):
            live_item = live[index] if index < len(live) else None
            items.append(self.plan(live_item, saved_item, f"{path}/{index}", replaceable=True))
        return items

    def _plan_dict(self, live: dict[Any, Any], saved: dict[Any, Any], path: str) -> Any:
        for key, item in live.items():
            if key not in saved and kind_of(item):
                raise ReprieveError(f"'{path}/{key}' is not in the checkpoint")
        items = {
            key: self.plan(live.get(key), item, f"{path}/{key}", replaceable=True)
            for key, item in saved.items()
        }

        def fill() -> None:
            live.clear()
            for key, item in items.items():
                live[key] = item

        self._changes.append((path, fill))
        return live

    def _plan_array(self, live: Any, saved: Any, path: str, *, replaceable: bool) -> Any:
        """Plan for a tensor or a NumPy array."""
        is_tensor = isinstance(live, torch.Tensor)
        # An optimizer may refer to a parameter, so a parameter is never replaced.
        replaceable = replaceable and not isinstance(live, torch.nn.Parameter)
        if is_tensor != isinstance(saved, torch.Tensor) or live.shape != saved.shape:
            if not replaceable:
                raise _shape_error(path, saved.shape, live.shape)
            return saved
        # Two entries may start as one tensor, and have become two by the time of the save.
        memory = identity(local(live)) if _is_dense(live) else (id(live),)
        origin = self._origin_of(saved)
        is_assigned_to_another = self._assigned.setdefault(memory, origin) != origin
        if not replaceable:
            self._reserved[memory] = origin
        elif is_assigned_to_another or live.dtype != saved.dtype:
            return saved

        def fill() -> None:
            if is_tensor:
                with torch.no_grad():
                    live.copy_(saved)
            else:
                live[...] = saved

        self._changes.append((path, fill))
        return live

    def _plan_object(self, kind: str, live: Any, state: Any, path: str) -> Change:
        match kind:
            case "module":
                module = unwrap(live)
                live_tensors, saved_tensors = module.state_dict(), state["state"]
                for key, tensor in live_tensors.items():
                    if _is_dense(tensor) and key in saved_tensors:
                        origin = self._origin_of(saved_tensors[key])
                        self._reserved[identity(local(tensor))] = origin
                return _plan_module(module, live_tensors, state, path)
            case "optimizer":
                return _plan_optimizer(live, state, path)
            case "torch generator" | "NumPy RandomState":
                return functools.partial(live.set_state, state)
            case "Python generator":
                return functools.partial(live.setstate, state)
            case "NumPy generator":
                return functools.partial(setattr, live.bit_generator, "state", state)
        # An adapter's state is complete only once its framework's loop is under way, so a round
        # trip could not check it now.
        if type(live).__module__.startswith("reprieve"):
            return functools.partial(live.load_state_dict, state)

        def load() -> None:
            self._roundtrip_checks[path] = roundtrip.load(live, state)

        return load


def _check_kind(live: Any, saved: Any, path: str) -> None:
    """Check that `saved` is the state of the same kind of object as `live`."""
    live_kind = kind_of(live)
    saved_kind = saved.kind if isinstance(saved, ObjectState) else type(saved).__name__
    if live_kind is None:
        raise ReprieveError(
            f"{path!r} was saved as {saved_kind}, and there is no {saved_kind} here to restore "
            "it into"
        )
    if live_kind != saved_kind:
        raise ReprieveError(f"{path!r} was saved as {saved_kind}, and is {live_kind} here")


def _is_dense(value: object) -> bool:
    """Whether `value` is a plain tensor, or a DTensor of plain shards."""
    return is_plain(local(value))


def _shape_error(path: str, saved_shape: Any, live_shape: Any) -> ReprieveError:
    return ReprieveError(
        f"{path!r} was saved with shape {tuple(saved_shape)}, and has {tuple(live_shape)} here"
    )


def _refuse_keys(keys: list[str], path: str, problem: str) -> None:
    if keys:
        more = f" (and {len(keys) - 1} more)" if len(keys) > 1 else ""
        raise ReprieveError(f"'{path}/{keys[0]}'{more} is {problem}")


def _plan_module(
    module: torch.nn.Module, live: Mapping[str, Any], state: Mapping[str, Any], path: str
) -> Change:
    """`live` is the module's `state_dict`."""
    saved = state["state"]
    _refuse_keys([key for key in live if key not in saved], path, "not in the checkpoint")
    unexpected = [key for key in saved if key not in live]
    _refuse_keys(unexpected, path, "in the checkpoint, but not in the module")
    dense_keys = [key for key in live if _is_dense(live[key]) and _is_dense(saved[key])]
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for key in dense_keys:
        # Quantization observers start with buffers of one element or none, and resize them as they
        # load.
        may_resize = key not in parameters and live[key].numel() <= 1
        if saved[key].shape != live[key].shape and not may_resize:
            raise _shape_error(f"{path}/{key}", saved[key].shape, live[key].shape)
    cast_key = next((key for key in dense_keys if saved[key].dtype != live[key].dtype), None)

    def load() -> None:
        if cast_key:
            warn_inexact(
                "'%s/%s' was saved as %s and is %s here, so this resume is not exact",
                path,
                cast_key,
                saved[cast_key].dtype,
                live[cast_key].dtype,
            )
        module.load_state_dict(saved)
        set_switches(module, state, path)

    return load


def _plan_optimizer(
    optimizer: torch.optim.Optimizer, state: Mapping[str, Any], path: str
) -> Change:
    # torch checks neither the class nor the shapes, and would fail at the next step or not at all.
    if state["type"] != type(optimizer).__name__:
        raise ReprieveError(
            f"{path!r} was saved as {state['type']}, and is {type(optimizer).__name__} here"
        )
    saved_groups, live_groups = state["shapes"], parameter_shapes(optimizer)
    saved_sizes, live_sizes = list(map(len, saved_groups)), list(map(len, live_groups))
    if saved_sizes != live_sizes:
        raise ReprieveError(
            f"{path!r} was saved with parameter groups of sizes {saved_sizes}, and has "
            f"{live_sizes} here"
        )
    for group, (saved_shapes, live_shapes) in enumerate(
        zip(saved_groups, live_groups, strict=True)
    ):
        for index, (saved, live) in enumerate(zip(saved_shapes, live_shapes, strict=True)):
            # A lazy parameter has no shape yet.
            if saved is not None and live is not None and saved != live:
                raise _shape_error(f"{path}/param_groups/{group}/params/{index}", saved, live)

    def load() -> None:
        optimizer.load_state_dict(state["state"])
        # If the weights themselves have another dtype in this job, torch's cast is what keeps the
        # state usable.
        if state["dtypes"] == parameter_dtypes(optimizer):
            _undo_casts(optimizer, state["state"])
        private_api.mark_stepped(optimizer)

    return load


def _undo_casts(optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> None:
    """Give the loaded state its saved dtypes back.

    torch casts the state to its parameter's dtype, which ruins the fp32 moments of bf16 weights.
    """
    if type(optimizer).load_state_dict is not torch.optim.Optimizer.load_state_dict:
        return
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, index in zip(group["params"], saved_group["params"], strict=True):
            entry = optimizer.state.get(parameter, {})
            for key, saved_value in saved["state"].get(index, {}).items():
                loaded: Any = entry.get(key)
                are_dense = _is_dense(saved_value) and _is_dense(loaded)
                if are_dense and saved_value.dtype != loaded.dtype:
                    entry[key] = saved_value.to(loaded.device)
