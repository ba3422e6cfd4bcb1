"""Plans a load: into which memory each saved tensor goes, and which stored pieces fill it.

The state is first decoded with placeholders for its tensors, and walked side by side with the live
objects. A saved tensor is read straight into its live counterpart if the restore is sure to
overwrite that anyway. Otherwise it gets new memory, on the device and the mesh of its counterpart.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from reprieve.checkpoint import tree
from reprieve.checkpoint.manifest import FILE, Damaged
from reprieve.checkpoint.shards import Box, Piece, RankView
from reprieve.checkpoint.tree import ObjectState, Scattered
from reprieve.errors import ReprieveError
from reprieve.pytorch.io import buffers
from reprieve.pytorch.io.safetensors_reader import ReadItem, Reads
from reprieve.pytorch.state import dtensor, fsdp, objects
from reprieve.pytorch.state.encode import ON_CPU, dtype_of, is_plain, storable
from reprieve.pytorch.state.flat_shard import FlatShard, strides_of

Node = Mapping[str, Any]


class LoadPlanner:
    """Call `match` if there are live objects to load into, and then `plan`.

    `node_of` returns the node that a placeholder was decoded from, and None for any other value.
    """

    def __init__(self, node_of: Callable[[object], Node | None]) -> None:
        self._node_of = node_of
        # The live counterpart of each saved tensor, and those counterparts that are read into.
        self._counterparts: dict[str, torch.Tensor] = {}
        self._in_place: dict[str, torch.Tensor] = {}
        # Of each of these saved tensors, only the part that FSDP1 gives this rank is read.
        self._flat_parts: dict[str, FlatShard] = {}
        # For the name of each saved layout or mesh, the counterpart of some tensor that had it.
        self._counterparts_by_sharding: dict[str, torch.Tensor] = {}
        # The user's stateful objects that have yet to be matched, each with its saved state.
        self._unmatched_objects: list[tuple[Any, ObjectState]] = []
        # The saved tensors that are not read, since ZeRO gives their parameters to other ranks.
        self.skipped: set[str] = set()
        # The devices of saved tensors that may lack a counterpart. The host may not hold them all.
        self.devices: dict[str, torch.device] = {}

    @property
    def filled_in_place(self) -> set[str]:
        """The names of the saved tensors that are read straight into live tensors."""
        return set(self._in_place)

    def match(
        self,
        live: Mapping[str, Any],
        saved: Mapping[str, Any],
        view: RankView,
        rebound: Collection[str],
    ) -> None:
        """Find the live counterparts of the placeholders. Keys in `rebound` may be replaced."""
        for key, value in live.items():
            in_place = isinstance(value, torch.Tensor) and key not in rebound
            self._match(value, saved.get(key), in_place=in_place)
        if view.manifest.layouts or any(map(dtensor.is_dtensor, self._counterparts.values())):
            while self._unmatched_objects:
                self._match_object(*self._unmatched_objects.pop(), has_shards=True)
        self._exclude_overlapping()

    def match_tensor(self, live: torch.Tensor, saved: object, *, in_place: bool) -> None:
        """Note one more counterpart. Call this before `match`."""
        self._match(live, saved, in_place=in_place)

    def _match(self, live: Any, saved: Any, *, in_place: bool) -> None:
        if isinstance(saved, ObjectState):
            if saved.kind == ON_CPU:
                self._match(live, saved.state, in_place=in_place)
            else:
                self._match_object(live, saved, has_shards=False)
        elif isinstance(live, torch.optim.Optimizer):
            self._match_optimizer(live, saved)
        elif isinstance(live, dict) and isinstance(saved, dict):
            for key, saved_item in saved.items():
                if key in live:
                    self._match(live[key], saved_item, in_place=in_place)
        elif isinstance(live, (list, tuple)) and isinstance(saved, (list, tuple)):
            for live_item, saved_item in zip(live, saved, strict=False):
                self._match(live_item, saved_item, in_place=in_place)
        elif isinstance(live, torch.Tensor) and (node := self._node_of(saved)):
            self._match_tensor(live, node, in_place=in_place and live.dtype == saved.dtype)
        elif isinstance(live, FlatShard) and (node := self._node_of(saved)):
            self._match_flat(live, node, in_place=in_place and live.dtype == saved.dtype)

    def _match_flat(self, live: FlatShard, node: Node, *, in_place: bool) -> None:
        """A tensor that was saved in another form is read whole, and cut by its handler."""
        is_alike = node["shape"] == list(live.shape) and node.get("order") == list(live.order)
        if node.get("flat") and is_alike:
            self._flat_parts.setdefault(node["name"], live)
            if in_place and not live.data.is_meta:
                self._in_place.setdefault(node["name"], live.data)

    def _match_object(self, live: Any, saved: ObjectState, *, has_shards: bool) -> None:
        handler = objects.handler_of(live)
        if handler is None or handler.kind != saved.kind:
            return
        if pair := handler.counterpart(live, saved.state, has_shards=has_shards):
            self._match(pair.live, pair.saved, in_place=pair.in_place)
        elif not has_shards:
            self._unmatched_objects.append((live, saved))

    def _match_tensor(self, live: torch.Tensor, node: Node, *, in_place: bool) -> None:
        local = dtensor.local(live)
        if not is_plain(local) or list(live.shape) != node["shape"]:
            return
        self._counterparts.setdefault(node["name"], live)
        if node.get("flat"):
            return
        if "layout" in node:
            self._counterparts_by_sharding.setdefault(node["layout"], live)
            self._counterparts_by_sharding.setdefault(str(node.get("mesh")), live)
        # The memory of a conjugated, negated or expanded view does not hold its values one by one.
        if in_place and not (local.is_conj() or local.is_neg() or 0 in local.stride()):
            self._in_place.setdefault(node["name"], live.detach())

    def _match_optimizer(self, optimizer: torch.optim.Optimizer, saved: Any) -> None:
        if not (isinstance(saved, dict) and isinstance(saved.get("state"), dict)):
            return
        local = dtensor.local_optimizer(optimizer)
        in_place = type(local).load_state_dict is torch.optim.Optimizer.load_state_dict
        local_ids = {id(parameter) for group in local.param_groups for parameter in group["params"]}
        saved_groups = saved.get("param_groups", ())
        shards = fsdp.optimizer_shards(optimizer)
        for group, saved_group in zip(optimizer.param_groups, saved_groups, strict=False):
            for parameter, index in zip(group["params"], saved_group["params"], strict=False):
                entry = saved["state"].get(index)
                nodes = self._tensor_nodes_of(entry)
                if isinstance(saved["state"], Scattered) and id(parameter) not in local_ids:
                    self.skipped |= {node["name"] for node in nodes.values()}
                    continue
                if index in shards:
                    for node in nodes.values():
                        self._match_flat(shards[index], node, in_place=False)
                    continue
                self._match(local.state.get(parameter), entry, in_place=in_place)
                # A new optimizer has no state yet, so state of a parameter's shape is laid out as
                # that parameter is. The step count is not, though a scalar parameter has its shape.
                for key, node in nodes.items():
                    if key != "step":
                        self._match_tensor(parameter, node, in_place=False)

    def _tensor_nodes_of(self, entry: Any) -> dict[Any, Node]:
        """Return the nodes of the tensors in one parameter's optimizer state."""
        if type(entry) is not dict:
            return {}
        return {key: node for key, value in entry.items() if (node := self._node_of(value))}

    def _exclude_overlapping(self) -> None:
        """Read into no live tensor that shares memory with the destination of another.

        Tensors that are tied in this job may have been saved apart. Two reads into the same memory
        would overwrite each other, and then fail their checksums.
        """
        spans = []
        for name, tensor in self._in_place.items():
            local = dtensor.local(tensor)
            if local.numel():
                spans.append((*_address_range(local), name))
        furthest_end, furthest_name = 0, ""
        for start, end, name in sorted(spans):
            if start < furthest_end:
                self._in_place.pop(name, None)
                self._in_place.pop(furthest_name, None)
            if end > furthest_end:
                furthest_end, furthest_name = end, name

    def plan(
        self, view: RankView, *, unsharded: bool = False
    ) -> tuple[dict[str, torch.Tensor], Reads]:
        """Return a destination for each saved tensor, by name, and the reads that will fill them.

        With `unsharded`, a saved DTensor that has no counterpart becomes one plain tensor.
        """
        tensors: dict[str, torch.Tensor] = {}
        reads: dict[int, dict[str, ReadItem]] = {}
        bytes_left = view.size or view.manifest.size
        for node in tree.tensor_nodes(list(view.trees.values())):
            name = node["name"]
            if name in tensors or name in self.skipped:
                continue
            # A malformed manifest must be refused before its tensors are allocated.
            bytes_left -= math.prod(node["shape"]) * dtype_of(node).itemsize
            if bytes_left < 0:
                raise Damaged(f"{FILE} lists more than the files can hold, at {name[:80]!r}")
            is_live = name in self._in_place
            if node.get("flat"):
                tensors[name], start, span = self._place_flat(node)
                items = _flat_read_items(view, node, start, span, is_live=is_live)
            else:
                tensors[name] = self._in_place[name] if is_live else self._allocate(node, unsharded)
                items = _read_items(view, node, tensors[name], is_live=is_live)
            for piece, item in items:
                reads.setdefault(piece.rank, {})[piece.name] = item
        return tensors, reads

    def _place_flat(self, node: Node) -> tuple[torch.Tensor, int, torch.Tensor]:
        """Return a destination, its start in the flattened tensor, and its memory from there on."""
        name, shape = node["name"], node["shape"]
        if (part := self._flat_parts.get(name)) is not None:
            span = self._in_place.get(name)
            if span is None:
                # A shard on the meta device only says which part to read.
                place = "cpu" if part.data.is_meta else part.data.device
                span = buffers.empty([len(part.data)], dtype_of(node), place)
            return span, part.start, span
        strides = strides_of(shape, _order_of(node))
        like = self._counterparts.get(name)
        box = dtensor.layout_of(like).box if dtensor.is_dtensor(like) else ()
        sizes = shape if like is None else dtensor.local(like).shape
        start = sum(first * stride for (first, _), stride in zip(box or (), strides, strict=False))
        last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        device = "cpu" if like is None else dtensor.local(like).device
        span = buffers.empty([0 if 0 in sizes else last + 1], dtype_of(node), device)
        tensor = span.as_strided(sizes, strides)
        return dtensor.from_local(tensor, like) if dtensor.is_dtensor(like) else tensor, start, span

    def _allocate(self, node: Node, unsharded: bool) -> torch.Tensor:
        """Return an uninitialised tensor with the saved dtype and memory order."""
        like = self._counterparts.get(node["name"])
        if like is None and "layout" in node and not unsharded:
            like = self._guess_sharding(node)
        shape = node["shape"] if like is None else dtensor.local(like).shape
        device = self.devices.get(node["name"], "cpu")
        # A guess says how to shard a tensor, but not whether the script had offloaded it.
        if like is not None and (node["name"] in self._counterparts or "device" in node):
            device = dtensor.local(like).device
        order = _order_of(node)
        tensor = buffers.empty([shape[dim] for dim in order], dtype_of(node), device)
        if "order" in node:
            tensor = tensor.permute([order.index(dim) for dim in range(len(shape))])
        return dtensor.from_local(tensor, like) if dtensor.is_dtensor(like) else tensor

    def _guess_sharding(self, node: Node) -> torch.Tensor | None:
        """Return a tensor that shows how to lay out a saved DTensor with no live counterpart.

        The best guide is the counterpart of a tensor that was saved with the same layout. The next
        best is that of a tensor from the same mesh. None means that it is not to be sharded.
        """
        if node["layout"] in self._counterparts_by_sharding:
            return self._counterparts_by_sharding[node["layout"]]
        from_same_mesh: Any = self._counterparts_by_sharding.get(str(node.get("mesh")))
        if from_same_mesh is not None:
            if not dtensor.is_dtensor(from_same_mesh):
                return None
            like = dtensor.template(node["shape"], from_same_mesh.device_mesh, node["placements"])
            if like is not None:
                return like  # type: ignore[no-any-return]
        if node["name"].startswith("."):
            return None  # Nobody asked for an attribute to be saved, so it causes no refusal.
        raise ReprieveError(
            f"{node['name']!r} was saved as a DTensor, and nothing in this job shows how to shard "
            "it; put a DTensor of its shape there before the guard"
        )


def _order_of(node: Node) -> list[int]:
    dims = list(range(len(node["shape"])))
    order: list[int] = node.get("order") or dims
    if sorted(order) != dims:
        raise Damaged(f"{FILE} has a malformed order for {node['name'][:80]!r}")
    return order


def _address_range(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the address of a tensor's first byte, and the address after its last."""
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    last_offset = sum((size - 1) * stride for size, stride in dimensions)
    start = tensor.data_ptr()
    return start, start + (last_offset + 1) * tensor.element_size()


def _read_items(
    view: RankView, node: Node, tensor: torch.Tensor, *, is_live: bool
) -> list[tuple[Piece, ReadItem]]:
    """Return the stored pieces that overlap this rank's part of `tensor`, and how to read each."""
    whole: Box = tuple((0, size) for size in node["shape"])
    local_box = dtensor.layout_of(tensor).box if dtensor.is_dtensor(tensor) else whole
    return _box_read_items(view, node, local_box, dtensor.local(tensor), is_live=is_live)


def _flat_read_items(
    view: RankView, node: Node, start: int, span: torch.Tensor, *, is_live: bool
) -> list[tuple[Piece, ReadItem]]:
    flattened = {**node, "shape": [math.prod(node["shape"])]}
    return _box_read_items(view, flattened, ((start, start + len(span)),), span, is_live=is_live)


def _box_read_items(
    view: RankView, node: Node, local_box: Box | None, local: torch.Tensor, *, is_live: bool
) -> list[tuple[Piece, ReadItem]]:
    whole: Box = tuple((0, size) for size in node["shape"])
    local = storable(local.detach())
    if local_box is None or not local.numel():
        return []
    pieces = view.pieces(node, local_box)
    if local_box == whole and len(pieces) == 1 and not pieces[0].box:
        # This is a shortcut for the commonest case, a tensor that is stored and loaded whole.
        receive = functools.partial(_copy_part, local, ())
        shape, dtype = tuple(local.shape), local.dtype
        item = ReadItem(
            shape=shape, dtype=dtype, receive=receive, destination=local, is_live=is_live
        )
        return [(pieces[0], item)]
    items = []
    covered_elements = 0
    for piece in pieces:
        piece_box = piece.box + whole[len(piece.box) :]
        if len(piece_box) != len(local_box):
            raise Damaged(f"{FILE} has a part of {node['name'][:80]!r} with too many dimensions")
        common = _intersection(local_box, piece_box)
        destination = local if common == local_box else local[_index_within(local_box, common)]
        covered_elements += destination.numel()
        item = ReadItem(
            # A complex tensor is stored with one more dimension, for its two components.
            shape=(*(end - start for start, end in piece_box), *local.shape[len(local_box) :]),
            dtype=local.dtype,
            receive=functools.partial(_copy_part, destination, _index_within(piece_box, common)),
            destination=destination if common == piece_box else None,
            is_live=is_live,
        )
        items.append((piece, item))
    if covered_elements != local.numel():
        raise Damaged(f"the stored parts of {node['name'][:80]!r} do not add up to the tensor")
    return items


def _intersection(first: Box, second: Box) -> Box:
    return tuple(
        (max(first_start, second_start), min(first_end, second_end))
        for (first_start, first_end), (second_start, second_end) in zip(first, second, strict=True)
    )


def _index_within(outer: Box, inner: Box) -> tuple[slice, ...]:
    """Return the index that selects `inner` from a tensor that holds `outer`."""
    return tuple(
        slice(start - origin, end - origin)
        for (origin, _), (start, end) in zip(outer, inner, strict=True)
    )


def _copy_part(destination: torch.Tensor, index: tuple[slice, ...], piece: torch.Tensor) -> None:
    with torch.inference_mode(destination.is_inference()):
        destination.copy_(piece[index])
