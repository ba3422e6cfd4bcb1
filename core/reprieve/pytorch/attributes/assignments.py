"""Reads from a class's bytecode which attributes of `self` its methods assign."""

from __future__ import annotations

import dis
import inspect
import itertools
import types
from collections.abc import Collection, Iterator

import attrs

from reprieve.pytorch.attributes import rules
from reprieve.util.caching import per_class

_STORE_ATTR = bytes([dis.opmap["STORE_ATTR"]])
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_CLOCK_FUNCTIONS = ("monotonic", "perf_counter", "default_timer", "time_ns", "monotonic_ns")
# A framework assigns these, but it is the user who changes them.
_FOR_THE_USER = frozenset({"_hparams", "training"})


def _methods(kind: type) -> Iterator[types.CodeType]:
    """Yield the code of each method of this very class that assigns some attribute."""
    for member in vars(kind).values():
        function = member.fset if isinstance(member, property) else member
        if isinstance(function, types.FunctionType):
            code = getattr(inspect.unwrap(function), "__code__", function.__code__)
            if code.co_argcount and _STORE_ATTR in code.co_code[::2]:
                yield code


def _accesses(code: types.CodeType) -> Iterator[tuple[int, str, bool]]:
    """Yield the basic block and the name of each access to `self`, and whether it assigns."""
    block, has_self = 0, False
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        block += instruction.is_jump_target or instruction.opcode in _JUMPS
        if name in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR") and has_self:
            yield block, argument, name == "STORE_ATTR"
        # An augmented assignment copies `self` on the stack before it reads the attribute.
        if name not in ("EXTENDED_ARG", "COPY", "DUP_TOP"):
            # From Python 3.13 on, one instruction may load two variables.
            last = argument[-1] if isinstance(argument, tuple) and argument else argument
            has_self = ("LOAD_FAST" in name or name == "LOAD_DEREF") and last == code.co_varnames[0]


@per_class
def _assigned_by(kind: type) -> frozenset[str]:
    # The Trainer of transformers is large, and only few of its methods assign anything.
    accesses = itertools.chain.from_iterable(map(_accesses, _methods(kind)))
    return frozenset(name for _, name, assigns in accesses if assigns)


@per_class
def owned_by_framework(kind: type) -> frozenset[str]:
    """Return the attributes that the framework's classes among the bases of `kind` assign."""
    bases = filter(rules.is_framework_class, kind.__mro__)
    return frozenset().union(*map(_assigned_by, bases)) - _FOR_THE_USER


@attrs.frozen
class Uses:
    read: frozenset[str]  # An attribute that is only counted up, as by `+=`, is not among these.
    assigned: frozenset[str]


def used_by(kind: type, method: str) -> Uses:
    """Return the attributes, of any object, that a method and the methods that it calls use."""
    known = _known_uses(kind)
    if method not in known:
        known[method] = _find_uses(kind, method)
    return known[method]


@per_class
def _known_uses(kind: type) -> dict[str, Uses]:
    return {}


def _find_uses(kind: type, method: str) -> Uses:
    read: set[str] = set()
    assigned: set[str] = set()
    pending = _code_of(kind, method)
    seen = set(pending)
    while pending:
        code = pending.pop()
        found = [each for each in code.co_consts if isinstance(each, types.CodeType)]
        for previous, instruction in itertools.pairwise(dis.get_instructions(code)):
            name, argument = instruction.opname, instruction.argval
            if name == "STORE_ATTR":
                assigned.add(argument)
            elif name in _LOADS and previous.opname not in ("COPY", "DUP_TOP"):
                read.add(argument)
                found += _code_of(kind, argument)
            elif name == "LOAD_GLOBAL" and argument in ("vars", "getattr"):
                read.add("__dict__")
        pending += set(found) - seen
        seen.update(found)
    return Uses(frozenset(read), frozenset(assigned))


def _code_of(kind: type, name: str) -> list[types.CodeType]:
    members = (vars(base).get(name) for base in kind.__mro__)
    functions = (each.fget if isinstance(each, property) else each for each in members)
    plain = (inspect.unwrap(each) for each in functions if isinstance(each, types.FunctionType))
    return [each.__code__ for each in plain if hasattr(each, "__code__")]


def guards_of(kind: type, names: Collection[str]) -> set[str]:
    """Return the attributes that tell `kind` whether those in `names` have to be made again.

    In `if shard != self.shard: self.rows = load(shard); self.shard = shard`, the guard of `rows` is
    `shard`. To restore a guard without what it guards would leave the object with the wrong rows.
    """
    return {guard for name, guard in _guard_pairs(kind) if name in names}


@per_class
def _guard_pairs(kind: type) -> frozenset[tuple[str, str]]:
    pairs: set[tuple[str, str]] = set()
    methods = [code for base in _users_bases(kind) for code in _methods(base)]
    assigned_in = {
        code.co_name: [name for _, name, assigns in _accesses(code) if assigns] for code in methods
    }
    for code in methods:
        tested: set[str] = set()
        # For each attribute that has been read, what has been assigned since.
        since: dict[str, set[str]] = {}
        for _, group in itertools.groupby(_accesses(code), key=lambda access: access[0]):
            accesses = [(name, assigns) for _, name, assigns in group]
            assigned = {name for name, assigns in accesses if assigns}
            assigned.update(each for name, _ in accesses for each in assigned_in.get(name, ()))
            pairs.update(itertools.product(assigned, assigned & tested))
            for flag, guarded in since.items():
                # A flag may be set after a `with` or a `try`, and so in a later block.
                if flag in assigned and rules.is_flag(flag):
                    pairs.update((name, flag) for name in guarded)
                guarded |= assigned
            read = {name for name, assigns in accesses if not assigns}
            since |= {name: set() for name in read - tested}
            tested |= read
    return frozenset(pairs)


def _users_bases(kind: type) -> Iterator[type]:
    return itertools.filterfalse(rules.is_framework_class, kind.__mro__)


@per_class
def set_from_clocks(kind: type) -> frozenset[str]:
    """Return the attributes that some statement assigns after it has read a clock."""
    found: set[str] = set()
    for code in (code for base in _users_bases(kind) for code in _methods(base)):
        readings, has_reading = set(_CLOCK_FUNCTIONS), False
        for instruction in dis.get_instructions(code) if readings & set(code.co_names) else ():
            name, argument = instruction.opname, instruction.argval
            names = set(argument if isinstance(argument, tuple) and "FAST" in name else [name])
            names.update([argument] if isinstance(argument, str) and "CONST" not in name else [])
            if name.startswith("STORE_") and has_reading:
                (found if name == "STORE_ATTR" else readings).update(names - {name})
            ends_statement = name.startswith(("STORE_", "POP_"))
            has_reading = not ends_statement and (has_reading or bool(names & readings))
    return frozenset(found)
