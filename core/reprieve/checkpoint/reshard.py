"""A checkpoint of one world size, as a rank of another is to load it.

All ranks start from rank 0's state. That is right for what was equal on all ranks, so everything
else has to be a shard, a buffer, or declared not to matter.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from reprieve.checkpoint import tree
from reprieve.checkpoint.interfaces import Fetch, StateProvider
from reprieve.checkpoint.manifest import Manifest
from reprieve.checkpoint.shards import RankView, split_name

# A rank that existed before keeps these as its own.
_KEPT = (".random", ".entry")


def digests(
    manifest: Manifest, subject: StateProvider, fetch: Fetch, rank: int, world_size: int
) -> dict[str, list[str]]:
    """For each tensor that several old ranks wrote, its distinct contents on this rank's share."""
    found: dict[str, set[str]] = {}
    doubled = _doubled(manifest)
    for old in range(rank, manifest.world_size, world_size):
        view = RankView.of(manifest, old)
        nodes = [node for _, node in _doubtful(manifest, view.trees, subject, doubled)]
        nodes = [part for node in nodes for part in _written(view, node)]
        for name, digest in subject.digests(nodes, old, fetch).items():
            found.setdefault(name, set()).add(digest)
    return {name: sorted(distinct)[:2] for name, distinct in found.items()}


def differences(
    manifest: Manifest, subject: StateProvider, reports: list[dict[str, list[str]]]
) -> list[str]:
    """The paths of the values that were not the same on all ranks, and that matter."""
    contents: dict[str, set[str]] = {}
    for report in reports:
        for name, found in report.items():
            contents.setdefault(name, set()).update(found)
    unequal = {split_name(name)[0] for name, found in contents.items() if len(found) > 1}
    tensors = _doubtful(manifest, manifest.trees(0), subject, _doubled(manifest))
    paths = [path for path, node in tensors if node["name"] in unequal]
    for key, variants in manifest.state.items():
        if sum(len(variant["ranks"]) for variant in variants) < manifest.world_size:
            paths += [] if subject.may_differ(key) else [key]
        first, *others = (_compared(key, variant["tree"], subject) for variant in variants)
        texts = {path: _text(leaf) for path, leaf in first} if others else {}
        for other in others:
            own = {path: _text(leaf) for path, leaf in other}
            paths += (path for path in texts | own if texts.get(path) != own.get(path))
    return list(dict.fromkeys(paths))


def refusal(path: str, old: int, new: int) -> str:
    return (
        f"state {path!r} differs between the {old} ranks that saved it, so it cannot be given to "
        f"{new}. Start the job with {old}; or, if rank 0's value will do for all, set "
        f"per_rank={path.rpartition('/')[0] or path!r}"
    )


def view_of(manifest: Manifest, rank: int, differing: list[str]) -> RankView:
    trees = manifest.trees(0)
    holders: dict[str, int] = {}
    for key, own in manifest.trees(rank).items():
        if key in _KEPT:
            trees[key] = own
            holders |= {node["name"]: rank for node in tree.tensor_nodes(own)}
    for key, variants in manifest.state.items():
        # Each rank saved some entries of these, and each is offered them all.
        whole = dict(_scattered(key, trees.get(key)))
        for variant in variants if whole else ():
            for path, part in _scattered(key, variant["tree"]):
                if path in whole and part is not whole[path]:
                    whole[path]["items"] += part["items"]
                    holders |= {n["name"]: variant["ranks"][0] for n in tree.tensor_nodes(part)}
    return RankView(
        manifest=manifest, trees=trees, rank=0, holders=holders, differing=frozenset(differing)
    )


def _is(leaf: Any, kind: str) -> bool:
    return isinstance(leaf, dict) and leaf.get("$") == kind


def _scattered(key: str, node: Any) -> Iterator[tuple[str, Any]]:
    return ((path, leaf) for path, leaf in tree.leaves(node, key) if _is(leaf, "scattered"))


def _compared(key: str, node: Any, subject: StateProvider) -> Iterator[tuple[str, Any]]:
    for path, leaf in () if key in _KEPT else tree.leaves(node, key):
        is_buffer = _is(leaf, "tensor") and leaf.get("buffer")
        if not (is_buffer or _is(leaf, "scattered") or subject.may_differ(path)):
            yield path, leaf


def _text(leaf: Any) -> str:
    """Without where a tensor lay, which is no part of its value."""
    if _is(leaf, "tensor"):
        return json.dumps([leaf["name"], leaf["dtype"], leaf["shape"], leaf.get("placements")])
    return json.dumps(leaf)


def _doubled(manifest: Manifest) -> set[str]:
    """DTensors that lay on several meshes side by side, as FSDP's do beside tensor parallelism."""
    layouts: dict[str, set[str]] = {}
    for variants in manifest.state.values():
        for node in tree.tensor_nodes([each["tree"] for each in variants]):
            if "layout" in node:
                layouts.setdefault(node["name"], set()).add(node["layout"])
    return {name for name, found in layouts.items() if len(found) > 1}


def _doubtful(
    manifest: Manifest, trees: dict[str, Any], subject: StateProvider, doubled: set[str]
) -> Iterator[tuple[str, Any]]:
    """The tensors of which there is more than one copy, each with its path."""
    for key, own in trees.items() if manifest.world_size > 1 else ():
        for path, leaf in _compared(key, own, subject):
            for node in tree.tensor_nodes(leaf):
                name = node["name"]
                if name in doubled if "layout" in node else name not in manifest.shared:
                    yield path, node


def _written(view: RankView, node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """What of a tensor is in the files of the view's rank."""
    for piece in view.pieces(node):
        if piece.rank == view.rank:
            shape = [end - start for start, end in piece.box] + node["shape"][len(piece.box) :]
            yield {"name": piece.name, "dtype": node["dtype"], "shape": shape}
