"""A save, as all ranks make it together. Every rank learns the same outcome.

There are three exchanges. The ranks offer what they have to write, rank 0 tells them where to write
it, and they report what they wrote, whereupon rank 0 commits. The storage is not touched before the
tensors have been taken from the capture, since training may be waiting for that.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import attrs

from reprieve.checkpoint import manifest
from reprieve.checkpoint.commit import Committed
from reprieve.checkpoint.folder import Checkpoint
from reprieve.checkpoint.interfaces import (
    Capture,
    Files,
    RetrySave,
    SaveTarget,
    StateMetadata,
    TensorIO,
    WritePlan,
)
from reprieve.checkpoint.manifest import Labels, Manifest
from reprieve.checkpoint.rank_states import digest_of, layouts_of, variants_of
from reprieve.checkpoint.shards import RankView, tensor_name
from reprieve.checkpoint.storage import Storage, WritableStorage
from reprieve.errors import ReprieveError
from reprieve.runtime import deduplication
from reprieve.runtime.rank_sync import RankSync
from reprieve.util.units import show_bytes


@attrs.define
class Cancellation:
    """Another thread sets these to stop one save, which looks at them before each chunk."""

    aborted: bool = False  # The attempt is over.
    superseded: bool = False  # The save for a stop needs the time.

    def check(self) -> None:
        self.check_aborted()
        if self.superseded:
            raise RetrySave("it was cancelled to leave time for the emergency save")

    def check_aborted(self) -> None:
        if self.aborted:
            raise ReprieveError("the run has ended")


def unwrap(capture: Capture | Exception) -> Capture:
    """Raise the error of a capture that failed."""
    if isinstance(capture, Exception):
        raise capture
    return capture


class SaveProtocol:
    def __init__(self, target: SaveTarget, ranks: RankSync, tensor_io: TensorIO) -> None:
        self._target, self._ranks, self._tensor_io = target, ranks, tensor_io
        # The checkpoint whose unchanged files the next save may reuse. It need only list this
        # rank's files.
        self.previous: Checkpoint | None = None
        self._written: Files = {}

    def estimate(self, capture: Callable[[], Capture]) -> int:
        """Return the bytes that a save would write, or fail as it would. Nothing is written."""

        def decide(offers: list[Any]) -> int:
            _check_meshes(offers)
            return self._bytes_needed(offers, replicas_equal=True)

        return self._ranks.gather_decide(lambda: _offer(capture().metadata), decide)

    def save(
        self,
        capture: Capture | Exception,
        cancellation: Cancellation,
        *,
        step: int,
        labels: Labels,
        finished: bool,
        check_room: bool,
    ) -> Committed:
        ranks, target = self._ranks, self._target
        staging = ""
        tree_digests: dict[str, str] = {}
        shared: dict[str, Any] = {}
        plans: list[WritePlan] = []

        def offer() -> dict[str, Any]:
            metadata = unwrap(capture).metadata
            if ranks.world_size > 1:
                tree_digests.update({key: digest_of(tree) for key, tree in metadata.trees.items()})
            return _offer(metadata) | {"fingerprint": unwrap(capture).fingerprint()}

        def compare(offers: list[Any]) -> tuple[bool, int, dict[str, str]]:
            _check_meshes(offers)
            # Replicas can drift apart, as under local SGD. Each rank then writes its own.
            equal = len({each["fingerprint"] for each in offers}) == 1
            return equal, self._bytes_needed(offers, replicas_equal=equal), tree_digests

        def take() -> None:
            if replicas_equal:
                shared.update(deduplication.assign(unwrap(capture).metadata, ranks.world_size))
            plans.append(self._plan(unwrap(capture), shared, cancellation))

        def begin(_: list[Any]) -> str:
            if check_room and needed > (free := target.storage.free_bytes()):
                raise ReprieveError(no_room(target.storage, needed, free))
            return target.begin(f"{ranks.session}-{ranks.turn}", step)

        def write() -> dict[str, Any]:
            target.storage.await_visible(staging)
            files = self._written = self._tensor_io.write(attrs.evolve(plans[0], folder=staging))
            metadata = unwrap(capture).metadata
            # Most trees are the same as rank 0's, and the store would have to hold every copy.
            same = {key for key, digest in tree_digests.items() if digest == first_digests.get(key)}
            same = same if ranks.rank else set()
            trees = {key: tree for key, tree in metadata.trees.items() if key not in same}
            return {
                "files": files,
                "trees": trees if ranks.rank else {},  # Rank 0 has its own at hand.
                "same": sorted(same),
                "boxes": metadata.boxes,
                "non_finite": min(map(tensor_name, plans[0].non_finite), default=None),
            }

        def commit(reports: list[dict[str, Any]]) -> dict[str, Any]:
            reports[0]["trees"] = unwrap(capture).metadata.trees
            files = [report["files"] for report in reports]
            non_finite = next(filter(None, (report["non_finite"] for report in reports)), None)
            contents = self._manifest(
                **attrs.asdict(labels),
                finite=non_finite is None,
                step=step,
                finished=finished,
                files=files,
                shared=shared,
                layouts=layouts_of(reports),
                state=variants_of(reports),
            )
            files[0] |= self._tensor_io.finish(staging, files, RankView.of(contents, 0))
            # With all files written, a save is no longer in the way of another, so it commits.
            cancellation.check_aborted()
            return attrs.asdict(target.commit(staging, contents)) | {"non_finite": non_finite}

        try:
            replicas_equal, needed, first_digests = ranks.gather_decide(offer, compare)
            staging = ranks.gather_decide(take, begin, passing=RetrySave)
            return Committed(**ranks.gather_decide(write, commit, passing=RetrySave))
        except ReprieveError:
            if staging and ranks.rank == 0:
                target.abandon(staging)
            raise
        finally:
            if not isinstance(capture, Exception):
                capture.release()

    def reuse_from(self, storage: Storage, committed: Committed) -> None:
        """Let the next save reuse the unchanged files of the one that was just committed."""
        listing = self._manifest(
            step=committed.step,
            finished=False,
            under=committed.under,
            files=[self._written],
            shared={},
            state={},
        )
        self.previous = Checkpoint(storage, committed.name, listing)

    def _bytes_needed(self, offers: list[Any], *, replicas_equal: bool) -> int:
        kinds = ("changing",) if self.previous else ("changing", "idle")
        own = sum(each[kind]["own"] for each in offers for kind in kinds)
        copies = offers[:1] if replicas_equal else offers
        return int(own + sum(each[kind]["replicated"] for each in copies for kind in kinds))

    def _plan(
        self, capture: Capture, shared: dict[str, Any], cancellation: Cancellation
    ) -> WritePlan:
        metadata = capture.metadata
        parts = deduplication.parts_of(metadata, shared, self._ranks.rank)
        return WritePlan(
            storage=self._target.storage,
            folder="",
            stem=manifest.stem(self._ranks.rank),
            tensors=capture.take(parts),
            kinds={
                stored: (name.partition("/")[0], name in metadata.idle, name in shared)
                for stored, (name, _) in parts.items()
            },
            previous=self.previous,
            check=cancellation.check,
            trainable={stored for stored, (name, _) in parts.items() if name in metadata.trainable},
        )

    def _manifest(self, **contents: Any) -> Manifest:
        return Manifest(
            world_size=self._ranks.world_size,
            writer=self._tensor_io.name,
            time=round(time.time(), 3),
            **contents,
        )


def no_room(storage: WritableStorage, needed: int, free: float) -> str:
    return (
        f"{storage.location} has {show_bytes(int(free))} free, and a checkpoint needs "
        f"{show_bytes(needed)}; free some space, lower `keep`, or choose another folder"
    )


def _offer(metadata: StateMetadata) -> dict[str, Any]:
    """Add up the bytes that this rank has to write."""
    totals = {kind: {"own": 0, "replicated": 0} for kind in ("changing", "idle")}
    for name, size in metadata.sizes.items():
        kind = "idle" if name in metadata.idle else "changing"
        totals[kind]["replicated" if name in metadata.replicated else "own"] += size
    return {**totals, "meshes": metadata.meshes}


def _check_meshes(offers: list[Any]) -> None:
    """Check that a shard which one rank leaves to another is in that rank's state too."""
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
