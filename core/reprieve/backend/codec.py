"""Tensors and NumPy values in a checkpoint's trees.

A writer only ever sees plain, dense tensors of the common dtypes. Everything else is taken apart
here, so it works with every writer.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy

from reprieve.backend import private
from reprieve.backend.writer import DTYPES
from reprieve.checkpoints.tree import Captured, Codec
from reprieve.errors import ReprieveError

# The kind of a `Captured` whose tensors are to be loaded on the CPU, wherever they were.
ON_CPU = "on the CPU"

_COMPRESSED = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def identity(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal for two tensors that are the same view of the same memory."""
    return (
        *(tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()),
        *(tensor.is_conj(), tensor.is_neg()),
    )


def is_plain(tensor: object) -> bool:
    """A dense tensor that has memory of its own to write."""
    return (
        isinstance(tensor, torch.Tensor)
        # A subclass that takes over dispatch (DTensor) is a wrapper around other tensors.
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not is_lazy(tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    )


def _short(value: object) -> str:
    return str(value).removeprefix("torch.")


def _named(name: str, kind: type) -> Any:
    value = vars(torch).get(name)
    if not isinstance(value, kind):
        raise ReprieveError(
            f"it holds the {kind.__name__} {name!r}, which this torch does not have"
        )
    return value


class Encoder(Codec):
    """Encodes one snapshot. Tied tensors get one name, and are written once."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.names: dict[tuple[object, ...], str] = {}
        # Held so that no address is reused, which would make two tensors look tied.
        self._seen: list[torch.Tensor] = []

    def encode_other(self, value: Any, path: tuple[str, ...]) -> Any:
        if isinstance(value, torch.Tensor):
            return self._dense(value, path) if is_plain(value) else self._composite(value, path)
        if isinstance(value, torch.Size):
            return {"$": "size", "items": list(value)}
        if isinstance(value, (torch.dtype, torch.device)):
            return {"$": type(value).__name__, "name": _short(value)}
        numpy = sys.modules.get("numpy")
        if numpy and (type(value) is numpy.ndarray or isinstance(value, numpy.generic)):
            return self._numpy(numpy, value, path)
        return super().encode_other(value, path)

    def _dense(self, tensor: torch.Tensor, path: tuple[str, ...]) -> dict[str, Any]:
        key = identity(tensor) if tensor.numel() else (object(),)
        if key not in self.names:
            name = "/".join(path).encode(errors="replace").decode()
            while name in self.tensors or name == "__metadata__":
                name += "~"
            self.names[key], self.tensors[name] = name, _storable(tensor.detach())
            self._seen.append(tensor)
        node = {"$": "tensor", "name": self.names[key], "dtype": _short(tensor.dtype)}
        extra: dict[str, Any] = {"shape": list(tensor.shape)}
        if tensor.device.type != "cpu":
            extra["device"] = tensor.device.type
        if not tensor.is_contiguous():
            # Kernels may round differently for another memory order, such as channels-last.
            strides = tensor.stride()
            extra["order"] = sorted(range(tensor.ndim), key=lambda dim: -strides[dim])
        return node | extra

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
            parts = private.sparse_parts(tensor)
        elif tensor.layout in _COMPRESSED:
            node = {"$": "compressed", "shape": list(tensor.shape), "layout": _short(tensor.layout)}
            parts = [getattr(tensor, name)() for name in (*_COMPRESSED[tensor.layout], "values")]
        else:
            raise self.refuse(
                path,
                f"is a {type(tensor).__name__} ({_short(tensor.dtype)}) that is sharded, nested or "
                "packed, which is not supported; use DDP, or give it to the guard as plain tensors",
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


def _storable(tensor: torch.Tensor) -> torch.Tensor:
    """A view of `tensor` in a dtype that every writer knows."""
    if tensor.dtype in DTYPES:
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.view(INTEGERS[tensor.element_size()])


class Decoder(Codec):
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._stored = tensors
        self._built: dict[tuple[str, bool], torch.Tensor] = {}
        self._names: dict[int, str] = {}
        self._to_device = True

    def decode(self, node: Any) -> Any:
        if isinstance(node, dict) and node.get("$") == "object" and self._to_device:
            # These copy what they are given, so a second copy on the device would only use memory.
            self._to_device = node["kind"] not in ("module", "optimizer", ON_CPU)
            try:
                return Captured(node["kind"], self.decode(node["state"]))
            finally:
                self._to_device = True
        return super().decode(node)

    def origin(self, value: object) -> object:
        """Equal for two decoded tensors that were one when they were saved."""
        return self._names.get(id(value), id(value))

    def decode_other(self, node: dict[str, Any]) -> Any:
        match node["$"]:
            case "tensor":
                return self._tensor(node)
            case "size":
                return torch.Size(node["items"])
            case "dtype":
                return _named(node["name"], torch.dtype)
            case "device":
                return torch.device(node["name"])
            case "lazy":
                return UninitializedParameter() if node["parameter"] else UninitializedBuffer()
            case "quantized":
                return private.quantized(*self.decode(node["parts"]))
            case "coo":
                indices, values = self.decode(node["parts"])
                return torch.sparse_coo_tensor(
                    indices,
                    values,
                    node["shape"],
                    is_coalesced=node["coalesced"],
                    check_invariants=True,
                )
            case "compressed":
                outer, inner, values = self.decode(node["parts"])
                layout = _named(node["layout"], torch.layout)
                return torch.sparse_compressed_tensor(
                    outer, inner, values, node["shape"], layout=layout, check_invariants=True
                )
            case "numpy":
                return self._numpy(node)
        return super().decode_other(node)

    def _tensor(self, node: dict[str, Any]) -> torch.Tensor:
        move = self._to_device and "device" in node
        key = (node["name"], move)
        if key not in self._built:
            tensor, dtype = self._stored[node["name"]], _named(node["dtype"], torch.dtype)
            if dtype not in DTYPES:
                # Complex pairs too: view_as_complex does not know every complex dtype.
                tensor = tensor.view(dtype).reshape(node["shape"])
            if (tensor.dtype, list(tensor.shape)) != (dtype, node["shape"]):
                raise ReprieveError(
                    f"the writer returned {node['name']!r} as {_short(tensor.dtype)} "
                    f"{list(tensor.shape)}, and it was saved as {node['dtype']} {node['shape']}"
                )
            if order := node.get("order"):
                back = [order.index(dim) for dim in range(len(order))]
                tensor = tensor.permute(order).contiguous().permute(back)
            if move and _is_available(node["device"]):
                tensor = tensor.to(node["device"])
            self._built[key], self._names[id(tensor)] = tensor, node["name"]
        return self._built[key]

    def _numpy(self, node: dict[str, Any]) -> Any:
        try:
            import numpy
        except ImportError:
            raise ReprieveError("it holds NumPy values; install numpy") from None
        dtype = numpy.dtype(node["dtype"])
        if dtype.hasobject:
            raise ReprieveError("it holds a NumPy array of objects, which is never loaded")
        data = self.decode(node["data"])
        buffer = data.numpy() if isinstance(data, torch.Tensor) else bytearray(data)
        array = numpy.ndarray(node["shape"], dtype, buffer)
        return array[()] if node["scalar"] else array


def _is_available(device_type: str) -> bool:
    return device_type in ("cuda", "xpu", "mps") and bool(
        getattr(torch, device_type).is_available()
    )
