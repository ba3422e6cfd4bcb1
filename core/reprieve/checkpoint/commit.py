"""How a checkpoint appears and disappears in one step, so that a kill leaves none half done."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

import attrs

from reprieve.checkpoint import manifest
from reprieve.checkpoint.disk import Disk, sync
from reprieve.checkpoint.folder import WORK, Checkpoint, RunFolder, newest_first
from reprieve.checkpoint.locate import storage_at
from reprieve.checkpoint.manifest import Manifest
from reprieve.checkpoint.object_store import Bucket
from reprieve.errors import ReprieveError

_DAMAGED = "damaged-"
_SET_ASIDE = _DAMAGED + manifest.FILE
_LABEL = re.compile(r"[0-9a-f]{12}-[0-9]+")


def run_folder(place: Path | str) -> RunFolder:
    storage = storage_at(place)
    if isinstance(storage, Disk):
        return ByRename(storage)
    assert isinstance(storage, Bucket)
    return ByManifest(storage)


@attrs.frozen
class ByRename(RunFolder):
    """A folder is renamed once it is whole on disk, and again before its files are removed."""

    storage: Disk

    def checkpoints(self) -> list[str]:
        return [name for *_, name in newest_first(self.storage.names())]

    def damaged(self) -> list[str]:
        return sorted(name for name in self.storage.names() if name.startswith(f"{_DAMAGED}step-"))

    def begin(self, label: str, step: int) -> str:
        (self.storage.path / (WORK + label)).mkdir()
        return WORK + label

    def commit(self, staging: str, contents: Manifest) -> Checkpoint:
        root = self.storage.path
        for name, entry in contents.entries():
            self.storage.await_visible(f"{staging}/{name}", entry["bytes"])
        self.storage.create(f"{staging}/{manifest.FILE}", manifest.encode(contents))
        sync(root / staging)
        name = self.name_for(contents.step, self.storage.names())
        os.rename(root / staging, root / name)
        sync(root)
        return Checkpoint(self.storage, name, contents)

    def abandon(self, staging: str) -> None:
        self.storage.remove(staging)

    def retire(self, checkpoint: Checkpoint) -> None:
        trash = f"{WORK}old-{checkpoint.name}"
        os.rename(self.storage.path / checkpoint.name, self.storage.path / trash)
        self.storage.remove(trash)

    def set_aside(self, name: str) -> str:
        moved = _DAMAGED + name
        while (self.storage.path / moved).exists():
            moved += "+"
        os.rename(self.storage.path / name, self.storage.path / moved)
        return moved


@attrs.define
class ByManifest(RunFolder):
    """Only a manifest makes a checkpoint. It is written last, and removed first.

    Each save puts its files under a prefix of its own, so two writers never mix theirs, and only
    one of them can create the manifest.
    """

    storage: Bucket
    _unswept: bool = False

    def _contents(self) -> dict[str, list[str]]:
        names = newest_first(self.storage.names())
        return {name: self.storage.names(name) for *_, name in names}

    def checkpoints(self) -> list[str]:
        return [name for name, inside in self._contents().items() if manifest.FILE in inside]

    def damaged(self) -> list[str]:
        return [name for name, inside in self._contents().items() if _SET_ASIDE in inside]

    def begin(self, label: str, step: int) -> str:
        contents = self.storage.retry(self._contents)
        taken = [
            name for name, inside in contents.items() if {manifest.FILE, _SET_ASIDE} & {*inside}
        ]
        return f"{self.name_for(step, taken)}/{label}"

    def commit(self, staging: str, contents: Manifest) -> Checkpoint:
        name, _, label = staging.partition("/")
        found = Checkpoint(self.storage, name, attrs.evolve(contents, under=label))
        data = manifest.encode(found.manifest)
        # A second writer's sweep may have taken some.
        self.storage.retry(lambda: self.check_sizes(found))
        self.storage.retry(lambda: self.storage.create(f"{name}/{manifest.FILE}", data))
        return found

    def abandon(self, staging: str) -> None:
        name, _, label = staging.partition("/")
        with contextlib.suppress(OSError, ReprieveError):  # the next start sweeps
            # A manifest can arrive although the request was seen to fail.
            if manifest.FILE not in self.storage.names(name) or self._under(name) != label:
                self.storage.remove(staging)

    def _under(self, name: str) -> str:
        return self.read(name).manifest.under

    def retire(self, checkpoint: Checkpoint) -> None:
        self.storage.remove_file(f"{checkpoint.name}/{manifest.FILE}")
        self.storage.remove(checkpoint.name)

    def set_aside(self, name: str) -> str:
        def move() -> None:
            with contextlib.suppress(FileNotFoundError):
                self.storage.reuse(f"{name}/{manifest.FILE}", f"{name}/{_SET_ASIDE}")
            self.storage.remove_file(f"{name}/{manifest.FILE}")

        self.storage.retry(move)
        return f"{name}/{_SET_ASIDE}"

    def sweep(self) -> None:
        super().sweep()
        # An owner that is being replaced may be about to commit. So files without a manifest are
        # left until this attempt has a checkpoint of its own.
        self._unswept = True

    def prune(self, keep: int) -> None:
        super().prune(keep)
        with contextlib.suppress(OSError):
            if self._unswept:
                self._remove_strays()
                self._unswept = False

    def _remove_strays(self) -> None:
        for name, inside in self._contents().items():
            labels = {label for label in inside if _LABEL.fullmatch(label)}
            if _SET_ASIDE in inside or (manifest.FILE in inside and len(labels) < 2):
                continue
            with contextlib.suppress(ReprieveError):
                for label in labels - {self._under(name) if manifest.FILE in inside else None}:
                    self.storage.remove(f"{name}/{label}")
