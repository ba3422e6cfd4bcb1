"""From a checkpoint's trees back to values."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from reprieve.checkpoint import tree
from reprieve.checkpoint.manifest import FILE, Damaged
from reprieve.checkpoint.tree import Codec, ObjectState
from reprieve.errors import ReprieveError, describe
from reprieve.pytorch import private_api
from reprieve.pytorch.state.encode import ON_CPU, dtype_of, named


class Decoder(Codec):
    """`unwanted` tensors belong to entries of a scattered dict that are another rank's."""

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        unwanted: Collection[str] = (),
        *,
        to_device: bool = True,
    ) -> None:
        self._stored, self._unwanted = tensors, unwanted
        self._built: dict[tuple[str, bool], torch.Tensor] = {}
        self._nodes: dict[int, Mapping[str, Any]] = {}
        self._to_device = to_device

    def decode_all(self, trees: Mapping[str, Any]) -> dict[str, Any]:
        values = {}
        for key, node in trees.items():
            try:
                values[key] = self.decode(node)
            except (ReprieveError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                raise Damaged(f"in {FILE}, {key[:80]!r} is malformed: {describe(error)}") from None
        return values

    def decode(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return super().decode(node)
        kind = node.get("$")
        if kind == "scattered":
            node = node | {"items": list(filter(self._is_wanted, node["items"]))}
        if kind == "object" and self._to_device:
            # These copy what they are given, so a second copy on the device would only use memory.
            self._to_device = node["kind"] not in ("module", "optimizer", ON_CPU)
            try:
                return ObjectState(node["kind"], self.decode(node["state"]))
            finally:
                self._to_device = True
        return super().decode(node)

    def _is_wanted(self, item: Any) -> bool:
        return not any(node["name"] in self._unwanted for node in tree.tensor_nodes(item))

    def node_of(self, value: object) -> Mapping[str, Any] | None:
        return self._nodes.get(id(value))

    def origin(self, value: object) -> object:
        """Equal for two decoded tensors that were one when they were saved."""
        node = self.node_of(value)
        return node["name"] if node else id(value)

    def decode_other(self, node: dict[str, Any]) -> Any:
        match node["$"]:
            case "tensor":
                return self._tensor(node)
            case "size":
                return torch.Size(node["items"])
            case "dtype":
                return named(node["name"], torch.dtype)
            case "device":
                return torch.device(node["name"])
            case "lazy":
                return UninitializedParameter() if node["parameter"] else UninitializedBuffer()
            case "quantized":
                return private_api.quantized(*self.decode(node["parts"]))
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
                layout = named(node["layout"], torch.layout)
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
            tensor = self._read(node)
            if move and tensor.is_cpu and _is_available(node["device"]):
                tensor = tensor.to(node["device"])
            self._built[key], self._nodes[id(tensor)] = tensor, node
        return self._built[key]

    def _read(self, node: dict[str, Any]) -> torch.Tensor:
        return self._stored[node["name"]]

    def _numpy(self, node: dict[str, Any]) -> Any:
        try:
            import numpy
        except ImportError:
            raise ReprieveError("it holds NumPy values; install numpy") from None
        dtype = numpy.dtype(node["dtype"])
        if dtype.hasobject:
            raise ReprieveError("it holds a NumPy array of objects, which is never loaded")
        array = self._array(numpy, node, dtype)
        return array[()] if node["scalar"] else array

    def _array(self, numpy: Any, node: dict[str, Any], dtype: Any) -> Any:
        data = self.decode(node["data"])
        buffer = data.numpy() if isinstance(data, torch.Tensor) else bytearray(memoryview(data))
        return numpy.ndarray(node["shape"], dtype, buffer)


class Rehearsal(Decoder):
    """Decodes before anything is read. Each tensor is a stand-in of its shape and dtype."""

    def __init__(self) -> None:
        super().__init__({}, to_device=False)

    def decode_other(self, node: dict[str, Any]) -> Any:
        if node["$"] in ("coo", "compressed"):
            return torch.empty((), device="cpu").expand(node["shape"])
        if node["$"] == "quantized":
            return self.decode(node["parts"])[0].detach()
        return super().decode_other(node)

    def _read(self, node: dict[str, Any]) -> torch.Tensor:
        shape = node["shape"]
        return torch.empty_strided(shape, [0] * len(shape), dtype=dtype_of(node), device="cpu")

    def _array(self, numpy: Any, node: dict[str, Any], dtype: Any) -> Any:
        return numpy.broadcast_to(numpy.zeros((), dtype), node["shape"])


def _is_available(device_type: str) -> bool:
    return device_type in ("cuda", "xpu", "mps") and bool(
        getattr(torch, device_type).is_available()
    )
