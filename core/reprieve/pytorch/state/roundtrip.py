"""Whether an object of the user's gives back the state that it was just loaded with."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from reprieve.checkpoint.tree import DEEPEST
from reprieve.pytorch.state.dtensor import local
from reprieve.pytorch.state.encode import is_plain, storable
from reprieve.pytorch.state.objects import is_array
from reprieve.pytorch.state.staging import fingerprint


def load(live: Any, state: Any) -> Callable[[], str | None]:
    """Load `state` into `live`. Returns a check that gives the path of a part that it lost.

    The check must wait until all is restored: a loader's `state_dict` may start its workers.
    """
    saved = dict(_outline(state))  # first: loading may take the dict apart
    live.load_state_dict(state)

    def check() -> str | None:
        now = dict(_outline(live.state_dict()))
        lost = [path for path, mark in saved.items() if now.get(path) != mark]
        # What changes by itself, such as the time, has not been lost.
        again = dict(_outline(live.state_dict())) if lost else {}
        return next((path for path in lost if again.get(path) == now.get(path)), None)

    return check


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
