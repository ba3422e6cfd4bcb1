"""Digests of the dataset keys that a pass has delivered, which show if its order is repeated."""

from __future__ import annotations

import array
from collections.abc import Iterable
from typing import Any

import xxhash

from reprieve.pytorch.data.content import content_digest
from reprieve.pytorch.data.seeding import derive


class RunningDigest:
    """A digest of all keys so far, however they were grouped into batches. It is stored."""

    def __init__(self) -> None:
        self._hash = xxhash.xxh3_64()

    def add(self, keys: Any) -> None:
        """Add the keys of a batch, or the single key of an unbatched loader."""
        if type(keys) is not list:
            keys = _as_list(keys)
        try:
            self._hash.update(array.array("q", keys))
        except (TypeError, OverflowError):
            for key in keys:
                self._add_any(key)

    def _add_any(self, key: Any) -> None:
        try:
            self._hash.update(array.array("q", [key]))
        except (TypeError, OverflowError):
            if type(key) is str or (type(key) is tuple and all(type(part) is int for part in key)):
                self._hash.update(ascii(key).encode())
            else:
                self._hash.update(content_digest(key, read_devices=False).to_bytes(8, "little"))

    @property
    def value(self) -> int:
        return self._hash.intdigest() >> 1


def digest_of_all(keys: Iterable[Any]) -> int:
    digest = RunningDigest()
    digest.add(list(keys))
    return digest.value


def batch_digest(keys: Any) -> int | None:
    """Return a hash of a batch's keys that is the same in every process. Checkpoints store it.

    There is none unless all keys are integers or strings, since another `repr` may hold an address.
    """
    keys = [_as_builtin(key) for key in _as_list(keys)]
    return derive(keys) if all(type(key) in (int, str) for key in keys) else None


def _as_list(keys: Any) -> list[Any]:
    keys = _as_builtin(keys)
    return list(keys) if isinstance(keys, (list, tuple)) else [keys]


def _as_builtin(value: Any) -> Any:
    """Turn a tensor, a NumPy array or a NumPy scalar into a list or a number."""
    return value.tolist() if hasattr(value, "tolist") else value
