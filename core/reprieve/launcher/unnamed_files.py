"""Files with no name, which the system frees when the launcher ends, however it ends."""

from __future__ import annotations

import os
import tempfile
from typing import IO

from reprieve.checkpoint import shared_memory


def in_memory() -> IO[bytes]:
    if not hasattr(os, "memfd_create"):
        return tempfile.TemporaryFile(buffering=0)
    return open(os.memfd_create("reprieve"), "r+b", buffering=0)


def in_shared_memory() -> IO[bytes]:
    return tempfile.TemporaryFile(buffering=0, dir=shared_memory.MOUNT)


def path_of(file: IO[bytes]) -> str:
    """Return a path through which another process can open the file."""
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"
