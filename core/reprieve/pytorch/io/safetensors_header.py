"""The head of a safetensors file: its length, then JSON that says where each tensor lies."""

from __future__ import annotations

import json
import math
import struct
import sys
from collections.abc import Mapping

import attrs
import torch

from reprieve.checkpoint.manifest import Damaged
from reprieve.checkpoint.storage import Storage
from reprieve.errors import ReprieveError

# What every supported release of safetensors reads. Other dtypes are stored as bytes.
DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_NAMED = {name: dtype for dtype, name in DTYPES.items()}
LARGEST = 100_000_000  # the safetensors library's own limit
_USUAL = 1 << 15


@attrs.frozen
class Slot:
    dtype: torch.dtype
    shape: tuple[int, ...]
    size: int


def check_machine() -> None:
    if sys.byteorder != "little":
        raise ReprieveError("checkpoints can only be used on little-endian machines")


def build(tensors: Mapping[str, torch.Tensor]) -> tuple[bytes, list[torch.Tensor]]:
    """The head, and the tensors in the order in which they follow it."""
    check_machine()
    # Widest first, so that each tensor is aligned for a reader that maps the file.
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())
    fields: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        tensor = tensors[name]
        span = offset, offset + tensor.nbytes
        offset = span[1]
        fields[name] = {"dtype": DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text, [tensors[name] for name in names]


def read(storage: Storage, path: str, size: int) -> tuple[bytes, dict[str, Slot]]:
    """The head and its tensors, in order. The file's checksum has yet to be verified."""
    check_machine()
    head = storage.read(path, min(size, _USUAL)) if size else b""
    try:
        end = 8 + struct.unpack_from("<Q", head)[0]
        if end > min(size, LARGEST):
            raise ValueError
        head = head[:end] if end <= len(head) else storage.read(path, end)
        fields = json.loads(head[8:])
        fields.pop("__metadata__", None)
        slots, offset = {}, 0
        for name, field in fields.items():
            dtype, shape = _NAMED[field["dtype"]], tuple(field["shape"])
            if not all(type(length) is int and length >= 0 for length in shape) or len(shape) > 65:
                raise ValueError
            slots[name] = Slot(dtype, shape, math.prod(shape) * dtype.itemsize)
            if field["data_offsets"] != [offset, offset := offset + slots[name].size]:
                raise ValueError
        if end + offset != size:
            raise ValueError
    except (struct.error, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Damaged(f"{path.rpartition('/')[2]} has a broken header") from None
    return head, slots
