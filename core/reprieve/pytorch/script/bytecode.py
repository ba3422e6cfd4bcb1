"""Splits a code object into basic blocks, and lists what each one reads, stores and calls.

The analysis reads bytecode and not source, since the file may be gone or may have been edited.
"""

from __future__ import annotations

import dis
import functools
import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType

import attrs

from reprieve.pytorch.script.expressions import GLOBAL, Expression, Operation, Path
from reprieve.pytorch.script.stack_machine import (
    NULL,
    Event,
    Stack,
    StackMachine,
    is_call,
    stack_effect,
)

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_ALWAYS_JUMP = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD_NO_INTERRUPT")
_RETURNS = ("RETURN_VALUE", "RETURN_CONST")
_RAISES = ("RAISE_VARARGS", "RERAISE")
_SUSPENDS = ("YIELD_VALUE", "YIELD_FROM")


@attrs.frozen(kw_only=True)
class Block:
    """Straight code. A call or a yield ends a block, so a frame always waits at the end of one."""

    line: int
    events: Sequence[Event]
    successors: Sequence[int]  # If there is a `test`, the first is where it leads when it is true.
    test: Expression | None = None
    iterable: Expression | None = None  # What the block draws from, if it is the head of a `for`.
    returns: bool = False


@functools.lru_cache(maxsize=256)
def blocks_of(code: CodeType) -> Mapping[int, Block]:
    """Return the blocks that can be reached, by the offset at which they start."""
    instructions = list(dis.get_instructions(code))
    handlers = _handlers(code, instructions)
    runs = _split(instructions, {*handlers, *(target for target, _ in handlers.values())})
    following = dict(itertools.pairwise(runs))
    lines = _lines(code, instructions)
    stacks: dict[int, Stack] = {0: []}
    blocks: dict[int, Block] = {}
    pending = [0]
    while pending:  # In the order of the offsets, all branches of an expression precede their join.
        start = heapq.heappop(pending)
        block, edges = _run(code, runs[start], stacks[start], following.get(start), lines[start])
        if start in handlers:
            target, depth = handlers[start]
            edges.append((target, (stacks[start] + [NULL] * depth)[:depth]))
        blocks[start] = attrs.evolve(block, successors=[target for target, _ in edges])
        for target, stack in edges:
            if target not in stacks:
                heapq.heappush(pending, target)
            stacks[target] = _merged(stacks.get(target, stack), stack)
    return dict(sorted(blocks.items()))


def _lines(code: CodeType, instructions: Sequence[dis.Instruction]) -> dict[int, int]:
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    return {each.offset: (line := starts.get(each.offset) or line) for each in instructions}


def _handlers(
    code: CodeType, instructions: Sequence[dis.Instruction]
) -> dict[int, tuple[int, int]]:
    """Return the handler and its stack depth for the start of each `try`, from Python 3.11 on.

    A `with` is taken not to swallow errors, or nothing that is set inside one would count as set.
    """
    second = {one.offset: other.opname for one, other in itertools.pairwise(instructions)}
    by_target: dict[int, tuple[int, int]] = {}
    for entry in getattr(dis.Bytecode(code), "exception_entries", ()):
        if second.get(entry.target) != "WITH_EXCEPT_START" and not entry.lasti:
            by_target.setdefault(entry.target, (entry.start, entry.depth + 1))
    return {start: (target, depth) for target, (start, depth) in by_target.items()}


def _split(
    instructions: Sequence[dis.Instruction], more_starts: set[int]
) -> dict[int, list[dis.Instruction]]:
    starts = more_starts | {each.argval for each in instructions if each.opcode in _JUMPS}
    runs: dict[int, list[dis.Instruction]] = {}
    has_ended = True
    for each in instructions:
        if has_ended or each.offset in starts:
            run = runs[each.offset] = []
        run.append(each)
        is_last = each.opname in (*_RETURNS, *_RAISES, *_SUSPENDS)
        has_ended = is_last or each.opcode in _JUMPS or is_call(each)
    return runs


def _run(
    code: CodeType, run: Sequence[dis.Instruction], stack: Stack, following: int | None, line: int
) -> tuple[Block, list[tuple[int, Stack]]]:
    """Return a block, and the stack with which it enters each of its successors."""
    machine, last = StackMachine(stack), run[-1]
    before = stack
    for instruction in run:
        if instruction is last:
            before = list(machine.stack)
        machine.run(instruction, code.co_consts)
        # A comprehension or a lambda is taken to run where it stands.
        if isinstance(instruction.argval, CodeType) and instruction.argval.co_name.startswith("<"):
            machine.events += outer_reads(instruction.argval)
    name, top = last.opname, before[-1] if before else NULL
    edges = []
    if following is not None and name not in (*_RETURNS, *_RAISES, *_ALWAYS_JUMP):
        edges.append((following, machine.stack))
    test = None
    if last.opcode in _JUMPS and name not in ("SETUP_WITH", "SETUP_ASYNC_WITH"):
        depth = max(len(before) + stack_effect(last, jump=True), 0)
        edges.append((last.argval, (before + [NULL] * depth)[:depth]))
        if "_IF_" in name:
            test = Operation("is None", (top,)) if name.endswith("NONE") else top
            if "FALSE" not in name and "NOT" not in name:
                edges.reverse()
    block = Block(
        line=line,
        events=machine.events,
        successors=(),
        test=test,
        iterable=top if name == "FOR_ITER" else None,
        returns=name in _RETURNS,
    )
    return block, edges


def outer_reads(code: CodeType) -> Iterator[Event]:
    """Yield what a function reads of the globals, and of the function around it."""
    for block in blocks_of(code).values():
        for event in block.events:
            match event:
                case Event("read", Path(root, home)) if home == GLOBAL or root in code.co_freevars:
                    yield event


def _merged(one: Stack, other: Stack) -> Stack:
    if len(one) != len(other):
        return one
    pairs = zip(one, other, strict=True)
    return [a if a is b else Operation("either", (a, b)) for a, b in pairs]
