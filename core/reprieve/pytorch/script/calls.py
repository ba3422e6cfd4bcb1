"""Works out the effects of a frame's code, and follows its calls into the script's functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, MethodType
from typing import Any

import attrs

from reprieve.pytorch.script import values
from reprieve.pytorch.script.accesses import Accesses, drawn_variables
from reprieve.pytorch.script.bytecode import blocks_of
from reprieve.pytorch.script.effects import Effect, Flow
from reprieve.pytorch.script.expressions import (
    LOCAL,
    Call,
    Expression,
    Operation,
    Path,
    paths_in,
    renamed,
)
from reprieve.pytorch.script.graph import Graph
from reprieve.pytorch.script.scope import Scope
from reprieve.pytorch.script.stack_machine import Event

_MAX_DEPTH = 4
_MAX_FOLLOWED_BLOCKS = 3000
_LAYOUT = ("shape", "dtype", "device", "ndim", "size")


def arguments_by_name(
    call: Call, code: CodeType, first: Expression | None
) -> dict[str, Expression]:
    """Match a call's arguments with the parameters. `first` is the object of a method."""
    given = ([] if first is None else [first]) + list(call.positional)
    if any(isinstance(each, Operation) and each.name == "starred" for each in given):
        given = given[:-1]
    return dict(zip(code.co_varnames[: code.co_argcount], given, strict=False)) | call.named


@attrs.frozen
class _Callee:
    function: FunctionType
    path: Path  # Where the script has the function, or its object.
    first: Path | None  # The object, if it is a method.


class Tracer:
    """Finds the effects for one frame. All paths in them are as that frame would write them."""

    def __init__(self, scope: Scope, waiting_at: int) -> None:
        self._scope, self._waiting_at = scope, waiting_at
        self._budget = _MAX_FOLLOWED_BLOCKS
        self._open: list[CodeType] = [scope.code]
        self.results: dict[int, Expression] = {}  # What each followed call returns, by its id.

    def flow(self, followed: frozenset[int]) -> Flow:
        """Return the frame's effects. The calls in the blocks `followed` are looked into."""
        return self._flow(self._scope.code, lambda path: path, followed)

    def _flow(
        self, code: CodeType, rename: Callable[[Path], Path], followed: frozenset[int] | None
    ) -> Flow:
        blocks = blocks_of(code)
        graph = Graph({start: block.successors for start, block in blocks.items()})
        waiting_at = self._waiting_at if len(self._open) == 1 else None
        drawn, handled = drawn_variables(blocks, graph, waiting_at), set[int]()
        effects: dict[int, list[Effect]] = {}
        # A call or a store says how it uses its operands, so it is handled before their reads.
        for start, block in reversed(list(blocks.items())):
            found: list[Effect] = []
            body = Accesses(rename, drawn.get(start, {}), handled)
            for event in reversed(block.events):
                follow = followed is None or start in followed
                found[:0] = self._effects(event, body, follow=follow)
            effects[start] = found
        return Flow(blocks, graph, effects)

    def _effects(self, event: Event, body: Accesses, *, follow: bool) -> list[Effect]:
        subject = event.subject
        if event.kind == "store":
            return list(body.store(subject, event.value))
        if isinstance(subject, Call) and event.kind == "call":
            callee = self.callee(renamed(subject.function, body.rename)) if follow else None
            if callee and self._may_follow(callee.function.__code__):
                return list(self._follow(subject, callee, body))
            return list(body.call(subject))
        if isinstance(subject, Path) and event.kind == "read" and id(subject) not in body.handled:
            is_layout = subject.keys and subject.keys[-1][0] == "attribute"
            path = body.rename(subject)
            if is_layout and path.last_name in _LAYOUT:
                return (
                    []
                    if values.is_array(self._scope.value(path.prefix(-1)))
                    else [Effect("read", path)]
                )
            return [Effect("read", path)]
        return []

    def _may_follow(self, code: CodeType) -> bool:
        if code in self._open or len(self._open) > _MAX_DEPTH or self._budget < 0:
            return False
        return not code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE)

    def callee(self, function: Expression) -> _Callee | None:
        """Return the script's own function that a call goes to, if that can be told."""
        if not isinstance(function, Path):
            return None
        target: Any = self._scope.value(function)
        first = None
        if target is values.MISSING and function.keys:
            first = function.prefix(-1)
            target = values.class_attribute(type(self._scope.value(first)), function.last_name)
        elif type(target) not in (FunctionType, MethodType):
            first, target = function, values.class_attribute(type(target), "__call__")
        inner = values.undecorated(target)
        if type(inner) is FunctionType and self._scope.is_script(inner.__globals__):
            return _Callee(inner, first or function, first)
        return None

    def _follow(self, call: Call, callee: _Callee, body: Accesses) -> Iterator[Effect]:
        """Yield what a function does to anything but its own locals."""
        code = callee.function.__code__
        self._budget -= len(blocks_of(code))
        own = f"<{len(self._open)}>"
        aliases, given = self._parameters(call, callee, body)

        def rename(path: Path) -> Path:
            base = aliases.get(path.root) if path.home == LOCAL else None
            if base is not None:
                return Path(base.root, base.home, base.keys + path.keys)
            if path.home == LOCAL:
                return Path(path.root, own, path.keys)
            if callee.function.__globals__ is self._scope.globals:
                return path
            return Path(path.root, str(callee.function.__globals__.get("__name__")), path.keys)

        self._open.append(code)
        try:
            flow = self._flow(code, rename, None)
        finally:
            self._open.pop()
        effects = list(flow.within(flow.effects))
        local_values = {name: [value] for name, value in given.items()}
        for effect in effects:
            if effect.path.home == own and effect.kind == "bind":
                local_values.setdefault(effect.path.root, []).append(effect.value)
        returns = [block for block in flow.effects if flow.blocks[block].returns]
        results = [
            e.subject for at in returns for e in flow.blocks[at].events if e.kind == "return"
        ]
        result = renamed(Operation("either", tuple(results)), rename)
        self.results[id(call)] = _with_sources(result, local_values, own)

        if callee.first is None:
            yield Effect("read", callee.path)
        else:
            body.handled.add(id(call.function))
            yield Effect("call", callee.first, body.arguments(call))
        outer = [effect for effect in effects if effect.path.home != own]
        for path in dict.fromkeys(effect.path for effect in outer if effect.kind == "read"):
            if flow.exposed_reads(path, [0]):
                yield Effect("read", path)
        for effect in outer:
            if effect.kind != "read":
                value = _with_sources(effect.value, local_values, own)
                is_certain = effect.kind in ("bind", "reset") and (
                    flow.unwritten(effect.path, [0]) - flow.kills(effect.path)
                ).isdisjoint(returns)
                yield Effect(effect.kind, effect.path, value, is_certain)

    def _parameters(
        self, call: Call, callee: _Callee, body: Accesses
    ) -> tuple[dict[str, Path], dict[str, Expression]]:
        """Return the callee's variables that stand for a path, and the values of its others."""
        scope, code = self._scope, callee.function.__code__
        events = (event for block in blocks_of(code).values() for event in block.events)
        rebound = {
            event.subject
            for event in events
            if event.kind == "store" and isinstance(event.subject, Path)
        }
        aliases: dict[str, Path] = {}
        given: dict[str, Expression] = {}
        for name, argument in arguments_by_name(call, code, callee.first).items():
            value = argument if argument is callee.first else renamed(argument, body.rename)
            if isinstance(value, Path) and name in code.co_varnames and Path(name) not in rebound:
                aliases[name] = value
                body.handled.add(id(argument))
            else:
                given[name] = value
        shared = scope.code.co_cellvars + scope.code.co_freevars
        for name, value in values.cells(callee.function).items():
            is_shared = name in shared and scope.value(Path(name)) is value
            aliases[name] = Path(name) if is_shared else callee.path / ("cell", name)
        return aliases, given


def _with_sources(
    value: Expression, local_values: Mapping[str, list[Expression]], own: str
) -> Expression:
    """Return a callee's expression, together with all that its locals were computed from."""
    found, seen = [value], set()
    for expression in found:
        for path in paths_in(expression):
            if path.home == own and path.root not in seen:
                seen.add(path.root)
                found += local_values.get(path.root, ())
    return Operation("computed", tuple(found)) if seen else value
