"""A resume, as all ranks make it together: rank 0 picks, all verify, and only then all load."""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs

from reprieve.checkpoints import manifest, tree
from reprieve.checkpoints.folder import RunFolder, await_visible, complete
from reprieve.checkpoints.manifest import Damaged, Manifest
from reprieve.checkpoints.subject import Subject
from reprieve.console import log, progress
from reprieve.errors import ReprieveError
from reprieve.hooks import CheckpointWriter
from reprieve.peers import Peers


@attrs.frozen(kw_only=True)
class Loaded:
    name: str
    step: int
    finished: bool
    seconds: float


@attrs.frozen(kw_only=True)
class Loader:
    folder: RunFolder
    peers: Peers
    writers: Sequence[CheckpointWriter]
    subject: Subject
    on_damage: Callable[[str, str], None]  # on rank 0, with the new name and the fault

    def load(self) -> Loaded | None:
        """Restore the newest good checkpoint. None: there has never been one."""
        began = time.monotonic()
        faults: dict[str, str] = {}

        def settle(results: list[tuple[int, bool]]) -> tuple[int, bool]:
            # Only once another has loaded, so that a start that fails changes nothing.
            self._set_aside(faults)
            return results[0]

        while name := self.peers.share(lambda: self._pick(faults)):
            path = self.folder.path / name
            fault = self.peers.together(
                functools.partial(self._verify, path), lambda found: next(filter(None, found), None)
            )
            if fault:
                faults[name] = fault
                continue
            step, finished = self.peers.together(
                functools.partial(self._restore, path),
                settle,
            )
            seconds = round(time.monotonic() - began, 3)
            return Loaded(name=name, step=step, finished=finished, seconds=seconds)
        return None

    def _pick(self, faults: dict[str, str]) -> str | None:
        for path in self.folder.checkpoints():
            if path.name in faults:
                continue
            try:
                found = complete(path)
            except Damaged as fault:
                faults[path.name] = str(fault)
                continue
            if found.world_size != self.peers.world_size:
                raise ReprieveError(
                    f"{path} was saved with world size {found.world_size}, and this job has world "
                    f"size {self.peers.world_size}; start it with {found.world_size}, or use a new "
                    "run folder"
                )
            return path.name
        faults |= {path.name: "set aside earlier" for path in self.folder.damaged()}
        if faults:
            listed = "; ".join(f"{name}: {fault}" for name, fault in faults.items())
            raise ReprieveError(
                f"{self.folder.path} has checkpoints, but none can be loaded ({listed}). Restore "
                "one from a backup, or move them away to start from the beginning"
            )
        return None

    def _verify(self, path: Path) -> str | None:
        """Each rank checks the files that it wrote, so each file is checked once.

        An I/O error is not damage. It fails the start, and the checkpoint stays where it is.
        """
        await_visible(path / manifest.FILE)
        files = manifest.read(path).files[self.peers.rank]
        total = sum(entry["bytes"] for entry in files.values())
        with progress(f"verifying {path.name}", total, shown=self.peers.rank == 0) as advance:
            for name, entry in files.items():
                await_visible(path / name, entry["bytes"])
                if manifest.checksum(path / name, advance) != entry["xxh3_128"]:
                    return f"{name} does not match its checksum"
        return None

    def _restore(self, path: Path) -> tuple[int, bool]:
        found = manifest.read(path)
        writer = self._writer(path, found)
        trees = found.trees(self.peers.rank)
        wanted = dict.fromkeys(tree.tensor_names(list(trees.values())))
        by_rank: dict[int, list[str]] = defaultdict(list)
        for name in wanted:
            by_rank[found.shared.get(name, self.peers.rank)].append(name)
        tensors: dict[str, Any] = {}
        with progress(f"loading {path.name}", len(wanted), shown=self.peers.rank == 0) as advance:
            for rank, names in by_rank.items():
                for name, entry in found.files[rank].items():
                    await_visible(path / name, entry["bytes"])
                tensors |= writer.read(path, manifest.stem(rank), names)
                advance(len(names))
            try:
                self.subject.restore(trees, tensors)
            except ReprieveError as error:
                raise ReprieveError(
                    f"{path} does not fit this job: {error}. Undo that change, or use a new "
                    "run folder"
                ) from error
        return found.step, found.finished

    def _writer(self, path: Path, found: Manifest) -> CheckpointWriter:
        for writer in self.writers:
            if writer.name == found.writer:
                return writer
        raise ReprieveError(
            f"{path} was written by the writer {found.writer!r}; pass the plugin that provides it"
        )

    def _set_aside(self, faults: dict[str, str]) -> None:
        for name, fault in faults.items():
            moved = self.folder.set_aside(self.folder.path / name).name
            log.warning("%s is damaged (%s); set aside as %s", name, fault, moved)
            self.on_damage(moved, fault)
