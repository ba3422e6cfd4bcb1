"""The variables of one frame, as they are at this moment."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

from reprieve.pytorch.script import values
from reprieve.pytorch.script.expressions import GLOBAL, LOCAL, Constant, Expression, Operation, Path
from reprieve.pytorch.script.values import MISSING


class Scope:
    """This keeps the frame's values alive, so it must not outlast one look at the stack."""

    def __init__(self, frame: FrameType, own_package: str) -> None:
        self.code = frame.f_code
        self.offset = frame.f_lasti
        self.globals = frame.f_globals
        self.own_package = own_package
        self._builtins = frame.f_builtins
        self._is_function = bool(self.code.co_flags & inspect.CO_OPTIMIZED)
        self._locals = _locals_of(frame) if self._is_function else frame.f_locals

    def is_script(self, module_globals: dict[str, Any]) -> bool:
        return values.is_script(module_globals, self.own_package)

    def is_script_class(self, kind: type) -> bool:
        module = values.attributes(sys.modules.get(kind.__module__))
        return self.is_script({**module, "__name__": kind.__module__})

    def variables(self) -> list[Path]:
        paths = [Path(name, GLOBAL) for name in self.globals]
        paths += [Path(name, LOCAL if self._is_function else GLOBAL) for name in self._locals]
        return [path for path in paths if not path.root.startswith("__")]

    def own_values(self) -> list[Any]:
        return list(self._locals.values())

    def value(self, expression: Expression | None) -> Any:
        """Return the value of an expression, or `MISSING` if that would take running any code."""
        match expression:
            case Constant(value):
                return value
            case Path():
                found = list(self.trail(expression))
                return found[-1] if len(found) > len(expression.keys) else MISSING
            case Operation("attribute" | "item" as kind, (owner, key)):
                return values.part(self.value(owner), kind, self.value(key))
        return MISSING

    def trail(self, path: Path) -> Iterator[Any]:
        """Yield the value of each prefix of a path, for as long as there is one."""
        value = self._root(path)
        for kind, key in path.keys:
            if value is MISSING:
                return
            yield value
            value = values.part(value, kind, key)
        if value is not MISSING:
            yield value

    def known_prefix(self, path: Path) -> Path:
        """Cut off the methods and properties at the end of a path."""
        return path.prefix(max(len(list(self.trail(path))) - 1, 0))

    def is_of_process(self, path: Path) -> bool:
        """Whether a path leads into a library's globals, a logger or the like."""
        for value in self.trail(path):
            if values.is_a(value, ModuleType) and not self.is_script(values.attributes(value)):
                return True
            if values.belongs_to_process(value):
                return True
        return False

    def _root(self, path: Path) -> Any:
        if path.home == LOCAL:
            return self._locals.get(path.root, MISSING)
        if path.home != GLOBAL:
            return values.attributes(sys.modules.get(path.home)).get(path.root, MISSING)
        if not self._is_function and path.root in self._locals:
            return self._locals[path.root]
        return self.globals.get(path.root, self._builtins.get(path.root, MISSING))


def _locals_of(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    copy = dict(snapshot)
    # Before Python 3.13 the frame keeps this dict, which would keep one step's tensors alive for
    # good. It is emptied, unless the script or a debugger has it too.
    if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3 and frame.f_trace is None:
        snapshot.clear()
    return copy
