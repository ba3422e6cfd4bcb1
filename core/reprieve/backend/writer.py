"""The built-in checkpoint writer: one safetensors file per rank.

The file is written here and read with the safetensors library. The library's own `save_file` is
not used since it cannot hash while it writes, and wants every tensor contiguous and on the CPU at
once, which is a copy of the whole state.
"""

from __future__ import annotations

import ctypes
import json
import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch
import xxhash

from reprieve.errors import ReprieveError

# The most that is ever copied at once, from a device or out of a strided tensor.
CHUNK_BYTES = 16 << 20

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


class SafetensorsWriter:
    name = "safetensors"

    def write(self, folder: Path, stem: str, tensors: Mapping[str, Any]) -> dict[str, str]:
        if sys.byteorder != "little":
            raise ReprieveError("checkpoints can only be written on little-endian machines")
        # Widest first, so that each tensor is aligned for a reader that maps the file.
        names = sorted(tensors, key=lambda name: -tensors[name].element_size())
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        offset = 0
        for name in names:
            tensor = tensors[name]
            end = offset + tensor.numel() * tensor.element_size()
            header[name] = {
                "dtype": DTYPES[tensor.dtype],
                "shape": list(tensor.shape),
                "data_offsets": [offset, end],
            }
            offset = end
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)

        head = struct.pack("<Q", len(text)) + text
        digest = xxhash.xxh3_128(head)
        path = folder / f"{stem}.safetensors"
        with path.open("xb") as file:
            file.write(head)
            for name in names:
                for piece in _pieces(tensors[name]):
                    size = piece.numel() * piece.element_size()
                    data = memoryview((ctypes.c_char * size).from_address(piece.data_ptr()))
                    digest.update(data)
                    file.write(data)
        return {path.name: digest.hexdigest()}

    def read(self, folder: Path, stem: str, names: Sequence[str]) -> dict[str, Any]:
        with safetensors.safe_open(folder / f"{stem}.safetensors", framework="pt") as file:
            # Cloned: an optimizer keeps what it is given, and this file will be pruned one day.
            return {name: file.get_tensor(name).clone() for name in names}


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """`tensor` in row-major order, as contiguous CPU tensors: views, wherever it is one itself."""
    size = tensor.numel() * tensor.element_size()
    if size == 0:
        return
    if size <= CHUNK_BYTES:
        yield tensor.cpu().resolve_neg().contiguous()
    elif tensor.shape[0] == 1:
        yield from _pieces(tensor[0])
    else:
        for part in tensor.split(max(1, tensor.shape[0] * CHUNK_BYTES // size)):
            yield from _pieces(part)
