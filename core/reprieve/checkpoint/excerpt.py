"""The part of a manifest that one rank needs in order to load what it has saved itself.

A manifest grows with the number of ranks, so if every rank read it, a load would grow with the
square. Rank 0 alone reads it, and hands each rank an excerpt.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from reprieve.checkpoint import tree
from reprieve.checkpoint.folder import Checkpoint, RunFolder
from reprieve.checkpoint.manifest import FILE, Manifest
from reprieve.checkpoint.shards import RankView


def split(manifest: Manifest) -> list[list[Any]]:
    """Return a list of JSON values for each rank. What several ranks need is the same object."""
    ranks = range(manifest.world_size)
    head = {
        "fields": attrs.asdict(
            attrs.evolve(manifest, files=[], layouts={}, state={}), recurse=False
        ),
        "size": manifest.size,
        "layouts": list(manifest.layouts),
        "files": _files_of(manifest, _writers_of_shared(manifest)),
    }
    shards: list[dict[str, Any]] = [{} for _ in ranks]
    for layout, boxes in manifest.layouts.items():
        for box, holders in boxes:
            for rank in holders:
                shards[rank][layout] = [box, holders]
    trees: list[dict[str, Any]] = [{} for _ in ranks]
    writers = [{rank} for rank in ranks]
    for key, variants in manifest.state.items():
        for variant in variants:
            nodes = tree.tensor_nodes(variant["tree"])
            copies = {(node["layout"], node["copy"]) for node in nodes if "layout" in node}
            for rank in variant["ranks"]:
                trees[rank][key] = variant["tree"]
                for layout, copy in copies:
                    _, holders = shards[rank].get(layout, (None, [rank]))
                    writers[rank].add(holders[copy % len(holders)])
    own = (
        {"shards": shards[r], "files": _files_of(manifest, writers[r]), "keys": list(trees[r])}
        for r in ranks
    )
    return [[head, each, *trees[rank].values()] for rank, each in enumerate(own)]


def _writers_of_shared(manifest: Manifest) -> set[int]:
    writers: set[int] = set()
    for location in manifest.shared.values():
        writers.update([location] if isinstance(location, int) else (r for *_, r in location))
    return writers


def _files_of(manifest: Manifest, ranks: Iterable[int]) -> list[Any]:
    return [[rank, manifest.files[rank]] for rank in ranks]


@attrs.frozen(kw_only=True, eq=False)
class Excerpt:
    """A checkpoint as one rank knows it.

    A job may shard its state in another way than the job that saved it. Only then is `whole` read.
    """

    checkpoint: Checkpoint  # Its manifest lacks what concerns only other ranks.
    size: int  # That of all ranks' files.
    whole: Callable[[], Checkpoint]

    @classmethod
    def of_whole(cls, checkpoint: Checkpoint) -> Excerpt:
        return cls(checkpoint=checkpoint, size=checkpoint.manifest.size, whole=lambda: checkpoint)

    @classmethod
    def join(cls, folder: RunFolder, name: str, rank: int, parts: Sequence[Any]) -> Excerpt:
        """`parts` is the rank's list from `split`. Without any, the manifest is read."""
        storage = folder.storage

        @functools.cache
        def whole() -> Checkpoint:
            storage.await_visible(f"{name}/{FILE}")
            return storage.retry(lambda: folder.read(name))

        if not parts:
            return cls.of_whole(whole())
        head, own, *trees = parts
        files, shards = dict(head["files"] + own["files"]), own["shards"]
        manifest = attrs.evolve(
            Manifest(**head["fields"]),
            files=[files.get(each, {}) for each in range(head["fields"]["world_size"])],
            layouts={each: [shards[each]] if each in shards else [] for each in head["layouts"]},
            state={
                key: [{"ranks": [rank], "tree": root}]
                for key, root in zip(own["keys"], trees, strict=True)
            },
        )
        return cls(checkpoint=Checkpoint(storage, name, manifest), size=head["size"], whole=whole)

    def view(self, rank: int) -> RankView:
        """Return the view of exactly what `rank` saved."""
        manifest = self.checkpoint.manifest
        return RankView(
            manifest=manifest,
            trees=manifest.trees(rank),
            rank=rank,
            size=self.size,
            all_layouts=lambda: self.whole().manifest.layouts,
        )

    def with_files_of(self, ranks: Iterable[int]) -> Checkpoint:
        """Return the checkpoint with a manifest that lists the files of these ranks."""
        is_enough = all(self.checkpoint.manifest.files[rank] for rank in ranks)
        return self.checkpoint if is_enough else self.whole()
