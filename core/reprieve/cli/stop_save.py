"""`reprieve stop` and `reprieve save`: leave a file for a live run, and see what comes of it."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from reprieve.checkpoint import journal, lock
from reprieve.checkpoint.history import Entry, by_attempt, first, of_kind
from reprieve.checkpoint.storage import Storage
from reprieve.diagnostics.report.time_breakdown import is_snapshot
from reprieve.errors import ReprieveError
from reprieve.util.units import show_seconds


class Request:
    """`name` is STOP or SAVE. The file names its owner, so that a later attempt drops it."""

    def __init__(self, storage: Storage, name: str) -> None:
        self._storage, self._name = storage, name
        if not lock.is_alive(storage, for_certain=True):
            raise ReprieveError(
                f"no run is alive in {storage.location}, so nothing was asked; `reprieve status` "
                "says how it ended. If it is in a queue, ask its scheduler"
            )
        self._claim = lock.read_claim(storage)
        self._text = lock.address(self._claim.get("token"))
        last = (by_attempt(journal.read(storage)) or [[]])[-1]
        # An owner that has only just come is not in the journal yet.
        known = bool(last) and all(
            last[0].details.get(key) in (None, self._claim.get(key)) for key in ("host", "pid")
        )
        self._attempt = (last[0].attempt if last else 0) + (not known)
        self._old = len(last) * known
        # One that somebody has made by hand is for any attempt, and stays so.
        if not self._is_unread():
            storage.put(name, self._text)

    def _is_unread(self) -> bool:
        return self._name in self._storage.names()

    def _entries(self) -> list[Entry]:
        own = [event for event in journal.read(self._storage) if event.attempt == self._attempt]
        return by_attempt(own)[0] if own else []

    def _is_over(self) -> bool:
        replaced = lock.read_claim(self._storage).get("token") != self._claim.get("token")
        return replaced or not lock.is_alive(self._storage)

    def outcome(self, timeout: float) -> str:
        """Raises ReprieveError unless the run has done as it was asked."""
        storage, give_up = self._storage, time.monotonic() + timeout
        look: Callable[[], str | None] = self._saved() if self._name == "SAVE" else lambda: None
        while not storage.retry(self._is_over):
            if said := storage.retry(look):
                return said
            if time.monotonic() > give_up:
                seen = "has not yet seen" if self._is_unread() else "has seen"
                raise ReprieveError(
                    f"after {show_seconds(timeout)} the run {seen} the request, and is not done. "
                    "The request stands; see `reprieve status`, or give a longer --timeout"
                )
            time.sleep(storage.poll_interval_s)
        if self._is_unread() and storage.read(self._name, 200) == self._text:
            storage.remove(self._name)
        return self._ending(self._entries())

    def _saved(self) -> Callable[[], str | None]:
        read_at: int | None = None

        def look() -> str | None:
            nonlocal read_at
            if read_at is None and self._is_unread():
                return None
            entries = self._entries()
            read_at = len(entries) if read_at is None else read_at
            asked = [e for e in of_kind(entries[self._old :], "save") if _was_asked_for(e)]
            # A save for another reason may serve for both. Of two, the second began after ours.
            since = [e for e in of_kind(entries[read_at:], "save") if not is_snapshot(e)]
            for save in (asked or since[1:])[:1]:
                return f"saved {save.text('checkpoint')}"
            for failed in of_kind(entries[self._old :], "save_failed")[:1]:
                raise ReprieveError(f"a save failed, and training goes on: {failed.text('reason')}")
            return None

        return look

    def _ending(self, entries: Sequence[Entry]) -> str:
        end, requeue = first(entries, "end"), first(entries, "requeue")
        outcome = end.text("outcome") if end else None
        if end and outcome == "finished":
            return f"the run has finished, and is saved at step {end.step}"
        if end and outcome == "preempted":
            if self._name == "STOP" and requeue and requeue.details.get("done"):
                raise ReprieveError(
                    f"the run stopped at step {end.step} for {end.text('reason')}, and has been "
                    "requeued; cancel its job, or ask again once it is back"
                )
            return f"stopped, and saved at step {end.step}"
        saves = of_kind(entries, "save")
        if self._name == "SAVE" and any(map(_was_asked_for, of_kind(entries[self._old :], "save"))):
            return f"saved {saves[-1].text('checkpoint')}, and the attempt has since ended"
        told = first(entries, "crash", "hang") or end
        why = (told and told.text("reason")) or "it was killed"
        kept = f"its last save is of step {saves[-1].step}" if saves else "it saved nothing"
        raise ReprieveError(
            f"the attempt ended before it could {self._name.lower()} as asked ({why}); {kept}. "
            "If the run starts again, ask again"
        )


def _was_asked_for(save: Entry) -> bool:
    return (save.text("reason") or "").startswith("SAVE file")
