"""Finds the variables that the code after a guarded block needs from a loop that did not run."""

from __future__ import annotations

from types import CodeType, FrameType

from reprieve.event import Finding
from reprieve.pytorch.script import values
from reprieve.pytorch.script.bytecode import blocks_of, outer_reads
from reprieve.pytorch.script.calls import Tracer
from reprieve.pytorch.script.effects import Flow
from reprieve.pytorch.script.expressions import Constant, Expression, Path, parts
from reprieve.pytorch.script.graph import walk
from reprieve.pytorch.script.place import block_at, outcome_of, pruned, tested_path
from reprieve.pytorch.script.scope import Scope


def needed_after(
    frame: FrameType, own_package: str, entered_at: int, *, finished: bool, in_rerun: bool = False
) -> list[str]:
    """Return the unset variables that a frame, which is leaving the block, is about to read.

    With `in_rerun`, return those that would be unset if the block's loops had not run.
    """
    scope = Scope(frame, own_package)
    blocks = blocks_of(scope.code)
    at, entry = block_at(scope, scope.offset), block_at(scope, entered_at)
    stored = (
        event.subject
        for start, block in blocks.items()
        for event in block.events
        if event.kind == "store" and start > entry
    )
    unset = [
        path
        for path in dict.fromkeys(each for each in stored if isinstance(each, Path))
        if not path.keys and (in_rerun or scope.value(path) is values.MISSING)
    ]
    if not unset:
        return []
    later = frozenset(walk(blocks[at].successors, lambda start: blocks[start].successors))
    whole = Tracer(scope, at).flow(later)

    def decide(block: int, test: Expression) -> bool | None:
        path = tested_path(test)
        if path is None or block not in later:
            return None
        if path.keys and values.is_named(scope.value(path.prefix(-1)), "reprieve.Run"):
            return {"finished": finished, "resumed": True}.get(path.last_name)
        is_set_later = any(start in later for start, _ in whole.touching(path, "bind"))
        return None if is_set_later else outcome_of(scope, test)

    flow = pruned(whole, decide)
    if at not in flow.effects:
        return []
    looped = {start for loop in flow.graph.loops if entry not in loop.body for start in loop.body}

    def is_left_to_loop(path: Path) -> bool:
        binds = [start for start, _ in flow.touching(path, "bind") if start <= at]
        in_loop = [entry < start and start in looped for start in binds]
        is_argument = path.root in scope.code.co_varnames[: scope.code.co_argcount]
        return any(in_loop) and not (in_rerun and (is_argument or not all(in_loop)))

    return [
        path.root
        for path in unset
        if is_left_to_loop(path)
        and (
            flow.exposed_reads(path, flow.graph.successors[at])
            or _is_read_by_new_function(path, flow, at)
        )
    ]


def _is_read_by_new_function(path: Path, flow: Flow, at: int) -> bool:
    """A function that is defined after the block does not exist yet, so no call leads into it."""
    unwritten = flow.unwritten(path, flow.graph.successors[at]) - flow.kills(path)
    stored = (part for effect in flow.within(unwritten) for part in parts(effect.value))
    codes = (e.value for e in stored if isinstance(e, Constant) and isinstance(e.value, CodeType))
    return any(event.subject == path for code in codes for event in outer_reads(code))


def explanation(names: list[str], *, finished: bool) -> str:
    reason = "the run had already finished" if finished else "the run resumed near its end"
    return (
        f"{reason}, so its loop has not set {_listed(names)}, and the code after the block will "
        f"raise a NameError where it reads that; {_remedy(names)}"
    )


def rerun_finding(names: list[str]) -> Finding:
    problem = (
        "when the study is started again, this trial has finished and runs no epoch, so nothing "
        f"sets {_listed(names)} for the code after the block"
    )
    return Finding("variable", problem, _remedy(names))


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _remedy(names: list[str]) -> str:
    return (
        f'keep it in the state, as in `state["{names[0]}"] = {names[0]}` inside the loop, and read '
        f'`state["{names[0]}"]` after the block'
    )
