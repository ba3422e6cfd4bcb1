"""Long runs of numbers in a tree, as one text in place of a node for each number.

The numbers stay in the manifest, so a tree can still be decoded and compared without any file.
"""

from __future__ import annotations

import array
import binascii
import contextlib
from collections.abc import Collection
from typing import Any

KIND = "numbers"
# A shorter container stays readable in the manifest, and each of its items keeps a path.
FEWEST = 1000

# For each type of number, the types of `array` that are tried, from the narrowest.
_ARRAY_TYPES = {float: "d", int: "biq", bool: "B"}
_DTYPES = {"d": "float64", "b": "int8", "i": "int32", "q": "int64", "B": "bool"}
_ARRAY_TYPE_OF = {dtype: code for code, dtype in _DTYPES.items()}


def pack(values: Collection[Any]) -> dict[str, str] | None:
    """Return a node for many floats, many integers or many booleans, and None for anything else."""
    if len(values) < FEWEST or (kind := type(next(iter(values)))) not in _ARRAY_TYPES:
        return None
    items = values if type(values) is list else list(values)
    # An array would quietly turn an integer into a float, and a boolean into an integer.
    if set(map(type, items)) != {kind}:
        return None
    for code in _ARRAY_TYPES[kind]:
        with contextlib.suppress(OverflowError):
            text = binascii.b2a_base64(array.array(code, items), newline=False).decode()
            return {"$": KIND, "dtype": _DTYPES[code], "base64": text}
    return None


def unpack(node: dict[str, Any]) -> list[Any]:
    data = binascii.a2b_base64(node["base64"])
    if node["dtype"] == "bool":
        return list(map(bool, data))
    return array.array(_ARRAY_TYPE_OF[node["dtype"]], data).tolist()
