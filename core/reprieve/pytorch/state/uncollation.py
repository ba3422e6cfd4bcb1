"""Makes lists again of the nodes of `collation.py`. A malformed node raises a built-in error."""

from __future__ import annotations

import binascii
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from reprieve.pytorch.state.collation import MOST_ITEMS, Node
from reprieve.pytorch.state.records import ClassFinder

Decode = Callable[[Any], Any]


def check_count(count: int) -> int:
    if not 0 <= count <= MOST_ITEMS:
        raise ValueError(f"a list has {count} items")
    return count


def mixed(node: Node, decode: Decode) -> list[Any]:
    order, groups = binascii.a2b_base64(node["order"]), decode(node["groups"])
    iterators = list(map(iter, groups))
    # A group that is used up ends the list early, which the count shows.
    items = list(map(next, map(iterators.__getitem__, order)))
    if not len(items) == len(order) == sum(map(len, groups)):
        raise ValueError("the groups of a list do not add up to it")
    return items


def rows(node: Node, decode: Decode, classes: ClassFinder) -> list[Any]:
    values, count, keys = decode(node["items"]), check_count(node["count"]), node.get("keys")
    if "lengths" in node:
        lengths = decode(node["lengths"])
    else:
        lengths = [node["length"] if keys is None else len(keys)] * count
    if len(lengths) != count or sum(lengths) != len(values):
        raise ValueError("the rows of a list do not add up to it")
    parts: Iterable[Any] = map(itertools.islice, itertools.repeat(iter(values)), lengths)
    if keys is None:
        return list(map({"list": list, "tuple": tuple}[node["of"]], parts))
    if node["of"] == "named tuple":
        kind = type(classes.record(node["class"], dict.fromkeys(keys), is_tuple=True))
        return list(map(tuple.__new__, itertools.repeat(kind), parts))
    tables = map(dict, map(zip, itertools.repeat(keys), parts))
    if node["of"] == "dict":
        return list(tables)
    return [classes.record(node["class"], fields, is_tuple=False) for fields in tables]


def unstacked(node: Node, decode: Decode, numpy_dtype: Any) -> list[Any]:
    """Each item gets memory of its own, so that the stack is freed. Tensors have no dtype here."""
    data = decode(node["data"])
    items: list[Any]
    if numpy_dtype is None:
        items = list(torch.ops.aten.unbind_copy.int(data))
    else:
        arrays = data.numpy().view(numpy_dtype).reshape(len(data), *node["numpy"]["shape"])
        if node["numpy"]["scalar"]:
            items = list(arrays)
        else:
            items = [arrays[row, ...].copy() for row in range(len(arrays))]
    for row, own_node in node.get("tied", ()):
        items[row] = decode(own_node)
    if "index" not in node:
        return items
    return list(map(items.__getitem__, decode(node["index"]).tolist()))
