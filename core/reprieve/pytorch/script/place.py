"""One frame of the script at a safe point: the loops that it is in, and where values came from."""

from __future__ import annotations

import bisect
import inspect
from collections.abc import Callable, Iterator

import attrs

from reprieve.pytorch.script import values
from reprieve.pytorch.script.bytecode import blocks_of
from reprieve.pytorch.script.calls import Tracer, arguments_by_name
from reprieve.pytorch.script.effects import Flow
from reprieve.pytorch.script.expressions import (
    LOCAL,
    Call,
    Expression,
    Operation,
    Path,
    children,
)
from reprieve.pytorch.script.graph import Graph, Loop
from reprieve.pytorch.script.losses import Origin
from reprieve.pytorch.script.restored import Restored
from reprieve.pytorch.script.scope import Scope

_MAX_SOURCES = 400


@attrs.frozen
class Use:
    """An expression, and the block of the frame in which it is evaluated."""

    place: Place
    at: int
    expression: Expression

    @property
    def value(self) -> object:
        return self.place.scope.value(self.expression)

    def of(self, expression: Expression) -> Use:
        return Use(self.place, self.at, expression)


def block_at(scope: Scope, offset: int) -> int:
    starts = list(blocks_of(scope.code))
    return starts[bisect.bisect_right(starts, offset) - 1]


def pruned(flow: Flow, decide: Callable[[int, Expression], bool | None]) -> Flow:
    """Return a flow without the branches that `decide` knows will not be taken."""
    successors = dict(flow.graph.successors)
    for start, following in flow.graph.successors.items():
        test, is_negated = flow.blocks[start].test, False
        while isinstance(test, Operation) and test.name == "not":
            test, is_negated = test.operands[0], not is_negated
        if test is not None and (outcome := decide(start, test)) is not None:
            successors[start] = [following[outcome == is_negated], *following[2:]]
    return Flow(flow.blocks, Graph(successors), flow.effects)


def tested_path(test: Expression) -> Path | None:
    subject = test.operands[0] if isinstance(test, Operation) and test.name == "is None" else test
    return subject if isinstance(subject, Path) else None


def outcome_of(scope: Scope, test: Expression) -> bool | None:
    """Return what a test of a flag, or for None, gives at this moment."""
    value = scope.value(tested_path(test))
    if value is values.MISSING:
        return None
    if isinstance(test, Operation):
        return value is None
    return bool(value) if value is None or type(value) is bool else None


class Place:
    """`caller` is the call that made this frame. `entered_at` is the offset of its `with guard`."""

    def __init__(
        self, scope: Scope, restored: Restored, caller: Use | None, entered_at: int | None = None
    ) -> None:
        self.scope, self.restored, self.caller = scope, restored, caller
        self.at = block_at(scope, scope.offset)
        self._entry = None if entered_at is None else block_at(scope, entered_at)
        self.is_generator = bool(scope.code.co_flags & inspect.CO_GENERATOR)
        # Whether this function is called again and again inside the guard.
        self.is_repeated: bool = caller is not None and caller.place.repeats(caller.at)

        blocks = blocks_of(scope.code)
        graph = Graph({start: block.successors for start, block in blocks.items()})
        self.loops = self._own_loops(graph)
        self.looped = self.loops[-1].body if self.loops else frozenset()
        self._tracer = Tracer(scope, self.at)
        self.flow = self._tracer.flow(self.looped)
        simpler = pruned(self.flow, self._decide)
        if self.at in simpler.effects:
            self.flow, self.loops = simpler, self._own_loops(simpler.graph)
            self.looped = self.loops[-1].body if self.loops else frozenset()

    def _own_loops(self, graph: Graph) -> list[Loop]:
        """Return the loops around the safe point, innermost first, without any around the guard."""
        return [loop for loop in graph.loops_around(self.at) if self._entry not in loop.body]

    def _decide(self, block: int, test: Expression) -> bool | None:
        """Settle a test of an option, so that code which is switched off raises no alarm."""
        path = tested_path(test)
        if path is None or block not in self.looped or self.is_restored(path):
            return None
        writes = self.flow.touching(path, "bind", "reset", "change")
        if any(at in self.looped and each.path.covers(path) for at, each in writes):
            return None
        return outcome_of(self.scope, test)

    def repeats(self, block: int) -> bool:
        return self.is_repeated or block in self.looped

    def is_in_guard(self, block: int) -> bool:
        if self._entry is not None:
            return block > self._entry
        return self.caller is None or self.caller.place.is_in_guard(self.caller.at)

    def origin(self, loop: Loop) -> Origin:
        return Origin(code=self.scope.code, line=self.flow.blocks[loop.head].line, head=loop.head)

    def waiting_call(self) -> Use:
        """Return the call that this frame is waiting for."""
        events = self.flow.blocks[self.at].events
        is_call = events and events[-1].kind == "call"
        return Use(self, self.at, events[-1].subject if is_call else Operation("unknown"))

    def is_restored(self, path: Path) -> bool:
        return any(value in self.restored for value in self.scope.trail(path))

    def is_owner_restored(self, path: Path) -> bool:
        return bool(path.keys) and self.is_restored(path.prefix(-1))

    def is_run(self, expression: Expression | None) -> bool:
        return values.is_named(self.scope.value(expression), "reprieve.Run")

    def is_step_count(self, expression: Expression) -> bool:
        if not (isinstance(expression, Path) and expression.keys):
            return False
        if expression.last_name == "last_epoch":  # A scheduler counts its own steps.
            return self.is_owner_restored(expression)
        return expression.last_name == "steps" and self.is_run(expression.prefix(-1))

    def argument(self, path: Path) -> Use | None:
        """Return what the caller passed for a parameter."""
        caller, code = self.caller, self.scope.code
        if caller is None or path.home != LOCAL or not isinstance(caller.expression, Call):
            return None
        call = caller.expression
        is_method = code.co_varnames[:1] == ("self",)
        first = (call.receiver or call.function) if is_method else None
        given = arguments_by_name(call, code, first).get(path.root)
        if isinstance(given, Path) and path.keys:
            given = Path(given.root, given.home, given.keys + path.keys)
        return None if given is None else caller.of(given)

    def definitions(self, path: Path, at: int) -> Iterator[Use]:
        """Yield the expressions from which a path can have its value in a block."""
        if at not in self.flow.effects:
            return
        found, is_from_start = self.flow.definitions(path, self.flow.graph.predecessors[at])
        here = [(at, e) for e in self.flow.effects[at] if e.kind == "bind" and e.path.covers(path)]
        for block, effect in found + here:
            if effect.kind == "bind":
                yield Use(self, block, effect.value)
        if is_from_start or at == 0:
            yield from self.from_outside(path)

    def from_outside(self, path: Path) -> Iterator[Use]:
        """Yield where a path has its value from when the function starts."""
        if argument := self.argument(path):
            yield argument
        elif (
            path.home != LOCAL
            and self.caller
            and self.caller.place.scope.globals is self.scope.globals
        ):
            yield self.caller.of(path)

    def result(self, call: Expression) -> Expression | None:
        return self._tracer.results.get(id(call))


def sources(start: Use, descend: Callable[[Use], bool] = lambda _: True) -> Iterator[Use]:
    """Yield an expression, its parts, and all that they were computed from."""
    pending, seen = [start], set()
    for use in pending:
        yield use
        place, expression = use.place, use.expression
        if len(pending) > _MAX_SOURCES or not descend(use):
            continue
        if not isinstance(expression, Path):
            result = place.result(expression)
            pending += map(use.of, children(expression) + ((result,) if result else ()))
        elif (id(place), use.at, expression) not in seen:
            seen.add((id(place), use.at, expression))
            is_leaf = place.is_owner_restored(expression) or place.scope.is_of_process(expression)
            if not is_leaf:
                pending += place.definitions(expression, use.at)


def counts_steps(use: Use) -> bool:
    """Whether an expression is computed from the run's step, inside the guard."""
    return any(each.place.is_step_count(each.expression) for each in sources(use, _is_number))


def _is_number(use: Use) -> bool:
    value = use.value
    return type(value) in values.SCALARS or value is values.MISSING or type(value) is range


def restored_keys(use: Use) -> set[object]:
    """Return the keys of the state that an expression reads after the restore.

    `...` stands for any key of a dict that is used as a whole.
    """
    keys: set[object] = set()
    for each in sources(use):
        place, expression = each.place, each.expression
        if not place.is_in_guard(each.at):
            continue
        if isinstance(expression, Path) and place.is_restored(expression):
            keys.update(key for _, key in expression.keys)
            if values.is_a(each.value, dict) or values.is_array(each.value):
                keys.add(expression.last_name if values.is_array(each.value) else ...)
        elif isinstance(expression, Call) and expression.name in ("get", "setdefault", "pop"):
            key = place.scope.value(next(iter(expression.arguments), None))
            if place.scope.value(expression.receiver) in place.restored:
                keys.add(key if type(key) in values.SCALARS else ...)
    return keys
