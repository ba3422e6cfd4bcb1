"""Building blocks for the state of a framework that has a checkpoint format of its own."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from reprieve.checkpoint.tree import ObjectState
from reprieve.errors import ReprieveError
from reprieve.pytorch import private_api
from reprieve.pytorch.state import dtensor, objects, restoring
from reprieve.pytorch.state.encode import ON_CPU, Encoder


class FrameworkState(objects.StateWithLiveTensors):
    """The base of a state whose `state_dict` has the weights and optimizer states buried inside.

    A subclass has `state_dict` and `load_state_dict`, like any other state. Its `load_state_dict`
    may keep what it is given, and hand it to the framework later. The methods below let a resume
    read tensors straight to their place, with the live tensors' device and sharding.
    """

    @property
    @abc.abstractmethod
    def module(self) -> torch.nn.Module:
        """The module that is trained."""

    @abc.abstractmethod
    def arrange(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Return `weights` and the live optimizers, nested under the keys of `state_dict`."""

    @abc.abstractmethod
    def has_load_hooks(self) -> bool:
        """Return whether the framework shows the checkpoint to the user's code before loading it.

        Such code may still need the module's present weights, so they are not overwritten early.
        """

    def live_state(self) -> dict[str, Any]:
        # Buffers are left out, so that their saved values are read into memory of their own. Those
        # values are needed again after DDP has overwritten each rank's buffers with rank 0's.
        module = self.module
        buffers = {name for name, each in module.named_buffers() if not dtensor.is_dtensor(each)}
        weights = {name: each for name, each in module.state_dict().items() if name not in buffers}
        return self.arrange(weights)

    def can_load_in_place(self) -> bool:
        return not self.has_load_hooks() and private_api.can_load_in_place(self.module)


def load_on_cpu(state: Any) -> ObjectState:
    """Mark a part of a `state_dict` whose tensors a resume is not to move to the GPU.

    This saves GPU memory where the framework copies what it is given. `load_state_dict` gets the
    same kind of wrapper back, and finds the part in its attribute `state`.
    """
    return ObjectState(ON_CPU, state)


def is_saveable(value: object) -> bool:
    """Return whether a checkpoint can hold `value`, which it cannot if that needs pickle."""
    try:
        Encoder().encode(value, ())
    except ReprieveError:
        return False
    return True


def local_optimizer_state(
    optimizer: Any, unsharded: Callable[[Any], Mapping[str, Any]] | None = None
) -> Mapping[str, Any]:
    """Return this rank's part of an optimizer's state, without gathering the other ranks' parts.

    `unsharded` is the framework's own way to get the state. If given, it is used for any optimizer
    but a ZeroRedundancyOptimizer.
    """
    if unsharded is not None and dtensor.zero_optimizer_of(optimizer) is None:
        return unsharded(optimizer)
    return dtensor.optimizer_state(optimizer)


def capture_gradients(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the gradients that have accumulated, for a checkpoint between two optimizer steps."""
    parameters = objects.unwrap(module).named_parameters()
    return {name: parameter.grad for name, parameter in parameters if parameter.grad is not None}


def restore_gradients(module: torch.nn.Module, gradients: Mapping[str, torch.Tensor]) -> None:
    """Put back what `capture_gradients` returned."""
    for name, gradient in gradients.items():
        parameter = objects.unwrap(module).get_parameter(name)
        parameter.grad = gradient.to(parameter.device)


def capture_modes(module: torch.nn.Module) -> dict[str, list[str]]:
    """Return which submodules are in eval mode, and which parameters are frozen."""
    return objects.switches(module)


def restore_modes(
    module: torch.nn.Module, optimizers: Iterable[torch.optim.Optimizer], modes: Mapping[str, Any]
) -> None:
    """Put back what `capture_modes` returned, and mark the optimizers as having stepped.

    Without that mark, a scheduler warns after a resume that it was stepped before its optimizer.
    """
    restoring.set_switches(module, modes, "model")
    for optimizer in optimizers:
        private_api.mark_stepped(optimizer)
