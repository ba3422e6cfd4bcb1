"""Tells whether a resume restores an object."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

from reprieve.pytorch.script import values

# These attributes hold the model inside the wrappers of DDP, torch.compile and Fabric.
_WRAPPED = ("module", "_orig_mod", "_forward_module", "_original_module")


class Restored:
    """`ids` are those of the objects that the state reaches, and `saved` lists its values."""

    def __init__(self, ids: Collection[int], saved: Callable[[], Iterable[object]] = tuple) -> None:
        self._ids, self._saved = ids, saved

    def __contains__(self, value: object) -> bool:
        if type(value) in values.SCALARS or value is values.MISSING:
            return False  # Equal numbers may be one object.
        if id(value) in self._ids:
            return True
        if values.is_named(value, "torch.Module"):
            inner = (values.part(value, "attribute", name) for name in _WRAPPED)
            is_wrapper = type(value).__module__.startswith(("torch.", "lightning"))
            return is_wrapper and any(each in self for each in inner if each is not value)
        if values.is_named(value, "accelerate.AcceleratedScheduler"):
            return values.part(value, "attribute", "scheduler") in self
        if values.is_named(value, "accelerate.AcceleratedOptimizer"):
            return values.part(value, "attribute", "optimizer") in self
        return values.is_named(value, "torch.Tensor") and _storage(value) in self._storages

    @functools.cached_property
    def _storages(self) -> set[int]:
        """A view of a saved tensor, such as `parameter.data`, is restored along with it."""
        pending, tensors, seen = list(self._saved()), [], set()
        for value in pending:
            if values.is_named(value, "torch.Tensor"):
                tensors.append(value)
            elif values.is_named(value, "torch.Module") and id(value) not in seen:
                seen.add(id(value))
                for registry in ("_modules", "_parameters", "_buffers"):
                    pending += values.attributes(value).get(registry, {}).values()
        return set(map(_storage, tensors))


def _storage(tensor: Any) -> int:
    # The address is not asked for, since a save's copy-on-write would take that for a write.
    if type(tensor).__module__.startswith("torch") and type(tensor).__name__ in (
        "Tensor",
        "Parameter",
    ):
        try:
            return id(tensor.untyped_storage())
        except RuntimeError:  # A sparse tensor has no storage.
            pass
    return id(tensor)
