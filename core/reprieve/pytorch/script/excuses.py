"""The reasons for which a variable that a loop carries is no loss to a resume."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

import attrs

from reprieve.pytorch.script import values
from reprieve.pytorch.script.effects import Effect
from reprieve.pytorch.script.expressions import (
    Call,
    Expression,
    Operation,
    Path,
    parts,
    paths_in,
)
from reprieve.pytorch.script.graph import Loop, walk
from reprieve.pytorch.script.place import Place, Use, counts_steps, restored_keys, sources

_CLOCK = re.compile(
    r"(time|perf_counter|monotonic|process_time|default_timer|now|utcnow|elapsed_time)(_ns)?"
)
_RANDOM = re.compile(
    r"rand(n|int|perm|om|range)?(_like)?|permutation|choices?|sample|multinomial|normal|uniform"
)


def is_timing(place: Place, path: Path) -> bool:
    """Whether a path holds a clock's reading, a duration, or a meter of durations."""
    value = place.scope.value(path)
    if values.is_clock_reading(value):
        return True
    for length in range(path.root == "self", len(path.keys) + 1):
        owner = path.prefix(length)
        kinds = ("bind", "change", "call") if owner == path else ("change", "call")
        inputs = [
            Use(place, at, effect.value)
            for at, effect in place.flow.touching(owner, *kinds)
            if effect.path == owner and at in place.looped and _has_inputs(effect.value)
        ]
        combine = any if type(place.scope.value(owner)) in values.SCALARS else all
        if inputs and combine(map(_measures_time, inputs)):
            return True
    return False


def _has_inputs(value: Expression) -> bool:
    return bool(paths_in(value))


def _measures_time(use: Use) -> bool:
    def descend(each: Use) -> bool:
        # A record or a tuple of results may hold a time among other things.
        if isinstance(each.expression, Operation):
            return each.expression.name not in ("display", "unpacked", "element")
        return (
            type(each.value) in (int, float)
            or each.value is values.MISSING
            or values.belongs_to_process(each.value)
        )

    return any(
        values.is_clock_reading(each.value)
        or (isinstance(each.expression, Call) and _CLOCK.fullmatch(each.expression.name))
        for each in sources(use, descend)
    )


def is_drawn_at_random(use: Use) -> bool:
    """Whether an expression draws from a generator whose state a resume has already restored."""
    place = use.place
    calls = (each for block in place.looped for each in place.flow.blocks[block].events)
    if any(isinstance(e.subject, Call) and "seed" in e.subject.name for e in calls):
        return False
    for each in sources(use, lambda each: each.place.repeats(each.at)):
        call = each.expression
        if not (isinstance(call, Call) and each.place.repeats(each.at)):
            continue
        source = each.place.scope.value(call.named.get("generator", call.receiver))
        is_shared = values.is_code(source) or source in place.restored
        if is_shared and _RANDOM.fullmatch(call.name):
            return True
    return False


@attrs.frozen(slots=False)
class Carried:
    """A path that is written in a loop, and whose value outlasts a round of it."""

    place: Place
    loop: Loop
    path: Path
    writes: list[tuple[int, Effect]]  # Those inside the loop.

    @functools.cached_property
    def first_values(self) -> tuple[list[tuple[int, Effect]], bool]:
        """The result of `Flow.definitions` for a resume that comes to the loop."""
        flow = self.place.flow
        return flow.definitions(self.path, flow.graph.entries(self.loop.head), in_first_round=True)

    @property
    def is_live(self) -> bool:
        """Whether the value that it has at the safe point can be read."""
        flow = self.place.flow
        return bool(flow.exposed_reads(self.path, flow.graph.successors[self.place.at]))

    def first_uses(self) -> Iterator[Use]:
        found, is_from_start = self.first_values
        yield from (Use(self.place, at, effect.value) for at, effect in found)
        if is_from_start:
            yield from self.place.from_outside(self.path)

    def is_excused(self) -> bool:
        return (
            is_timing(self.place, self.path)
            or self._is_back_at_first_value()
            or self._only_ends_loops()
            or self._follows_step_count()
            or self._is_copied_to_and_from_state()
            or self._is_set_again_on_resume()
        )

    def _is_back_at_first_value(self) -> bool:
        """Whether it is cleared with each step, like a sum over accumulated batches."""
        place, flow = self.place, self.place.flow
        # What counts is its value when the loop next goes round, since a resume comes in there.
        kills = flow.kills(self.path)
        rest = flow.graph.within_round(self.loop, place.at, kills)
        ends = rest & kills | ({place.at} if self.loop.head in rest else set())
        last, is_from_start = flow.definitions(self.path, ends)
        first = [effect.value for _, effect in self.first_values[0]]
        since = walk(ends, lambda at: () if at in kills else flow.graph.predecessors[at])
        if is_from_start or any(
            e.kind == "change" and at in since - kills for at, e in self.writes
        ):
            return False
        return all(
            effect.value == Operation("arguments")
            if effect.kind == "reset"
            else _is_literal(place, effect.value)
            and all(effect.value == each for each in first)
            and first
            for _, effect in last
        )

    def _only_ends_loops(self) -> bool:
        """Whether it is a flag like `done`, which has no other use than to leave a loop."""
        place, flow = self.place, self.place.flow
        reads = [at for at, _ in flow.touching(self.path, "read") if at in place.looped]

        def leaves(at: int) -> bool:
            test, following = flow.blocks[at].test, flow.graph.successors[at]
            is_exit = any(
                at in each.body and not each.body.issuperset(following) for each in place.loops
            )
            return test is not None and self.path in paths_in(test) and is_exit

        return (
            type(place.scope.value(self.path)) is bool and bool(reads) and all(map(leaves, reads))
        )

    def _follows_step_count(self) -> bool:
        is_number = type(self.place.scope.value(self.path)) in (int, float)
        return is_number and any(map(counts_steps, self.first_uses()))

    def _is_copied_to_and_from_state(self) -> bool:
        place, graph, loop = self.place, self.place.flow.graph, self.loop
        keys = {key for use in self.first_uses() for key in restored_keys(use)}
        if not keys:
            return False

        def is_before_step(block: int) -> bool:
            later = graph.within_round(loop, block) - {loop.head}
            return block == place.at or place.at in later

        is_written_early = any(is_before_step(at) for at, _ in self.writes)
        return any(
            self._stores_under(effect, keys) and (is_before_step(at) or not is_written_early)
            for at in loop.body
            for effect in place.flow.effects[at]
        )

    def _stores_under(self, effect: Effect, keys: set[object]) -> bool:
        place, target = self.place, effect.path
        if effect.kind == "read":
            return False
        if not (place.is_owner_restored if effect.kind == "bind" else place.is_restored)(target):
            return False
        if target.last_name in keys and effect.kind != "call":
            return True
        is_any_key = ... in keys or (
            effect.kind == "change" and values.is_a(place.scope.value(target), dict)
        )
        return is_any_key and any(self.path.overlaps(each) for each in paths_in(effect.value))

    def _is_set_again_on_resume(self) -> bool:
        """Whether each write fills a cache, or is made in every round from some step on."""
        if re.search("cache|memo(?!ry)", self.path.last_name.lower()):
            return True
        return all(self._is_repeated(at, effect) for at, effect in self.writes)

    def _is_repeated(self, at: int, effect: Effect) -> bool:
        place, flow = self.place, self.place.flow
        branch = at
        while (
            len(before := flow.graph.predecessors[branch]) == 1 and not flow.blocks[before[0]].test
        ):
            branch = before[0]
        if len(before) != 1 or not isinstance(test := flow.blocks[before[0]].test, Operation):
            return False
        inputs = list(
            sources(Use(place, at, effect.value), lambda use: not _is_layout(use.expression))
        )
        if any(
            isinstance(e.expression, Call) and _RANDOM.fullmatch(e.expression.name) for e in inputs
        ):
            return False
        is_true = flow.blocks[before[0]].successors[0] == branch
        if test.name in ((">", ">=") if is_true else ("<", "<=")):
            reads = flow.exposed_reads(self.path, [self.loop.head], self.loop)
            return (
                effect.kind == "bind"
                and _is_progress(Use(place, before[0], test.operands[0]))
                and not any(map(self._varies, paths_in(test.operands[1])))
                and self.path not in paths_in(effect.value)
                and all(flow.graph.precedes(self.loop, before, read) for read in reads)
            )
        if self.path not in test.operands:
            return False
        paths = [
            e.expression
            for e in inputs
            if isinstance(e.expression, Path) and not _is_layout(e.expression)
        ]
        if test.name == "CONTAINS_OP":
            is_item = not (isinstance(effect.value, Operation) and effect.value.name == "arguments")
            return is_item and not any(map(place.is_restored, paths))
        is_fixed = not any(self._varies(path) or place.is_restored(path) for path in paths)
        return test.name == "is None" and is_fixed

    def _varies(self, path: Path) -> bool:
        writes = self.place.flow.touching(path, "bind", "reset", "change")
        return self.place.is_step_count(path) or any(at in self.place.looped for at, _ in writes)


def _is_layout(expression: Expression) -> bool:
    name = expression.last_name if isinstance(expression, Path) and expression.keys else ""
    return name in ("shape", "size", "device", "dtype")


def _is_progress(use: Use) -> bool:
    """Whether an expression is a variable that only grows with the run: its step or its epoch."""
    return (
        isinstance(use.expression, Path)
        and not any(
            isinstance(each.expression, Operation) and each.expression.name == "%"
            for each in sources(use)
        )
        and (
            counts_steps(use)
            or any(
                isinstance(each.expression, Call) and each.expression.name == "epochs"
                for each in sources(use)
            )
        )
    )


def _is_literal(place: Place, value: Expression) -> bool:
    """Whether an expression gives the same each time, like `0.0`, `[]` or `Meter()`."""
    for call in (each for each in parts(value) if isinstance(each, Call)):
        is_class = values.is_a(place.scope.value(call.function), type)
        if not (is_class or call.name in ("zeros", "tensor", "to", "cuda")):
            return False
    paths = paths_in(value)
    return all(
        values.is_code(place.scope.value(p.prefix(0))) or p.last_name == "device" for p in paths
    )
