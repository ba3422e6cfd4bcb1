"""Keeps a plugin's files from taking the space that the next checkpoint needs."""

from __future__ import annotations

import math

from reprieve.checkpoint import journal
from reprieve.checkpoint.storage import Storage
from reprieve.util.units import show_bytes


def require(storage: Storage, size: int = 0) -> None:
    """Raises OSError unless `size` more bytes leave room for a checkpoint like the last."""
    if (free := storage.free_bytes()) == math.inf:
        return
    saves = [event for event in journal.read(storage) if event.kind == "save"]
    needed = saves[-1].details.get("bytes", 0) if saves else 0
    if free - size <= needed:
        raise OSError(f"it would take the room for a checkpoint of {show_bytes(needed)}")
