"""Quick looks at captured state, for the questions that do not need it encoded."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from reprieve.checkpoint.tree import MAX_DEPTH, ObjectState
from reprieve.pytorch import private_api
from reprieve.pytorch.attributes import rules
from reprieve.pytorch.state import dtensor, records
from reprieve.pytorch.state.encode import ENGINE, Identity, is_array, is_plain, memory_of, storable
from reprieve.pytorch.state.fingerprint import hash_contents
from reprieve.pytorch.state.flat_shard import FlatShard
from reprieve.pytorch.state.objects import MAX_FOLLOWED_ITEMS, SEQUENCES, is_long_data

_SAMPLED_ELEMENTS = 64


def _items(value: Any) -> Any:
    """Return what is inside a captured value, or None if it is no container."""
    if isinstance(value, ObjectState):
        return (value.state,)
    if isinstance(value, FlatShard):
        return (value.data,)
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, (*SEQUENCES, set, frozenset)):
        return value
    return records.fields_of(value).values() if records.is_record_type(type(value)) else None


def covered_by(value: Any) -> set[Identity]:
    """Return the identities of the tensors and arrays in a captured value.

    Those in a long list are left out. If one is an attribute too, it may then be saved twice.
    """
    found, level = set(), [value]
    for _ in range(2 * MAX_DEPTH):
        inner: list[Any] = []
        for each in level:
            if (memory := memory_of(each)) is not None:
                found.add(memory)
            elif is_long_data(each):
                continue
            elif (items := _items(each)) and not all(
                map(rules.is_value_type, set(map(type, items)))
            ):
                inner += items
        level = inner
    return found


def digest(value: Any, *, is_strict: bool) -> object:
    """Return something that changes if code between a restore and the loop changes `value`.

    It must not slow a start, so it has only a few elements of each tensor, and the ends of a long
    container. With `is_strict` it also changes for what may be harmless: a module's mode, and any
    write in place that autograd sees.
    """
    parts: list[object] = []
    samples: dict[object, list[torch.Tensor]] = collections.defaultdict(list)
    for leaf in _leaves(value, 0, is_strict=is_strict):
        if is_plain(local := dtensor.local(leaf)):
            # A scheduler's or a generator's `state_dict` has new tensors each time, of version 0.
            parts.append((local.shape, is_strict and private_api.version_of(local)))
            sample = _sample(storable(local.detach()))
            samples[sample.device, sample.dtype].append(sample)
        elif is_array(leaf):
            parts.append((leaf.shape, leaf.flat[:_SAMPLED_ELEMENTS].tobytes()))
        elif rules.is_value_type(type(leaf)):
            parts.append(repr(leaf))
    return parts, [hash_contents(torch.cat(each)) for each in samples.values()]


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    while tensor.ndim > 1 and len(tensor):
        tensor = tensor[0]
    return tensor.reshape(-1)[:_SAMPLED_ELEMENTS]


def _leaves(value: Any, depth: int, *, is_strict: bool) -> Iterator[Any]:
    if isinstance(value, ObjectState) and value.kind == "module" and not is_strict:
        value = value.state["state"]
    elif isinstance(value, ObjectState) and value.kind == ENGINE and not is_strict:
        value = [item for key, item in value.state.items() if key not in ("eval", "frozen")]
    if (items := _items(value)) is None:
        yield value
    elif depth < 2 * MAX_DEPTH:
        yield len(items)
        if len(items) > MAX_FOLLOWED_ITEMS and not isinstance(value, collections.OrderedDict):
            items = [*itertools.islice(items, 8), *collections.deque(items, 8)]
        for item in items:
            yield from _leaves(item, depth + 1, is_strict=is_strict)
