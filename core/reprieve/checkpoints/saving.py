"""A save, as all ranks make it together. Each learns the same outcome."""

from __future__ import annotations

import heapq
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs

from reprieve.checkpoints import manifest
from reprieve.checkpoints.folder import RunFolder, await_visible, sync
from reprieve.checkpoints.subject import Snapshot, Subject
from reprieve.errors import ReprieveError
from reprieve.hooks import CheckpointWriter
from reprieve.peers import Peers


@attrs.frozen(kw_only=True)
class Saved:
    name: str
    bytes: int
    seconds: float


def share_out(sizes: Mapping[str, int], world_size: int) -> dict[str, int]:
    """Which rank writes each replicated tensor: the largest left, to the least loaded."""
    loads = [(0, rank) for rank in range(world_size)]
    writers = {}
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        load, writers[name] = loads[0]
        heapq.heapreplace(loads, (load + sizes[name], writers[name]))
    return writers


@attrs.frozen(kw_only=True)
class Saver:
    folder: RunFolder
    peers: Peers
    writer: CheckpointWriter
    subject: Subject
    confirm_owner: Callable[[], None]

    def save(self, *, label: str, step: int, finished: bool) -> Saved:
        """Commit a checkpoint. `label` is the same on all ranks, and new for each save."""
        began = time.monotonic()
        staging = self.folder.work(label)
        snapshots: list[Snapshot] = []

        def capture() -> str:
            snapshots.append(self.subject.capture())
            return snapshots[0].fingerprint

        def prepare(fingerprints: list[str]) -> bool:
            staging.mkdir()
            # Replicas can drift apart (local SGD). Then each rank keeps its own.
            return len(set(fingerprints)) == 1

        def commit(reports: list[dict[str, Any]]) -> tuple[str, int]:
            for report in reports:
                for name, entry in report["files"].items():
                    await_visible(staging / name, entry["bytes"])
            contents = manifest.Manifest(
                step=step,
                finished=finished,
                world_size=self.peers.world_size,
                writer=self.writer.name,
                time=round(time.time(), 3),
                files=[report["files"] for report in reports],
                shared=shared,
                state=manifest.group_trees([report["trees"] for report in reports]),
            )
            self.confirm_owner()
            return self.folder.commit(staging, contents).name, contents.size

        try:
            alike = self.peers.together(capture, prepare)
            shared = share_out(snapshots[0].replicated if alike else {}, self.peers.world_size)
            name, size = self.peers.together(
                lambda: self._write(staging, snapshots[0], shared), commit
            )
        except ReprieveError:
            if self.peers.rank == 0:
                self.folder.discard(staging)
            raise
        return Saved(name=name, bytes=size, seconds=round(time.monotonic() - began, 3))

    def _write(self, staging: Path, snapshot: Snapshot, shared: dict[str, int]) -> dict[str, Any]:
        rank = self.peers.rank
        stem = manifest.stem(rank)
        mine = {
            name: tensor
            for name, tensor in snapshot.tensors.items()
            if shared.get(name, rank) == rank
        }
        await_visible(staging)
        written = self.writer.write(staging, stem, mine)
        if not isinstance(written, Mapping) or not written:
            raise ReprieveError(
                f"the writer {self.writer.name!r} returned {written!r}; return the names of its "
                "files as the keys of a dict"
            )
        files = {}
        for name, digest in written.items():
            if not (manifest.is_plain_name(name) and name.startswith(stem)):
                raise ReprieveError(
                    f"the writer {self.writer.name!r} wrote {name!r}; its files must lie directly "
                    f"in the folder, with names that start with {stem!r}"
                )
            path = staging / name
            sync(path)
            files[name] = {
                "bytes": path.stat().st_size,
                "xxh3_128": digest or manifest.checksum(path),
            }
        return {"files": files, "trees": snapshot.trees}
