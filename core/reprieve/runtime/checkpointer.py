"""An attempt's saves, one at a time: in the background where they can be, and written down."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable

from reprieve.checkpoint.interfaces import Engine, Snapshot, Spoiled, Subject
from reprieve.errors import ReprieveError, describe
from reprieve.hooks import hookimpl
from reprieve.notice import Notice, is_snapshot
from reprieve.runtime.attempt import Attempt
from reprieve.runtime.kvstore import StoreLost
from reprieve.runtime.load import Loaded
from reprieve.runtime.rank_sync import PeerLost, Stalled
from reprieve.runtime.save import Saver, no_room
from reprieve.runtime.snapshots import Shelving
from reprieve.util import threads
from reprieve.util.log import log
from reprieve.util.units import show_bytes, show_seconds

# How much longer than the last a save is expected to take, at most.
_SAFETY = 1.25
_LAST = Notice("finished", stop=False)


class Saves:
    def __init__(
        self, attempt: Attempt, engine: Engine, subject: Subject, ask: Callable[[Notice], None]
    ) -> None:
        self._attempt, self._subject, self._ask = attempt, subject, ask
        self.engine = engine
        self._saver = Saver(
            folder=attempt.folder,
            peers=attempt.peers.lane("save"),
            engine=engine,
            confirm_owner=lambda: attempt.owner.confirm() if attempt.owner else None,
        )
        self._thread: threading.Thread | None = None
        self._shelving: Shelving | None = None
        self._shelved = 0  # the step of the last snapshot
        self._waited = 0.0
        self._began = self._usual_s = 0.0  # of the save in flight; what the last one took
        self._let_go = math.inf  # when the training thread went on from the save in flight

    def prepare(self, loaded: Loaded | None) -> None:
        """What cannot be saved must fail now, and not in the emergency."""
        attempt, saver = self._attempt, self._saver
        saver.previous = loaded.listing if loaded else None
        needed = attempt.pace.bytes = saver.survey(self._subject.capture)

        def check_room() -> None:
            folder, keep = attempt.folder, attempt.settings.keep
            free = folder.storage.free_bytes()
            # A run that has a checkpoint may be finished, or in the queue while room is made.
            if needed > free and loaded is None:
                raise ReprieveError(no_room(folder, needed, free))
            if needed > free:
                log.warning("%s", no_room(folder, needed, free))
            elif needed * (keep + 1) > free:
                more = max(1, keep + 1 - len(folder.checkpoints()))
                if needed * more > free:
                    log.warning(
                        "%s has %s free, and keep=%d needs at least %s; free some, or keep fewer",
                        *(folder.storage.location, show_bytes(int(free))),
                        *(keep, show_bytes(needed * more)),
                    )

        attempt.peers.share(check_room)

    def offer_snapshots(self, *, on_gpu: bool) -> None:
        """Under `reprieve run`, if every rank's launcher has a place for them."""
        attempt, launcher = self._attempt, self._attempt.beacon.launcher
        # With save_every=None, the script alone says which state is fit to be kept.
        wanted = bool(launcher and launcher.slots) and attempt.settings.save_every is not None
        if not attempt.peers.together(lambda: wanted, all):
            return
        if not self.engine.streams:
            if attempt.job.rank == 0:
                log.info("snapshots are off, as they need the default writer")
            return
        self._shelving = Shelving(attempt, self._saver, on_gpu=on_gpu)
        if attempt.job.rank == 0:
            attempt.plugins.add(self)

    @hookimpl
    def reprieve_poll_notice(self) -> Notice | None:
        # During another save, asking for a snapshot would hold training until that one is done.
        busy = self._thread is not None and self._thread.is_alive()
        trained = self._attempt.steps > max(self._attempt.saved_step or 0, self._shelved)
        return self._shelving.due() if self._shelving and trained and not busy else None

    def _capture(self, *, background: bool) -> Snapshot | Exception:
        try:
            return self._subject.capture(background=background)
        except Exception as error:
            return error  # the other ranks have to hear of it

    def make(self, notice: Notice, on_commit: Callable[[], None], *, last: bool = False) -> None:
        """Save on this thread."""
        began, step = time.monotonic(), self._attempt.steps
        self._let_go = math.inf
        try:
            self._save(self._capture(background=False), notice, step, began, on_commit, last=last)
        finally:
            self._attempt.pace.restart_step()

    def make_last(self, on_commit: Callable[[], None]) -> None:
        try:
            self.make(_LAST, on_commit, last=True)
        except (PeerLost, Stalled, StoreLost):
            raise
        except ReprieveError as error:
            remedy = "mend that, and run the same command to resume from the checkpoint before"
            raise ReprieveError(f"the last save failed: {describe(error)}; {remedy}") from error

    def start(self, notice: Notice, *, for_certain: bool) -> None:
        """Take a snapshot, and leave the rest to another thread.

        `for_certain`: the next safe point may be far off, so this one must not need repeating.
        """
        began, step = time.monotonic(), self._attempt.steps
        self._began, self._let_go = began, math.inf
        snapshot = self._capture(background=True)

        def save() -> None:
            try:
                self._save(snapshot, notice, step, began, lambda: None)
            except Spoiled as error:
                if self._attempt.job.rank == 0:
                    log.info("the save at step %d is taken again: %s", step, error)
                    self._ask(Notice(f"{notice.reason}, again", stop=False))
            except Exception as error:
                self.report_failure(step, error)

        def shelve() -> None:
            assert self._shelving is not None
            self._shelving.take(snapshot, step)
            whole, self._shelved = time.monotonic() - began, step
            self._shelving.charge(self._held(whole), whole)

        self._thread = threads.start(
            "save", shelve if self._shelving and is_snapshot(notice) else save
        )
        if not isinstance(snapshot, Exception):
            snapshot.settle(for_certain=for_certain)
        self._let_go, self._waited = time.monotonic(), self._subject.waited()
        self._attempt.pace.restart_step()

    def _save(
        self,
        snapshot: Snapshot | Exception,
        notice: Notice,
        step: int,
        began: float,
        on_commit: Callable[[], None],
        *,
        last: bool = False,
    ) -> None:
        attempt = self._attempt
        saved = self._saver.save(snapshot, step=step, finished=last, vital=last or notice.stop)
        attempt.saved_step, seconds = step, round(time.monotonic() - began, 3)
        self._usual_s = seconds
        held = None if last or notice.stop else round(self._held(seconds), 3)
        attempt.pace.saved(seconds, held)
        attempt.beacon.tell(saved_in=seconds)
        on_commit()
        size = show_bytes(saved.bytes)
        if saved.written < saved.bytes:
            size += f", {show_bytes(saved.written)} of it new,"
        attempt.report(
            "save",
            f"saved {saved.name}: {size} in {show_seconds(seconds)} ({notice.reason})",
            step=step,
            checkpoint=saved.name,
            reason=notice.reason,
            bytes=saved.bytes,
            written=saved.written,
            seconds=seconds,
            held=held,
            longest_step=attempt.pace.own_longest_step,
        )
        if attempt.job.rank == 0:
            attempt.folder.prune(attempt.settings.keep)

    def _held(self, whole: float) -> float:
        """How much of the save in flight the training thread has waited for."""
        return min(whole, self._let_go - self._began + self._subject.waited() - self._waited)

    def report_failure(self, step: int, error: Exception) -> None:
        # If the run itself is over, its ending says so.
        if not (self._saver.given_up or self._attempt.peers.lost):
            line = f"the save at step {step} failed, and training goes on: {describe(error)}"
            self._attempt.report("save_failed", line, warn=True, step=step, reason=describe(error))

    def join(self, deadline: float = math.inf) -> None:
        """Wait for the save in flight. It gives way if only without it is there time for the next.

        In doubt it is finished: it holds all but the last moments, and the next may not make it.
        """
        if self._thread is None:
            return
        now, needed = time.monotonic(), self._usual_s * _SAFETY
        remaining = self._began + self._usual_s - now
        self._saver.giving_way = needed < deadline - now < needed + remaining
        if self._shelving is not None and deadline < math.inf:
            self._shelving.give_way()
        self._thread.join()
        self._saver.giving_way = False

    def wind_up(self, seconds: float) -> None:
        """The attempt is ending. A save in flight gets this long, unless a rank is dead."""
        if self._thread is not None:
            self._saver.peers.hurry()
            self._thread.join(seconds)
        if self._thread is not None and self._thread.is_alive():
            self._saver.given_up = True

    def close(self, *, all_saved: bool) -> None:
        """A thread that is inside torch while Python shuts down aborts the process."""
        self._saver.given_up = True
        self._saver.peers.give_up("the run has ended")
        if self._thread is not None:
            self._thread.join(2)
        if self._shelving is not None and not (self._thread and self._thread.is_alive()):
            self._shelving.close(needed=not all_saved)
