"""Whether an object of the user's gives back the state that it was just loaded with."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from reprieve.backend.codec import is_plain, storable
from reprieve.backend.objects import is_array
from reprieve.backend.sharded import local
from reprieve.backend.snapshots import fingerprint
from reprieve.checkpoints.tree import DEEPEST


def load(live: Any, state: Any) -> str | None:
    """Load `state` into `live`. Returns the path of a part that did not come back, if any."""
    before = dict(_outline(state))  # first: loading may take the dict apart
    live.load_state_dict(state)
    after = dict(_outline(live.state_dict()))
    return next((path for path, mark in before.items() if after.get(path) != mark), None)


def _outline(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if path.count("/") > DEEPEST:
        return
    if isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _outline(item, f"{path}/{key}")
    elif isinstance(value, torch.Tensor) and is_plain(local(value)):
        yield path, fingerprint({"": storable(local(value).detach())})
    elif is_array(value):
        yield path, str(hash(value.tobytes()))
    elif isinstance(value, (bool, int, float, str, bytes)):
        yield path, repr(value)
