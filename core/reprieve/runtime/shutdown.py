"""The last things that an attempt does: the requeue, the journal's last line, and telling peers.

Anything may be broken by now, so every call that leaves the process has a time limit.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

import attrs

from reprieve.checkpoint import journal
from reprieve.cluster import requeue
from reprieve.machine import Outcome
from reprieve.notice import CTRL_C, Notice
from reprieve.runtime.attempt import Attempt
from reprieve.runtime.kvstore import StoreLost
from reprieve.util import threads
from reprieve.util.log import log
from reprieve.util.redact import masked

_LONGEST_S = 45.0


@attrs.frozen(kw_only=True)
class Ending:
    outcome: Outcome
    notice: Notice | None = None
    why: str | None = None  # what went wrong, if anything did
    exit_code: int
    traceback: Sequence[str] = ()

    @classmethod
    def of(
        cls, outcome: Outcome, notice: Notice | None, why: str | None, preempted: int, failed: int
    ) -> Ending:
        code = {Outcome.FINISHED: 0, Outcome.FAILED: failed}.get(outcome)
        if code is None:
            code = 130 if notice == CTRL_C else preempted
        return cls(outcome=outcome, notice=notice, why=why, exit_code=code)

    @property
    def stopped(self) -> bool:
        return self.outcome in (Outcome.PREEMPTED, Outcome.CUT_SHORT)

    def status(self, attempt: Attempt) -> int:
        """What this process exits with."""
        return 0 if self.stopped and attempt.stops_with_zero else self.exit_code


def conclude(attempt: Attempt, ending: Ending, deadline: float) -> tuple[bool, Ending]:
    """Run once on each rank. Returns whether a requeue may have been asked for, and the ending."""
    peers = attempt.peers
    deadline = min(deadline, time.monotonic() + _LONGEST_S)

    def left(share: float = 1.0) -> float:
        return max(0.2, (deadline - time.monotonic()) * share)

    if ending.why is None:
        # All ranks are here. None may exit before the requeue: a launcher would kill the rest.
        if peers.rank == 0:
            _speak_if_first(attempt, ending, left)
    else:
        news = {"kind": "left", "why": ending.why, "rank": peers.rank}
        notice = attrs.asdict(ending.notice) if ending.stopped and ending.notice else None
        first = threads.within(
            min(1, left(0.2)), lambda: peers.post(news | {"notice": notice}, once="left")
        )
        if first is False:
            time.sleep(min(0.3, left(0.2)))  # the rank that left first knows the cause best
        _speak_if_first(attempt, ending, left)
    if not ending.stopped or not attempt.journal.attempt:
        return False, ending
    wait = left() if ending.why is None else min(left(0.8), 15)
    wait = wait if peers.world_size > 1 else 0.2
    again = threads.within(wait, lambda: peers.await_verdict(wait)) is not False
    threads.within(min(1, left()), lambda: attempt.scheduler.leave(again=again))
    return again, attrs.evolve(ending, exit_code=_exit_code(attempt, ending, again=again))


def _exit_code(attempt: Attempt, ending: Ending, *, again: bool) -> int:
    """Some schedulers are asked for another attempt by the exit status."""
    if ending.notice == CTRL_C:
        return ending.exit_code
    return attempt.scheduler.exit_code(ending.exit_code, again=again)


def _speak_if_first(attempt: Attempt, ending: Ending, left: Callable[[float], float]) -> None:
    if not attempt.journal.attempt:
        return
    # The disk and the store each pick one rank. Either may be what has stopped answering.
    by_disk = threads.within(min(5, left(0.2)), attempt.take_last_word)
    if by_disk is False:
        return
    by_store = threads.within(min(1, left(0.1)), lambda: attempt.peers.is_first("last word"))
    if by_store or (by_store is None and (by_disk or attempt.job.rank == 0)):
        threads.within(left(0.9), lambda: _speak(attempt, ending, left))


def _speak(attempt: Attempt, ending: Ending, left: Callable[[float], float]) -> None:
    saved = attempt.saved_step
    lost = 0 if ending.outcome is Outcome.FINISHED else attempt.steps - (saved or 0)
    why = ending.why and masked(ending.why)
    if why is not None:
        kept = (
            f"the checkpoint of step {saved} is kept" if saved is not None else "nothing was saved"
        )
        kept = f"{kept}; finished steps lost: {lost}" if lost else "no finished step is lost"
        verb = "failed" if ending.outcome is Outcome.FAILED else "is leaving"
        log.warning(
            "the run %s at step %d: %s; %s",
            *(verb, attempt.steps, why, kept),
        )

    def record() -> list[journal.Event]:
        cause = ending.notice.reason if ending.stopped and ending.notice else None
        attempt.journal.record(
            "end",
            attempt.steps,
            outcome=ending.outcome.value,
            exit_code=ending.exit_code,
            reason=why or cause,
            steps_lost=lost,
            longest_step=attempt.pace.own_longest_step,
            rank=attempt.job.rank,
            traceback=list(ending.traceback),
        )
        return journal.read(attempt.folder.storage) if ending.stopped else []  # for the caps

    # Before the requeue, which can end this process at any moment, but not in its way.
    events = threads.within(left(0.4 if ending.stopped else 0.9), record) or []
    if ending.stopped and ending.notice is not None:
        cause, done, why = requeue.ask(attempt, ending.notice, events)
        code = _exit_code(attempt, ending, again=done)
        said = "requeued" if done else f"not requeued: {why}"
        log.info("stopped at step %d with exit status %d; %s", attempt.steps, code, said)
        attempt.journal.record(
            "requeue", attempt.steps, done=done, reason=why, cause=cause, exit_code=code
        )
        with contextlib.suppress(StoreLost):
            attempt.peers.give_verdict(done)


def exit_now(code: int) -> NoReturn:
    """End the process from any thread, whatever the main thread is doing."""

    def flush() -> None:
        for stream in (sys.stdout, sys.stderr, *logging.getLogger().handlers, *log.handlers):
            with contextlib.suppress(Exception):
                stream.flush()

    threads.within(0.3, flush)
    os._exit(code)
