"""Durable and atomic writes to a filesystem."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

# Unfinished files and folders have this prefix. An attempt removes any that it finds in its run
# folder when it starts.
TEMPORARY = ".work-"


def sync(path: Path) -> None:
    """Flush a file or a folder to the disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network filesystems cannot sync a folder, and have no need to.
        if not (error.errno in (errno.EINVAL, errno.ENOTSUP) and path.is_dir()):
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def atomic_path(target: Path, *, draft_in: Path | None = None) -> Iterator[Path]:
    """Yield a path to write to, which replaces `target` in one step if the block succeeds.

    The draft lies beside `target`, or in the folder `draft_in` of the same filesystem.
    """
    # torch.save refuses a name that starts with a dot and has no suffix.
    draft = (draft_in or target.parent) / f"{TEMPORARY}{secrets.token_hex(6)}.draft"
    try:
        yield draft
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
