"""What a drill sees of the script itself: its variables, and the loops that it is in.

They are read from the stack frames of the training thread. They serve to find, and to name, what a
resume has lost because it was not in the guard's state.
"""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

import attrs
import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

import reprieve
from reprieve.pytorch.drill import digests
from reprieve.pytorch.state import objects, unsaved

# The frames and the objects of these packages are not the script's.
_LIBRARIES = {
    "accelerate",
    "click",
    "datasets",
    "fire",
    "hydra",
    "lightning",
    "lightning_fabric",
    "numpy",
    "peft",
    "pytorch_lightning",
    "torch",
    "torchmetrics",
    "transformers",
    "typer",
    *sys.stdlib_module_names,
}
_REPRIEVE_FOLDER = os.path.dirname(reprieve.__file__) + os.sep
# A loop over one of these functions counts from the start again after a resume.
_COUNTING_FUNCTIONS = ("enumerate", "range", "trange")
_MODULE_INTERNALS = ("training", "_modules", "_parameters", "_buffers")
_NUMBER_TYPES = (int, float, bool)
_ATTRIBUTE_DEPTH = 2
_MAX_HASHED_ELEMENTS = 1 << 20
_MAX_SEARCHED_ITEMS = 100_000


def observe(saved: list[object], *, digest_unsaved: bool) -> dict[str, Any]:
    """Return the script's variables as fields of a trace record. `saved` is the live state.

    - "counters" has the variable of each enclosing loop over `enumerate` or `range`.
    - "values" has the digests of the numbers, small tensors and generators that are not saved.
    - "roles" says of each object that is not saved what it is to the training.
    - "unsaved" has the digests of such models, optimizers and the like, if `digest_unsaved`.
    """
    saved_by_id = unsaved.held(saved)
    modules = [each for each in saved if isinstance(each, torch.nn.Module)]
    trained_shapes = {
        parameter.shape
        for module in modules
        for parameter in module.parameters()
        if parameter.requires_grad
    }
    variables, counters = _read_frames()
    values: dict[str, Any] = {}
    roles: dict[str, str] = {}
    unsaved_digests: dict[str, Any] = {}
    for name, value in _unsaved_variables(variables, saved_by_id):
        if isinstance(value, itertools.cycle):
            roles[name] = "cycle"
        elif isinstance(value, DataLoader):
            roles[name] = "loader"
        elif role := _role(value, trained_shapes):
            roles[name] = role
            if digest_unsaved:
                unsaved_digests |= digests.of_value(name, value)
        elif type(value) in _NUMBER_TYPES:
            values[name] = value
        elif isinstance(value, torch.Tensor) and value.numel() <= _MAX_HASHED_ELEMENTS:
            values[name] = [digests.single_hash(value)]
        elif _is_random_generator(value):
            values[name] = [digests.single_hash(value)]
            roles[name] = "generator"
    return {"counters": counters, "values": values, "roles": roles, "unsaved": unsaved_digests}


def _read_frames() -> tuple[dict[str, object], dict[str, Any]]:
    """Return the script's variables by name, and its loop counters by the place of their loop."""
    variables: dict[str, object] = {}
    counters: dict[str, Any] = {}
    for frame in _script_frames():
        local_variables: Mapping[str, object] = frame.f_locals
        for name, value in {**frame.f_globals, **local_variables}.items():
            if not name.startswith("__"):
                variables[name] = value
        for loop in _enclosing_loops(frame):
            if loop.counting_function and loop.targets:
                name = loop.targets[0]
                count = local_variables.get(name)
                if type(count) is int:
                    counter = {"name": name, "function": loop.counting_function, "value": count}
                    counters[loop.place] = counter
            # A loop sets its own variables anew in each iteration, so no resume can lose them.
            for name in loop.targets:
                variables.pop(name, None)
    return variables, counters


def _script_frames() -> list[FrameType]:
    """Return the frames of the script's own code on this thread, outermost first."""
    frames = []
    frame = sys._getframe().f_back
    while frame is not None:
        is_reprieve = frame.f_code.co_filename.startswith(_REPRIEVE_FOLDER)
        if not is_reprieve and _is_script_module(frame.f_globals.get("__name__")):
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _is_script_module(module_name: object) -> bool:
    package = str(module_name).partition(".")[0]
    return package == "__main__" or not (package in _LIBRARIES or package.startswith("reprieve"))


@attrs.frozen(kw_only=True)
class _Loop:
    place: str  # The file and the line of the `for` statement.
    targets: list[str]  # The variables that the statement assigns.
    counting_function: str | None  # One of `_COUNTING_FUNCTIONS`, if the statement calls any.


def _enclosing_loops(frame: FrameType) -> Iterator[_Loop]:
    """Yield the `for` loops of the frame's function that lie around its current line."""
    file = frame.f_code.co_filename
    for loop in _for_statements(file):
        last_line = loop.end_lineno or 0
        if not frame.f_code.co_firstlineno <= loop.lineno <= frame.f_lineno <= last_line:
            continue
        # Methods are left out, since `loader.enumerate()` does survive a resume.
        called = {
            node.func.id
            for node in ast.walk(loop.iter)
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
        }
        yield _Loop(
            place=f"{os.path.basename(file)}:{loop.lineno}",
            targets=[node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)],
            counting_function=next((name for name in _COUNTING_FUNCTIONS if name in called), None),
        )


@functools.cache
def _for_statements(file: str) -> list[ast.For]:
    try:
        module = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    return [node for node in ast.walk(module) if isinstance(node, ast.For)]


def _unsaved_variables(
    variables: Mapping[str, object], saved_by_id: Mapping[int, object]
) -> Iterator[tuple[str, object]]:
    """Yield the variables and their attributes, without those that a checkpoint holds.

    An object that has several names is yielded under the first. Equal numbers may be one object, so
    numbers are yielded under every name.
    """
    visited = set(saved_by_id)
    for variable, root in variables.items():
        for name, value in _with_attributes(variable, root, _ATTRIBUTE_DEPTH):
            if type(value) in _NUMBER_TYPES:
                yield name, value
            elif id(value) not in visited and not _wraps_saved_object(value, saved_by_id):
                visited.add(id(value))
                yield name, value


def _with_attributes(name: str, value: object, depth: int) -> Iterator[tuple[str, object]]:
    """Yield a value, and then the attributes of any instances of the script's classes in it."""
    yield name, value
    if depth == 0 or isinstance(value, type):
        return
    owners: Iterable[tuple[str, object]] = [("", value)]
    if isinstance(value, torch.nn.Module):
        owners = value.named_modules()
    for path, owner in owners:
        if not _is_script_module(type(owner).__module__):
            continue
        for key, attribute in list(getattr(owner, "__dict__", {}).items()):
            if key not in _MODULE_INTERNALS:
                dotted_name = ".".join(part for part in (name, path, str(key)) if part)
                yield from _with_attributes(dotted_name, attribute, depth - 1)


def _wraps_saved_object(value: object, saved_by_id: Mapping[int, object]) -> bool:
    """Whether this is a wrapper, such as DDP's or Accelerate's, around an object that is saved."""
    if isinstance(value, torch.nn.Module):
        return id(objects.unwrap(value)) in saved_by_id
    if not type(value).__module__.startswith("accelerate"):
        return False
    attribute = "optimizer" if isinstance(value, torch.optim.Optimizer) else "scheduler"
    return id(getattr(value, "__dict__", {}).get(attribute)) in saved_by_id


def _role(value: Any, trained_shapes: set[torch.Size]) -> str | None:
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
    # An iterable may be a loader, and asking a loader for its state may start its workers.
    if kind == "object" and not hasattr(value, "__iter__"):
        return "object"
    if isinstance(value, (dict, list, tuple)) and trained_shapes:
        items = value.values() if isinstance(value, dict) else value
        first_items = itertools.islice(items, _MAX_SEARCHED_ITEMS)
        if trained_shapes <= {item.shape for item in first_items if isinstance(item, torch.Tensor)}:
            return "EMA copy"
    return None


def _is_random_generator(value: object) -> bool:
    return objects.kind_of(value) not in (None, "module", "optimizer", "object")
