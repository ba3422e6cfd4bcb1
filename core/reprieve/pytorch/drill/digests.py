"""Digests, which are the small stand-ins for values by which a drill compares two runs.

A number is its own digest. Any other digest is a list that begins with a hash. For a floating-point
tensor, its sum and its norm follow, and show by about how much two tensors differ. Text gets no
digest, because it is mostly paths and dates.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import xxhash

from reprieve.checkpoint import packed, tree
from reprieve.checkpoint.checksums import checksum
from reprieve.pytorch.io import buffers
from reprieve.pytorch.state import collation, objects
from reprieve.pytorch.state.encode import Encoder

# A tensor is converted to float64 this many elements at a time, which bounds the extra memory.
_CHUNK_ELEMENTS = 1 << 22
# Nodes of these kinds are compared by a hash of their encoded form.
_COLLATED_KINDS = (collation.MIXED, collation.ROWS, collation.STACK)
_HASHED_KINDS = ("numpy", "float", "int", "deque", packed.KIND, tree.COLUMNS, *_COLLATED_KINDS)


def of_tensor(tensor: torch.Tensor) -> list[Any]:
    content_hash = checksum(buffers.BounceBuffer().out_of(tensor))[:16]
    if not tensor.is_floating_point():
        return [content_hash]
    total = sum_of_squares = 0.0
    for chunk in tensor.reshape(-1).split(_CHUNK_ELEMENTS):
        doubles = chunk.to("cpu" if chunk.is_mps else chunk.device).double()  # MPS has no float64.
        total += doubles.sum().item()
        sum_of_squares += doubles.dot(doubles).item()
    return [content_hash, total, sum_of_squares**0.5]


def of_trees(trees: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Return a digest for each path in the encoded trees. `tensors` may belong to other trees."""
    tensor_digests = {
        name: of_tensor(tensor)
        for name, tensor in tensors.items()
        if name.partition("/")[0] in trees
    }
    digests: dict[str, Any] = {}

    def with_stacks_hashed(node: Any) -> Any:
        """Which items of a stack are tied may change in a resume, so every place is hashed."""
        if isinstance(node, list):
            return list(map(with_stacks_hashed, node))
        if not isinstance(node, dict):
            return node
        if node.get("$") != collation.STACK:
            return {key: with_stacks_hashed(item) for key, item in node.items()}
        for own in tree.tensor_nodes(list(node.values())):
            if own["name"].startswith(node["data"]["name"]):
                tensor_digests.pop(own["name"], None)
        data = tensors[node["data"]["name"]].cpu()
        places = data[tensors[node["index"]["name"]]] if "index" in node else data
        return node.get("numpy"), of_tensor(places)[0]

    for key, root in trees.items():
        for path, node in tree.leaves(root, key):
            kind = node.get("$") if isinstance(node, dict) else None
            if isinstance(node, (int, float)):
                digests[path] = node
            elif kind == "tensor" and node["name"] in tensor_digests:
                # A tensor that is in two places has one name, but may be two tensors after a
                # resume. So each place gets a digest.
                digests[path] = tensor_digests[node["name"]]
            elif kind in _HASHED_KINDS:
                digests[path] = [_hash_repr(with_stacks_hashed(node))]
    return digests | tensor_digests


def of_value(name: str, value: object) -> dict[str, Any]:
    """Return a digest for each path in a live value, or none if no checkpoint could hold it."""
    encoder = Encoder()
    try:
        root = encoder.encode(objects.capture(value, (name,)), (name,))
        return of_trees({name: root}, encoder.tensors)
    except Exception:
        return {}


def single_hash(value: object) -> str:
    """Return one hash for all of a value, such as a batch or the state of a generator."""
    if isinstance(value, Mapping):
        value = dict(value)
    digests = of_value("value", value).values()
    return _hash_repr([digest[0] if isinstance(digest, list) else digest for digest in digests])


def _hash_repr(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())
