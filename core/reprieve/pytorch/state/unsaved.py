"""Optimizers, schedulers and scalers that are at work, and that no checkpoint would hold."""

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

_DEPTH, _WIDTH = 4, 256


def held(saved: Iterable[object], depth: int = _DEPTH) -> dict[int, object]:
    """`saved`, and what their `state_dict` is likely to take along, by identity."""
    found: dict[int, object] = {}
    for value in saved:
        found[id(value)] = value
        inner: Iterable[object] = ()
        if isinstance(value, torch.nn.Module):
            inner = value.modules()
            found |= {id(part): part for part in inner}
            continue
        if isinstance(value, (dict, list, tuple)):
            inner = value.values() if isinstance(value, dict) else value
            inner = inner if len(value) <= _WIDTH else ()
        elif isinstance(value, LRScheduler):  # it knows its optimizer, and does not save it
            inner = (item for item in vars(value).values() if not isinstance(item, Optimizer))
        elif objects.is_stateful(value) and not type(value).__module__.startswith("reprieve"):
            inner = getattr(value, "__dict__", {}).values()
        found |= held(inner, depth - 1) if depth else {}
    return found


def _parameters(optimizer: Any) -> set[int]:
    return {id(p) for group in getattr(optimizer, "param_groups", ()) for p in group["params"]}


def _scan(saved: list[object]) -> list[tuple[str, str]]:
    kept = held(saved)
    kinds = {kind for root in (Optimizer, LRScheduler, GradScaler) for kind in objects.family(root)}
    # Not isinstance, which would wake every lazy module and proxy in the process.
    live = [each for each in gc.get_objects() if type(each) in kinds and id(each) not in kept]
    optimizers = [each for each in kept.values() if isinstance(each, Optimizer)]
    modules = [each for each in saved if isinstance(each, torch.nn.Module)]
    covered = set().union(*map(_parameters, optimizers))
    ours = {id(p) for module in modules for p in module.parameters()} | set(map(id, saved))
    # One over the same parameters as a saved one wraps it, or is left from an earlier phase.
    lost = [o for o in live if isinstance(o, Optimizer) and (_parameters(o) - covered) & ours]
    lost.sort(key=lambda each: bool(each.state))  # of two for one model, the one that has stepped
    lost = list({frozenset(_parameters(each)): each for each in lost}.values())
    groups = [each.param_groups for each in (*optimizers, *lost)]
    schedulers = [
        each
        for each in live
        if isinstance(each, LRScheduler)
        and any(getattr(getattr(each, "optimizer", 0), "param_groups", 0) is g for g in groups)
    ]
    parts = {key for each in schedulers for key in held([each]) if key != id(each)}
    scalers = [
        each for each in live if isinstance(each, GradScaler) and private_api.has_scaled(each)
    ]
    found: dict[str, Iterable[object]] = {
        "optimizer": lost,
        "scheduler": (each for each in schedulers if id(each) not in parts),
        "scaler": scalers,
    }
    return [(role, type(each).__name__) for role, members in found.items() for each in members]


def check(saved: list[object]) -> list[Finding]:
    """Call it after a step. `saved` are the live objects of the state."""
    if not _scan(saved):
        return []
    gc.collect()  # what an earlier run in this process has left may only be waiting for this
    return [
        Finding(
            "missing",
            f"the {role} {name} is in use but is not in state, so a resume would reset it",
            "add it to the guard's state",
        )
        for role, name in dict.fromkeys(_scan(saved))
    ]
