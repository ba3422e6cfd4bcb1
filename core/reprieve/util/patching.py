"""Replaces methods of another library's object for the length of a block."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import Any

from reprieve.errors import ReprieveError

_MISSING = object()


@contextlib.contextmanager
def patched(target: object, **replacements: Callable[..., Any]) -> Iterator[None]:
    """Replace methods of one object, or functions of one module.

    Each replacement gets the original as its first argument. If an original is missing, nothing is
    replaced, and the error names the library and its version.
    """
    for name in replacements:
        if not callable(getattr(target, name, None)):
            raise _unsupported_version(target, name, replacements)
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
    """Do nothing. As a replacement in `patched`, this switches a method off."""


def _unsupported_version(target: object, missing: str, wanted: Collection[str]) -> ReprieveError:
    if isinstance(target, ModuleType):
        module = owner = target.__name__
    else:
        kind = _library_class(type(target), wanted)
        module, owner = kind.__module__, kind.__name__
    library = module.partition(".")[0]
    version = _version_of(module)
    installed = f"{library} {version}" if version else f"this version of {library}"
    return ReprieveError(
        f"{installed} has no {owner}.{missing}, which Reprieve needs; install a version of "
        f"{library} that docs/reference/support.md lists as tested"
    )


def _library_class(kind: type, wanted: Collection[str]) -> type:
    """Return the library's class that `kind` derives from. `kind` may be a user's subclass.

    That is the most basic class that defines one of the `wanted` methods, in a package that has a
    version. The test for the methods rules out a mixin from another library.
    """
    bases = [base for base in reversed(kind.__mro__) if _version_of(base.__module__)]
    for base in bases:
        if any(name in vars(base) for name in wanted):
            return base
    return bases[0] if bases else kind


def _version_of(module: str) -> str | None:
    """Return the version of the third-party package that `module` belongs to, if it has one."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return None
    return getattr(sys.modules.get(package), "__version__", None)
