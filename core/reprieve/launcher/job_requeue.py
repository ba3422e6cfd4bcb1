"""Asks the scheduler for another attempt of the whole job, where no guard has done so.

The rules are all in `cluster/requeue.py`. This module gives them what a launcher knows, and records
the result. Only one launcher of a job calls it.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Callable

import attrs

from reprieve.cluster import requeue
from reprieve.cluster.requeue import Decision
from reprieve.cluster.scheduler import BaseScheduler
from reprieve.hooks import Plugins
from reprieve.job import Job
from reprieve.launcher.journal_writer import JournalWriter
from reprieve.launcher.outcome import RoundOutcome
from reprieve.notice import Notice, Origin, with_origin
from reprieve.settings import Settings
from reprieve.util import threads
from reprieve.util.log import log

# The scheduler may not answer, and the launcher must still exit.
_TIMEOUT_S = 30.0


@attrs.frozen(kw_only=True)
class JobRequeue:
    """A launcher has only the installed plugins, and only the environment's `settings`."""

    job: Job
    scheduler: BaseScheduler
    plugins: Plugins
    settings: Settings
    journal: JournalWriter
    signals_seen: list[int]
    max_retries: int

    def after_stop(self, outcome: RoundOutcome) -> None:
        """Deal with a notice that came outside a guard, or that a frozen guard left unanswered."""
        notice = outcome.notice
        assert notice is not None

        def decide_and_request() -> None:
            result = self._request(self._decide(notice), notice)
            if result.again:
                log.info("requeued")
            elif self._has_backend:
                log.warning("not requeued: %s", result.refusal)
            self.journal.report(
                "requeue",
                outcome.step,
                done=result.again,
                reason=result.refusal,
                cause=result.cause,
                exit_code=outcome.exit_code,
            )

        threads.within(_TIMEOUT_S, decide_and_request)

    def after_failure(self, outcome: RoundOutcome, announce: Callable[[str], None]) -> None:
        """Ask for a retry of the job, if it may have one.

        `announce` is told what comes next. That is before the request, since a requeue may kill
        this process at once.
        """
        notice = with_origin(Notice(outcome.reason), Origin.FAILURE)
        decision = threads.within(_TIMEOUT_S, lambda: self._decide(notice))
        if decision is None:
            decision = Decision(refusal="the scheduler could not be asked about the job")
        if not decision.again:
            refusal = f"; not requeued: {decision.refusal}" if self._has_backend else ""
            announce(f"giving up{refusal}")
            self._request(decision, notice)
            return

        def record_and_request() -> None:
            self.journal.report("retry", outcome.step, number=decision.retry, reason=notice.reason)
            result = self._request(decision, notice)
            if not result.again:
                log.warning("not requeued: %s", result.refusal)

        announce(f"asking for retry {decision.retry} of {self.max_retries}")
        threads.within(_TIMEOUT_S, record_and_request)

    @property
    def _has_backend(self) -> bool:
        return self.plugins.implements("reprieve_requeue")

    def _decide(self, notice: Notice) -> Decision:
        run, history = self.journal.run, self.journal.history()
        return requeue.decide(
            notice,
            # The script's own settings are known once its guard has reported them.
            settings=attrs.evolve(self.settings, **run.requeue_settings) if run else self.settings,
            scheduler=self.scheduler,
            has_backend=self._has_backend,
            history=history,
            saved_step=history.last_saved_step if history else 0,
            signals_seen=[signal.Signals(number).name for number in self.signals_seen],
            reached_guard=run is not None,
            max_retries=self.max_retries,
        )

    def _request(self, decision: Decision, notice: Notice) -> Decision:
        return requeue.request(
            decision, notice, plugins=self.plugins, job=self.job, environ=os.environ
        )
