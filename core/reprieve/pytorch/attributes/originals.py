"""An *original* is an object that could be reached from the state when training started.

Each attempt makes its originals anew, and finds them at the same paths. A checkpoint therefore
refers to an original by its path, and a restore fills it in place. That keeps every reference valid
that the script or an optimizer holds.

A change is found by content. A tensor's address does not show a write in place, and its version
counter misses writes through `.data`, through NumPy and under `inference_mode`.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import operator
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import attrs
import torch
import xxhash

from reprieve.errors import ReprieveError
from reprieve.pytorch.attributes import access, rules
from reprieve.pytorch.state import dtensor, objects
from reprieve.pytorch.state.encode import Encoder, Identity, is_plain, memory_of, storable
from reprieve.pytorch.state.fingerprint import fingerprint, hash_contents

CONTAINERS = (list, dict, set, bytearray, collections.deque)
MISSING = object()

# The identities of the tensors that are saved anyway, because some `state_dict` has them.
Covered = Collection[Identity]


class Scope(enum.Enum):
    """Where an original was found, which decides how much of it is looked at."""

    IN_STATE = enum.auto()  # It is inside a plain object that the script has put into `state`.
    REACHED = enum.auto()  # It is inside a module, an optimizer or a callback.
    # It is inside an object with a `state_dict`, which is trusted with whatever cannot be saved.
    DECLARED = enum.auto()
    DATA = enum.auto()  # It is inside a dataset, of which only the small parts are looked at.


@attrs.frozen
class Replaced:
    """Takes the place of an attribute's first value once that is gone, so that it can be freed."""

    kind: type


@attrs.define(eq=False)
class Original:
    """An original that is only referred to. It is saved elsewhere, or cannot be looked into."""

    root: str
    path: str
    value: Any
    scope: Scope
    is_from_set_up: bool = False  # Set-up code made it, and may not do so in every attempt.

    def remember(self, covered: Covered) -> None:
        """Take the present contents as those to compare with."""

    def changes(self, covered: Covered) -> Iterable[str | None]:
        """Return the names of the attributes that have changed. None stands for the whole."""
        return ()


@attrs.define(eq=False)
class ObjectOriginal(Original):
    skipped: frozenset[str] = frozenset()  # These attributes are saved or owned by something else.
    is_saved_module: bool = False  # Its parameters and buffers are in a `state_dict`.
    before: dict[str, Any] = attrs.field(factory=dict)

    def remember(self, covered: Covered) -> None:
        self.before = dict(access.attributes(self.value))

    def changes(self, covered: Covered) -> Iterable[str | None]:
        now, before = access.attributes(self.value), self.before
        if _are_identical(now.values(), before.values()) and now.keys() == before.keys():
            return ()
        return [name for name in _changed_keys(before, now) if name not in self.skipped]


@attrs.define(eq=False)
class ContainerOriginal(Original):
    before: Any = None

    def remember(self, covered: Covered) -> None:
        value = self.value
        if isinstance(value, dict):
            self.before = dict(value)
        else:
            self.before = value.copy() if isinstance(value, (set, bytearray)) else list(value)

    def changes(self, covered: Covered) -> Iterable[str | None]:
        now, before = self.value, self.before
        if len(now) != len(before):
            return (None,)
        if isinstance(now, (set, bytearray)):
            return () if now == before else (None,)
        if not isinstance(now, dict):
            return () if _are_same(now, before) else (None,)
        if not _are_same(now, before):
            return (None,)
        if _are_identical(now.values(), before.values()):
            return ()
        names = _changed_keys(before, now)
        # Entries are saved one by one where that is possible, so that edits to the others count.
        return names if all(type(name) is str for name in names) else (None,)


@attrs.define(eq=False)
class ContentOriginal(Original):
    """A tensor, an array, a generator, or an object with a `state_dict` of its own."""

    digest: str | None = None  # It is None for a tensor that was covered.
    storage: object = None  # A tensor's memory, which an assignment to `.data` replaces.
    requires_grad: bool = False

    def remember(self, covered: Covered) -> None:
        self.storage = storage_of(self.value)
        self.requires_grad = _requires_grad(self.value)
        self.digest = None if is_covered(self.value, covered) else digest_of(self.value)

    def changes(self, covered: Covered) -> Iterable[str | None]:
        if is_covered(self.value, covered):
            return ()
        if _requires_grad(self.value) != self.requires_grad:
            return (None,)
        return () if self.digest is not None and digest_of(self.value) == self.digest else (None,)


def _requires_grad(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _are_identical(first: Collection[Any], second: Collection[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _are_same(first: Collection[Any], second: Collection[Any]) -> bool:
    if _are_identical(first, second):
        return True
    return len(first) == len(second) and all(map(is_same, first, second))


def _changed_keys(before: Mapping[Any, Any], now: Mapping[Any, Any]) -> list[Any]:
    changed = [key for key, value in now.items() if not is_same(before.get(key, MISSING), value)]
    return changed + [key for key in before if key not in now]


def is_same(one: Any, other: Any) -> bool:
    """Compare what cannot change by value, and anything else by identity."""
    if one is other:
        return True
    kind = type(one)
    if issubclass(kind, torch.nn.Module) and isinstance(other, torch.nn.Module):
        return objects.unwrap(one) is objects.unwrap(other)
    if kind is not type(other):
        return False
    if rules.is_value_type(kind):
        return repr(one) == repr(other) if kind is float else bool(one == other)
    return issubclass(kind, tuple) and _are_same(one, other)


def holds_only_values(container: Any) -> bool:
    kinds = set(map(type, container))
    if isinstance(container, dict):
        kinds.update(map(type, container.values()))
    return all(map(rules.is_value_type, kinds))


def is_covered(value: object, covered: Covered) -> bool:
    return memory_of(value) in covered


def storage_of(value: object) -> object:
    local = dtensor.local(value)
    return local.untyped_storage() if is_plain(local) else None


def digest_of(value: Any) -> str:
    """Return text that changes whenever the contents do. Its first word says how it was made.

    Checkpoints store the digests of tensors and arrays. Two of them can be compared only if their
    first words are equal, so a change of method needs a new first word.
    """
    local = dtensor.local(value)
    if is_plain(local):
        tensor = storable(local.detach())
        contents = hash_contents(tensor).hex() if tensor.is_cpu else fingerprint({"": tensor})
        return f"{tensor.device.type} {list(tensor.shape)} {contents[:16]}"
    if objects.is_array(value):
        flat = sys.modules["numpy"].ascontiguousarray(value).reshape(-1).view("u1")
        return f"numpy {list(value.shape)} {xxhash.xxh3_64_hexdigest(flat)}"
    encoder = Encoder()
    with contextlib.suppress(ReprieveError):  # A meta tensor, for one, has no contents.
        node = encoder.encode(objects.capture(value, ("",)), ("",))
        return f"encoded {dtensor.short_hash(node)} {fingerprint(encoder.tensors)}"
    return "unreadable"
