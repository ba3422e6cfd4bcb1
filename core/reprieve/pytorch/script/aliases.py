"""Finds the variables that a resume restores because they began as an entry of the state.

After `state = {"x": x}`, a loop may write `x = state["x"] = new`. A resume fills the entry's first
value in place, and `x` is that same object. This holds only while the new value fits into it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import attrs

from reprieve.pytorch.script import values
from reprieve.pytorch.script.expressions import Path
from reprieve.pytorch.script.losses import Loss, LostVariable
from reprieve.pytorch.script.scope import Scope


@attrs.frozen(kw_only=True)
class _Alias:
    key: str
    form: object
    first: Callable[[], Any] | None  # A weak reference, for a tensor or an array.


class Aliases:
    """Build this before anything is restored. `frame` is the one that enters the guard."""

    def __init__(self, frame: FrameType, package: str, state: Mapping[str, Any]) -> None:
        self._code, self._package, self._state = frame.f_code, package, state
        self._by_path: dict[Path, _Alias] = {}
        keys = {id(value): key for key, value in state.items() if _form_of(value)}
        scope = Scope(frame, package)
        for path in scope.variables() if keys else ():
            if id(value := scope.value(path)) in keys:
                first = weakref.ref(value) if values.is_array(value) else None
                self._by_path[path] = _Alias(key=keys[id(value)], form=_form_of(value), first=first)

    def restores(self, loss: Loss, frames: Callable[[], list[FrameType]]) -> bool:
        """Whether a checkpoint of this moment would bring the variable back after all."""
        if not isinstance(loss, LostVariable) or loss.origin.code is not self._code:
            return False
        alias = self._by_path.get(loss.path)
        if alias is None or loss.is_set_in_block or loss.is_changed_after_step:
            return False
        value = Scope(frames()[0], self._package).value(loss.path)
        # A tensor that the script still uses elsewhere is not filled, but replaced in the state.
        first = alias.first() if alias.first else None
        is_free = first is None or first is value
        return is_free and value is self._state.get(alias.key) and _form_of(value) == alias.form


def _form_of(value: Any) -> object:
    """Return what must stay the same for a value to be filled in place, or None if it cannot be."""
    if type(value) in values.CONTAINERS:
        return type(value)
    # torch cannot swap a parameter's contents while there is a weak reference to it.
    is_plain = type(value).__name__ in ("Tensor", "ndarray") and values.is_array(value)
    if is_plain and not getattr(value, "is_nested", False):
        return type(value), value.shape, value.dtype
    return None
