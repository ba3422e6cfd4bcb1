"""Saves the gradients of a loop that calls `run.step()` while it is still accumulating them."""

from __future__ import annotations

import heapq
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from reprieve.pytorch import private_api
from reprieve.pytorch.state import dtensor, wrappers
from reprieve.pytorch.state.script_state import ScriptState
from reprieve.runtime.counter import StepCounter

_SAMPLED = 8


class PendingGradients:
    """Its state is stored: each pending gradient, under the path of its parameter.

    Most loops leave gradients behind that an optimizer has already used. Those are not saved.
    """

    def __init__(self, script: ScriptState, counter: StepCounter) -> None:
        self._script, self._counter = script, counter
        # For each optimizer's id, the first gradient at its last step, and that one's version.
        self._used: dict[int, tuple[Callable[[], object], int]] = {}
        self._saved: Mapping[str, torch.Tensor] = {}
        self.close: Callable[[], None] = register_optimizer_step_post_hook(self._after_step).remove

    def _after_step(self, optimizer: Any, *_: object) -> None:
        if (
            not torch.compiler.is_compiling()
            and (first := next(_trained(optimizer), None)) is not None
        ):
            self._used[id(optimizer)] = weakref.ref(first.grad), private_api.version_of(first.grad)

    def _is_pending(self, optimizer: Any) -> bool:
        gradients = [parameter.grad for parameter in _trained(optimizer)]
        if not gradients:
            return False
        reference, version = self._used.get(id(optimizer), (lambda: None, 0))
        if reference() is not gradients[0]:
            return True
        if private_api.version_of(gradients[0]) == version:
            return False
        # `zero_grad(set_to_none=False)` writes too. The smallest gradients are enough to show that.
        smallest = heapq.nsmallest(_SAMPLED, gradients, key=torch.numel)
        return any(gradient.is_sparse or dtensor.local(gradient).any() for gradient in smallest)

    def state_dict(self) -> Mapping[str, torch.Tensor]:
        if self._saved or not self._counter.steps:
            return self._saved
        parts = map(wrappers.unwrap_optimizer, self._script.parts().values())
        optimizers = [each for each in parts if isinstance(each, torch.optim.Optimizer)]
        # An optimizer inside a wrapper shares its parameters, and may be the only one that steps.
        waiting = [each for each in optimizers if self._is_pending(each)]
        if not waiting:
            return {}
        used = {
            id(each) for other in optimizers if other not in waiting for each in _trained(other)
        }
        pending = {id(each) for optimizer in waiting for each in _trained(optimizer)} - used
        paths = {
            id(tensor): (path, tensor) for path, tensor in self._script.tensors_by_path().items()
        }
        return {path: tensor.grad for key, (path, tensor) in paths.items() if key in pending}  # type: ignore[misc]

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        self._saved = state

    def restore(self) -> None:
        """Give the parameters their gradients. Code before the batch loop may clear them again."""
        tensors = self._script.tensors_by_path() if self._saved else {}
        for path in self._saved.keys() & tensors.keys():
            parameter, gradient = tensors[path], self._saved[path]
            if gradient.shape == parameter.shape:
                parameter.grad = gradient.to(parameter.device, parameter.dtype, copy=True)

    def release(self) -> None:
        self._saved = {}


def _trained(optimizer: Any) -> Iterator[Any]:
    """Yield the parameters that have a gradient."""
    for group in optimizer.param_groups:
        yield from (parameter for parameter in group["params"] if parameter.grad is not None)
