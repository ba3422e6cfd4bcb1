"""Carries each notice from where it turns up to the machine, the other ranks and the agreement."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable
from typing import Any

import attrs

from reprieve.errors import describe
from reprieve.hooks import Agreement
from reprieve.notice import Notice
from reprieve.runtime import uneven_steps
from reprieve.runtime.attempt import Attempt
from reprieve.runtime.kvstore import StoreLost
from reprieve.runtime.watchdog import Lifecycle
from reprieve.util.log import log
from reprieve.util.units import show_seconds


class Switchboard:
    def __init__(
        self, attempt: Attempt, life: Lifecycle, position: Callable[[], uneven_steps.Position]
    ) -> None:
        self._attempt, self._life, self._position = attempt, life, position
        self._agreement: Agreement | None = None
        self._lock = threading.RLock()
        self._unsent: list[Notice] = []
        self._reported = threading.Event()
        self.closing = threading.Event()

    def connect(self, agreement: Agreement) -> None:
        """The ranks have met and the journal is open. Pass on what came before."""
        self._agreement = agreement
        self._send()

    def notify(self, notice: Notice) -> None:
        """A notice has turned up on this rank. Safe on any thread, but not in a signal handler."""
        if self.closing.is_set():
            return
        # The clock starts first, since what follows can block on a frozen store.
        if notice.stop:
            self._life.hear_stop(notice, if_new=self._unsent.append)
        else:
            self._unsent.append(notice)
        # Also for a repeat: on return, whatever another thread heard has reached the agreement.
        self._send()

    def _send(self) -> None:
        peers = self._attempt.peers
        with self._lock:
            while self._agreement is not None and self._unsent:
                notice = self._unsent.pop(0)
                try:
                    if notice.stop:
                        # Every rank's clock starts now, even under an agreement that only speaks
                        # at safe points.
                        news = {"kind": "stop", "notice": attrs.asdict(notice), "rank": peers.rank}
                        peers.post(news, once=f"stop/{notice.grace}/{notice.requeue}")
                    self._agreement.request(notice)
                except StoreLost as error:
                    self._life.break_off(str(error))
                except Exception as error:
                    log.warning(
                        "the agreement refused a notice: %s", describe(error), exc_info=True
                    )

    def hear(self, news: dict[str, Any]) -> None:
        """On the lookout thread: what a rank, perhaps this one, has posted."""
        life = self._life
        notice = Notice(**news["notice"]) if news.get("notice") else None
        if news["kind"] == "stop" and notice:
            # Each rank asks in its own right, so none that has heard passes another safe point.
            self.notify(notice)
            self._report(notice, news["rank"])
        elif news["kind"] == "waiting":
            position = uneven_steps.Position(**news["position"])
            uneven_steps.watch(position, self._position, self._break_off_all, self.closing)
        elif news["kind"] == "left" and life.ending is None:
            who = f"rank {news['rank']} has left: " if "rank" in news else ""
            life.break_off(who + news["why"], notice)

    def _break_off_all(self, why: str) -> None:
        self._life.break_off(why)
        with contextlib.suppress(StoreLost):
            self._attempt.peers.post({"kind": "left", "why": why}, once="left")

    def _report(self, notice: Notice, rank: int) -> None:
        attempt = self._attempt
        grace = attempt.settings.grace if notice.grace is None else notice.grace
        where = f" on rank {rank}" if attempt.job.world_size > 1 else ""
        limit = f"within {show_seconds(grace)}" if grace < math.inf else "(again to abort)"
        attempt.report(
            "notice",
            f"{notice.reason}{where}: saving and stopping {limit}",
            reason=notice.reason,
            rank=rank,
            grace=grace if grace < math.inf else None,
        )
        self._reported.set()
        if attempt.owner and notice.requeue:
            attempt.owner.announce_leaving(grace)

    def await_report(self) -> None:
        """Keep the journal in order: the notice, then what was done about it."""
        self._reported.wait(0.2)
