"""Names the global and nonlocal variables that hooks, modules and datasets assign.

Their methods are called by a library, so the look at the script's loop does not come to them.
"""

from __future__ import annotations

import dis
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from reprieve.event import Finding
from reprieve.pytorch import inexact
from reprieve.pytorch.attributes import access, rules
from reprieve.pytorch.attributes.originals import MISSING, is_same

_STORES = {dis.opmap["STORE_GLOBAL"], dis.opmap["STORE_DEREF"]}


@attrs.frozen
class _Variable:
    name: str
    method: Any  # It is a function, which a type checker would take for a bound method.

    def read(self) -> Any:
        free = self.method.__code__.co_freevars
        if self.name not in free or self.method.__closure__ is None:
            return self.method.__globals__.get(self.name, MISSING)
        try:
            return self.method.__closure__[free.index(self.name)].cell_contents
        except ValueError:  # Nothing has been assigned to it yet.
            return MISSING


class OuterVariables:
    def __init__(self, is_ignored: Callable[[str], bool]) -> None:
        self._is_ignored = is_ignored
        self._classes: set[type] = set()
        self._first_values: dict[_Variable, Any] = {}

    def watch(self, kind: type) -> None:
        for base in set(access.own_classes(kind)) - self._classes:
            self._classes.add(base)
            self._first_values |= {each: each.read() for each in _assigned_by(base)}

    def remember(self) -> None:
        self._first_values = {each: each.read() for each in self._first_values}

    def warn_of_changes(self) -> None:
        for variable, first in list(self._first_values.items()):
            name, now = variable.name, variable.read()
            is_of_process = rules.is_handle_type(type(now)) or rules.clock_of(name, now)
            if is_same(first, now) or is_of_process or rules.is_cache(name):
                continue
            del self._first_values[variable]
            if not self._is_ignored(name):
                problem = f"a resume resets `{name}`, which {variable.method.__qualname__} assigns"
                remedy = (
                    "keep it in an attribute of that object, or in state. If that does not matter, "
                    f"set ignore=[{name!r}]"
                )
                inexact.warn(Finding("variable", problem, remedy))


def _assigned_by(kind: type) -> Iterator[_Variable]:
    for name, member in vars(kind).items():
        if name == "__init__" or not isinstance(member, types.FunctionType):
            continue
        method = inspect.unwrap(member)
        code = getattr(method, "__code__", None)
        if code is None or _STORES.isdisjoint(code.co_code[::2]):
            continue
        for instruction in dis.get_instructions(code):
            is_outer = (
                instruction.opname == "STORE_GLOBAL" or instruction.argval in code.co_freevars
            )
            if instruction.opcode in _STORES and is_outer:
                yield _Variable(instruction.argval, method)
