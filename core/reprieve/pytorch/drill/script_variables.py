"""What a drill sees of the script itself: its variables, and the loops that it is in."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import os
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

import reprieve
from reprieve.pytorch.drill import digests
from reprieve.pytorch.state import objects, unsaved

_LIBRARIES = {
    *("torch", "numpy", "lightning", "pytorch_lightning", "lightning_fabric", "accelerate"),
    *("transformers", "torchmetrics", "datasets", "peft", "hydra", "click", "typer", "fire"),
    *sys.stdlib_module_names,
}
_HOME = os.path.dirname(reprieve.__file__) + os.sep
_LARGEST_HINT, _DEPTH = 1 << 20, 2


def _is_users(module: object) -> bool:
    root = str(module).partition(".")[0]
    return root == "__main__" or not (root in _LIBRARIES or root.startswith("reprieve"))


def _frames() -> list[FrameType]:
    """The script's own, outermost first."""
    found, frame = [], sys._getframe().f_back
    while frame is not None:
        ours = frame.f_code.co_filename.startswith(_HOME)
        if not ours and _is_users(frame.f_globals.get("__name__")):
            found.append(frame)
        frame = frame.f_back
    return found[::-1]


@functools.cache
def _for_statements(file: str) -> list[ast.For]:
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except (SyntaxError, ValueError):
        return []
    return [node for node in nodes if isinstance(node, ast.For)]


def _loops(frame: FrameType) -> Iterator[tuple[str, list[str], list[str]]]:
    """Each loop around the frame's line: its place, its variables, and what it calls."""
    file, line = frame.f_code.co_filename, frame.f_lineno
    for loop in _for_statements(file):
        if frame.f_code.co_firstlineno <= loop.lineno <= line <= (loop.end_lineno or 0):
            targets = [node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)]
            calls = [node.func for node in ast.walk(loop.iter) if isinstance(node, ast.Call)]
            # The loader's own enumerate is a method, and so is left out.
            called = [each.id for each in calls if isinstance(each, ast.Name)]
            yield f"{os.path.basename(file)}:{loop.lineno}", targets, called


def _with_attributes(name: str, value: object, depth: int) -> Iterator[tuple[str, object]]:
    yield name, value
    parts = value.named_modules() if isinstance(value, torch.nn.Module) else [("", value)]
    for path, part in parts if depth and not isinstance(value, type) else ():
        if _is_users(type(part).__module__):
            for key, item in list(getattr(part, "__dict__", {}).items()):
                if key != "training" and key not in ("_modules", "_parameters", "_buffers"):
                    dotted = ".".join(filter(None, (name, path, str(key))))
                    yield from _with_attributes(dotted, item, depth - 1)


def _role(value: Any, shapes: set[torch.Size]) -> str | None:
    """What it is to the training, if it is something that a checkpoint should hold."""
    kind = objects.kind_of(value)
    if kind == "module":
        return "model or EMA copy"
    if isinstance(value, GradScaler):
        return "scaler"
    if isinstance(value, LRScheduler) or (kind and hasattr(value, "get_last_lr")):
        return "scheduler"
    if kind == "optimizer" or (kind == "object" and not hasattr(value, "__iter__")):
        return kind
    if isinstance(value, (dict, list, tuple)) and shapes:
        items = value.values() if isinstance(value, dict) else value
        first = itertools.islice(items, 100_000)
        if shapes <= {item.shape for item in first if isinstance(item, torch.Tensor)}:
            return "EMA copy"
    return None


def _hint(value: object) -> Any:
    if type(value) in (int, float, bool):
        return value
    small = isinstance(value, torch.Tensor) and value.numel() <= _LARGEST_HINT
    # Asking a loader for its state may start its workers.
    draws = objects.kind_of(value) not in (None, "object")
    return [digests.digest(value)] if small or draws else None


def look(saved: list[object], *, deep: bool) -> dict[str, Any]:
    """`saved` are the live objects of the state. `deep`: also mark the objects that are not."""
    kept = unsaved.held(saved)
    modules = [each for each in saved if isinstance(each, torch.nn.Module)]
    shapes = {p.shape for module in modules for p in module.parameters() if p.requires_grad}
    variables: dict[str, object] = {}
    counters: dict[str, Any] = {}
    for frame in _frames():
        own: Mapping[str, object] = frame.f_locals
        variables |= {k: v for k, v in {**frame.f_globals, **own}.items() if k[:2] != "__"}
        for place, targets, called in _loops(frame):
            built_in = next(
                (name for name in ("enumerate", "range", "trange") if name in called), ""
            )
            if built_in and targets and type(count := own.get(targets[0])) is int:
                counters[place] = {"name": targets[0], "by": built_in, "value": count}
            for name in targets:
                variables.pop(name, None)

    found: dict[str, Any] = {"counters": counters, "values": {}, "outside": {}, "roles": {}}
    seen = set(kept)
    for name, value in (p for pair in variables.items() for p in _with_attributes(*pair, _DEPTH)):
        if type(value) not in (int, float, bool):
            if id(value) in seen or _wraps(value, kept):
                continue
            seen.add(id(value))
        if isinstance(value, (DataLoader, itertools.cycle)):
            found["roles"][name] = "cycle" if isinstance(value, itertools.cycle) else "loader"
        elif role := _role(value, shapes):
            found["roles"][name] = role
            found["outside"] |= digests.of(name, value) if deep else {}
        elif (hint := _hint(value)) is not None:
            found["values"][name] = hint
            if objects.kind_of(value):
                found["roles"][name] = "generator"
    return found


def _wraps(value: object, kept: Mapping[int, object]) -> bool:
    """As DDP and Accelerate do."""
    if isinstance(value, torch.nn.Module):
        return id(objects.unwrap(value)) in kept
    name = "optimizer" if isinstance(value, torch.optim.Optimizer) else "scheduler"
    is_theirs = type(value).__module__.startswith("accelerate")
    return is_theirs and id(getattr(value, "__dict__", {}).get(name)) in kept
