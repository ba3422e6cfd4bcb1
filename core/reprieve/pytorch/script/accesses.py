"""Tells what a store, or a call that cannot be followed, does to the object that it is made on."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import attrs

from reprieve.pytorch.script.bytecode import Block
from reprieve.pytorch.script.effects import Effect
from reprieve.pytorch.script.expressions import (
    Call,
    Constant,
    Expression,
    Operation,
    Path,
    container_of,
    parts,
    renamed,
)
from reprieve.pytorch.script.graph import Graph

# The methods that overwrite all of an object, and those that change a part of it.
_RESETS = re.compile(
    "clear|fill|reset|seed|manual_seed|load_state_dict|set_?state"
    "|(copy|fill|zero|normal|uniform|random|bernoulli|resize|resize_as)_"
)
_CHANGES = re.compile(
    "add|(append|extend|pop)(left)?|discard|insert|popitem|remove|setdefault|update"
    "|(?!requires_grad|_).*_"
)
_CHANGES_ARGUMENT = re.compile("next|shuffle|heappush(pop)?|_foreach_.*_")
_VIEWS = ("parameters", "named_parameters", "buffers", "values", "items", "state_dict")

# The variables of some loops, each with the container or module that it is a part of, if known.
Drawn: TypeAlias = Mapping[Path, Path | None]


def drawn_variables(
    blocks: Mapping[int, Block], graph: Graph, waiting_at: int | None
) -> dict[int, Drawn]:
    """Return for each block the variables of the loops around it that end within a step."""
    by_block: dict[int, Drawn] = {}
    for loop in reversed(graph.loops):
        if blocks[loop.head].iterable is None or waiting_at in loop.body:
            continue
        drawn = dict(by_block.get(loop.head, {}))
        for event in blocks[blocks[loop.head].successors[0]].events:
            names = (each.name for each in parts(event.value) if isinstance(each, Operation))
            if isinstance(event.subject, Path) and "element" in names:
                drawn[event.subject] = _source(event.value)
        by_block |= dict.fromkeys(loop.body, drawn)
    return by_block


def _source(value: Expression) -> Path | None:
    match value:
        case Operation("unpacked", (Operation("element", (Call() as call,)), Constant(int(i)))) if (
            call.name == "zip" and i < len(call.positional)
        ):
            return _source(call.positional[i])
        case Operation("unpacked" | "element", (inner, *_)):
            return _source(inner)
        case Call(name=name, receiver=receiver) if name in _VIEWS and receiver is not None:
            return _source(receiver)
    return value if isinstance(value, Path) else None


@attrs.frozen
class Accesses:
    """Turns the stores and the opaque calls of one block into effects."""

    rename: Callable[[Path], Path]
    drawn: Drawn
    handled: set[int]  # The ids of the paths that are no plain reads.

    def arguments(self, call: Call) -> Expression:
        return renamed(Operation("arguments", call.arguments), self.rename)

    def store(self, target: Expression, value: Expression) -> Iterator[Effect]:
        value = renamed(value, self.rename)
        path = container_of(target)
        is_update = isinstance(value, Operation) and value.name == "in place"
        if isinstance(target, Path):
            yield Effect("bind", self.rename(target), value)
        elif path is not None and self._is_all_of(target, path) and not is_update:
            self.handled.add(id(path))
            yield Effect("reset", self.rename(path), value)
        elif path is not None:
            yield Effect("change", self.rename(path), value)
        if path is not None and (path is not target or path.keys):
            yield from self._through_loop_variable(path, value)

    def _is_all_of(self, target: Expression, path: Path) -> bool:
        """Whether a store fills a buffer, at once or in a loop over its rows."""
        match target:
            case Operation("item", (owner, Operation("BUILD_SLICE", bounds))) if owner is path:
                return all(bound == Constant(None) for bound in bounds)
            case Operation("item", (owner, Constant(key))) if owner is path:
                return key is Ellipsis or key == slice(None)
            case Operation("item", (owner, Path() as index)) if owner is path:
                return index in self.drawn
        return False

    def call(self, call: Call) -> Iterator[Effect]:
        name, value = call.name, self.arguments(call)
        first = next(iter(call.arguments), None)
        if _CHANGES_ARGUMENT.fullmatch(name) and isinstance(first, Path):
            how = Operation("each" if name.endswith("_") else "arguments")
            yield Effect("change", self.rename(first), how)
        path = container_of(call.receiver)
        if path is None:
            return
        is_whole = isinstance(call.receiver, Path)
        if path.keys[-1:] == (("attribute", "data"),) and name.endswith("_"):
            path = path.prefix(-1)
        if _RESETS.fullmatch(name) and is_whole:
            self.handled.add(id(call.function))
            yield Effect("reset", self.rename(path), value)
        elif _CHANGES.fullmatch(name):
            yield Effect("change", self.rename(path), value)
        else:
            yield Effect("call", self.rename(path), value)
            return
        yield from self._through_loop_variable(path, value)

    def _through_loop_variable(self, path: Path, value: Expression) -> Iterator[Effect]:
        is_of_gradient = any(key in ("grad", "requires_grad") for _, key in path.keys)
        if (source := self.drawn.get(path.prefix(0))) and not is_of_gradient:
            yield Effect("change", self.rename(source), Operation("each", (value,)))
