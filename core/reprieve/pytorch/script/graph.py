"""The control flow of one function: its loops, and walks over its blocks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import attrs


@attrs.frozen(eq=False)
class Loop:
    head: int
    body: frozenset[int]  # The blocks from which the loop can go round again. The head is one.


def walk(starts: Iterable[int], neighbours: Callable[[int], Iterable[int]]) -> set[int]:
    """Return `starts`, and all that can be reached from them."""
    seen = set(starts)
    pending = list(seen)
    while pending:
        for block in neighbours(pending.pop()):
            if block not in seen:
                seen.add(block)
                pending.append(block)
    return seen


class Graph:
    """The blocks that can be reached from the first one, which is 0."""

    def __init__(self, successors: Mapping[int, Sequence[int]]) -> None:
        reachable = sorted(walk([0], successors.__getitem__))
        self.successors = {block: successors[block] for block in reachable}
        self.predecessors: dict[int, list[int]] = {block: [] for block in reachable}
        for block in reachable:
            for successor in successors[block]:
                self.predecessors[successor].append(block)

    @functools.cached_property
    def loops(self) -> list[Loop]:
        """The natural loops, with each one before those that are around it."""
        tails: dict[int, list[int]] = {}
        seen, open_blocks = {0}, {0}
        trail = [(0, iter(self.successors[0]))]
        while trail:
            block, rest = trail[-1]
            successor = next(rest, None)
            if successor is None:
                open_blocks.remove(trail.pop()[0])
            elif successor in open_blocks:
                tails.setdefault(successor, []).append(block)
            elif successor not in seen:
                seen.add(successor)
                open_blocks.add(successor)
                trail.append((successor, iter(self.successors[successor])))
        loops = [Loop(head, self._body(head, ends)) for head, ends in tails.items()]
        return sorted(loops, key=lambda loop: len(loop.body))

    def _body(self, head: int, tails: Iterable[int]) -> frozenset[int]:
        body = walk(tails, lambda block: () if block == head else self.predecessors[block])
        return frozenset(body | {head})

    def entries(self, block: int) -> list[int]:
        """Return the predecessors of a block, without those that close a loop."""
        body = self._bodies.get(block, ())
        return [each for each in self.predecessors[block] if each not in body]

    @functools.cached_property
    def _bodies(self) -> dict[int, frozenset[int]]:
        return {loop.head: loop.body for loop in self.loops}

    def loops_around(self, block: int) -> list[Loop]:
        return [loop for loop in self.loops if block in loop.body]

    def within_round(self, loop: Loop, start: int, avoiding: Collection[int] = ()) -> set[int]:
        """Return what can follow `start` until the loop goes round. That includes the head then."""

        def onward(block: int) -> Iterable[int]:
            if block == loop.head or block in avoiding:
                return ()
            return (each for each in self.successors[block] if each in loop.body)

        return walk((each for each in self.successors[start] if each in loop.body), onward)

    def every_round_passes(self, loop: Loop, blocks: Collection[int]) -> bool:
        return loop.head in blocks or loop.head not in self.within_round(loop, loop.head, blocks)

    def precedes(self, loop: Loop, blocks: Collection[int], later: int) -> bool:
        """Whether each round of the loop that comes to `later` has passed one of `blocks`."""
        if loop.head in blocks or later in blocks:
            return True
        return later != loop.head and later not in self.within_round(loop, loop.head, blocks)
