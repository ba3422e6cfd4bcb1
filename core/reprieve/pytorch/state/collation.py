"""Encodes a long list of similar items, such as a replay buffer, with no node for each item.

The items are sorted into groups of one type. The containers of a group are flattened into one list,
which is treated in the same way. Small tensors or arrays of one shape are stacked into one tensor.
All of it runs at the speed of C, and `uncollation.py` undoes it.
"""

from __future__ import annotations

import array
import binascii
import collections
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import PurePath
from typing import Any

import attrs
import torch

from reprieve.checkpoint import packed
from reprieve.errors import ReprieveError
from reprieve.pytorch.attributes.rules import is_value_type
from reprieve.pytorch.io.safetensors_header import DTYPES
from reprieve.pytorch.state import records
from reprieve.util import linux

# The kinds of the nodes. Each decodes to a list.
MIXED, ROWS, STACK = "mixed", "rows", "stack"
MOST_LEVELS = 4  # Of containers inside the list.
MOST_ITEMS = 200_000_000  # On one level. A list that contains itself soon passes this.
# A lone NumPy value of up to this size is kept in the manifest, and so is tied to no other.
INLINE_BYTES = 64

_LARGEST_ITEM = 1 << 15  # In bytes. For a larger tensor, a node costs less than a copy.
_ALWAYS_FITS = 64 << 20
_TENSOR_FORM = operator.attrgetter("dtype", "shape", "device")
_TENSOR_TRAITS = operator.attrgetter("layout", "is_nested", "requires_grad")
_ARRAY_FORM = operator.attrgetter("dtype", "shape")

Node = dict[str, Any]


class _Irregular(Exception):
    """Some item needs a node of its own, so every item gets one."""


@attrs.frozen(kw_only=True, eq=False, slots=False)
class Stack:
    """Distinct tensors or arrays of one form. The encoder completes `node` with the two tensors.

    An item's *key* is a tensor's address, or the `key_of_array`.
    """

    node: Node
    data: torch.Tensor
    index: torch.Tensor | None  # If some items occur twice, the row of `data` for each place.
    form: object
    items: Mapping[int, Any]  # Those that may be tied to others, by key and in the order of rows.
    _tied: set[int] = attrs.field(factory=set)

    @functools.cached_property
    def _rows(self) -> dict[int, int]:
        return dict(zip(self.items, itertools.count()))

    def tie(self, key: int, item: Any, node: Node) -> None:
        """If `item` is one of these, have it come back as the value of its own `node`."""
        if key in self.items and key not in self._tied and _form_of(item) == self.form:
            self._tied.add(key)
            self.node.setdefault("tied", []).append([self._rows[key], node])

    def overlaps(self, other: Stack) -> bool:
        return not self.items.keys().isdisjoint(other.items.keys()) and self.form == other.form


def _form_of(item: Any) -> object:
    if isinstance(item, torch.Tensor):
        return "tensor", _TENSOR_FORM(item), item.is_contiguous()
    return "array", _ARRAY_FORM(item)


def key_of_array(value: Any) -> int:
    """Return a number that is equal for two arrays of one form that a load is to keep tied."""
    is_large = type(value) is sys.modules["numpy"].ndarray and value.nbytes > INLINE_BYTES
    return value.ctypes.data if is_large and value.flags.c_contiguous else id(value)


def is_row_type(kind: type) -> bool:
    return kind in (list, tuple, dict) or records.is_record_type(kind)


def flattened(rows: Collection[Any]) -> list[Any] | None:
    """Return the values in containers or records of one type, or None if they are too many."""
    kind = type(next(iter(rows)))
    if records.is_record_type(kind) and not issubclass(kind, tuple):
        rows, kind = list(map(records.fields_of, rows)), dict
    if sum(map(len, rows)) > MOST_ITEMS:
        return None
    values = map(kind.values, rows) if issubclass(kind, dict) else rows
    return list(itertools.chain.from_iterable(values))


def collate(
    items: Collection[Any], encode_values: Callable[[list[Any]], list[Any]], earlier: list[Stack]
) -> tuple[Node, list[Stack]] | None:
    """Return the node and its stacks, or None if the items are to be encoded one by one.

    Two stacks cannot share an item, so the result overlaps none of the `earlier` ones.
    """
    values = items if type(items) is list else list(items)
    kinds = set(map(type, values))
    if all(is_value_type(kind) and not _is_numpy_scalar(kind) for kind in kinds):
        return None
    collator = _Collator(encode_values, list(earlier))
    try:
        return collator.node_for(values, 0), collator.stacks[len(earlier) :]
    except (_Irregular, ReprieveError):  # One by one, an error names the item.
        return None


def _is_numpy_scalar(kind: type) -> bool:
    return "numpy" in sys.modules and issubclass(kind, sys.modules["numpy"].generic)


def _may_have_path(texts: list[str]) -> bool:
    """A run that has moved rewrites a path by the key above it, which a collated list lacks."""
    return any(map(operator.contains, texts, itertools.repeat("/")))


def _by_group(values: list[Any], keys: Iterable[object], encode: Callable[[list[Any]], Any]) -> Any:
    """Encode the values with equal keys together."""
    numbers: dict[object, int] = collections.defaultdict(itertools.count().__next__)
    try:
        order = bytes(map(numbers.__getitem__, keys))
    except ValueError:
        raise _Irregular from None  # There are more groups than a byte can count.
    if len(numbers) == 1:
        return encode(values)
    groups: list[list[Any]] = [[] for _ in numbers]
    collections.deque(map(list.append, map(groups.__getitem__, order), values), maxlen=0)
    text = binascii.b2a_base64(order, newline=False).decode()
    return {"$": MIXED, "order": text, "groups": list(map(encode, groups))}


@attrs.frozen
class _Collator:
    encode_values: Callable[[list[Any]], list[Any]]
    stacks: list[Stack]

    def node_for(self, values: list[Any], level: int) -> Any:
        encode = functools.partial(self._of_one_type, level=level)
        return _by_group(values, map(type, values), encode) if values else []

    def _of_one_type(self, values: list[Any], level: int) -> Any:
        kind, numpy = type(values[0]), sys.modules.get("numpy")
        if kind is torch.Tensor:
            if set(map(_TENSOR_TRAITS, values)) != {(torch.strided, False, False)}:
                raise _Irregular
            return _by_group(values, map(_TENSOR_FORM, values), self._stack_tensors)
        if numpy and (kind is numpy.ndarray or _is_numpy_scalar(kind)):
            return _by_group(values, map(_ARRAY_FORM, values), self._stack_arrays)
        if issubclass(kind, PurePath) or (kind is str and _may_have_path(values)):
            raise _Irregular
        if is_value_type(kind):
            return packed.pack(values) or self.encode_values(values)
        if level == MOST_LEVELS or not is_row_type(kind):
            raise _Irregular
        about: Node = {"$": ROWS, "of": kind.__name__}
        if records.is_record_type(kind):
            of = "named tuple" if issubclass(kind, tuple) else "record"
            about |= {"of": of, "class": records.name_of(kind)}
        if issubclass(kind, (list, tuple)):
            return self._sequences(about, values, level)
        tables = values if kind is dict else list(map(records.fields_of, values))
        if not {str}.issuperset(map(type, itertools.chain.from_iterable(tables))):
            raise _Irregular
        encode = functools.partial(self._tables, about, level=level)
        return _by_group(tables, map(tuple, tables), encode)

    def _sequences(self, about: Node, rows: list[Any], level: int) -> Node:
        lengths = list(map(len, rows))
        if "class" in about:
            if set(lengths) != {len(keys := list(rows[0]._fields))}:
                raise _Irregular
            form: Node = {"keys": keys}
        elif len(set(lengths)) == 1:
            form = {"length": lengths[0]}
        else:
            form = {"lengths": packed.pack(lengths) or lengths}
        return self._rows(about | form, rows, level)

    def _tables(self, about: Node, rows: list[Any], level: int) -> Node:
        if _may_have_path(keys := list(rows[0])):
            raise _Irregular
        return self._rows(about | {"keys": keys}, rows, level)

    def _rows(self, about: Node, rows: list[Any], level: int) -> Node:
        if (values := flattened(rows)) is None:
            raise _Irregular
        return about | {"count": len(rows), "items": self.node_for(values, level + 1)}

    def _stack_tensors(self, tensors: list[torch.Tensor]) -> Node:
        first = tensors[0]
        if first.dtype not in DTYPES or first.is_meta:
            raise _Irregular
        _check_size(first.nbytes, len(tensors), is_on_host=first.is_cpu)
        # Kernels may round differently for another memory order, which a stack would lose.
        if not all(map(torch.Tensor.is_contiguous, tensors)):
            raise _Irregular
        if any(map(torch.Tensor.is_neg, tensors)):
            raise _Irregular

        def stack(rows: list[torch.Tensor]) -> torch.Tensor:
            try:
                with torch.autocast(first.device.type, enabled=False):
                    return torch.stack(rows).contiguous()
            except RuntimeError:
                raise _Irregular from None  # The device is full, or has no such kernel.

        return self._stack({}, tensors, list(map(torch.Tensor.data_ptr, tensors)), stack)

    def _stack_arrays(self, arrays: list[Any]) -> Node:
        numpy, first = sys.modules["numpy"], arrays[0]
        if first.dtype.kind not in "biufc":
            raise _Irregular
        _check_size(first.nbytes, len(arrays), is_on_host=True)

        def stack(rows: list[Any]) -> torch.Tensor:
            data = numpy.array(rows, first.dtype, order="C").reshape(len(rows), -1)
            return torch.from_numpy(data.view(numpy.uint8))

        is_scalar = isinstance(first, numpy.generic)
        about = {"dtype": first.dtype.str, "shape": list(first.shape), "scalar": is_scalar}
        # A scalar cannot be changed in place, so it does not matter which places share one.
        key_of = key_of_array if first.nbytes > INLINE_BYTES else id
        keys = [] if is_scalar else list(map(key_of, arrays))
        return self._stack({"numpy": about}, arrays, keys, stack)

    def _stack(
        self,
        about: Node,
        values: list[Any],
        keys: list[int],
        stack: Callable[[list[Any]], torch.Tensor],
    ) -> Node:
        items, index = dict(zip(keys, values, strict=False)), None
        if len(items) < len(keys):
            rows = dict(zip(items, itertools.count()))
            places = array.array("q", list(map(rows.__getitem__, keys)))
            index, values = torch.frombuffer(places, dtype=torch.int64), list(items.values())
        node = {"$": STACK, **about}
        if "numpy" in about and values[0].nbytes <= INLINE_BYTES:
            items = {}
        new = Stack(
            node=node, data=stack(values), index=index, form=_form_of(values[0]), items=items
        )
        if any(map(new.overlaps, self.stacks)):
            raise _Irregular
        self.stacks.append(new)
        return node


def _check_size(item_bytes: int, count: int, *, is_on_host: bool) -> None:
    """A stack is a copy, which must not make a job run out of memory."""
    total = item_bytes * count
    fits = total <= _ALWAYS_FITS or (is_on_host and total <= linux.available_memory() / 4)
    if not (0 < item_bytes <= _LARGEST_ITEM and fits):
        raise _Irregular
