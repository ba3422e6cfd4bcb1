"""Prepares a checkpoint to be loaded by another number of ranks than saved it.

All new ranks start from the state of the old rank 0. That is right for whatever was equal on all
old ranks. Every other value has to be a shard, a module's buffer, or listed in `per_rank`.

A load checks this in two steps. The new ranks divide the old ranks among them, and each hashes the
tensors of its share (`digests`). Rank 0 then compares the hashes and the trees (`differences`).
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from reprieve.checkpoint import tree
from reprieve.checkpoint.interfaces import Fetch, StateProvider
from reprieve.checkpoint.manifest import Manifest
from reprieve.checkpoint.shards import RankView, tensor_name

# The keys of the random state, and of the record that says which GPU it was for. A rank that
# existed before gets its own back, and not rank 0's.
_RANDOM_KEYS = (".random", ".entry", ".gpu")
# The Lightning adapter saves the module and the optimizers inside Lightning's own checkpoint.
_LIGHTNING_PATHS = ("trainer/own/checkpoint/state_dict", "trainer/own/checkpoint/optimizer_states")


def digests(
    manifest: Manifest, state: StateProvider, fetch: Fetch, rank: int, world_size: int
) -> dict[str, list[str]]:
    """Hash the tensors that several old ranks wrote, in the files of this rank's share of them.

    Returns the distinct digests for each stored name, but at most two, which show a difference.
    """
    distinct: dict[str, set[str]] = {}
    on_several_meshes = _dtensors_on_several_meshes(manifest)
    for old_rank in range(rank, manifest.world_size, world_size):
        view = RankView.of(manifest, old_rank)
        nodes: list[Any] = []
        for _, node in _duplicated_tensors(manifest, view.trees, state, on_several_meshes):
            nodes += _parts_written_by(view, node)
        for name, digest in state.digests(nodes, old_rank, fetch).items():
            distinct.setdefault(name, set()).add(digest)
    return {name: sorted(values)[:2] for name, values in distinct.items()}


def differences(
    manifest: Manifest, state: StateProvider, reports: list[dict[str, list[str]]]
) -> list[str]:
    """Return the paths of the values that should have been equal on all old ranks, and were not.

    `reports` has the result of `digests` from each new rank.
    """
    distinct: dict[str, set[str]] = {}
    for report in reports:
        for name, values in report.items():
            distinct.setdefault(name, set()).update(values)
    unequal = {tensor_name(name) for name, values in distinct.items() if len(values) > 1}
    on_several_meshes = _dtensors_on_several_meshes(manifest)
    duplicated = _duplicated_tensors(manifest, manifest.trees(0), state, on_several_meshes)
    paths = [path for path, node in duplicated if node["name"] in unequal]
    for key, variants in manifest.state.items():
        ranks_with_key = sum(len(variant["ranks"]) for variant in variants)
        if ranks_with_key < manifest.world_size and not state.may_differ(key):
            paths.append(key)
        paths += _differing_leaves(key, [variant["tree"] for variant in variants], state)
    return list(dict.fromkeys(paths))


def refused(manifest: Manifest, paths: list[str]) -> str | None:
    """Return the first of the `differences` that keeps the checkpoint from being loaded, if any.

    The script did not list what it has bound along the way, so that causes only a warning, unless
    it is a module or an optimizer.
    """
    if trained := next((path for path in paths if _is_trained(manifest, path)), None):
        return trained
    unlisted = set()
    for variant in manifest.state.get(".structure", ()):
        for part in ("late", "added"):
            unlisted.update(tree.Codec().decode(variant["tree"].get(part, [])))
    listed = (
        path for path in paths if not any(f"{path}/".startswith(f"{each}/") for each in unlisted)
    )
    return next((path for path in listed if not path.startswith(".")), None)


def _is_trained(manifest: Manifest, path: str) -> bool:
    """Whether `path` leads into the weights of a module or the moments of an optimizer."""
    key = path.partition("/")[0]
    variants = () if key.startswith(".") else manifest.state.get(key, ())
    prefixes = (prefix for each in variants for prefix in _trained_paths(each["tree"], key))
    return path.startswith(_LIGHTNING_PATHS) or any(
        f"{path}/".startswith(f"{prefix}/") or prefix.startswith(f"{path}/") for prefix in prefixes
    )


def _trained_paths(node: Any, path: str) -> Iterator[str]:
    if tree.is_kind(node, "object") and node["kind"] in ("module", "optimizer"):
        yield f"{path}/state" if node["kind"] == "module" else f"{path}/state/state"
        return
    for name, child in tree.children(node):
        yield from _trained_paths(child, f"{path}/{name}")


def refusal(manifest: Manifest, path: str, new_world_size: int) -> str:
    """Return the message for a value that `differences` has found."""
    old_world_size = manifest.world_size
    problem = (
        f"state {path!r} differs between the {old_world_size} ranks that saved it, so it cannot "
        f"be given to {new_world_size}. Start the job with {old_world_size}"
    )
    if _is_trained(manifest, path):
        return (
            f"{problem}. Each rank seems to hold its own part of what is trained, in tensors that "
            "do not say which part"
        )
    leaves = tree.leaves(manifest.trees(0).get(key := path.partition("/")[0]), key)
    node = next((leaf for each, leaf in leaves if each == path), None)
    if tree.is_weight_like(node):
        return f"{problem}, since each rank may hold its own part of a larger tensor"
    container = path.rpartition("/")[0] or path
    return f"{problem}; or, if rank 0's value will do for all, set per_rank={container!r}"


def view_of(manifest: Manifest, rank: int, differing: list[str]) -> RankView:
    """Return what the new `rank` is to load. This changes the trees of `manifest` in place."""
    trees = manifest.trees(0)
    rank_overrides: dict[str, int] = {}
    for key, root in manifest.trees(rank).items():
        if key in _RANDOM_KEYS:
            trees[key] = root
            rank_overrides |= {node["name"]: rank for node in tree.tensor_nodes(root)}
    # Each old rank saved some entries of a scattered dict. Each new rank is offered all of them.
    for key, variants in manifest.state.items():
        merged = dict(_scattered_dicts(key, trees.get(key)))
        if not merged:
            continue
        for variant in variants:
            for path, part in _scattered_dicts(key, variant["tree"]):
                if path in merged and part is not merged[path]:
                    merged[path]["items"] += part["items"]
                    for node in tree.tensor_nodes(part):
                        rank_overrides[node["name"]] = variant["ranks"][0]
    return RankView(
        manifest=manifest,
        trees=trees,
        rank=0,
        rank_overrides=rank_overrides,
        differing=frozenset(differing),
    )


def _scattered_dicts(key: str, root: Any) -> Iterator[tuple[str, Any]]:
    for path, leaf in tree.leaves(root, key):
        if tree.is_kind(leaf, "scattered"):
            yield path, leaf


def _leaves_to_compare(key: str, root: Any, state: StateProvider) -> Iterator[tuple[str, Any]]:
    """Yield the leaves that have to be equal on all ranks, each with its path."""
    if key in _RANDOM_KEYS:
        return
    for path, leaf in tree.leaves(root, key):
        is_buffer = tree.is_kind(leaf, "tensor") and leaf.get("buffer")
        if not (is_buffer or tree.is_kind(leaf, "scattered") or state.may_differ(path)):
            yield path, leaf


def _differing_leaves(key: str, roots: list[Any], state: StateProvider) -> Iterator[str]:
    """Yield the paths at which any of these trees for one key differs from the first."""
    if len(roots) < 2:
        return

    def texts_of(root: Any) -> dict[str, str]:
        return {path: _comparable(leaf) for path, leaf in _leaves_to_compare(key, root, state)}

    first = texts_of(roots[0])
    for other in map(texts_of, roots[1:]):
        yield from (path for path in first | other if first.get(path) != other.get(path))


def _comparable(leaf: Any) -> str:
    """Return a leaf as text. A tensor's device and mesh are no part of its value, so they go."""
    if tree.is_kind(leaf, "tensor"):
        return json.dumps([leaf["name"], leaf["dtype"], leaf["shape"], leaf.get("placements")])
    return json.dumps(leaf)


def _dtensors_on_several_meshes(manifest: Manifest) -> set[str]:
    """Return the names of the DTensors that different ranks had in different layouts.

    Each of those meshes has written the whole tensor. That happens to FSDP's parameters, when it is
    used beside tensor parallelism.
    """
    layouts: dict[str, set[str]] = {}
    for variants in manifest.state.values():
        for node in tree.tensor_nodes([variant["tree"] for variant in variants]):
            if "layout" in node:
                layouts.setdefault(node["name"], set()).add(node["layout"])
    return {name for name, its_layouts in layouts.items() if len(its_layouts) > 1}


def _duplicated_tensors(
    manifest: Manifest, trees: dict[str, Any], state: StateProvider, on_several_meshes: set[str]
) -> Iterator[tuple[str, Any]]:
    """Yield the path and the node of each tensor that has several copies, which must be equal."""
    if manifest.world_size == 1:
        return
    for key, root in trees.items():
        for path, leaf in _leaves_to_compare(key, root, state):
            for node in tree.tensor_nodes(leaf):
                if "layout" in node:
                    is_duplicated = node["name"] in on_several_meshes
                else:
                    is_duplicated = node["name"] not in manifest.shared
                if is_duplicated:
                    yield path, node


def _parts_written_by(view: RankView, node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a node for each piece of a tensor that is in the files of the view's rank."""
    for piece in view.pieces(node):
        if piece.rank == view.rank:
            rest = [] if node.get("flat") else node["shape"][len(piece.box) :]
            shape = [end - start for start, end in piece.box] + rest
            yield {"name": piece.name, "dtype": node["dtype"], "shape": shape}
