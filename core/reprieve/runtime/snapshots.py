"""A guard's snapshots under `reprieve run`: when one is due, and whether there is room for it."""

from __future__ import annotations

import itertools
import math
import time

import attrs

from reprieve.checkpoint import shared_memory
from reprieve.checkpoint.interfaces import Snapshot, Spoiled
from reprieve.errors import ReprieveError, describe
from reprieve.notice import SNAPSHOT, Notice
from reprieve.runtime import polling
from reprieve.runtime.attempt import Attempt
from reprieve.runtime.kvstore import StoreLost
from reprieve.runtime.rank_sync import PeerLost, Stalled
from reprieve.runtime.save import Saver
from reprieve.util.log import log
from reprieve.util.units import show_bytes

_LEAST_INTERVAL_S = 1.0
# The first snapshot into each slot also pays for its memory, so it says little of later ones.
_SHARE_AT_FIRST = 0.05


class Shelving:
    """`saver` is the one for the run's folder. The two take turns on its sequence of exchanges."""

    def __init__(self, attempt: Attempt, saver: Saver, *, on_gpu: bool) -> None:
        launcher = attempt.beacon.launcher
        assert launcher is not None
        self._attempt, self._share, self._on_gpu = attempt, launcher.share, on_gpu
        self._shelf = shared_memory.Shelf(launcher.slots)
        self._shelf.empty()  # of an earlier guard in this process
        if not on_gpu:
            self._shelf.streams = 1  # the cores are the training's, and one thread can be timed
        self._saver = attrs.evolve(
            saver, folder=shared_memory.OnShelf(self._shelf), confirm_owner=lambda: None
        )
        self._due = time.monotonic() + _LEAST_INTERVAL_S
        self._count = itertools.count(1)
        self._untouched = len(launcher.slots)
        self._checked = 0  # the size for which there is known to be room

    def due(self) -> Notice | None:
        # At the nearest poll. The first one after would add half a poll to every wait.
        if time.monotonic() + polling.INTERVAL_S / 2 < self._due:
            return None
        self._due = time.monotonic() + 60  # in case the request is dropped
        return Notice(f"{SNAPSHOT} {next(self._count)}", stop=False)

    def take(self, snapshot: Snapshot | Exception, step: int) -> None:
        """On every rank, off the training thread."""
        self._saver.previous = None  # a slot holds all that its snapshot needs
        self._shelf.rewind()
        try:
            self._check_room(snapshot)
            self._saver.save(snapshot, step=step, finished=False, vital=True)
            self._shelf.keep()
        except (Spoiled, PeerLost, Stalled, StoreLost):
            pass
        except ReprieveError as error:
            self._turn_off(describe(error))
        finally:
            if not isinstance(snapshot, Exception):
                snapshot.release()

    def give_way(self) -> None:
        """To the save after a notice."""
        self._saver.giving_way = True

    def charge(self, held: float, whole: float) -> None:
        """On the thread that was started for the snapshot."""
        # Without a GPU, its work takes a core from the training too. Its waits take nothing.
        cost = held if self._on_gpu else min(whole, held + time.thread_time())
        share = max(self._share, _SHARE_AT_FIRST) if self._untouched > 0 else self._share
        self._untouched -= 1
        if self._due < math.inf:
            wait = self._attempt.pace.between_snapshots(cost, share)
            self._due = time.monotonic() + max(_LEAST_INTERVAL_S, whole, wait)

    def _check_room(self, snapshot: Snapshot | Exception) -> None:
        def capture() -> Snapshot:
            if isinstance(snapshot, Exception):
                raise snapshot
            return snapshot

        size = self._saver.survey(capture) // self._attempt.nodes
        if size > self._checked * 1.1:
            self._saver.peers.together(lambda: self._refuse_if_full(size), lambda _: None)
            self._checked = size

    def _refuse_if_full(self, size: int) -> None:
        more = size - self._checked
        shared, memory = shared_memory.room()
        # Two slots and the buffers of a background save. Half is left to loaders and the rest.
        for name, needed, free in (
            (shared_memory.HOME, 2 * more, shared),
            ("memory", 3 * more, memory),
        ):
            if needed > free / 2:
                raise ReprieveError(
                    f"they need {show_bytes(2 * needed)} of {name} to be free on each node, and "
                    f"{show_bytes(max(0, free))} is; give the job more"
                )

    def _turn_off(self, why: str) -> None:
        if self._attempt.peers.lost or self._saver.peers.lost:
            return  # the run is over, and the last snapshot is about to be needed
        self._due = math.inf
        self._shelf.empty()
        if self._attempt.job.rank == 0:
            log.warning("snapshots are off, so a crash goes back to the last checkpoint: %s", why)

    def close(self, *, needed: bool) -> None:
        if not needed:
            self._shelf.empty()
        self._shelf.close()
