"""Tensors and NumPy values in a checkpoint's trees.

A writer only ever sees plain, dense tensors of the common dtypes. Everything else is taken apart
here, so it works with every writer.
"""

from __future__ import annotations

import functools
import heapq
import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from reprieve.checkpoint.shards import stored_name
from reprieve.checkpoint.tree import DEEPEST, Codec
from reprieve.errors import ReprieveError
from reprieve.pytorch import private_api
from reprieve.pytorch.io.safetensors_header import DTYPES
from reprieve.pytorch.state import dtensor

# The kind of a `ObjectState` whose tensors are to be loaded on the CPU, wherever they were.
ON_CPU = "on the CPU"

_COMPRESSED = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}
_ORDINARY = (torch.Tensor, torch.nn.Parameter)
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def identity(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal for two tensors that are the same view of the same memory."""
    t = tensor
    return t.data_ptr(), t.device, t.dtype, t.shape, t.stride(), t.is_conj(), t.is_neg()


def is_plain(tensor: object) -> bool:
    """A dense tensor that has memory of its own to write."""
    return (
        isinstance(tensor, torch.Tensor)
        # A subclass that takes over dispatch (DTensor) is a wrapper around other tensors.
        and (
            type(tensor) in _ORDINARY
            or (
                type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
                and not is_lazy(tensor)
            )
        )
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    )


@functools.cache
def _short(value: object) -> str:
    return str(value).removeprefix("torch.")


class Encoder(Codec):
    """Encodes one snapshot. Tied tensors get one name, and are written once.

    `buffers` are the addresses of the modules' buffers.
    """

    def __init__(self, buffers: Collection[int] = ()) -> None:
        self.tensors: dict[str, torch.Tensor] = {}  # by the names that they are stored under
        self.names: dict[tuple[object, ...], str] = {}  # of the plain ones, by identity
        self.layouts: dict[str, dtensor.Layout] = {}
        self.on_meshes: dict[str, list[tuple[str, str]]] = {}  # each DTensor's name and layout
        self._buffers = buffers
        self._taken = {"__metadata__"}
        self._sharded: dict[tuple[object, ...], dict[str, Any]] = {}
        self._loads: dict[object, list[tuple[int, int]]] = {}
        # Held so that no address is reused, which would make two tensors look tied.
        self._seen: list[torch.Tensor] = []

    def encode(self, value: Any, path: tuple[str, ...]) -> Any:
        # First, since most values are these, and a periodic save holds training for all of them.
        if type(value) is torch.Tensor and is_plain(value) and len(path) <= DEEPEST:
            return self._dense(value, path)
        return super().encode(value, path)

    def encode_other(self, value: Any, path: tuple[str, ...]) -> Any:
        if isinstance(value, torch.Tensor):
            if is_plain(value):
                return self._dense(value, path)
            if dtensor.is_dtensor(value) and is_plain(dtensor.local(value)):
                return self._shard(value, path)
            return self._composite(value, path)
        if isinstance(value, torch.Size):
            return {"$": "size", "items": list(value)}
        if isinstance(value, (torch.dtype, torch.device)):
            return {"$": type(value).__name__, "name": _short(value)}
        numpy = sys.modules.get("numpy")
        if numpy and (type(value) is numpy.ndarray or isinstance(value, numpy.generic)):
            return self._numpy(numpy, value, path)
        return super().encode_other(value, path)

    def _name(self, tensor: torch.Tensor, path: tuple[str, ...]) -> str:
        name = "/".join(path)
        if not name.isascii():
            name = name.encode(errors="replace").decode()
        while name in self._taken or name.endswith("]"):  # as the name of a part does
            name += "~"
        self._taken.add(name)
        self._seen.append(tensor)
        return name

    def _node(self, name: str, tensor: torch.Tensor, part: torch.Tensor) -> dict[str, Any]:
        node: dict[str, Any] = {"$": "tensor", "name": name, "dtype": _short(tensor.dtype)}
        node["shape"] = list(tensor.shape)
        if not part.is_cpu:
            node["device"] = part.device.type
        if not part.is_contiguous():
            # Kernels may round differently for another memory order, such as channels-last.
            strides = part.stride()
            node["order"] = sorted(range(part.ndim), key=lambda dim: -strides[dim])
        return node

    def _dense(self, tensor: torch.Tensor, path: tuple[str, ...]) -> dict[str, Any]:
        key = identity(tensor) if tensor.numel() else (object(),)
        name = self.names.get(key)
        if name is None:
            name = self.names[key] = self._name(tensor, path)
            self.tensors[name] = storable(tensor.detach())
        node = self._node(name, tensor, tensor)
        return node | {"buffer": True} if tensor.data_ptr() in self._buffers else node

    def _shard(self, tensor: Any, path: tuple[str, ...]) -> dict[str, Any]:
        try:
            layout = dtensor.layout_of(tensor)
        except ValueError as error:
            raise self.refuse(path, str(error)) from None
        part = dtensor.local(tensor)
        # Where a rank's part may be empty, it could not tell what is tied, and all must agree.
        key = (layout.name, *identity(part)) if layout.fills_all else (object(),)
        if key in self._sharded:
            return self._sharded[key]
        name = self._name(tensor, path)
        # Of the ranks that hold the same shard, the one that has written least so far.
        loads = self._loads.setdefault(
            (layout.mesh, tuple(word == "replicate" for word in layout.placements)),
            [(0, copy) for copy in range(layout.copies)],
        )
        load, copy = loads[0]
        heapq.heapreplace(loads, (load + tensor.numel() * tensor.element_size(), copy))
        if layout.box is not None and layout.copy == copy:
            self.tensors[stored_name(name, layout.box)] = storable(part.detach())
        if layout.copy >= 0:
            self.layouts[layout.name] = layout
            self.on_meshes.setdefault(layout.mesh, []).append((name, layout.name))
        about = {"layout": layout.name, "copy": copy, "mesh": layout.mesh}
        node = self._node(name, tensor, part) | about | {"placements": list(layout.placements)}
        self._sharded[key] = node
        return node

    def _composite(self, tensor: Any, path: tuple[str, ...]) -> dict[str, Any]:
        if is_lazy(tensor):
            return {"$": "lazy", "parameter": isinstance(tensor, torch.nn.Parameter)}
        node: dict[str, Any]
        if tensor.is_meta:
            raise self.refuse(path, "is on the meta device and has no data; materialize it first")
        if tensor.is_quantized and tensor.dtype in (torch.qint8, torch.quint8, torch.qint32):
            node, parts = {"$": "quantized"}, [tensor.int_repr()]
            if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
                parts += [tensor.q_scale(), tensor.q_zero_point()]
            else:
                parts += [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]
                parts += [tensor.q_per_channel_axis()]
        elif tensor.layout is torch.sparse_coo:
            node = {"$": "coo", "shape": list(tensor.shape), "coalesced": tensor.is_coalesced()}
            parts = private_api.sparse_parts(tensor)
        elif tensor.layout in _COMPRESSED:
            node = {"$": "compressed", "shape": list(tensor.shape), "layout": _short(tensor.layout)}
            parts = [getattr(tensor, name)() for name in (*_COMPRESSED[tensor.layout], "values")]
        else:
            raise self.refuse(
                path,
                f"is a {type(tensor).__name__} ({_short(tensor.dtype)}) that is nested or packed, "
                "which is not supported; give it to the guard as plain tensors or DTensors",
            )
        return node | {"parts": self.encode(parts, path)}

    def _numpy(self, numpy: Any, value: Any, path: tuple[str, ...]) -> dict[str, Any]:
        array = numpy.asarray(value)
        if array.dtype.hasobject or array.dtype.names:
            raise self.refuse(path, "is a NumPy array of objects or records; use plain arrays")
        node = {"$": "numpy", "dtype": array.dtype.str, "shape": list(array.shape)}
        raw = numpy.require(array, requirements="CW").reshape(-1)
        data = (
            array.tobytes()
            if array.nbytes <= 64
            else torch.from_numpy(raw.view(numpy.uint8))  # the array's own memory
        )
        return node | {"scalar": isinstance(value, numpy.generic), "data": self.encode(data, path)}


def storable(tensor: torch.Tensor) -> torch.Tensor:
    """A view of `tensor` in a dtype that every writer knows."""
    if tensor.dtype in DTYPES:
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.view(INTEGERS[tensor.element_size()])


def named(name: str, kind: type) -> Any:
    value = vars(torch).get(name)
    if not isinstance(value, kind):
        raise ReprieveError(
            f"it holds the {kind.__name__} {name!r}, which this torch does not have"
        )
    return value


def dtype_of(node: Mapping[str, Any]) -> torch.dtype:
    dtype: torch.dtype = named(node["dtype"], torch.dtype)
    return dtype
