"""The checkpoints of a run folder: which there are, and how one comes and goes.

A checkpoint appears by one rename of a folder that is already whole on disk, and disappears by one
rename before its files are removed. So a kill at any point leaves only hidden names half done.
"""

from __future__ import annotations

import errno
import os
import re
import shutil
import time
from pathlib import Path

from reprieve.checkpoints import manifest
from reprieve.checkpoints.manifest import Damaged, Manifest
from reprieve.console import log
from reprieve.errors import ReprieveError, describe

# NFS may go on denying that a name exists for a minute.
VISIBILITY_S = 90.0

_NAME = re.compile(r"step-(\d{8,})(?:-(\d+))?")
_WORK = ".work-"
_DAMAGED = "damaged-"


def complete(folder: Path) -> Manifest:
    """The manifest, if it is intact and every file that it lists is there at its full size.

    This is the one definition of a complete checkpoint, for resume, retention and status alike.
    """
    found = manifest.read(folder)
    for files in found.files:
        for name, entry in files.items():
            try:
                size = (folder / name).stat().st_size
            except FileNotFoundError:
                raise Damaged(f"{name} is missing") from None
            if size != entry["bytes"]:
                raise Damaged(f"{name} has {size} bytes instead of {entry['bytes']}")
    return found


def await_visible(path: Path, size: int | None = None) -> None:
    """Wait until this node sees what another has said it wrote."""
    began = time.monotonic()
    warned = False
    while not (path.exists() and size in (None, path.stat().st_size)):
        waited = time.monotonic() - began
        if waited > VISIBILITY_S:
            raise ReprieveError(
                f"{path} was written by another rank but is not visible here after "
                f"{VISIBILITY_S:g} s; put the run folder on a filesystem that all nodes share"
            )
        if waited > 5 and not warned:
            log.warning("waiting for %s, which another rank wrote, to become visible", path)
            warned = True
        time.sleep(0.05)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network filesystems cannot sync a folder, and have no need to.
        if not (error.errno in (errno.EINVAL, errno.ENOTSUP) and path.is_dir()):
            raise
    finally:
        os.close(descriptor)


class RunFolder:
    """Only rank 0 of the folder's owner calls the methods that change it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def checkpoints(self) -> list[Path]:
        """Everything that has a checkpoint's name, complete or not, newest first."""
        found = [
            ((int(match[1]), int(match[2] or 0)), self.path / name)
            for name in os.listdir(self.path)
            if (match := _NAME.fullmatch(name))
        ]
        return [path for _, path in sorted(found, reverse=True)]

    def damaged(self) -> list[Path]:
        return sorted(self.path.glob(f"{_DAMAGED}step-*"))

    def work(self, label: str) -> Path:
        """A hidden name for work in progress."""
        return self.path / f"{_WORK}{label}"

    def commit(self, staging: Path, contents: Manifest) -> Path:
        manifest.write(staging, contents)
        sync(staging)
        name = f"step-{contents.step:08d}"
        same_step = [
            int(match[2] or 0)
            for path in self.checkpoints()
            if (match := _NAME.fullmatch(path.name)) and int(match[1]) == contents.step
        ]
        destination = self.path / (f"{name}-{max(same_step) + 1}" if same_step else name)
        os.rename(staging, destination)
        sync(self.path)
        return destination

    def prune(self, keep: int) -> None:
        """Remove the complete checkpoints after the newest `keep`. Others take up no place."""
        paths = self.checkpoints()
        kept = 0
        for path in paths if len(paths) > keep else ():
            try:
                complete(path)
                kept += 1
                if kept > keep:
                    trash = self.work(f"old-{path.name}")
                    os.rename(path, trash)
                    self.discard(trash)
            except (Damaged, ReprieveError):
                continue
            except OSError as error:
                log.warning("cannot remove the old checkpoint %s: %s", path, describe(error))

    def set_aside(self, path: Path) -> Path:
        destination = self.path / f"{_DAMAGED}{path.name}"
        while destination.exists():
            destination = destination.with_name(destination.name + "+")
        os.rename(path, destination)
        return destination

    def sweep(self) -> None:
        """Remove what killed attempts left half done."""
        for path in self.path.glob(f"{_WORK}*"):
            self.discard(path)

    @staticmethod
    def discard(path: Path) -> None:
        if path.is_symlink() or path.is_file():
            path.unlink(missing_ok=True)
        shutil.rmtree(path, ignore_errors=True)
