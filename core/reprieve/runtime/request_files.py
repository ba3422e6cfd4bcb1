"""Turns a STOP or SAVE file in the run folder into a notice."""

from __future__ import annotations

import itertools
import time

from reprieve.checkpoint.storage import Storage
from reprieve.hooks import hookimpl
from reprieve.notice import Notice

# No kill follows a STOP file, so a long step or evaluation is waited for.
_STOP_GRACE_S = 3600
# This polling goes on for days, so it is rarer than the polling for a change that is expected.
_POLLS_BETWEEN_LOOKS = 5


class RequestFiles:
    """A source for rank 0. It removes a file when it sees it, so that the file counts once."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._next_look = 0.0
        self._saves = itertools.count(1)

    @hookimpl
    def reprieve_poll_notice(self) -> Notice | None:
        storage = self._storage
        if time.monotonic() < self._next_look:
            return None
        self._next_look = time.monotonic() + _POLLS_BETWEEN_LOOKS * storage.poll_interval_s
        try:
            # The folder is listed, since NFS remembers for up to a minute that a name does not
            # exist.
            names = [name for name in storage.names() if name.upper() in ("STOP", "SAVE")]
        except OSError:
            return None  # The next save will report what is wrong with the storage.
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
