"""Named tuples, dataclasses, namespaces and enum members, which are data with a class on it.

A checkpoint names such a class, and a load looks for it among the classes that the script has
already defined. Nothing is imported, and none of the class's methods is called.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import enum
import types
from typing import Any

from reprieve.pytorch.attributes import access
from reprieve.util.caching import per_class

_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
# An output of a transformers model is a dataclass and an OrderedDict at once.
_BASES: tuple[Any, ...] = (types.SimpleNamespace, collections.OrderedDict, dict, object)


@per_class
def is_record_type(kind: type) -> bool:
    if issubclass(kind, tuple):
        return hasattr(kind, "_fields")
    is_declared = dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__")
    if not (is_declared or kind in _NAMESPACES) or hasattr(kind, "__del__"):
        return False
    is_ours = kind.__module__.startswith("reprieve.")
    has_own_state = hasattr(kind, "state_dict")
    return (
        not is_ours and not has_own_state and any(kind.__new__ is base.__new__ for base in _BASES)
    )


def fields_of(record: Any) -> dict[str, Any]:
    if isinstance(record, tuple):
        return dict(zip(record._fields, record, strict=True))  # type: ignore[attr-defined]
    return dict(access.attributes(record))


def build(kind: Any, fields: dict[str, Any]) -> Any:
    """Make a record without running any code of its class."""
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values())
    base = next(base for base in _BASES if issubclass(kind, base))
    record = base.__new__(kind)
    for name, value in fields.items():
        if isinstance(record, dict):
            vars(record)[name] = value
            if value is not None:
                base.__setitem__(record, name, value)
        else:
            access.assign(record, name, value)
    return record


def is_mutable(record: object) -> bool:
    """A frozen record may be shared, as a default value is, so it is never filled in place."""
    return type(record).__setattr__ in (object.__setattr__, types.SimpleNamespace.__setattr__)


def name_of(kind: type) -> list[str]:
    return [kind.__module__, kind.__qualname__]


class ClassFinder:
    """Rebuilds records and enum members. `missing` lists the classes that were not found."""

    def __init__(self) -> None:
        self.missing: set[str] = set()
        self._found: dict[tuple[str, str], list[type]] = {}

    def record(self, name: list[str], fields: dict[str, Any], *, is_tuple: bool) -> Any:
        for kind in self._classes(name, tuple if is_tuple else object):
            fits = list(getattr(kind, "_fields", ())) == list(fields) or not is_tuple
            if is_record_type(kind) and issubclass(kind, tuple) == is_tuple and fits:
                return build(kind, fields)
        self.missing.add(name[1])
        return tuple(fields.values()) if is_tuple else build(types.SimpleNamespace, fields)

    def member(self, name: list[str], member: str) -> Any:
        for kind in self._classes(name, enum.Enum):
            if member in (members := kind.__members__):  # type: ignore[attr-defined]
                return members[member]
        self.missing.add(name[1])
        return member

    def _classes(self, name: list[str], base: type) -> list[type]:
        """Return the defined classes of this name: those of the same module, and newest, first."""
        module, qualified = name
        if (module, qualified) not in self._found:
            matches = [kind for kind in _subclasses(base) if kind.__qualname__ == qualified]
            # A script that is started in another way has another module name than before.
            matches.sort(key=lambda kind: kind.__module__ == module)
            self._found[module, qualified] = matches[::-1]
        return self._found[module, qualified]


def _subclasses(base: type) -> list[type]:
    found, seen = [base], {id(base)}
    subclass: type
    for kind in found:
        for subclass in type.__subclasses__(kind):
            if id(subclass) not in seen:
                seen.add(id(subclass))
                found.append(subclass)
    return found
