"""A checkpoint as one rank is to load it: its trees, and where each part of a tensor is stored."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from reprieve.checkpoint.manifest import FILE, Damaged, Manifest

# A part of a tensor, given as (start, end) for each of its first dimensions. Any further dimensions
# are whole, so the empty box () is the whole tensor.
Box = tuple[tuple[int, int], ...]


def stored_name(name: str, box: Box) -> str:
    """Return the name of a tensor's part in a file, such as `weight[0:4,0:24]`.

    It reads as Python would index the part, so a file itself says where the part belongs.
    """
    if not box:
        return name
    spans = ",".join(f"{start}:{end}" for start, end in box)
    return f"{name}[{spans}]"


def tensor_name(stored: str) -> str:
    """Return the name of the tensor that a `stored_name` refers to."""
    match = re.fullmatch(r"(.*)\[\d+:\d+(?:,\d+:\d+)*\]", stored, re.DOTALL)
    return match[1] if match else stored


def _overlap(first: Box, second: Box) -> bool:
    return all(
        max(first_start, second_start) < min(first_end, second_end)
        for (first_start, first_end), (second_start, second_end) in zip(first, second, strict=False)
    )


@attrs.frozen
class Piece:
    """A part of a tensor, which is stored under `name` in the files of `rank`."""

    rank: int
    name: str
    box: Box


# A shard's box, and the ranks that held it.
_Shard = tuple[Box, list[int]]


def _as_shards(layout: list[list[Any]]) -> list[_Shard]:
    return [(tuple((start, end) for start, end in box), ranks) for box, ranks in layout]


@attrs.frozen(kw_only=True, eq=False)
class RankView:
    manifest: Manifest
    trees: dict[str, Any]
    # A plain tensor that the manifest does not list as shared is in the files of `rank`, unless
    # `rank_overrides` gives another rank for its name.
    rank: int
    rank_overrides: Mapping[str, int] = attrs.field(factory=dict)
    # The paths of the values that differed between the ranks. It is None unless the world size has
    # changed.
    differing: frozenset[str] | None = None
    # These two are for a `manifest` that is only an excerpt. The size is that of all ranks' files.
    size: int | None = None
    all_layouts: Callable[[], Mapping[str, Any]] | None = None
    _shard_cache: dict[tuple[str, Box], list[_Shard]] = attrs.field(factory=dict)

    @classmethod
    def of(cls, manifest: Manifest, rank: int) -> RankView:
        """Return the view of exactly what `rank` saved."""
        return cls(manifest=manifest, trees=manifest.trees(rank), rank=rank)

    def pieces(self, node: Mapping[str, Any], box: Box = ()) -> list[Piece]:
        """Return the stored pieces of the tensor at `node` that overlap `box`."""
        name = node["name"]
        if "layout" in node:
            # Of the ranks that held a shard, the one at the index "copy" has written it.
            return [
                Piece(ranks[node["copy"] % len(ranks)], stored_name(name, shard), shard)
                for shard, ranks in self._shards(node["layout"], box)
            ]
        location = self.manifest.shared.get(name, self.rank_overrides.get(name, self.rank))
        if isinstance(location, int):
            return [Piece(location, name, ())]
        pieces = []
        for start, end, rank in location:
            rows = ((start, end),)
            if _overlap(rows, box):
                pieces.append(Piece(rank, stored_name(name, rows), rows))
        return pieces

    def _shards(self, layout: str, box: Box) -> list[_Shard]:
        # Without the cache, a load's time would grow with the tensors times the ranks.
        if (layout, box) not in self._shard_cache:
            if layout not in self.manifest.layouts:
                raise Damaged(f"{FILE} has no layout {layout[:80]!r}")
            shards = _as_shards(self.manifest.layouts[layout])
            if self.all_layouts is not None and all(shard != box for shard, _ in shards):
                shards = _as_shards(self.all_layouts()[layout])
            self._shard_cache[layout, box] = [
                (shard, ranks) for shard, ranks in shards if _overlap(shard, box)
            ]
        return self._shard_cache[layout, box]
