"""Finds optimizers, schedulers and gradient scalers that are in use, but are not being saved."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from reprieve.event import Finding
from reprieve.pytorch import private_api
from reprieve.pytorch.state import objects
from reprieve.util.instances import find_instances

# These limit the search through the attributes of saved objects.
_SEARCH_DEPTH = 4
_LARGEST_CONTAINER = 256


def held(saved: Iterable[object], depth: int = _SEARCH_DEPTH) -> dict[int, object]:
    """Return `saved` and the objects that their `state_dict` is likely to include, by their ids."""
    by_id: dict[int, object] = {}
    for value in saved:
        by_id[id(value)] = value
        if isinstance(value, torch.nn.Module):
            by_id |= {id(submodule): submodule for submodule in value.modules()}
        elif depth > 0:
            by_id |= held(_children(value), depth - 1)
    return by_id


def _children(value: object) -> Iterable[object]:
    if isinstance(value, (dict, list, tuple)):
        if len(value) > _LARGEST_CONTAINER:
            return ()
        return value.values() if isinstance(value, dict) else value
    if isinstance(value, LRScheduler):
        # A scheduler refers to its optimizer, but does not save it.
        return (item for item in vars(value).values() if not isinstance(item, Optimizer))
    if objects.is_stateful(value) and not type(value).__module__.startswith("reprieve"):
        attributes: dict[str, object] = getattr(value, "__dict__", {})
        return attributes.values()
    return ()


def _parameter_ids(optimizer: Any) -> set[int]:
    groups = getattr(optimizer, "param_groups", ())
    return {id(parameter) for group in groups for parameter in group["params"]}


def _missing_optimizers(
    candidates: list[Optimizer], saved_optimizers: list[Optimizer], saved: list[object]
) -> list[Optimizer]:
    """Return the candidates that train a saved parameter which no saved optimizer trains.

    An optimizer that has only the parameters of a saved one wraps that one, or is left over from an
    earlier phase of the training.
    """
    saved_ids = {id(value) for value in saved}  # A parameter may be an entry of the state itself.
    for value in saved:
        if isinstance(value, torch.nn.Module):
            saved_ids.update(id(parameter) for parameter in value.parameters())
    uncovered_ids = saved_ids.difference(*map(_parameter_ids, saved_optimizers))
    missing = [optimizer for optimizer in candidates if _parameter_ids(optimizer) & uncovered_ids]
    # Of several optimizers for the same parameters, one that has stepped sorts last, and is kept.
    missing.sort(key=lambda optimizer: bool(optimizer.state))
    return list({frozenset(_parameter_ids(optimizer)): optimizer for optimizer in missing}.values())


def _missing_schedulers(
    candidates: list[LRScheduler], optimizers: list[Optimizer]
) -> list[LRScheduler]:
    """Return the candidates that drive one of `optimizers`, and are not part of another of them."""

    def is_in_use(scheduler: LRScheduler) -> bool:
        # The groups are compared, since a wrapper shares them with the optimizer inside it.
        groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
        return any(groups is optimizer.param_groups for optimizer in optimizers)

    in_use = [scheduler for scheduler in candidates if is_in_use(scheduler)]
    nested_ids: set[int] = set()
    for scheduler in in_use:
        nested_ids |= held([scheduler]).keys() - {id(scheduler)}
    return [scheduler for scheduler in in_use if id(scheduler) not in nested_ids]


def _scan(saved: list[object]) -> list[tuple[str, object]]:
    """Return each object that is in use but is not saved, after its role."""
    saved_by_id = held(saved)
    instances = find_instances(Optimizer, LRScheduler, GradScaler)
    others = [instance for instance in instances if id(instance) not in saved_by_id]

    def others_of(kind: type) -> list[Any]:
        return [instance for instance in others if isinstance(instance, kind)]

    saved_optimizers = [value for value in saved_by_id.values() if isinstance(value, Optimizer)]
    optimizers = _missing_optimizers(others_of(Optimizer), saved_optimizers, saved)
    by_role: dict[str, list[Any]] = {
        "optimizer": optimizers,
        "scheduler": _missing_schedulers(others_of(LRScheduler), saved_optimizers + optimizers),
        "scaler": [scaler for scaler in others_of(GradScaler) if private_api.has_scaled(scaler)],
    }
    return [(role, each) for role, missing in by_role.items() for each in missing]


def find(saved: list[object]) -> list[tuple[str, object]]:
    """Return each such object, after its role. `saved` are the live objects of the state.

    This must be called after a step, since only then does it show which objects are in use.
    """
    if not _scan(saved):
        return []
    # The objects may be garbage from an earlier run in this process.
    gc.collect()
    return _scan(saved)


def finding(role: str, missing: object) -> Finding:
    name = type(missing).__name__
    return Finding(
        "missing",
        f"the {role} {name} is in use but is not in state, so a resume would reset it",
        "add it to the guard's state",
    )
