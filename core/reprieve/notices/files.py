"""A STOP or SAVE file in the run folder, as a notice."""

from __future__ import annotations

import itertools
import os
from pathlib import Path

from reprieve.hooks import hookimpl
from reprieve.notices.notice import Notice

# No kill follows a STOP file, so a long step or evaluation is waited for.
_STOP_GRACE_S = 3600


class RequestFiles:
    """For rank 0. A file is removed when it is seen, so that it counts once."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._saves = itertools.count(1)

    @hookimpl
    def reprieve_poll_notice(self) -> Notice | None:
        # A listing, since NFS remembers for up to a minute that a name does not exist.
        with os.scandir(self._directory) as listing:
            entries = sorted(listing, key=lambda entry: entry.name.upper(), reverse=True)
        for entry in entries:
            word = entry.name.upper()
            # A file named `save` with something in it is the user's own.
            if word not in ("STOP", "SAVE") or not entry.is_file():
                continue
            if entry.name != word and entry.stat().st_size > 0:
                continue
            os.unlink(entry.path)
            if word == "STOP":
                return Notice("STOP file", grace=_STOP_GRACE_S, requeue=False)
            return Notice(f"SAVE file {next(self._saves)}", stop=False)
        return None
