"""Replaces methods of another library's object for the length of a block."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from reprieve.errors import ReprieveError

_MISSING = object()


@contextlib.contextmanager
def patched(target: object, **replacements: Callable[..., Any]) -> Iterator[None]:
    """Replace methods of one object, or functions of one module.

    Each replacement gets the original as its first argument.
    """
    for name in replacements:
        if not callable(getattr(target, name, None)):
            raise ReprieveError(
                f"this version of {type(target).__module__.split('.')[0]} has no "
                f"{type(target).__name__}.{name}; install one that the manual lists as tested"
            )
    attributes = vars(target)
    originals = {name: attributes.get(name, _MISSING) for name in replacements}
    for name, replacement in replacements.items():
        attributes[name] = functools.partial(replacement, getattr(target, name))
    try:
        yield
    finally:
        for name, original in originals.items():
            if original is _MISSING:
                del attributes[name]
            else:
                attributes[name] = original


def skip(*_: object, **__: object) -> None:
    """A replacement for `patched` that does nothing."""
