"""The checkpoints of a run folder: which there are, and which of them are complete.

How a checkpoint appears and disappears in one step depends on the storage. `disk_folder.py` and
`bucket_folder.py` have the two ways.
"""

from __future__ import annotations

import abc
import re

import attrs

from reprieve.checkpoint import manifest
from reprieve.checkpoint.manifest import Damaged, Manifest
from reprieve.checkpoint.retention import CheckpointInfo, retain
from reprieve.checkpoint.storage import Storage
from reprieve.errors import ReprieveError, describe
from reprieve.util.files import TEMPORARY
from reprieve.util.log import log
from reprieve.util.units import show_bytes

_NAME = re.compile(r"step-([0-9]{8,20})(?:-([0-9]{1,20}))?")


@attrs.frozen(eq=False)
class Checkpoint:
    storage: Storage
    name: str
    manifest: Manifest

    @property
    def folder(self) -> str:
        """The folder that holds the checkpoint's tensor files."""
        return f"{self.name}/{self.manifest.under}".rstrip("/")

    def __str__(self) -> str:
        return self.storage.show(self.name)


def newest_first(names: list[str]) -> list[tuple[int, int, str]]:
    """Return the step, the repeat and the name of each entry that is named like a checkpoint.

    The repeat numbers further checkpoints of the same step.
    """
    found = [(int(m[1]), int(m[2] or 0), name) for name in names if (m := _NAME.fullmatch(name))]
    return sorted(found, reverse=True)


class RunFolder(abc.ABC):
    """Only the process that holds the folder's lock calls the methods that change it."""

    storage: Storage

    @abc.abstractmethod
    def checkpoints(self) -> list[str]:
        """List every checkpoint that was committed, newest first, whether or not it is intact."""

    @abc.abstractmethod
    def damaged(self) -> list[str]:
        """List the checkpoints that have been set aside as damaged."""

    @abc.abstractmethod
    def begin(self, label: str, step: int) -> str:
        """Make a staging folder for a save's files, which no reader takes for a checkpoint."""

    @abc.abstractmethod
    def commit(self, staging: str, contents: Manifest) -> Checkpoint:
        """Turn a staging folder into a checkpoint, in one step."""

    @abc.abstractmethod
    def abandon(self, staging: str) -> None:
        """Remove the files of a save that failed."""

    @abc.abstractmethod
    def remove(self, name: str) -> None:
        """Remove a checkpoint, so that a kill leaves either all of it or no checkpoint."""

    @abc.abstractmethod
    def set_aside(self, name: str) -> str:
        """Keep a damaged checkpoint under another name, and return that name."""

    def sweep(self) -> None:
        """Remove what killed attempts left half done."""
        for name in self.storage.names():
            if name.startswith(TEMPORARY):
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
        """Return the checkpoint if its manifest is intact and each file has its full size.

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

    def prune(self, keep: int | None) -> None:
        """Remove the complete checkpoints that retention does not keep. Errors are only logged."""
        try:
            names = self.checkpoints()
        except OSError as error:
            log.warning("cannot look for old checkpoints: %s", describe(error))
            return
        if keep is not None and len(names) <= keep:
            return
        complete = [info for name in names if (info := self._info_if_complete(name))]
        kept = retain(complete, keep)
        for name in (info.name for info in complete if info.name not in kept):
            try:
                self.remove(name)
            except OSError as error:
                shown = self.storage.show(name)
                log.warning("cannot remove the old checkpoint %s: %s", shown, describe(error))

    def _info_if_complete(self, name: str) -> CheckpointInfo | None:
        try:
            found = self.complete(name)
        except ReprieveError:
            return None
        except OSError as error:
            shown = self.storage.show(name)
            log.warning("cannot read the old checkpoint %s: %s", shown, describe(error))
            return None
        return CheckpointInfo(name=name, from_snapshot=found.manifest.from_snapshot)
