"""What node 0's launcher adds to the run's journal, and what every launcher says of a failure."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Mapping
from typing import Any

from reprieve.checkpoint.history import History
from reprieve.checkpoint.journal import Journal
from reprieve.checkpoint.locate import storage_at
from reprieve.checkpoint.storage import Storage
from reprieve.hooks import Plugins
from reprieve.launcher.restart_policy import Verdict, show_ranks
from reprieve.util import threads, tracebacks
from reprieve.util.location import location
from reprieve.util.log import log, printable

_PATIENCE_S = 5.0


class JournalWriter:
    """It writes nothing until rank 0's guard has said where the run is."""

    def __init__(self, plugins: Plugins) -> None:
        self._plugins = plugins
        self.run: Mapping[str, Any] = {}
        self._longest: dict[str, float] = {}

    def _storage(self) -> Storage:
        return storage_at(location(self.run["directory"]))

    def open(self) -> Journal:
        return Journal(
            self._storage(),
            self.run["attempt"],
            lambda event: self._plugins.observe("reprieve_on_event", event=event),
        )

    def report(self, kind: str, step: int, **details: Any) -> None:
        if self.run:
            threads.within(_PATIENCE_S, lambda: self.open().record(kind, step, **details))

    def history(self) -> History | None:
        """Return None if there is no journal yet, or it cannot be read in time."""
        if not self.run:
            return None
        return threads.within(_PATIENCE_S, lambda: History.read(self._storage()), ignore=(OSError,))

    def note_limits(self, longest: Mapping[str, float], step: int) -> None:
        """Whenever one has grown by enough to matter, since a launcher may be killed too."""
        known = self._longest
        if self.run and any(
            n not in known or s > max(known[n] * 1.5, 10) for n, s in longest.items()
        ):
            self._longest = dict(longest)
            details = {f"{name}_s": seconds for name, seconds in longest.items()}
            threads.start("limits", lambda: self.report("limits", step, **details))

    def note_failure(self, verdict: Verdict) -> None:
        about = {"reason": verdict.why, "rank": verdict.rank}
        if verdict.hang:
            self.report("hang", verdict.step, **about, limit=verdict.hang, stacks=verdict.stacks)
        else:
            # SIGKILL leaves none, so one in the log would be of something else.
            tail = [] if verdict.code == 128 + signal.SIGKILL else verdict.tail
            about |= {"exit_code": verdict.code, "log": verdict.log}
            self.report("crash", verdict.step, **about, traceback=tracebacks.in_log(tail))


def show_failure(verdict: Verdict, outlook: str) -> None:
    log.warning("%s; %s", printable(verdict.why), outlook)
    lines = []
    for ranks, stack in reversed(verdict.stacks):  # the one to blame last
        lines += [f"--- {show_ranks(ranks)}, most recent call first", *(stack or ["no stack"])]
    if verdict.tail:
        lines += [f"--- the end of {verdict.log}", *verdict.tail]
    with contextlib.suppress(OSError):
        sys.stderr.write("".join(f"{printable(line)}\n" for line in lines))
        sys.stderr.flush()
