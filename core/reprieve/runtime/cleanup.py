"""The stack of things to close at the end of an attempt."""

from __future__ import annotations

import contextlib
import os
from typing import Any


class Cleanup(contextlib.ExitStack):
    """An `ExitStack` that only its own process unwinds.

    A child that was forked meanwhile may leave through the same `with` block. It must not release
    its parent's lock, or wait for threads that it does not have.
    """

    def __init__(self) -> None:
        super().__init__()
        self._pid = os.getpid()
        self._skip_next_exit = False

    def keep_open(self) -> None:
        """Close nothing at the end of the present `with` block. `close` will be called later."""
        self._skip_next_exit = True

    def __exit__(self, *error: Any) -> None:
        skip, self._skip_next_exit = self._skip_next_exit, False
        if not skip and os.getpid() == self._pid:
            super().__exit__(*error)
