"""Lightning comes as two packages, `lightning` and `pytorch_lightning`, with separate classes.

A script may use either, so this adapter imports no class from them, and knows classes by name.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any

from reprieve.pytorch import framework

# This is the version that the `test` extra pins.
NEWEST_TESTED = "2.6"


def installed() -> list[ModuleType]:
    """Import and return the packages that are installed. Raise ImportError if neither is."""
    framework.require_extra("lightning", "pytorch_lightning")
    return [
        importlib.import_module(name)
        for name in ("lightning.pytorch", "pytorch_lightning")
        if importlib.util.find_spec(name.partition(".")[0])
    ]


def is_a(value: object, *class_names: str) -> bool:
    """Return whether `value` is an instance of a class that has one of these names."""
    return any(kind.__name__ in class_names for kind in type(value).__mro__)


def warn_if_untested(trainer: Any) -> None:
    """Warn if the package that `trainer` comes from is newer than any that has been tested."""
    if not trainer.is_global_zero:
        return
    for kind in type(trainer).__mro__:
        package = kind.__module__.partition(".")[0]
        if package in ("lightning", "pytorch_lightning"):
            version = sys.modules[package].__version__
            framework.warn_if_untested(package, version, newest_tested=NEWEST_TESTED)
            return
