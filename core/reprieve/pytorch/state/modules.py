"""The state of a module: its `state_dict`, which submodules evaluate, and what is frozen."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from reprieve.errors import ReprieveError
from reprieve.pytorch import private_api
from reprieve.pytorch.attributes import rules
from reprieve.pytorch.inexact import warn_inexact
from reprieve.pytorch.state import wrappers
from reprieve.pytorch.state.encode import is_dense
from reprieve.pytorch.state.handler import Change, Counterpart, Planning, StateHandler, shape_error
from reprieve.util.log import log


class ModuleHandler(StateHandler):
    kind = "module"

    def capture(self, live: Any) -> Any:
        module = wrappers.unwrap(live)
        return {"state": module.state_dict(), **switches(module)}

    def counterpart(self, live: Any, state: Any, *, has_shards: bool) -> Counterpart:
        module = wrappers.unwrap(live)
        tensors = module.state_dict()
        saved = wrappers.renamed(state["state"], state.get("parallel", ()), module, tensors)
        return Counterpart(tensors, saved, private_api.can_load_in_place(module))

    def plan(self, live: Any, state: Any, path: str, planning: Planning) -> Change:
        module = wrappers.unwrap(live)
        tensors = module.state_dict()
        saved = wrappers.renamed(state["state"], state.get("parallel", ()), module, tensors)
        _refuse_keys([key for key in tensors if key not in saved], path, "not in the checkpoint")
        unexpected = [key for key in saved if key not in tensors]
        _refuse_keys(unexpected, path, "in the checkpoint, but not in the module")
        dense_keys = [key for key in tensors if is_dense(tensors[key]) and is_dense(saved[key])]
        parameters = dict(module.named_parameters(remove_duplicate=False))
        for key in dense_keys:
            # Quantization observers start with buffers of one element or none, and resize them as
            # they load.
            may_resize = key not in parameters and tensors[key].numel() <= 1
            if saved[key].shape != tensors[key].shape and not may_resize:
                raise shape_error(f"{path}/{key}", saved[key].shape, tensors[key].shape)
        for key in dense_keys:
            planning.reserve(tensors[key], saved[key])
        cast = next((key for key in dense_keys if saved[key].dtype != tensors[key].dtype), None)

        def load() -> None:
            if cast:
                warn_of_cast(f"{path}/{cast}", saved[cast].dtype, tensors[cast].dtype)
            module.load_state_dict(saved)
            set_switches(module, state, path)

        return load


def warn_of_cast(path: str, saved_dtype: object, live_dtype: object) -> None:
    warn_inexact(
        "%r was saved as %s and is %s here, so this resume is not exact",
        path,
        saved_dtype,
        live_dtype,
    )


def _refuse_keys(keys: list[str], path: str, problem: str) -> None:
    if keys:
        more = f" (and {len(keys) - 1} more)" if len(keys) > 1 else ""
        raise ReprieveError(f"'{path}/{keys[0]}'{more} is {problem}")


def switches(module: torch.nn.Module) -> dict[str, list[str]]:
    """Return the names of the submodules in eval mode, and of the frozen parameters.

    A training loop may change either, and `state_dict` has neither. The key "parallel" says which
    parts of these names, and of those in the `state_dict`, come from wrappers.
    """
    named = list(module.named_modules())
    frozen = [
        f"{prefix}.{name}".lstrip(".")
        for prefix, submodule in named
        for name, parameter in private_api.own_parameters(submodule).items()
        if parameter is not None and not parameter.requires_grad
    ]
    return {
        "eval": [name for name, submodule in named if not submodule.training],
        "frozen": frozen,
        "parallel": wrappers.parallel_prefixes(named),
    }


def set_switches(module: torch.nn.Module, saved: Mapping[str, Any], path: str) -> None:
    """Restore which submodules are in eval mode, and which parameters are frozen."""
    named = list(module.named_modules())
    parallel = wrappers.parallel_prefixes(named)
    # An earlier release saved these names from Fabric's wrapper, which may have DDP inside it.
    saved_parallel = saved.get("parallel", [*parallel, *wrappers.fabric_prefixes(module)])
    evaluating = {wrappers.bare_name(name, saved_parallel) for name in saved["eval"]}
    frozen = {wrappers.bare_name(name, saved_parallel) for name in saved["frozen"]}
    for name, submodule in named:
        submodule.training = wrappers.bare_name(name, parallel) not in evaluating
    changed = []
    for name, parameter in module.named_parameters():
        requires_grad = wrappers.bare_name(name, parallel) not in frozen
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


def parameters_of(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the parameters under the names that they would have without any wrapper."""
    for prefix, submodule in wrappers.submodules(module):
        for name, parameter in private_api.own_parameters(submodule).items():
            if parameter is not None:
                yield prefix + name, parameter


def layout_of(module: torch.nn.Module) -> dict[str, tuple[int, object]]:
    """Return the id and the shape of each parameter, and zeros for each persistent buffer.

    Training replaces and resizes buffers in the ordinary course of things, so only their names say
    anything about the module's structure.
    """
    layout: dict[str, tuple[int, object]] = {}
    for prefix, submodule in wrappers.submodules(module):
        for name, tensor in private_api.saved_tensors(submodule).items():
            if isinstance(tensor, torch.nn.Parameter):
                layout[prefix + name] = id(tensor), None if is_lazy(tensor) else tensor.shape
            elif tensor is not None:
                layout[prefix + name] = 0, None
    return layout


class LayoutWatch:
    """Tells quickly that `layout_of` a module has not changed, which every save has to know."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._submodules = [each for _, each in wrappers.submodules(module)]
        self._summary = self._summarize()
        self.layout = layout_of(module)
        self._hooks: set[int] = set()
        self.new_hook()

    def _summarize(self) -> list[object]:
        summary: list[object] = []
        for each in self._submodules:
            summary += map(id, private_api.child_modules(each).values())
            summary += private_api.own_buffers(each).keys()
            for name, tensor in private_api.own_parameters(each).items():
                has_shape = tensor is not None and not is_lazy(tensor)
                summary += (name, id(tensor), tensor.shape if has_shape else None)  # type: ignore[union-attr]
        return summary

    def new_hook(self) -> str | None:
        """Return the name of a hook of the user's that has come since the last call, if any."""
        hooks = [hook for each in self._submodules for hook in private_api.hooks_of(each)]
        known, self._hooks = self._hooks, set(map(id, hooks))
        for hook in (hook for hook in hooks if id(hook) not in known):
            function = getattr(hook, "func", hook)
            if rules.is_users_module(str(getattr(function, "__module__", "torch"))):
                return str(getattr(function, "__name__", type(function).__name__))
        return None

    def may_have_changed(self) -> bool:
        return self._summarize() != self._summary
