"""Copies, compares and puts back the value of one attribute, for `attribute_state.py`."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch.utils.data import get_worker_info

from reprieve.checkpoint.tree import is_encodable_container
from reprieve.pytorch.attributes import rules
from reprieve.pytorch.attributes.originals import MISSING, digest_of, holds_only_values
from reprieve.pytorch.attributes.restore import new_generator
from reprieve.pytorch.data.content import content_digest
from reprieve.pytorch.state import objects, restoring
from reprieve.pytorch.state.encode import is_plain

# A copy of a value. It is `[]` if there is no such attribute, `[value]` for data, and
# `[kind, state]` for a generator. None stands for anything else. Checkpoints store it.
Copy = list[Any] | None

_ITEM_BYTES = 16  # What an item of a container counts as.
_MAX_DEPTH = 6
_MAX_HASHED_BYTES = 1 << 24
_MAX_HASHED_ITEMS = 8192


@attrs.define
class _Room:
    left: int


def is_data(value: Any, max_bytes: int) -> bool:
    """Whether `value` is a generator, or is plain data of at most this size."""
    return objects.is_generator(value) or _fits(value, _Room(max_bytes), 0)


def _fits(value: Any, room: _Room, depth: int) -> bool:
    if rules.is_value_type(type(value)):
        return True
    if is_plain(value) or objects.is_plain_array(value):
        room.left -= value.nbytes
        return room.left >= 0 and not getattr(value, "requires_grad", False)
    if depth > _MAX_DEPTH or not is_encodable_container(value):
        return False
    room.left -= _ITEM_BYTES * len(value)
    if room.left < 0:
        return False
    if isinstance(value, dict):
        if any(type(key) is str and rules.is_secret(key, item) for key, item in value.items()):
            return False
        value = [*value, *value.values()]
    return holds_only_values(value) or all(_fits(item, room, depth + 1) for item in value)


def copy_of(value: Any) -> Copy:
    if value is MISSING:
        return []
    if objects.is_generator(value) and (handler := objects.handler_of(value)):
        return [handler.kind, handler.capture(value)]
    return [_copied(value)]


def _copied(value: Any) -> Any:
    if rules.is_value_type(type(value)):
        return value
    is_flat = is_encodable_container(value) and holds_only_values(value)
    return copy.copy(value) if is_flat else copy.deepcopy(value)


def is_generator(saved: Copy) -> bool:
    return saved is not None and len(saved) > 1


def new_value(saved: list[Any], live: Any) -> Any:
    """Return a new object that holds a copy which is not empty. `live` is what it replaces."""
    if not is_generator(saved):
        return _copied(saved[0])
    device = live.device.type if isinstance(live, torch.Generator) else None
    generator = new_generator(saved[0], saved[1], device)
    fill(generator, saved)
    return generator


def fill(live: Any, saved: list[Any]) -> bool:
    """Put a copy that is not empty into `live`, and return whether that was possible."""
    if is_generator(saved):
        handler = objects.handler_of(live)
        if not isinstance(handler, objects.GeneratorHandler) or handler.kind != saved[0]:
            return False
        handler.set_state(live, saved[1])
        return True
    value = saved[0]
    if type(live) is not type(value) or isinstance(live, (tuple, frozenset)):
        return False
    if is_encodable_container(live):
        restoring.refill(live, _copied(value))
        return True
    is_tensor = isinstance(live, torch.Tensor)
    if not (is_tensor or objects.is_array(live)):
        return False
    if (live.shape, live.dtype) != (value.shape, value.dtype):
        return False
    # A worker has always seen the present contents of shared memory, and must not write to it.
    if not (is_tensor and get_worker_info() is not None and live.is_shared()):
        with torch.inference_mode(is_tensor and live.is_inference()):
            live[...] = value
    return True


def is_equal(left: Any, right: Any) -> bool:
    if left is right:
        return True
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return left.keys() == right.keys() and all(is_equal(left[key], right[key]) for key in left)
    try:
        if isinstance(left, (list, tuple)) and isinstance(right, (list, tuple)):
            if holds_only_values(left) and holds_only_values(right) and left == right:
                return True
            return len(left) == len(right) and all(map(is_equal, left, right))
        if isinstance(left, torch.Tensor):
            same = (left == right) | (left.isnan() & right.isnan())
            return bool(left.shape == right.shape and same.all())
        if objects.is_array(left):
            return bool(left.shape == right.shape and left.tobytes() == right.tobytes())
        return bool(left == right or (left != left and right != right))  # NaN differs from itself.
    except Exception:  # The two are of different kinds.
        return False


def is_bulk(value: Any) -> bool:
    """Whether `value` is of a kind that `glance` can read."""
    return is_plain(value) or objects.is_plain_array(value) or is_encodable_container(value)


def glance(value: Any) -> object:
    """Return something that is likely to change with a large value. It is only for this process."""
    if is_encodable_container(value):
        stride = 1 + len(value) // _MAX_HASHED_ITEMS
        if isinstance(value, (list, tuple)):
            items = value[::stride]
        else:
            every = value.values() if isinstance(value, dict) else value
            items = list(itertools.islice(every, _MAX_HASHED_ITEMS))
        if holds_only_values(items):
            return len(value), hash(tuple(items))
        return len(value), content_digest(items, read_devices=False)
    if value.nbytes > _MAX_HASHED_BYTES or not getattr(value, "is_cpu", True):
        return content_digest(value, read_devices=False)
    return digest_of(value)
