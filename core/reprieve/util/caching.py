"""Remembers the answer to a question about a class."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """The cache is bounded, since a sweep may define new classes for each of its trials."""
    return functools.lru_cache(maxsize=4096)(function)
