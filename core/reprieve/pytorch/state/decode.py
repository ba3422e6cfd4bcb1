"""Decodes a checkpoint's trees into values, with real tensors or with placeholders for them."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from reprieve.checkpoint import tree
from reprieve.checkpoint.manifest import FILE, Damaged
from reprieve.checkpoint.tree import Codec, ObjectState
from reprieve.errors import ReprieveError, describe
from reprieve.pytorch import private_api
from reprieve.pytorch.gpu import devices
from reprieve.pytorch.state import collation, uncollation
from reprieve.pytorch.state.encode import ENGINE, ON_CPU, dtype_of, torch_constant
from reprieve.pytorch.state.records import ClassFinder

# The tensors of these kinds of object are not moved to the device that they were saved from. A
# module or an optimizer copies what it is given, so a second copy there would only use up memory.
_KINDS_NOT_MOVED = ("module", "optimizer", ENGINE, ON_CPU)


class Decoder(Codec):
    """Builds values around `tensors`, which have been read from the checkpoint's files.

    `skipped` names the tensors that were not read, because they are in entries of a `Scattered`
    dict that belong to another rank. Those entries are left out. With `to_device`, a tensor that
    was read to the CPU is moved to the device that it was saved from, counted from `main_gpu`.
    """

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        skipped: Collection[str] = (),
        *,
        to_device: bool = True,
        main_gpu: int | None = None,
    ) -> None:
        self._tensors, self._skipped = tensors, skipped
        self._to_device, self._main_gpu = to_device, main_gpu
        self._moves_scalars = False
        self.classes = ClassFinder()
        # A name is decoded once if it is moved and once if it is not, so tied tensors stay tied.
        self._decoded: dict[tuple[str, bool], torch.Tensor] = {}
        self._nodes_by_id: dict[int, Mapping[str, Any]] = {}

    def decode_all(self, trees: Mapping[str, Any]) -> dict[str, Any]:
        """Decode the tree of each key. A tree that cannot be decoded raises `Damaged`."""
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
            node = node | {"items": [item for item in node["items"] if not self._is_skipped(item)]}
        if kind == "object" and self._to_device:
            self._to_device = node["kind"] not in _KINDS_NOT_MOVED
            # An optimizer leaves a learning rate that is a tensor wherever it is given it.
            self._moves_scalars = node["kind"] == "optimizer"
            try:
                return ObjectState(node["kind"], self.decode(node["state"]))
            finally:
                self._to_device, self._moves_scalars = True, False
        return super().decode(node)

    def _is_skipped(self, item: Any) -> bool:
        return any(node["name"] in self._skipped for node in tree.tensor_nodes(item))

    def node_of(self, value: object) -> Mapping[str, Any] | None:
        """Return the node that a tensor was decoded from, or None for any other value."""
        return self._nodes_by_id.get(id(value))

    def origin(self, value: object) -> object:
        """Return a key that is equal for two decoded tensors that were tied when saved."""
        node = self.node_of(value)
        return node["name"] if node else id(value)

    def decode_other(self, node: dict[str, Any]) -> Any:
        match node["$"]:
            case "tensor":
                return self._decode_tensor(node)
            case "size":
                return torch.Size(node["items"])
            case "dtype":
                return torch_constant(node["name"], torch.dtype)
            case "device":
                return torch.device(node["name"])
            case "relative device":
                return devices.device_of(node, self._main_gpu)
            case "lazy":
                return UninitializedParameter() if node["parameter"] else UninitializedBuffer()
            case "quantized":
                return private_api.make_quantized(*self.decode(node["parts"]))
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
                layout = torch_constant(node["layout"], torch.layout)
                return torch.sparse_compressed_tensor(
                    outer, inner, values, node["shape"], layout=layout, check_invariants=True
                )
            case "numpy":
                return self._decode_numpy(node)
            case collation.MIXED:
                return uncollation.mixed(node, self.decode)
            case collation.ROWS:
                return uncollation.rows(node, self.decode, self.classes)
            case collation.STACK:
                return self._unstack(node)
            case "member":
                return self.classes.member(node["class"], node["name"])
            case "record" | "named tuple" as kind:
                fields = self.decode(node["state"])
                return self.classes.record(node["class"], fields, is_tuple=kind != "record")
        return super().decode_other(node)

    def _decode_tensor(self, node: dict[str, Any]) -> torch.Tensor:
        should_move = "device" in node and (
            self._to_device or (self._moves_scalars and not node["shape"])
        )
        key = node["name"], should_move
        if key not in self._decoded:
            tensor = self._tensor_for(node)
            if should_move and tensor.is_cpu:
                tensor = self._move(tensor, node)
            self._decoded[key] = tensor
            self._nodes_by_id[id(tensor)] = node
        return self._decoded[key]

    def _tensor_for(self, node: dict[str, Any]) -> torch.Tensor:
        return self._tensors[node["name"]]

    def _move(self, tensor: torch.Tensor, node: dict[str, Any]) -> torch.Tensor:
        return tensor.to(devices.device_of(node, self._main_gpu))

    def _unstack(self, node: dict[str, Any]) -> list[Any]:
        dtype = _numpy_dtype(node["numpy"]) if "numpy" in node else None
        return uncollation.unstacked(node, self.decode, dtype)

    def _decode_numpy(self, node: dict[str, Any]) -> Any:
        dtype = _numpy_dtype(node)
        array = self._array_for(sys.modules["numpy"], node, dtype)
        return array[()] if node["scalar"] else array

    def _array_for(self, numpy: Any, node: dict[str, Any], dtype: Any) -> Any:
        data = self.decode(node["data"])
        buffer = data.numpy() if isinstance(data, torch.Tensor) else bytearray(memoryview(data))
        return numpy.ndarray(node["shape"], dtype, buffer)


def _numpy_dtype(node: Mapping[str, Any]) -> Any:
    try:
        import numpy
    except ImportError:
        raise ReprieveError("it holds NumPy values; install numpy") from None
    dtype = numpy.dtype(node["dtype"])
    if dtype.hasobject:
        raise ReprieveError("it holds a NumPy array of objects, which is never loaded")
    return dtype


class PlaceholderDecoder(Decoder):
    """Decodes a checkpoint without its data, so that it can be checked before anything is read.

    Each tensor or array becomes a placeholder of the right shape, which takes the memory of one
    element. The placeholder of a dense tensor or an array has the right dtype too.
    """

    def __init__(self) -> None:
        super().__init__({})
        self.moved: dict[str, Mapping[str, Any]] = {}  # The nodes whose tensors a load would move.

    def _move(self, tensor: torch.Tensor, node: dict[str, Any]) -> torch.Tensor:
        self.moved[node["name"]] = node
        return tensor

    def decode_other(self, node: dict[str, Any]) -> Any:
        if node["$"] in ("coo", "compressed"):
            return torch.empty((), device="cpu").expand(node["shape"])
        if node["$"] == "quantized":
            # The detached tensor has no node, so no live tensor is matched with the raw integers.
            return self.decode(node["parts"])[0].detach()
        return super().decode_other(node)

    def _tensor_for(self, node: dict[str, Any]) -> torch.Tensor:
        shape = node["shape"]
        # With deterministic algorithms on, `empty_strided` would write once for each element.
        element = torch.empty((), dtype=dtype_of(node), device="cpu")
        return element.as_strided_(shape, [0] * len(shape))

    def _unstack(self, node: dict[str, Any]) -> list[Any]:
        """One placeholder stands for all items."""
        data = self.decode(node["data"])
        item = self._decode_numpy(node["numpy"]) if "numpy" in node else data[0]
        return [item] * uncollation.check_count(node.get("index", node["data"])["shape"][0])

    def fill(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Give each placeholder the memory of its plain tensor, which saves decoding again."""
        for (name, _), placeholder in self._decoded.items():
            placeholder.data = tensors[name]

    def _array_for(self, numpy: Any, node: dict[str, Any], dtype: Any) -> Any:
        return numpy.broadcast_to(numpy.zeros((), dtype), node["shape"])
