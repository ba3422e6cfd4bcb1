"""Reads and writes an object's attributes directly, without its properties or `__getattr__`."""

from __future__ import annotations

import contextlib
import struct
import types
from typing import Any

import torch

from reprieve.pytorch import private_api
from reprieve.pytorch.attributes import rules
from reprieve.util.caching import per_class


@per_class
def _slots(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


@per_class
def has_attributes(kind: type) -> bool:
    """Whether an instance keeps its state in attributes, which one that is written in C may not."""
    # Each slot takes a pointer, and so may the dict and the list of weak references.
    largest = object.__basicsize__ + struct.calcsize("P") * (len(_slots(kind)) + 2)
    return bool(kind.__dictoffset__ or _slots(kind)) and kind.__basicsize__ <= largest


def attributes(owner: Any) -> dict[str, Any]:
    """Return the attributes of an object or a class. The caller must not change the result."""
    kind = type(owner)
    if issubclass(kind, torch.nn.Module):
        return private_api.module_attributes(owner)
    if issubclass(kind, type):
        return {name: value for name, value in vars(owner).items() if _is_data(name, value)}
    found: dict[str, Any] = (
        object.__getattribute__(owner, "__dict__") if kind.__dictoffset__ else {}
    )
    if slots := _slots(kind):
        found = dict(found)
        for name, member in slots.items():
            with contextlib.suppress(AttributeError):  # The slot is empty.
                found[name] = member.__get__(owner)
    return found


def _is_data(name: str, value: object) -> bool:
    return not (name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__"))


def assign(owner: Any, name: str, value: object) -> None:
    if isinstance(owner, dict):
        owner[name] = value
    elif isinstance(owner, torch.nn.Module):
        private_api.module_table(owner, name, value)[name] = value
    elif isinstance(owner, type):
        setattr(owner, name, value)
    elif name in _slots(type(owner)):
        _slots(type(owner))[name].__set__(owner, value)
    else:
        vars(owner)[name] = value


def delete(owner: Any, name: str) -> None:
    if isinstance(owner, torch.nn.Module):
        private_api.module_table(owner, name, None).pop(name, None)
    elif name in attributes(owner):
        (type.__delattr__ if isinstance(owner, type) else object.__delattr__)(owner, name)


@per_class
def own_classes(kind: type) -> tuple[type, ...]:
    """Return the user's classes among the bases of `kind`. They may keep state for instances."""
    return tuple(base for base in kind.__mro__ if rules.is_users_module(str(base.__module__)))
