"""Checks that a user's object gives back the state that it was just loaded with."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from reprieve.checkpoint.tree import MAX_DEPTH
from reprieve.pytorch.state.dtensor import local
from reprieve.pytorch.state.encode import is_array, is_plain, storable
from reprieve.pytorch.state.fingerprint import hash_contents

# Returns the path of a value that an object has lost, relative to that object, or None.
Check = Callable[[], str | None]


def load(live: Any, state: Any) -> Check:
    """Load `state` into `live`, and return a check of whether `live` has kept all of it.

    The caller must run the check only once everything is restored, since the `state_dict` of a data
    loader may start its workers.
    """
    # This comes first, because `load_state_dict` may take the dict apart.
    saved = dict(_digests(state))
    live.load_state_dict(state)

    def check() -> str | None:
        loaded = dict(_digests(live.state_dict()))
        differing = [path for path, digest in saved.items() if loaded.get(path) != digest]
        if not differing:
            return None
        # A value that changes by itself, such as the time, has not been lost.
        again = dict(_digests(live.state_dict()))
        return next((path for path in differing if again.get(path) == loaded.get(path)), None)

    return check


def has_state(live: Any, state: Any) -> bool:
    """Whether `live` has all of `state` at this moment."""
    return dict(_digests(state)).items() <= dict(_digests(live.state_dict())).items()


def is_equal(one: Any, other: Any) -> bool:
    return dict(_digests(one)) == dict(_digests(other))


def _digests(value: Any, path: str = "") -> Iterator[tuple[str, object]]:
    """Yield the path and a small, comparable stand-in for each tensor, array and scalar."""
    if path.count("/") > MAX_DEPTH:
        return
    if isinstance(value, (Mapping, list, tuple)):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items:
            yield from _digests(item, f"{path}/{key}")
    elif isinstance(value, torch.Tensor) and is_plain(local(value)):
        # The object may move the tensor to another device, which must not change the digest.
        tensor = storable(local(value).detach())
        yield path, (tensor.shape, hash_contents(tensor))
    elif is_array(value):
        yield path, hash(value.tobytes())
    elif isinstance(value, (bool, int, float, str, bytes)):
        yield path, repr(value)
