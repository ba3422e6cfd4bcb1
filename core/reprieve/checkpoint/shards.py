"""A checkpoint as one rank is to load it: its trees, and where each part of a tensor lies."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import attrs

from reprieve.checkpoint.manifest import FILE, Damaged, Manifest

# A (start, end) for each of a tensor's first dimensions. The rest are whole, so () is all of it.
Box = tuple[tuple[int, int], ...]


def stored_name(name: str, box: Box) -> str:
    """A part is named as Python would index it, so its file says where it belongs."""
    return name + (f"[{','.join(f'{start}:{end}' for start, end in box)}]" if box else "")


def split_name(stored: str) -> tuple[str, Box]:
    match = re.fullmatch(r"(.*)\[(\d+:\d+(?:,\d+:\d+)*)\]", stored, re.DOTALL)
    spans = re.findall(r"(\d+):(\d+)", match[2]) if match else []
    return match[1] if match else stored, tuple((int(start), int(end)) for start, end in spans)


def overlaps(one: Box, other: Box) -> bool:
    return all(max(a[0], b[0]) < min(a[1], b[1]) for a, b in zip(one, other, strict=False))


@attrs.frozen
class Piece:
    rank: int  # whose files have it
    name: str  # there
    box: Box


@attrs.frozen(kw_only=True, eq=False)
class RankView:
    manifest: Manifest
    trees: dict[str, Any]
    rank: int  # whose files have a tensor, if nothing else says so
    holders: Mapping[str, int] = attrs.field(factory=dict)  # the exceptions
    # If the world size has changed: the paths of the values that differed between the ranks.
    differing: frozenset[str] | None = None
    _found: dict[tuple[str, Box], list[tuple[Box, list[int]]]] = attrs.field(factory=dict)

    @classmethod
    def of(cls, manifest: Manifest, rank: int) -> RankView:
        return cls(manifest=manifest, trees=manifest.trees(rank), rank=rank)

    def pieces(self, node: Mapping[str, Any], box: Box = ()) -> list[Piece]:
        """Those that hold some of `box` of the tensor at `node`."""
        name = node["name"]
        if "layout" in node:
            return [
                Piece(ranks[node["copy"] % len(ranks)], stored_name(name, part), part)
                for part, ranks in self._shards(node["layout"], box)
            ]
        where = self.manifest.shared.get(name, self.holders.get(name, self.rank))
        if isinstance(where, int):
            return [Piece(where, name, ())]
        parts = [(((start, end),), rank) for start, end, rank in where]
        return [Piece(r, stored_name(name, part), part) for part, r in parts if overlaps(part, box)]

    def _shards(self, layout: str, box: Box) -> list[tuple[Box, list[int]]]:
        # Remembered, or a load would take the number of tensors times the number of ranks.
        if (layout, box) not in self._found:
            if layout not in self.manifest.layouts:
                raise Damaged(f"{FILE} has no layout {layout[:80]!r}")
            shards = [
                (tuple((start, end) for start, end in part), ranks)
                for part, ranks in self.manifest.layouts[layout]
            ]
            self._found[layout, box] = [shard for shard in shards if overlaps(shard[0], box)]
        return self._found[layout, box]
