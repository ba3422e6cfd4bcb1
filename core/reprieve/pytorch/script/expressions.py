"""The symbolic values in which the analysis speaks of the script's code."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Literal, TypeAlias

import attrs

# These are values of `Path.home`. Any other is the name of a module, or marks a callee's locals.
LOCAL = ""
GLOBAL = "."

# A step from an object to a part of it: an attribute, an item, or a cell of a function's closure.
Key: TypeAlias = tuple[Literal["attribute", "item", "cell"], object]


@attrs.frozen(cache_hash=True)
class Path:
    """A variable, or a part of one that has a fixed name, such as `self.stats["loss"]`."""

    root: str
    home: str = LOCAL
    keys: tuple[Key, ...] = ()

    def __truediv__(self, key: Key) -> Path:
        return Path(self.root, self.home, (*self.keys, key))

    def prefix(self, length: int) -> Path:
        return Path(self.root, self.home, self.keys[:length])

    def covers(self, other: Path) -> bool:
        """Whether `other` is this path or a part of it."""
        is_same_root = self.root == other.root and self.home == other.home
        return is_same_root and other.keys[: len(self.keys)] == self.keys

    def overlaps(self, other: Path) -> bool:
        return self.covers(other) or other.covers(self)

    @property
    def last_name(self) -> str:
        return str(self.keys[-1][1]) if self.keys else self.root

    def __str__(self) -> str:
        text = self.root
        for kind, key in self.keys:
            if kind == "item":
                text += f'["{key}"]' if isinstance(key, str) else f"[{key}]"
            else:
                text = f"{text}.{key}" if kind == "attribute" else str(key)
        return text


@attrs.frozen
class Constant:
    value: object


@attrs.frozen
class Operation:
    """Any other expression. These names have a meaning, and the rest are those of opcodes:

    attribute, item   A part that no `Path` names. The operands are the object and the key.
    element           What a `for` statement draws from its operand.
    unpacked          One of the targets of an unpacking. The second operand is its index.
    display           A tuple, list, set or dict that is written out.
    either            The value of one of several branches.
    in place          The result of an augmented assignment, such as `+=`.
    %, not, is None   The same as in Python, and so are the comparisons.
    """

    name: str
    operands: tuple[Expression, ...] = ()


@attrs.frozen
class Call:
    """The last of the `arguments` have the names in `keywords`."""

    function: Expression
    arguments: tuple[Expression, ...] = ()
    keywords: tuple[str, ...] = ()

    @property
    def positional(self) -> tuple[Expression, ...]:
        return self.arguments[: len(self.arguments) - len(self.keywords)]

    @property
    def named(self) -> dict[str, Expression]:
        return dict(zip(self.keywords, self.arguments[len(self.positional) :], strict=True))

    @property
    def name(self) -> str:
        """The last word of the function's name, as the script spells it."""
        match self.function:
            case Path() as path:
                return path.last_name
            case Operation("attribute", (_, Constant(name))):
                return str(name)
        return ""

    @property
    def receiver(self) -> Expression | None:
        """The object whose method is called."""
        match self.function:
            case Path(keys=(*_, ("attribute", _))) as path:
                return path.prefix(-1)
            case Operation("attribute", (owner, _)):
                return owner
        return None


Expression: TypeAlias = Path | Constant | Operation | Call


def children(expression: Expression) -> tuple[Expression, ...]:
    if isinstance(expression, Call):
        return (expression.function, *expression.arguments)
    return expression.operands if isinstance(expression, Operation) else ()


def parts(expression: Expression) -> Iterator[Expression]:
    """Yield an expression and everything in it."""
    pending = [expression]
    while pending:
        yield (part := pending.pop())
        pending += children(part)


def paths_in(expression: Expression) -> list[Path]:
    return [part for part in parts(expression) if isinstance(part, Path)]


def container_of(expression: Expression | None) -> Path | None:
    """Return the path that an expression is a part of, such as `rows` for `rows[i].data`."""
    while isinstance(expression, Operation) and expression.name in ("attribute", "item"):
        expression = expression.operands[0]
    return expression if isinstance(expression, Path) else None


def renamed(expression: Expression, rename: Callable[[Path], Path]) -> Expression:
    match expression:
        case Path():
            return rename(expression)
        case Operation(name, operands):
            return Operation(name, tuple(renamed(each, rename) for each in operands))
        case Call(function, arguments, keywords):
            arguments = tuple(renamed(each, rename) for each in arguments)
            return Call(renamed(function, rename), arguments, keywords)
    return expression
