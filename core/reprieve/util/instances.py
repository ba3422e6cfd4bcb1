"""Finds the objects of a class that exist in this process, for those that a script did not pass."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any


def find_instances(*classes: type) -> list[Any]:
    """Return the instances of `classes` and of their subclasses, which must be written in Python.

    This scans the whole heap, and takes tens of milliseconds. The result includes unreachable
    objects that have not been collected yet, so a caller that minds runs `gc.collect()` first.
    """
    kinds = {kind for root in classes for kind in _with_subclasses(root)}
    # Every instance refers to its class. The type is compared because isinstance() would ask each
    # object for its `__class__`, which wakes up lazy modules and proxies.
    return [referrer for referrer in gc.get_referrers(*kinds) if type(referrer) in kinds]


def _with_subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)
