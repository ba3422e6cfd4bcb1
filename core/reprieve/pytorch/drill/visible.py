"""The objects that the script holds outside the guard's state, whether or not a loop uses them.

A drill compares the models, optimizers and the like among them. Under a framework there is no loop
of the script's to analyse, so there the numbers, tensors and generators are its only suspects.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim.lr_scheduler import LRScheduler

from reprieve.pytorch.script import values
from reprieve.pytorch.script.expressions import Path
from reprieve.pytorch.script.scope import Scope
from reprieve.pytorch.state import objects, unsaved

_MODULE_INTERNALS = ("training", "_modules", "_parameters", "_buffers")
_NUMBER_TYPES = (int, float, bool)
_ATTRIBUTE_DEPTH = 2
_MAX_ELEMENTS = 1 << 20
_MAX_SEARCHED_ITEMS = 100_000


class Visible:
    """`scopes` are the script's frames, outermost first, and `saved` is the live state."""

    def __init__(self, scopes: Sequence[Scope], saved: list[object]) -> None:
        self._saved_by_id = unsaved.held(saved)
        modules = [each for each in saved if isinstance(each, torch.nn.Module)]
        parameters = (parameter for module in modules for parameter in module.parameters())
        self._trained_shapes = {each.shape for each in parameters if each.requires_grad}
        self.found = {str(path): (scope, path) for scope, path in self._unsaved(scopes)}

    def _unsaved(self, scopes: Sequence[Scope]) -> Iterator[tuple[Scope, Path]]:
        """An object that has several names is yielded under the first. Numbers may be shared."""
        visited = set(self._saved_by_id)
        roots = {path.root: (scope, path) for scope in scopes for path in scope.variables()}
        for scope, root in roots.values():
            for path, value in _with_attributes(scope, root, scope.value(root), _ATTRIBUTE_DEPTH):
                if type(value) in _NUMBER_TYPES:
                    yield scope, path
                elif id(value) not in visited and not _wraps_saved(value, self._saved_by_id):
                    visited.add(id(value))
                    yield scope, path

    def role(self, value: Any) -> str | None:
        """Return what messages are to call a value, if it is one that a checkpoint should hold."""
        kind = objects.kind_of(value)
        if kind == "module":
            return "model or EMA copy"
        if isinstance(value, GradScaler):
            return "scaler"
        if isinstance(value, LRScheduler) or (kind and hasattr(value, "get_last_lr")):
            return "scheduler"
        if kind == "optimizer":
            return "optimizer"
        if kind == "object":
            # An iterable may be a loader, and asking a loader for its state may start its workers.
            return None if hasattr(value, "__iter__") else "object"
        if kind:
            return "generator"
        if isinstance(value, (dict, list, tuple)) and self._trained_shapes:
            items = value.values() if isinstance(value, dict) else value
            first_items = itertools.islice(items, _MAX_SEARCHED_ITEMS)
            shapes = {item.shape for item in first_items if isinstance(item, torch.Tensor)}
            if self._trained_shapes <= shapes:
                return "EMA copy"
        return None


def is_small_value(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() <= _MAX_ELEMENTS
    return type(value) in _NUMBER_TYPES or values.is_random_generator(value)


def _with_attributes(
    scope: Scope, path: Path, value: object, depth: int
) -> Iterator[tuple[Path, object]]:
    """Yield a value, and then the attributes of any instances of the script's classes in it."""
    yield path, value
    if depth == 0 or values.is_code(value):
        return
    owners = value.named_modules() if isinstance(value, torch.nn.Module) else [("", value)]
    for route, owner in owners:
        if not scope.is_script_class(type(owner)):
            continue
        names = filter(None, route.split("."))
        base = Path(path.root, path.home, (*path.keys, *(("attribute", name) for name in names)))
        for key, attribute in list(values.attributes(owner).items()):
            if key not in _MODULE_INTERNALS:
                yield from _with_attributes(scope, base / ("attribute", key), attribute, depth - 1)


def _wraps_saved(value: object, saved_by_id: Mapping[int, object]) -> bool:
    """Whether this is a wrapper, such as DDP's or Accelerate's, around an object that is saved."""
    if isinstance(value, torch.nn.Module):
        return id(objects.unwrap(value)) in saved_by_id
    if not type(value).__module__.startswith("accelerate"):
        return False
    attribute = "optimizer" if isinstance(value, torch.optim.Optimizer) else "scheduler"
    return id(values.attributes(value).get(attribute)) in saved_by_id
