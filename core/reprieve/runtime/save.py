"""A save, as all ranks make it together. Each learns the same outcome.

There are three exchanges: what there is to write, where it goes, and what was written. The storage
is not touched before the tensors are taken, since training may be waiting for that.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import Any

import attrs
import xxhash

from reprieve.checkpoint import manifest
from reprieve.checkpoint.folder import Checkpoint, RunFolder
from reprieve.checkpoint.interfaces import Engine, Files, Inventory, Order, Snapshot, Spoiled
from reprieve.checkpoint.manifest import Manifest
from reprieve.checkpoint.shards import View
from reprieve.errors import ReprieveError
from reprieve.runtime import deduplication
from reprieve.runtime.rank_sync import Peers
from reprieve.util.units import show_bytes


@attrs.frozen(kw_only=True)
class Saved:
    name: str
    bytes: int
    written: int  # less what was unchanged


@attrs.define(kw_only=True)
class Saver:
    folder: RunFolder
    peers: Peers
    engine: Engine
    confirm_owner: Callable[[], None]
    previous: Checkpoint | None = None  # as far as this rank's own files go
    given_up: bool = False
    giving_way: bool = False  # to an emergency save

    def survey(self, capture: Callable[[], Snapshot]) -> int:
        """Fail as a save would, without writing. Returns the bytes that one would write."""

        def decide(offers: list[Any]) -> int:
            _check_meshes(offers)
            return self._needed(offers, alike=True)

        return self.peers.together(lambda: _offer(capture().inventory), decide)

    def save(
        self, snapshot: Snapshot | Exception, *, step: int, finished: bool, vital: bool
    ) -> Saved:
        """Commit a checkpoint. A `vital` save is tried even if there seems to be no room."""
        staging, rank = "", self.peers.rank
        digests: dict[str, str] = {}
        shared: dict[str, Any] = {}
        own: Files = {}
        orders: list[Order] = []

        def offer() -> dict[str, Any]:
            if isinstance(snapshot, Exception):
                raise snapshot
            if self.peers.world_size > 1:
                digests.update({k: _digest(tree) for k, tree in snapshot.inventory.trees.items()})
            return _offer(snapshot.inventory) | {"fingerprint": snapshot.fingerprint()}

        def compare(offers: list[Any]) -> tuple[bool, int, dict[str, str]]:
            _check_meshes(offers)
            # Replicas can drift apart (local SGD). Then each rank keeps its own.
            alike = len({each["fingerprint"] for each in offers}) == 1
            return alike, self._needed(offers, alike=alike), digests

        def take() -> None:
            assert not isinstance(snapshot, Exception)
            if alike:
                shared.update(deduplication.share_out(snapshot.inventory, self.peers.world_size))
            orders.append(self._order(snapshot, shared))

        def begin(_: list[Any]) -> str:
            if not vital and needed > (free := self.folder.storage.free_bytes()):
                raise ReprieveError(no_room(self.folder, needed, free))
            return self.folder.begin(f"{self.peers.session}-{self.peers.turn}", step)

        def write() -> dict[str, Any]:
            assert not isinstance(snapshot, Exception)
            self.folder.storage.await_visible(staging)
            own.update(self.engine.write(attrs.evolve(orders[0], folder=staging)))
            inventory = snapshot.inventory
            # Most trees are rank 0's over again, and the store would have to hold them all.
            same = {key for key in digests if rank and digests[key] == first.get(key)}
            trees = {key: tree for key, tree in inventory.trees.items() if key not in same}
            return {"files": own, "trees": trees, "same": sorted(same), "boxes": inventory.boxes}

        def commit(reports: list[dict[str, Any]]) -> dict[str, Any]:
            return self._commit(staging, reports, shared, step=step, finished=finished)

        try:
            alike, needed, first = self.peers.together(offer, compare)
            staging = self.peers.together(take, begin, passing=Spoiled)
            answer = self.peers.together(write, commit, passing=Spoiled)
        except ReprieveError:
            if staging and rank == 0:
                self.folder.abandon(staging)
            raise
        finally:
            if not isinstance(snapshot, Exception):
                snapshot.release()
        under = answer.pop("under")
        listing = self._manifest(step, finished, under=under, files=[own], shared={}, state={})
        self.previous = Checkpoint(self.folder.storage, answer["name"], listing)
        return Saved(**answer)

    def _needed(self, offers: list[Any], *, alike: bool) -> int:
        kinds = ("changing",) if self.previous else ("changing", "idle")
        own = sum(each[kind][0] for each in offers for kind in kinds)
        copies = offers[:1] if alike else offers
        return int(own + sum(each[kind][1] for each in copies for kind in kinds))

    def _check(self) -> None:
        if self.given_up:
            raise ReprieveError("the run has ended")
        if self.giving_way:
            raise Spoiled("the notice leaves no time for two saves")

    def _order(self, snapshot: Snapshot, shared: dict[str, Any]) -> Order:
        inventory = snapshot.inventory
        parts = deduplication.parts_of(inventory, shared, self.peers.rank)
        return Order(
            storage=self.folder.storage,
            folder="",
            stem=manifest.stem(self.peers.rank),
            tensors=snapshot.take(parts),
            kinds={
                stored: (name.partition("/")[0], name in inventory.idle, name in shared)
                for stored, (name, _) in parts.items()
            },
            previous=self.previous,
            check=self._check,
        )

    def _manifest(self, step: int, finished: bool, **contents: Any) -> Manifest:
        return Manifest(
            step=step,
            finished=finished,
            world_size=self.peers.world_size,
            writer=self.engine.name,
            time=round(time.time(), 3),
            **contents,
        )

    def _commit(
        self, staging: str, reports: list[Any], shared: dict[str, Any], *, step: int, finished: bool
    ) -> dict[str, Any]:
        files = [report["files"] for report in reports]
        contents = self._manifest(
            step,
            finished,
            files=files,
            shared=shared,
            layouts=_layouts(reports),
            state=_state(reports),
        )
        files[0] |= self.engine.finish(self.folder.storage, staging, files, View.of(contents, 0))
        if self.given_up:
            self._check()
        self.confirm_owner()
        done = self.folder.commit(staging, contents)
        reused = sum(entry["bytes"] for _, entry in contents.entries() if entry.get("reused"))
        sizes = {"bytes": contents.size, "written": contents.size - reused}
        return {"name": done.name, "under": done.manifest.under, **sizes}


def no_room(folder: RunFolder, needed: int, free: float) -> str:
    return (
        f"{folder.storage.location} has {show_bytes(int(free))} free, and a checkpoint needs "
        f"{show_bytes(needed)}; free some space, lower `keep`, or choose another folder"
    )


def _digest(tree: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(tree).encode())


def _offer(inventory: Inventory) -> dict[str, Any]:
    """The bytes that are this rank's own, and those that are replicated."""
    totals = {"changing": [0, 0], "idle": [0, 0]}
    for name, size in inventory.sizes.items():
        totals["idle" if name in inventory.idle else "changing"][name in inventory.replicated] += (
            size
        )
    return {**totals, "meshes": inventory.meshes}


def _check_meshes(offers: list[Any]) -> None:
    """A shard that one rank leaves to another must be in that rank's state too."""
    found: dict[str, list[Any]] = {}
    for each in offers:
        for mesh, about in each["meshes"].items():
            found.setdefault(mesh, []).append(about)
    for members in found.values():
        size, digest, name = members[0]
        if len(members) != size or any(other[1] != digest for other in members):
            raise ReprieveError(
                f"the ranks that share a device mesh with {name!r} have different DTensors in "
                "their state; keep each on all ranks of its mesh, or keep its full_tensor()"
            )


def _layouts(reports: list[Any]) -> dict[str, list[list[Any]]]:
    holders: dict[str, dict[str, list[Any]]] = {}
    for rank, report in enumerate(reports):
        for layout, box in report["boxes"].items():
            boxes = holders.setdefault(layout, {})
            if box is not None:
                boxes.setdefault(str(box), [box, []])[1].append(rank)
    return {layout: list(boxes.values()) for layout, boxes in holders.items()}


def _state(reports: list[Any]) -> dict[str, list[dict[str, Any]]]:
    """Each rank's trees, with those that are the same on several ranks kept once."""
    groups: dict[str, dict[str, dict[str, Any]]] = {}
    for rank, report in enumerate(reports):
        for key, tree in report["trees"].items():
            mark = _digest(tree) if rank else "first"
            variants = groups.setdefault(key, {})
            variants.setdefault(mark, {"ranks": [], "tree": tree})["ranks"].append(rank)
        for key in report["same"]:
            groups[key]["first"]["ranks"].append(rank)
    return {key: list(variants.values()) for key, variants in groups.items()}
