"""The checkpoints of a run folder: which there are, and which of them count.

How one comes and goes depends on the storage, and is in `publishing`.
"""

from __future__ import annotations

import abc
import re

import attrs

from reprieve.checkpoint import manifest
from reprieve.checkpoint.manifest import Damaged, Manifest
from reprieve.checkpoint.storage import Storage
from reprieve.errors import ReprieveError, describe
from reprieve.util.log import log
from reprieve.util.units import show_bytes

WORK = ".work-"
_NAME = re.compile(r"step-([0-9]{8,20})(?:-([0-9]{1,20}))?")


@attrs.frozen(eq=False)
class Checkpoint:
    storage: Storage
    name: str
    manifest: Manifest

    @property
    def folder(self) -> str:
        """Where its files are."""
        return f"{self.name}/{self.manifest.under}".rstrip("/")

    def __str__(self) -> str:
        return self.storage.show(self.name)


def newest_first(names: list[str]) -> list[tuple[int, int, str]]:
    """The step, the repeat and the name, of those that are named as checkpoints."""
    found = [(int(m[1]), int(m[2] or 0), name) for name in names if (m := _NAME.fullmatch(name))]
    return sorted(found, reverse=True)


class RunFolder(abc.ABC):
    """Only rank 0 of the folder's owner calls the methods that change it."""

    storage: Storage

    @abc.abstractmethod
    def checkpoints(self) -> list[str]:
        """Everything that was published, complete or not, newest first."""

    @abc.abstractmethod
    def damaged(self) -> list[str]:
        """What has been set aside."""

    @abc.abstractmethod
    def begin(self, label: str, step: int) -> str:
        """A new folder for a save's files, which nobody takes for a checkpoint."""

    @abc.abstractmethod
    def commit(self, staging: str, contents: Manifest) -> Checkpoint: ...

    @abc.abstractmethod
    def abandon(self, staging: str) -> None:
        """Remove the files of a save that failed."""

    @abc.abstractmethod
    def retire(self, checkpoint: Checkpoint) -> None: ...

    @abc.abstractmethod
    def set_aside(self, name: str) -> str: ...

    def sweep(self) -> None:
        """Remove what killed attempts left half done."""
        for name in self.storage.names():
            if name.startswith(WORK):
                self.storage.remove(name)

    @staticmethod
    def name_for(step: int, taken: list[str]) -> str:
        repeats = [repeat for other, repeat, _ in newest_first(taken) if other == step]
        return f"step-{step:08d}" + (f"-{max(repeats) + 1}" if repeats else "")

    def read(self, name: str) -> Checkpoint:
        storage = self.storage
        size = storage.sizes(name, [manifest.FILE]).get(manifest.FILE)
        if size is None:
            raise Damaged(f"{manifest.FILE} is missing")
        if size > manifest.LARGEST:
            raise Damaged(
                f"{manifest.FILE} has {show_bytes(size)}, and the limit is "
                f"{show_bytes(manifest.LARGEST)}"
            )
        try:
            data = storage.read(f"{name}/{manifest.FILE}")
        except FileNotFoundError:
            raise Damaged(f"{manifest.FILE} is missing") from None
        return Checkpoint(storage, name, manifest.decode(data, storage.show(name)))

    def complete(self, name: str) -> Checkpoint:
        """The checkpoint, if its manifest is intact and each file is there at its full size.

        This is the one definition of a complete checkpoint, for resume, retention and status alike.
        """
        found = self.read(name)
        self.check_sizes(found)
        return found

    def check_sizes(self, found: Checkpoint) -> None:
        entries = dict(found.manifest.entries())
        sizes = self.storage.sizes(found.folder, entries)
        for file, entry in entries.items():
            if file not in sizes:
                raise Damaged(f"{file} is missing")
            if sizes[file] != entry["bytes"]:
                raise Damaged(f"{file} has {sizes[file]} bytes instead of {entry['bytes']}")

    def prune(self, keep: int) -> None:
        """Remove the complete checkpoints after the newest `keep`. Others take up no place."""
        kept = 0
        try:
            names = self.checkpoints()
        except OSError as error:
            log.warning("cannot look for old checkpoints: %s", describe(error))
            return
        for name in names if len(names) > keep else ():
            try:
                found = self.complete(name)
                kept += 1
                if kept > keep:
                    self.retire(found)
            except ReprieveError:
                continue
            except OSError as error:
                shown = self.storage.show(name)
                log.warning("cannot remove the old checkpoint %s: %s", shown, describe(error))
