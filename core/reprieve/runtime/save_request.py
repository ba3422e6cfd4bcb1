"""A request for a save, and how several requests for the same safe point become one."""

from __future__ import annotations

import threading

import attrs


@attrs.frozen
class SaveRequest:
    reason: str  # It is shown in the log and the journal, and decides nothing.
    # A snapshot goes to shared memory, and anything else to the run folder.
    snapshot: bool = attrs.field(default=False, kw_only=True)
    # The next safe point may be far off, so a background save must not need to be taken again.
    for_certain: bool = attrs.field(default=False, kw_only=True)


def merge(*requests: SaveRequest | None) -> SaveRequest | None:
    """Return the one save that serves all `requests`. A checkpoint beats a snapshot."""
    given = [request for request in requests if request is not None]
    if not given:
        return None
    chosen = min(given, key=lambda request: request.snapshot)
    return attrs.evolve(chosen, for_certain=any(request.for_certain for request in given))


class PendingSaves:
    """The requests that this rank has made, until the ranks meet at an agreed safe point.

    An agreement carries only plain notices, and may merge them. So a request stays on its rank, and
    the ranks put theirs together when they confirm the safe point.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._checkpoint: SaveRequest | None = None
        self._snapshot: SaveRequest | None = None

    def add(self, request: SaveRequest) -> None:
        with self._lock:
            if request.snapshot:
                self._snapshot = request
            else:
                self._checkpoint = merge(self._checkpoint, request)

    def take(self) -> SaveRequest | None:
        """Return the strongest request.

        A request for a snapshot stays until `drop_snapshot`. If a checkpoint wins this safe point,
        the snapshot's own notice may still arrive, and must not be taken for a checkpoint's.
        """
        with self._lock:
            checkpoint, self._checkpoint = self._checkpoint, None
            return checkpoint or self._snapshot

    def drop_snapshot(self) -> None:
        self._snapshot = None
