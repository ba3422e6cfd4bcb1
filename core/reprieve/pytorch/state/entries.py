"""What a script may have as the entries of its state."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from reprieve.checkpoint.tree import ObjectState
from reprieve.errors import SettingError
from reprieve.pytorch.attributes import rules
from reprieve.pytorch.state import objects
from reprieve.pytorch.state.objects import Keys


def check_state(state: Mapping[str, object]) -> Mapping[str, object]:
    """Return a script's state, or raise if one of its entries could not be restored."""
    if not isinstance(state, Mapping):
        raise SettingError(
            f"state is a {type(state).__name__}; give a dict, such as "
            "{'model': model, 'optimizer': optimizer}"
        )
    for key, value in state.items():
        if not is_valid_key(key):
            raise SettingError(
                f"state has the key {key!r}; use a string that does not start with a dot"
            )
        kind = type(value)
        is_code = rules.is_code(value) or rules.is_handle_type(kind)
        if is_code and not objects.handler_of(value):
            remedy = "leave it out, since each attempt makes its own"
            if isinstance(value, torch.utils.data.DataLoader):
                remedy = "leave it out, and wrap it in run.loader"
            elif kind.__module__.startswith("omegaconf"):
                remedy = "give it to the guard as config="
            raise SettingError(
                f"state[{key!r}] is a {kind.__name__}, which cannot be saved; {remedy}"
            )
        if (
            value is not None
            and rules.is_value_type(kind)
            and not isinstance(state, MutableMapping)
        ):
            raise SettingError(f"state[{key!r}] cannot be restored in place; give state as a dict")
    return state


def is_valid_key(key: object) -> bool:
    return isinstance(key, str) and bool(key) and not key.startswith(".")


def with_value(container: Any, keys: Keys, value: ObjectState) -> Any:
    """Return a copy of `container` that has `value` at `keys`."""
    key, rest = keys[0], keys[1:]
    items = dict(container) if isinstance(container, dict) else dict(enumerate(container))
    if rest and not isinstance(items.get(key), (dict, *objects.SEQUENCES)):
        return container  # The script has removed what it was in.
    items[key] = with_value(items[key], rest, value) if rest else value
    return objects.with_items(container, items)
