"""Where each saved tensor is to be read to.

The state is first decoded with stand-ins for its tensors, and walked beside the live objects. A
tensor goes straight into the live one where that is sure to be overwritten anyway. Otherwise it
gets new memory, on the device and the mesh of its live counterpart.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from reprieve.checkpoint import tree
from reprieve.checkpoint.manifest import FILE, Damaged
from reprieve.checkpoint.shards import Box, Piece, RankView
from reprieve.checkpoint.tree import ObjectState, Scattered
from reprieve.errors import ReprieveError
from reprieve.pytorch import private_api
from reprieve.pytorch.io import buffers
from reprieve.pytorch.io.safetensors_reader import Want
from reprieve.pytorch.state import dtensor, objects
from reprieve.pytorch.state.encode import dtype_of, is_plain, storable

Node = Mapping[str, Any]


class Homes:
    """`node_of` gives the node that a stand-in stands for, and None for any other value."""

    def __init__(self, node_of: Callable[[object], Node | None]) -> None:
        self._node_of = node_of
        self._own: dict[str, torch.Tensor] = {}  # live tensors to be filled
        self._like: dict[str, torch.Tensor] = {}
        # What each saved layout and mesh has become.
        self._successors: dict[str, torch.Tensor] = {}
        self._opaque: list[tuple[Any, Any]] = []
        self.unwanted: set[str] = set()

    @property
    def filled(self) -> set[str]:
        return set(self._own)

    def find(self, live: Mapping[str, Any], saved: Mapping[str, Any], view: RankView) -> None:
        for key, value in live.items():
            self._pair(value, saved[key], fill=isinstance(value, torch.Tensor))
        if view.manifest.layouts or any(map(dtensor.is_dtensor, self._like.values())):
            while self._opaque:
                holder, state = self._opaque.pop()
                self._pair(holder.state_dict(), state, fill=False)
        self._drop_overlaps()

    def _pair(self, live: Any, saved: Any, *, fill: bool) -> None:
        if isinstance(saved, ObjectState):
            if saved.kind == "module" and isinstance(live, torch.nn.Module):
                module = objects.unwrap(live)
                fill = private_api.loads_plainly(module)
                self._pair(module.state_dict(), saved.state["state"], fill=fill)
            elif saved.kind == "optimizer":
                self._pair(live, saved.state["state"], fill=True)
            elif isinstance(live, objects.Guided):
                self._pair(live.live_state(), saved.state, fill=live.loads_plainly())
            elif objects.kind_of(live) == "object":
                self._opaque.append((live, saved.state))
            else:
                self._pair(live, saved.state, fill=fill)
        elif isinstance(live, torch.optim.Optimizer):
            self._pair_optimizer(live, saved)
        elif isinstance(live, dict) and isinstance(saved, dict):
            for key in (key for key in saved if key in live):
                self._pair(live[key], saved[key], fill=fill)
        elif isinstance(live, (list, tuple)) and isinstance(saved, (list, tuple)):
            for pair in zip(live, saved, strict=False):
                self._pair(*pair, fill=fill)
        elif isinstance(live, torch.Tensor) and (node := self._node_of(saved)):
            self._pair_tensor(live, node, fill=fill and live.dtype == saved.dtype)

    def _pair_tensor(self, live: torch.Tensor, node: Node, *, fill: bool) -> None:
        part = dtensor.local(live)
        if not is_plain(part) or list(live.shape) != node["shape"]:
            return
        self._like.setdefault(node["name"], live)
        if "layout" in node:
            self._successors.setdefault(node["layout"], live)
            self._successors.setdefault(str(node.get("mesh")), live)
        if fill and not (part.is_conj() or part.is_neg() or 0 in part.stride()):
            self._own.setdefault(node["name"], live.detach())

    def _pair_optimizer(self, optimizer: torch.optim.Optimizer, saved: Any) -> None:
        if not (isinstance(saved, dict) and isinstance(saved.get("state"), dict)):
            return
        own = dtensor.own_optimizer(optimizer)
        plainly = type(own).load_state_dict is torch.optim.Optimizer.load_state_dict
        mine = {id(parameter) for group in own.param_groups for parameter in group["params"]}
        for group, old in zip(optimizer.param_groups, saved.get("param_groups", ()), strict=False):
            for parameter, index in zip(group["params"], old["params"], strict=False):
                entry = saved["state"].get(index)
                nodes = (
                    {k: self._node_of(v) for k, v in entry.items()} if type(entry) is dict else {}
                )
                if isinstance(saved["state"], Scattered) and id(parameter) not in mine:
                    self.unwanted |= {node["name"] for node in nodes.values() if node}
                    continue
                self._pair(own.state.get(parameter), entry, fill=plainly)
                for key, node in nodes.items():
                    if node and key != "step":  # which has a scalar parameter's shape too
                        self._pair_tensor(parameter, node, fill=False)

    def _drop_overlaps(self) -> None:
        """Tensors that are tied here may not have been. Two files must not fill one place."""
        spans = []
        for name, tensor in self._own.items():
            part = dtensor.local(tensor)
            last = sum((n - 1) * step for n, step in zip(part.shape, part.stride(), strict=True))
            if part.numel():
                start = part.data_ptr()
                spans.append((start, start + (last + 1) * part.element_size(), name))
        reach, holder = 0, ""
        for start, end, name in sorted(spans):
            if start < reach:
                self._own.pop(name, None)
                self._own.pop(holder, None)
            if end > reach:
                reach, holder = end, name

    def prepare(
        self, view: RankView, *, whole: bool = False
    ) -> tuple[dict[str, torch.Tensor], dict[int, dict[str, Want]]]:
        """The tensors by name, and the reads that will fill them. `whole`: none is sharded."""
        tensors: dict[str, torch.Tensor] = {}
        wanted: dict[int, dict[str, Want]] = {}
        room = view.manifest.size
        for node in tree.tensor_nodes(list(view.trees.values())):
            name = node["name"]
            if name in tensors or name in self.unwanted:
                continue
            # Before any memory is asked for.
            if (room := room - math.prod(node["shape"]) * dtype_of(node).itemsize) < 0:
                raise Damaged(f"{FILE} lists more than the files can hold, at {name[:80]!r}")
            tensors[name] = self._own[name] if name in self._own else self._new(node, whole)
            for piece, want in _wants(view, node, tensors[name], live=name in self._own):
                wanted.setdefault(piece.rank, {})[piece.name] = want
        return tensors, wanted

    def _new(self, node: Node, whole: bool) -> torch.Tensor:
        like = self._like.get(node["name"])
        if like is None and "layout" in node and not whole:
            like = self._guess(node)
        part = None if like is None else dtensor.local(like)
        shape, device = (node["shape"], "cpu") if part is None else (part.shape, part.device)
        order = node.get("order") or range(len(shape))
        if sorted(order) != list(range(len(shape))):
            raise Damaged(f"{FILE} has a malformed order for {node['name'][:80]!r}")
        fresh = buffers.empty([shape[dim] for dim in order], dtype_of(node), device)
        if "order" in node:
            fresh = fresh.permute([order.index(dim) for dim in range(len(shape))])
        return dtensor.wrap(fresh, like) if dtensor.is_dtensor(like) else fresh

    def _guess(self, node: Node) -> torch.Tensor | None:
        """A DTensor with no live counterpart is laid out as its peers of that time now are."""
        if node["layout"] in self._successors:
            return self._successors[node["layout"]]
        peer: Any = self._successors.get(str(node.get("mesh")))
        if peer is not None and not dtensor.is_dtensor(peer):
            return None
        if peer is not None:
            like = dtensor.example(node["shape"], peer.device_mesh, node["placements"])
            if like is not None:
                return like  # type: ignore[no-any-return]
        raise ReprieveError(
            f"{node['name']!r} was saved as a DTensor, and nothing shows how to lay it out; put "
            "one of its shape there before the guard"
        )


def _wants(
    view: RankView, node: Node, tensor: torch.Tensor, *, live: bool
) -> list[tuple[Piece, Want]]:
    whole: Box = tuple((0, size) for size in node["shape"])
    box = dtensor.layout_of(tensor).box if dtensor.is_dtensor(tensor) else whole
    target = storable(dtensor.local(tensor).detach())
    if box is None or not target.numel():
        return []
    wants, covered = [], 0
    for piece in view.pieces(node, box):
        held = piece.box + whole[len(piece.box) :]
        if len(held) != len(box):
            raise Damaged(f"{FILE} has a part of {node['name'][:80]!r} with too many dimensions")
        common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(box, held, strict=True))
        into = target if common == box else target[_within(box, common)]
        covered += into.numel()
        want = Want(
            shape=(*(end - start for start, end in held), *target.shape[len(box) :]),
            dtype=target.dtype,
            take=functools.partial(_copy, into, _within(held, common)),
            tensor=into if common == held else None,
            live=live,
        )
        wants.append((piece, want))
    if covered != target.numel():
        raise Damaged(f"the parts of {node['name'][:80]!r} do not add up to it")
    return wants


def _within(outer: Box, inner: Box) -> tuple[slice, ...]:
    return tuple(slice(a - at, b - at) for (at, _), (a, b) in zip(outer, inner, strict=True))


def _copy(into: torch.Tensor, index: tuple[slice, ...], piece: torch.Tensor) -> None:
    with torch.inference_mode(into.is_inference()):
        into.copy_(piece[index])
