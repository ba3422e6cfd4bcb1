"""Encodes nested Python values as JSON and decodes them again, without pickle.

The encoded form of a value is called a tree, and each part of a tree is a node. A value that JSON
holds exactly is written as it is. Any other value becomes a JSON object with a "$" key that names
its kind. Decoding builds only the kinds that a `Codec` lists, so a checkpoint cannot run code.
"""

from __future__ import annotations

import base64
import collections
import math
import struct
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

import attrs

from reprieve.checkpoint import packed
from reprieve.errors import ReprieveError

MAX_DEPTH = 64
COLUMNS = "columns"  # The kind of a mapping that is stored as its keys and its packed numbers.

_MAX_TENSOR_DIMENSIONS = 64

_AS_THEY_ARE = frozenset({str, bool, type(None)})
_TEXT = frozenset({str})
_NESTING = frozenset({list, dict})
_LARGE = 1 << 256  # Python refuses to read very long decimal numbers.
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
    "defaultdict": collections.defaultdict,
}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (dict, list, set, int, float, str)}
_CONTAINER_TYPES = {list, bytearray, collections.deque, *_SEQUENCES.values(), *_MAPPINGS.values()}
# A node of one of these kinds stands for the tree under its key "state".
_WRAPPING_KINDS = ("object", "record", "named tuple")


@attrs.frozen
class ObjectState:
    """The state of a live object, which goes back into that object and does not replace it."""

    kind: str
    state: Any


class Scattered(dict[Any, Any]):
    """This rank's entries of a dict whose entries are divided among the ranks, as under ZeRO."""


class Codec:
    """Handles Python's own types. A subclass adds more with `encode_other` and `decode_other`.

    A `path` has the keys and indices that lead from the top of the state to a value.
    """

    def encode(self, value: Any, path: tuple[str, ...]) -> Any:
        if len(path) > MAX_DEPTH:
            raise self.too_deep(path)
        kind = type(value)
        if value is None or kind in (bool, str):
            return value
        if kind is int:
            return value if -_LARGE < value < _LARGE else {"$": "int", "hex": hex(value)}
        if kind is float:
            if math.isfinite(value):
                return value
            return {"$": "float", "bits": struct.pack(">d", value).hex()}
        if len(path) == MAX_DEPTH and kind in _CONTAINER_TYPES and kind is not bytearray and value:
            raise self.too_deep(path)
        if kind in _MAPPINGS.values():
            return self._encode_columns(value, path) or self._encode_mapping(value, path)
        if kind is list:
            return self.encode_long(value, path) or self._encode_items(value, path)
        if kind in _SEQUENCES.values():
            items = self._encode_items(value, path)
            if kind is not tuple:
                # A set's order depends on the process, and equal state has to look equal.
                items.sort(key=repr)
            return {"$": kind.__name__, "items": items}
        if kind is Scattered:
            return self._encode_mapping(value, path) | {"$": "scattered"}
        if kind is collections.deque:
            inside = self.encode_long(value, path) or self._encode_items(value, path)
            return {"$": "deque", "items": inside, "maxlen": value.maxlen}
        if kind is complex:
            return {"$": "complex", "items": self._encode_items((value.real, value.imag), path)}
        if kind is range:
            return {"$": "range", "items": [value.start, value.stop, value.step]}
        if kind in (bytes, bytearray):
            return {"$": kind.__name__, "base64": base64.b64encode(value).decode()}
        if isinstance(value, PurePath):
            return {"$": "path", "text": str(value)}
        if kind is ObjectState:
            return {"$": "object", "kind": value.kind, "state": self.encode(value.state, path)}
        return self.encode_other(value, path)

    def encode_long(self, values: Collection[Any], path: tuple[str, ...]) -> dict[str, Any] | None:
        """Return one node for all items of a list, or None if each is to have its own."""
        return packed.pack(values)

    def _encode_items(self, values: Any, path: tuple[str, ...]) -> list[Any]:
        # Training waits for this, and most items need neither a call nor a path.
        return [
            value
            if type(value) in _AS_THEY_ARE or (type(value) is int and -_LARGE < value < _LARGE)
            else self.encode(value, (*path, str(index)))
            for index, value in enumerate(values)
        ]

    def _encode_columns(self, value: Any, path: tuple[str, ...]) -> dict[str, Any] | None:
        """Return a node for a mapping to many numbers, and None for any other mapping."""
        if len(value) < packed.FEWEST or hasattr(value, "_metadata"):
            return None
        if (numbers := packed.pack(value.values())) is None:
            return None
        keys = list(value)
        is_text = _TEXT.issuperset(map(type, keys))
        empty = type(value)()
        if isinstance(value, collections.defaultdict):
            empty.default_factory = value.default_factory
        columns = [keys if is_text else self.encode(keys, path), numbers]
        return {"$": COLUMNS, "items": columns, "into": self._encode_mapping(empty, path)}

    def _encode_mapping(self, value: Any, path: tuple[str, ...]) -> Any:
        if type(value) is dict and "$" not in value and _TEXT.issuperset(map(type, value)):
            return {
                key: item
                if type(item) in _AS_THEY_ARE or (type(item) is int and -_LARGE < item < _LARGE)
                else self.encode(item, (*path, key))
                for key, item in value.items()
            }
        node: dict[str, Any] = {"$": type(value).__name__}
        node["items"] = [
            [self.encode(key, (*path, "key")), self.encode(item, (*path, str(key)))]
            for key, item in value.items()
        ]
        # A module's `state_dict` keeps the versions of its submodules in this attribute.
        if hasattr(value, "_metadata"):
            node["metadata"] = self.encode(value._metadata, (*path, "_metadata"))
        if factory := getattr(value, "default_factory", None):
            if factory not in _FACTORIES.values():
                raise self.refusal(path, "is a defaultdict with a factory of its own; use a dict")
            node["factory"] = factory.__name__
        return node

    def encode_other(self, value: Any, path: tuple[str, ...]) -> Any:
        raise self.refusal(
            path,
            f"is a {type(value).__name__}, which cannot be saved without pickle; keep tensors, "
            "numbers, text, lists and dicts there, or give its owner a state_dict() that does",
        )

    @staticmethod
    def refusal(path: tuple[str, ...], reason: str) -> ReprieveError:
        """Return the error for a value that cannot be saved. `reason` continues the sentence."""
        return ReprieveError(f"state {'/'.join(path)!r} {reason}")

    @classmethod
    def too_deep(cls, path: tuple[str, ...]) -> ReprieveError:
        return cls.refusal(path[:4], f"is nested more than {MAX_DEPTH} deep, or contains itself")

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) if type(item) in _NESTING else item for item in node]
        if not isinstance(node, dict):
            return node
        kind = node.get("$")
        if kind is None:
            return {key: self.decode(item) for key, item in node.items()}
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](self.decode(node["items"]))
        if kind in _MAPPINGS:
            mapping = _MAPPINGS[kind]()
            for key, item in self.decode(node["items"]):
                mapping[key] = item
            if "metadata" in node:
                mapping._metadata = self.decode(node["metadata"])
            if "factory" in node:
                mapping.default_factory = _FACTORIES[node["factory"]]
            return mapping
        match kind:
            case packed.KIND:
                return packed.unpack(node)
            case "columns":
                mapping = self.decode(node["into"])
                fill(mapping, zip(*self.decode(node["items"]), strict=True))
                return mapping
            case "scattered":
                return Scattered(self.decode(node["items"]))
            case "int":
                return int(node["hex"], 16)
            case "float":
                return struct.unpack(">d", bytes.fromhex(node["bits"]))[0]
            case "deque":
                return collections.deque(self.decode(node["items"]), node["maxlen"])
            case "complex":
                return complex(*self.decode(node["items"]))
            case "range":
                return range(*node["items"])
            case "bytes":
                return base64.b64decode(node["base64"])
            case "bytearray":
                return bytearray(base64.b64decode(node["base64"]))
            case "path":
                return Path(node["text"])
            case "object":
                return ObjectState(node["kind"], self.decode(node["state"]))
        return self.decode_other(node)

    def decode_other(self, node: dict[str, Any]) -> Any:
        raise ReprieveError(f"the checkpoint holds a value of the unknown kind {node['$']!r}")


def fill(mapping: dict[Any, Any], pairs: Iterable[tuple[Any, Any]]) -> None:
    """Set the entries of any kind of dict. A Counter's own `update` would count the pairs."""
    if type(mapping) in (dict, collections.Counter, collections.defaultdict):
        dict.update(mapping, pairs)
        return
    for key, item in pairs:
        mapping[key] = item


def is_encodable_container(value: object) -> bool:
    """Whether `value` is a container that a `Codec` can hold, whatever its items are."""
    if type(value) is collections.defaultdict:
        return value.default_factory in (None, *_FACTORIES.values())
    return type(value) in _CONTAINER_TYPES


def is_kind(node: Any, kind: str) -> bool:
    return isinstance(node, dict) and node.get("$") == kind


def tensor_nodes(node: Any) -> Iterator[dict[str, Any]]:
    """Yield each node of a tree that refers to a tensor."""
    if isinstance(node, dict):
        if node.get("$") == "tensor":
            yield node
            return
        node = list(node.values())
    if isinstance(node, list):
        for item in node:
            if isinstance(item, (dict, list)):
                yield from tensor_nodes(item)


def leaves(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield the path and the node of each value inside a tree's objects, dicts, lists and tuples.

    An empty container counts as a leaf, and so does any other kind, such as a set or a `Scattered`.
    """
    if isinstance(node, dict) and node.get("$") in _WRAPPING_KINDS:
        yield from leaves(node["state"], path)
        return
    inside = children(node)
    for key, child in inside:
        yield from leaves(child, f"{path}/{key}")
    if not inside:
        yield path, node


def children(node: Any) -> list[tuple[Any, Any]]:
    """Return the keys and the nodes in a dict, a list or a tuple. Any other node has none."""
    kind = node.get("$") if isinstance(node, dict) else None
    if isinstance(node, list):
        return list(enumerate(node))
    if kind == "tuple":
        return list(enumerate(node["items"]))
    if kind in _MAPPINGS:
        return node["items"]  # type: ignore[no-any-return]
    return list(node.items()) if isinstance(node, dict) and kind is None else []


def is_weight_like(node: Any) -> bool:
    """Whether this is a matrix of floats. Other tensors are mostly a rank's counts and losses."""
    return is_kind(node, "tensor") and len(node["shape"]) > 1 and "float" in node["dtype"]


def find_fault(root: Any) -> str | None:
    """Return what would keep a tree from being walked or its tensors from being found, or None.

    It goes level by level, since a tree that is too deep would overflow a recursion.
    """
    level = [root]
    # A value takes up to three levels of JSON, and the object around it one more.
    for _ in range(4 * MAX_DEPTH + 8):
        next_level: list[Any] = []
        for node in level:
            if type(node) is dict:
                if "$" in node and not _is_well_formed(node):
                    return f"has a malformed {str(node['$'])[:40]!r}"
                if node.get("$") != "tensor":
                    next_level += node.values()
            elif type(node) is list:
                next_level += node
        if not next_level:
            return None
        level = next_level
    return f"is nested more than {MAX_DEPTH} deep"


def _is_well_formed(node: dict[str, Any]) -> bool:
    kind, items = node["$"], node.get("items")
    if kind == "tensor":
        return _is_well_formed_tensor(node)
    if type(kind) is not str:
        return False
    if kind in _MAPPINGS or kind == "scattered":
        return type(items) is list and all(type(pair) is list and len(pair) == 2 for pair in items)
    if kind in _WRAPPING_KINDS:
        return "state" in node and (kind != "object" or type(node.get("kind")) is str)
    return kind != "tuple" or type(items) is list


def _is_well_formed_tensor(node: dict[str, Any]) -> bool:
    if type(node.get("name")) is not str or type(node.get("dtype")) is not str:
        return False
    if "layout" in node and (type(node["layout"]) is not str or type(node.get("copy")) is not int):
        return False
    shape = node.get("shape")
    return (
        type(shape) is list
        and len(shape) <= _MAX_TENSOR_DIMENSIONS
        and all(type(size) is int and 0 <= size < 2**63 for size in shape)
    )
