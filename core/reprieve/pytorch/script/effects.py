"""What the blocks of a function do to its variables, and the liveness that follows from that."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

import attrs

from reprieve.pytorch.script.bytecode import Block
from reprieve.pytorch.script.expressions import Expression, Path
from reprieve.pytorch.script.graph import Graph, Loop, walk
from reprieve.pytorch.script.stack_machine import NULL


@attrs.frozen(eq=False)
class Effect:
    """One access to a path. `value` is what goes into it.

    read    Its value is used.
    bind    It is given another object.
    reset   Its object is overwritten in place, as by `zero_()`.
    change  Its object is changed in part, as by `append()`.
    call    A method of its object is called, which may or may not change it.
    """

    kind: Literal["read", "bind", "reset", "change", "call"]
    path: Path
    value: Expression = NULL
    is_certain: bool = True  # False if it is in a called function that may skip it.

    def kills(self, path: Path) -> bool:
        return self.kind in ("bind", "reset") and self.is_certain and self.path.covers(path)


class Flow:
    """The effects of a function's blocks, on its graph."""

    def __init__(
        self, blocks: Mapping[int, Block], graph: Graph, effects: Mapping[int, Sequence[Effect]]
    ) -> None:
        self.blocks, self.graph = blocks, graph
        self.effects = {block: effects.get(block, ()) for block in graph.successors}
        self._by_root: dict[str, list[tuple[int, Effect]]] = {}
        for block, in_block in self.effects.items():
            for effect in in_block:
                self._by_root.setdefault(effect.path.root, []).append((block, effect))

    def within(self, blocks: Iterable[int]) -> Iterator[Effect]:
        for block in sorted(blocks):
            yield from self.effects[block]

    def touching(self, path: Path, *kinds: str) -> list[tuple[int, Effect]]:
        """Return the effects of these kinds on a path, on its parts and on what it is a part of."""
        found = self._by_root.get(path.root, ())
        return [(at, each) for at, each in found if each.kind in kinds and each.path.overlaps(path)]

    def kills(self, path: Path) -> set[int]:
        return {at for at, each in self.touching(path, "bind", "reset") if each.kills(path)}

    def exposed_reads(
        self, path: Path, starts: Iterable[int], inside: Loop | None = None
    ) -> set[int]:
        """Return the blocks that can read the value which `path` has on entry to one of `starts`.

        With `inside`, the search stays in that loop.
        """
        reads_first: dict[int, bool] = {}
        for at, effect in self.touching(path, "read", "bind", "reset"):
            if effect.kind == "read" or effect.kills(path):
                reads_first.setdefault(at, effect.kind == "read")
        if not any(reads_first.values()):
            return set()
        reached = self.unwritten(path, starts, inside)
        return {block for block in reached if reads_first.get(block)}

    def unwritten(self, path: Path, starts: Iterable[int], inside: Loop | None = None) -> set[int]:
        """Return the blocks that can be entered from `starts` with `path` not yet overwritten.

        A loop that overwrites it in each round is taken to run at least once. Otherwise the loss of
        an inner loop would seem to come from the step before.
        """
        graph, kills, starts = self.graph, self.kills(path), list(starts)
        skipped: set[tuple[int, int]] = set()
        for loop in graph.loops:
            is_entered = loop.body.isdisjoint(starts)
            if (
                is_entered
                and not loop.body.isdisjoint(kills)
                and self._overwrites(loop, kills, skipped)
            ):
                skipped |= self._ways_around(loop)

        def onward(block: int) -> Iterable[int]:
            following = () if block in kills else graph.successors[block]
            following = [each for each in following if (block, each) not in skipped]
            return following if inside is None else [e for e in following if e in inside.body]

        return walk(starts, onward)

    def persists(self, path: Path, loop: Loop) -> bool:
        """Whether a round of the loop can leave `path` as it found it."""
        reached = self.unwritten(path, [loop.head], loop) - self.kills(path)
        return not reached.isdisjoint(self.graph.predecessors[loop.head])

    def _overwrites(self, loop: Loop, kills: set[int], skipped: set[tuple[int, int]]) -> bool:
        def onward(block: int) -> Iterable[int]:
            following = () if block in kills else self.graph.successors[block]
            return (e for e in following if e in loop.body and (block, e) not in skipped)

        return loop.head not in walk(onward(loop.head), onward)

    def _ways_around(self, loop: Loop) -> set[tuple[int, int]]:
        """Return the edges that leave a loop, or pass it by, before its first round is over."""
        graph = self.graph
        tests = set(loop.body)
        if self.blocks[loop.head].iterable is None:
            # Some versions of Python compile the test of a `while` twice, and once before the loop.
            lines = {self.blocks[block].line for block in loop.body if self.blocks[block].test}
            tests |= {
                block
                for block in graph.predecessors[loop.head]
                if self.blocks[block].test and self.blocks[block].line in lines
            }
        edges = ((block, each) for block in tests for each in graph.successors[block])
        return {(block, each) for block, each in edges if each not in loop.body}

    def definitions(
        self, path: Path, ends: Iterable[int], *, in_first_round: bool = False
    ) -> tuple[list[tuple[int, Effect]], bool]:
        """Return the writes that can give `path` its value at the end of one of these blocks.

        The second result says whether it may still have its value from the start of the function.
        A resume comes to every loop `in_first_round`.
        """
        before = self.graph.entries if in_first_round else self.graph.predecessors.__getitem__
        writes = [
            (at, each)
            for at, each in self.touching(path, "bind", "reset")
            if each.path.covers(path)
        ]
        last_kill = {at: each for at, each in writes if each.is_certain}
        reached = walk(ends, lambda at: () if at in last_kill else before(at))
        found = [
            (at, each)
            for at, each in writes
            if at in reached and (not each.is_certain or last_kill[at] is each)
        ]
        return found, 0 in reached and 0 not in last_kill
