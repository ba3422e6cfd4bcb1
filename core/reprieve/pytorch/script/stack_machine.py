"""Runs bytecode on symbolic values. All that differs between Python's opcodes is here.

An opcode that is not listed takes its operands, as `dis.stack_effect` counts them, and leaves one
result. So a new version of Python makes the analysis less sharp at worst.
"""

from __future__ import annotations

import dis
import sys
from typing import Literal, TypeAlias

import attrs

from reprieve.pytorch.script.expressions import (
    GLOBAL,
    LOCAL,
    Call,
    Constant,
    Expression,
    Operation,
    Path,
)

NULL = Operation("null")  # What the interpreter keeps on the stack for itself.
_SHADOWED = Operation("shadowed")  # The value that an inlined comprehension will put back.

_CALLS = ("CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX")
_IGNORED = (
    *("NOP", "RESUME", "PRECALL", "EXTENDED_ARG", "NOT_TAKEN", "MAKE_CELL", "COPY_FREE_VARS"),
    *("TO_BOOL", "GET_ITER", "GET_YIELD_FROM_ITER", "GEN_START", "SETUP_ANNOTATIONS"),
)
_WITHOUT_RESULT = ("POP_", "JUMP", "END_", "DELETE_", "STORE_", "SETUP_FINALLY", "RERAISE", "RAISE")
_DISPLAYS = ("BUILD_TUPLE", "BUILD_LIST", "BUILD_SET", "BUILD_MAP", "BUILD_CONST_KEY_MAP")
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}


@attrs.frozen
class Event:
    """One thing that a block does. A `store` puts `value` into `subject`."""

    kind: Literal["read", "store", "call", "return"]
    subject: Expression
    value: Expression = NULL


Stack: TypeAlias = list[Expression]


def is_call(instruction: dis.Instruction) -> bool:
    return instruction.opname in _CALLS


def stack_effect(instruction: dis.Instruction, *, jump: bool = False) -> int:
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


class StackMachine:
    """Runs the instructions of one basic block, and collects its events."""

    def __init__(self, stack: Stack) -> None:
        self.stack = list(stack)
        self.events: list[Event] = []
        self._keywords: object = ()

    def pop(self, count: int) -> list[Expression]:
        taken = [self.stack.pop() if self.stack else NULL for _ in range(count)]
        return taken[::-1]

    def run(self, instruction: dis.Instruction, constants: tuple[object, ...]) -> None:
        name = instruction.opname
        if name in _IGNORED:
            return
        if name == "KW_NAMES":
            self._keywords = constants[instruction.arg or 0]
        elif is_call(instruction):
            self._call(instruction)
        elif not (self._variable(instruction) or self._part(instruction)):
            self._other(instruction)

    def _variable(self, instruction: dis.Instruction) -> bool:
        name, variables = instruction.opname, instruction.argval
        words = name.split("_")
        if name == "LOAD_FAST_AND_CLEAR":
            self.stack.append(_SHADOWED)
            return True
        is_variable = words[-1] in ("NAME", "GLOBAL", "DEREF") or "FAST" in words
        if not is_variable or words[0] not in ("LOAD", "STORE") or "FROM" in words:
            return False
        home = GLOBAL if words[-1] in ("NAME", "GLOBAL") else LOCAL
        # From 3.13 on, one instruction may load or store two variables.
        verbs = [word for word in words if word in ("LOAD", "STORE")]
        names = variables if isinstance(variables, tuple) else (variables,)
        for verb, variable in zip(verbs, names, strict=True):
            path = Path(variable, home)
            if verb == "LOAD":
                if name == "LOAD_GLOBAL" and stack_effect(instruction) == 2:
                    self.stack.append(NULL)
                self.stack.append(path)
                self.events.append(Event("read", path))
            elif (value := self.pop(1)[0]) is not _SHADOWED:
                self.events.append(Event("store", path, value))
        return True

    def _part(self, instruction: dis.Instruction) -> bool:
        name = instruction.opname
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            part = self._select("attribute", self.pop(1)[0], Constant(instruction.argval))
            self.stack += [NULL] * stack_effect(instruction) + [part]
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
            self.stack.append(self._select("item", *self.pop(2)))
        elif name == "STORE_ATTR":
            value, owner = self.pop(2)
            self._store_part("attribute", owner, Constant(instruction.argval), value)
        elif name == "STORE_SUBSCR":
            value, owner, key = self.pop(3)
            self._store_part("item", owner, key, value)
        elif name == "STORE_SLICE":
            value, owner, *bounds = self.pop(4)
            self._store_part("item", owner, Operation("BUILD_SLICE", tuple(bounds)), value)
        else:
            return False
        return True

    def _select(
        self, kind: Literal["attribute", "item"], owner: Expression, key: Expression
    ) -> Expression:
        if not (isinstance(owner, Path) and isinstance(key, Constant)):
            return Operation(kind, (owner, key))
        if not isinstance(key.value, (str, int)):
            return Operation(kind, (owner, key))
        # Only the part is read, and not all of its owner.
        if self.events and self.events[-1].kind == "read" and self.events[-1].subject is owner:
            self.events.pop()
        path = owner / (kind, key.value)
        self.events.append(Event("read", path))
        return path

    def _store_part(
        self,
        kind: Literal["attribute", "item"],
        owner: Expression,
        key: Expression,
        value: Expression,
    ) -> None:
        target = self._select(kind, owner, key)
        if isinstance(target, Path):
            self.events.pop()
        self.events.append(Event("store", target, value))

    def _call(self, instruction: dis.Instruction) -> None:
        name, keywords = instruction.opname, self._keywords
        count = 1 - stack_effect(instruction)
        if name == "CALL":  # In 3.11 the effect is shared with PRECALL.
            count = (instruction.arg or 0) + 2
        operands = [each for each in self.pop(count) if each is not NULL] or [NULL]
        if name.endswith("_KW") and isinstance(last := operands.pop(), Constant):
            keywords = last.value
        function, *arguments = operands
        if name == "CALL_FUNCTION_EX":
            arguments = [Operation("starred", tuple(arguments))]
        call = Call(function, tuple(arguments), keywords if isinstance(keywords, tuple) else ())
        self._keywords = ()
        self.stack.append(call)
        self.events.append(Event("call", call))

    def _other(self, instruction: dis.Instruction) -> None:
        name, stack, argument = instruction.opname, self.stack, instruction.arg or 0
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(Constant(instruction.argval))
        elif name == "PUSH_NULL":
            stack.append(NULL)
        elif name in ("COPY", "DUP_TOP", "DUP_TOP_TWO"):
            top = self.pop(argument or stack_effect(instruction))
            stack += top + (top[:1] if name == "COPY" else top)
        elif name == "SWAP":
            top = self.pop(argument)
            stack += [top[-1], *top[1:-1], top[0]]
        elif name.startswith("ROT_"):
            top = self.pop(_ROTATIONS.get(name, argument))
            stack += [top[-1], *top[:-1]]
        elif name in ("UNPACK_SEQUENCE", "UNPACK_EX"):
            stack += _unpacked(self.pop(1)[0], stack_effect(instruction) + 1)[::-1]
        elif name == "FOR_ITER":
            stack.append(Operation("element", tuple(stack[-1:])))
        elif name == "RETURN_VALUE":
            self.events.append(Event("return", self.pop(1)[0]))
        elif name == "RETURN_CONST":
            self.events.append(Event("return", Constant(instruction.argval)))
        elif name == "RETURN_GENERATOR" and sys.version_info < (3, 13):
            stack.append(NULL)
        else:
            self._compute(instruction)

    def _compute(self, instruction: dis.Instruction) -> None:
        name, effect = instruction.opname, stack_effect(instruction)
        if name.startswith(_WITHOUT_RESULT) or effect > 0:
            self.pop(max(-effect, 0))
            self.stack += [Operation(name)] * effect
            return
        if name in _DISPLAYS:
            name = "display"
        elif name == "BINARY_MODULO" or (name == "BINARY_OP" and instruction.argrepr == "%"):
            name = "%"
        elif name.startswith("INPLACE_") or (name == "BINARY_OP" and "=" in instruction.argrepr):
            name = "in place"
        elif name == "UNARY_NOT":
            name = "not"
        elif name == "COMPARE_OP":
            name = instruction.argval
        elif name == "IS_OP" and self.stack[-1:] == [Constant(None)]:
            test = Operation("is None", (self.pop(2)[0],))
            self.stack.append(Operation("not", (test,)) if instruction.arg else test)
            return
        self.stack.append(Operation(name, tuple(self.pop(1 - effect))))


def _unpacked(whole: Expression, count: int) -> list[Expression]:
    if isinstance(whole, Operation) and whole.name == "display" and len(whole.operands) == count:
        return list(whole.operands)
    if isinstance(whole, Constant) and isinstance(whole.value, tuple) and len(whole.value) == count:
        return [Constant(item) for item in whole.value]
    return [Operation("unpacked", (whole, Constant(index))) for index in range(count)]
