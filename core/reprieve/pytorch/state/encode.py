"""Encodes tensors and NumPy values in a checkpoint's trees.

A writer only ever sees plain, dense tensors of the common dtypes. Everything else is taken apart
here, so that it works with every writer.
"""

from __future__ import annotations

import enum
import functools
import heapq
import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from reprieve.checkpoint import packed
from reprieve.checkpoint.shards import Box, stored_name
from reprieve.checkpoint.tree import MAX_DEPTH, Codec
from reprieve.errors import ReprieveError
from reprieve.pytorch import private_api
from reprieve.pytorch.gpu import devices
from reprieve.pytorch.io import buffers
from reprieve.pytorch.io.safetensors_header import DTYPES
from reprieve.pytorch.state import collation, dtensor, records
from reprieve.pytorch.state.flat_shard import FlatShard

# The stored kind of an `ObjectState` whose tensors are loaded on the CPU, wherever they were saved.
ON_CPU = "on the CPU"
ENGINE = "DeepSpeed engine"  # The stored kind of the `ObjectState` of such an engine.

# For each compressed sparse layout, the methods that return a tensor's parts.
_COMPRESSED_PARTS = {
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}
_ORDINARY_TYPES = (torch.Tensor, torch.nn.Parameter)
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Identity = tuple[object, ...]


def identity(tensor: torch.Tensor) -> Identity:
    """Return a key that is equal for two tensors that are the same view of the same memory."""
    return (
        tensor.data_ptr(),
        tensor.device,
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
        tensor.is_conj(),
        tensor.is_neg(),
    )


def _unique_identity() -> Identity:
    """Return the key for a tensor that is to count as tied to no other."""
    return (object(),)


def is_plain(tensor: object) -> bool:
    """Whether this is a dense tensor whose values lie in memory of its own."""
    if not isinstance(tensor, torch.Tensor):
        return False
    if type(tensor) not in _ORDINARY_TYPES:
        # A subclass that takes over dispatch, such as DTensor, is a wrapper around other tensors.
        is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if is_wrapper or is_lazy(tensor):
            return False
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return tensor.layout is torch.strided and not is_special


def is_dense(value: object) -> bool:
    """Whether `value` is a plain tensor, or a DTensor of plain shards."""
    return is_plain(dtensor.local(value))


def is_array(value: object) -> bool:
    """Whether `value` is a NumPy array. NumPy is optional, so it is not imported."""
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def memory_of(value: object) -> Identity | None:
    """Return the identity of an array, a dense tensor or a DTensor's shard, and otherwise None."""
    if not isinstance(value, torch.Tensor):
        return ("array", id(value)) if is_array(value) else None
    local = dtensor.local(value)
    if local is not value:
        try:
            # All ranks must answer alike, and one with an empty shard cannot tell.
            if dtensor.layout_of(value).has_empty_shard:
                return None
        except ValueError:
            return None
    return identity(local) if is_plain(local) and local.numel() else None


def is_saveable(value: object) -> bool:
    """Return whether a checkpoint can hold `value`, which it cannot if that needs pickle."""
    try:
        Encoder().encode(value, ())
    except ReprieveError:
        return False
    return True


@functools.cache
def _torch_name(value: object) -> str:
    """Return the name of a dtype, a device or a layout, without the prefix `torch.`."""
    return str(value).removeprefix("torch.")


class Encoder(Codec):
    """Encodes one capture, and collects its tensors. Tied tensors get one name, and one copy.

    `buffer_addresses` says which tensors are the buffers of modules. `main_gpu` is the index that
    the devices of tensors are stored relative to.
    """

    def __init__(self, buffer_addresses: Collection[int] = (), main_gpu: int | None = None) -> None:
        self._main_gpu = main_gpu
        self.tensors: dict[str, torch.Tensor] = {}  # What this rank can write, by stored name.
        # This rank's shards, with those that it leaves to another rank to write.
        self.shards: dict[str, torch.Tensor] = {}
        self.names: dict[Identity, str] = {}  # The names of the plain tensors.
        self.layouts: dict[str, dtensor.Layout] = {}  # Those whose meshes include this rank.
        self.boxes: dict[str, Box | None] = {}  # This rank's part, for the name of each layout.
        self._flat_nodes: dict[FlatShard, dict[str, Any]] = {}
        self._buffer_addresses = buffer_addresses
        self._used_names = {"__metadata__"}  # safetensors reserves this name.
        # For each mesh, the name of each DTensor on it and the name of that DTensor's layout.
        self._dtensors_by_mesh: dict[str, list[tuple[str, str]]] = {}
        self._dtensor_nodes: dict[Identity, dict[str, Any]] = {}
        # For each group of ranks that hold the same shards, a heap of (bytes to write, replica).
        self._replica_loads: dict[object, list[tuple[int, int]]] = {}
        # If a tensor were freed, another could get its address, and the two would look tied.
        self._kept_alive: list[torch.Tensor] = []
        self._arrays: dict[Identity, object] = {}
        self._stacks: list[collation.Stack] = []

    def encode(self, value: Any, path: tuple[str, ...]) -> Any:
        # This is a shortcut. Most values are plain tensors, and training waits while they are
        # encoded.
        if type(value) is torch.Tensor and is_plain(value) and len(path) <= MAX_DEPTH:
            return self._encode_plain(value, path)
        return super().encode(value, path)

    def encode_long(self, values: Collection[Any], path: tuple[str, ...]) -> dict[str, Any] | None:
        # A collated list takes more levels of JSON, and its depth is not checked item by item.
        if len(values) < packed.FEWEST or len(path) > MAX_DEPTH // 2:
            return super().encode_long(values, path)
        if numbers := packed.pack(values):
            return numbers
        encode_values = functools.partial(self._encode_items, path=path)
        if (collated := collation.collate(values, encode_values, self._stacks)) is None:
            return None
        node, stacks = collated
        for number, stack in enumerate(stacks):
            self._add_stack(stack, (*path, f"stack {number}"))
        return node

    def _add_stack(self, stack: collation.Stack, path: tuple[str, ...]) -> None:
        """An item that is elsewhere in the state too gets a node as well, and so stays tied."""
        earlier: set[object] = {key[0] for key in self.names}
        if "numpy" in stack.node:
            earlier = set(map(collation.key_of_array, self._arrays.values()))
        stack.node["data"] = self._encode_plain(stack.data, path)
        if stack.index is not None:
            stack.node["index"] = self._encode_plain(stack.index, (*path, "index"))
        self._stacks.append(stack)
        if not stack.items.keys().isdisjoint(earlier):
            for item in (item for key, item in stack.items.items() if key in earlier):
                self.encode(item, (*path, "tied"))

    def encode_other(self, value: Any, path: tuple[str, ...]) -> Any:
        if isinstance(value, torch.Tensor):
            if is_plain(value):
                return self._encode_plain(value, path)
            if dtensor.is_dtensor(value) and is_plain(dtensor.local(value)):
                return self._encode_dtensor(value, path)
            return self._encode_special(value, path)
        if isinstance(value, FlatShard):
            return self._encode_flat(value, path)
        if isinstance(value, torch.Size):
            return {"$": "size", "items": list(value)}
        if isinstance(value, (torch.dtype, torch.device)):
            return {"$": type(value).__name__, "name": _torch_name(value)}
        if isinstance(value, devices.RelativeDevice):
            return {"$": "relative device", **devices.describe(value.device, self._main_gpu)}
        numpy = sys.modules.get("numpy")
        if numpy and (type(value) is numpy.ndarray or isinstance(value, numpy.generic)):
            return self._encode_numpy(numpy, value, path)
        if isinstance(value, enum.Enum) and value.name in type(value).__members__:
            return {"$": "member", "class": records.name_of(type(value)), "name": value.name}
        if records.is_record_type(type(value)):
            return {
                "$": "named tuple" if isinstance(value, tuple) else "record",
                "class": records.name_of(type(value)),
                "state": self.encode(records.fields_of(value), path),
            }
        return super().encode_other(value, path)

    def continue_from(self, earlier: Encoder) -> None:
        """Go on after `earlier`, which stays as it is. Its tensors are not collected again."""
        self.names, self._used_names = earlier.names.copy(), earlier._used_names.copy()
        self._dtensor_nodes = earlier._dtensor_nodes.copy()
        self._replica_loads = {key: loads[:] for key, loads in earlier._replica_loads.items()}

    def covers(self, memory: Identity) -> bool:
        """Whether `covered` would have this, which takes less time for a few."""
        if memory in self.names or memory in self._arrays:
            return True
        return any(key[1:] == memory for key in self._dtensor_nodes)

    def covered(self) -> set[Identity]:
        """Return the `memory_of` each tensor and array that has been encoded so far."""
        return {*self.names, *self._arrays, *(key[1:] for key in self._dtensor_nodes)}

    def describe_meshes(self) -> dict[str, tuple[int, str, str]]:
        """Return `StateMetadata.meshes` for the DTensors that have been encoded."""
        meshes = {}
        for mesh, dtensors in self._dtensors_by_mesh.items():
            first_name, first_layout = dtensors[0]
            size = self.layouts[first_layout].mesh_size
            meshes[mesh] = size, dtensor.short_hash(dtensors), first_name
        return meshes

    def _new_name(self, tensor: torch.Tensor, path: tuple[str, ...]) -> str:
        name = "/".join(path)
        if not name.isascii():
            name = name.encode(errors="replace").decode()
        # A name that ends in a bracket would be taken for that of a part of a tensor.
        while name in self._used_names or name.endswith("]"):
            name += "~"
        self._used_names.add(name)
        self._kept_alive.append(tensor)
        return name

    def _tensor_node(self, name: str, tensor: torch.Tensor, local: torch.Tensor) -> dict[str, Any]:
        """`local` is this rank's shard of a DTensor, and otherwise `tensor` itself."""
        node: dict[str, Any] = {
            "$": "tensor",
            "name": name,
            "dtype": _torch_name(tensor.dtype),
            "shape": list(tensor.shape),
        }
        if not local.is_cpu:
            node |= devices.describe(local.device, self._main_gpu)
        if not local.is_contiguous():
            # Kernels may round differently for another memory order, such as channels-last.
            node["order"] = buffers.memory_order(local)
        return node

    def _encode_plain(self, tensor: torch.Tensor, path: tuple[str, ...]) -> dict[str, Any]:
        # All empty tensors have the same address.
        key = identity(tensor) if tensor.numel() else _unique_identity()
        name = self.names.get(key)
        if name is None:
            name = self.names[key] = self._new_name(tensor, path)
            self.tensors[name] = storable(tensor.detach())
        node = self._tensor_node(name, tensor, tensor)
        if self._buffer_addresses and tensor.data_ptr() in self._buffer_addresses:
            node["buffer"] = True
        for stack in self._stacks:
            stack.tie(tensor.data_ptr(), tensor, node)
        return node

    def _encode_dtensor(self, tensor: Any, path: tuple[str, ...]) -> dict[str, Any]:
        try:
            layout = dtensor.layout_of(tensor)
        except ValueError as error:
            raise self.refusal(path, str(error)) from None
        shard = dtensor.local(tensor)
        # All ranks must agree on which DTensors are tied, and a rank with an empty shard cannot
        # tell. So if any rank's shard is empty, no rank takes the DTensor for tied.
        key = _unique_identity() if layout.has_empty_shard else (layout.name, *identity(shard))
        if key in self._dtensor_nodes:
            return self._dtensor_nodes[key]
        name = self._new_name(tensor, path)
        writing_replica = self._pick_replica(layout, tensor.numel() * tensor.element_size())
        if layout.box is not None:
            stored = stored_name(name, layout.box)
            self.shards[stored] = storable(shard.detach())
            if layout.replica == writing_replica:
                self.tensors[stored] = self.shards[stored]
        if layout.replica is not None:
            self.layouts[layout.name] = layout
            self.boxes[layout.name] = layout.box
            self._dtensors_by_mesh.setdefault(layout.mesh, []).append((name, layout.name))
        node = self._dtensor_nodes[key] = self._tensor_node(name, tensor, shard) | {
            "layout": layout.name,
            "copy": writing_replica,
            "mesh": layout.mesh,
            "placements": list(layout.placements),
        }
        return node

    def _encode_flat(self, shard: FlatShard, path: tuple[str, ...]) -> dict[str, Any]:
        """The key "flat" says that the boxes of the layout index the flattened tensor."""
        if shard not in self._flat_nodes:
            name = self._new_name(shard.data, path)
            if shard.box is not None:
                stored = stored_name(name, shard.box)
                self.tensors[stored] = self.shards[stored] = storable(shard.data.detach())
            self.boxes[shard.layout] = shard.box
            self._flat_nodes[shard] = self._tensor_node(name, shard.data, shard.data) | {
                "shape": list(shard.shape),
                "order": list(shard.order),
                "layout": shard.layout,
                "copy": 0,
                "flat": True,
            }
        return self._flat_nodes[shard]

    def _pick_replica(self, layout: dtensor.Layout, size: int) -> int:
        """Of the ranks that hold the same shard, pick the one with the least to write so far."""
        group = layout.mesh, tuple(placement == "replicate" for placement in layout.placements)
        if group not in self._replica_loads:
            self._replica_loads[group] = [(0, replica) for replica in range(layout.replica_count)]
        loads = self._replica_loads[group]
        load, replica = loads[0]
        heapq.heapreplace(loads, (load + size, replica))
        return replica

    def _encode_special(self, tensor: Any, path: tuple[str, ...]) -> dict[str, Any]:
        """Encode a lazy, quantized or sparse tensor, and refuse any other kind."""
        if is_lazy(tensor):
            return {"$": "lazy", "parameter": isinstance(tensor, torch.nn.Parameter)}
        if tensor.is_meta:
            raise self.refusal(path, "is on the meta device and has no data; materialize it first")
        node: dict[str, Any]
        if tensor.is_quantized and tensor.dtype in (torch.qint8, torch.quint8, torch.qint32):
            node = {"$": "quantized"}
            parts = [tensor.int_repr(), *_quantization_parameters(tensor)]
        elif tensor.layout is torch.sparse_coo:
            node = {"$": "coo", "shape": list(tensor.shape), "coalesced": tensor.is_coalesced()}
            parts = private_api.sparse_parts(tensor)
        elif tensor.layout in _COMPRESSED_PARTS:
            layout = _torch_name(tensor.layout)
            node = {"$": "compressed", "shape": list(tensor.shape), "layout": layout}
            parts = [getattr(tensor, method)() for method in _COMPRESSED_PARTS[tensor.layout]]
        else:
            raise self.refusal(
                path,
                f"is a {type(tensor).__name__} ({_torch_name(tensor.dtype)}) that is nested or "
                "packed, which is not supported; give it to the guard as plain tensors or DTensors",
            )
        return node | {"parts": self.encode(parts, path)}

    def _encode_numpy(self, numpy: Any, value: Any, path: tuple[str, ...]) -> dict[str, Any]:
        array = numpy.asarray(value)
        self._arrays["array", id(value)] = value
        if array.dtype.hasobject or array.dtype.names:
            raise self.refusal(path, "is a NumPy array of objects or records; use plain arrays")
        if array.nbytes <= collation.INLINE_BYTES:
            data = array.tobytes()
        else:
            # The tensor shares the array's memory, provided that is contiguous and writable.
            flat = numpy.require(array, requirements="CW").reshape(-1)
            data = torch.from_numpy(flat.view(numpy.uint8))
        node = {
            "$": "numpy",
            "dtype": array.dtype.str,
            "shape": list(array.shape),
            "scalar": isinstance(value, numpy.generic),
            "data": self.encode(data, path),
        }
        for stack in self._stacks:
            stack.tie(collation.key_of_array(value), value, node)
        return node


def _quantization_parameters(tensor: Any) -> list[Any]:
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return [tensor.q_scale(), tensor.q_zero_point()]
    return [
        tensor.q_per_channel_scales(),
        tensor.q_per_channel_zero_points(),
        tensor.q_per_channel_axis(),
    ]


def storable(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of `tensor` in a dtype that every writer knows."""
    if tensor.dtype in DTYPES:
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.view(_INTEGER_OF_SIZE[tensor.element_size()])


def torch_constant(name: str, kind: type) -> Any:
    """Return the dtype or the layout that a checkpoint names. `kind` says which it must be."""
    value = vars(torch).get(name)
    if not isinstance(value, kind):
        raise ReprieveError(
            f"it holds the {kind.__name__} {name!r}, which this version of torch does not have"
        )
    return value


def dtype_of(node: Mapping[str, Any]) -> torch.dtype:
    dtype: torch.dtype = torch_constant(node["dtype"], torch.dtype)
    return dtype
