"""A STOP or SAVE file in the run folder, as a notice."""

from __future__ import annotations

import itertools
import time

from reprieve.checkpoint.disk import Disk
from reprieve.checkpoint.storage import Storage
from reprieve.hooks import hookimpl
from reprieve.notice import Notice

# No kill follows a STOP file, so a long step or evaluation is waited for.
_STOP_GRACE_S = 3600
# An object store bills each listing.
_BUCKET_INTERVAL_S = 5.0


class RequestFiles:
    """For rank 0. A file is removed when it is seen, so that it counts once."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._next_look = 0.0
        self._saves = itertools.count(1)

    @hookimpl
    def reprieve_poll_notice(self) -> Notice | None:
        storage = self._storage
        if time.monotonic() < self._next_look:
            return None
        self._next_look = 0 if isinstance(storage, Disk) else time.monotonic() + _BUCKET_INTERVAL_S
        try:
            # A listing, since NFS remembers for up to a minute that a name does not exist.
            names = [name for name in storage.names() if name.upper() in ("STOP", "SAVE")]
        except OSError:
            return None  # a save will say what is wrong with the storage
        sizes = storage.sizes("", names) if names else {}
        for name in sorted(sizes, key=str.upper, reverse=True):
            word = name.upper()
            # A file named `save` with something in it is the user's own.
            if name != word and sizes[name] > 0:
                continue
            storage.remove(name)
            if word == "STOP":
                return Notice("STOP file", grace=_STOP_GRACE_S, requeue=False)
            return Notice(f"SAVE file {next(self._saves)}", stop=False)
        return None
