"""Asks the scheduler for another attempt of the whole job, where no guard has done so."""

from __future__ import annotations

import os
from collections.abc import Collection

import attrs

from reprieve.cluster import requeue
from reprieve.cluster.requeue import Decision
from reprieve.cluster.scheduler import BaseScheduler
from reprieve.hooks import Plugins
from reprieve.job import Job
from reprieve.launcher.journal_writer import JournalWriter
from reprieve.notice import Notice
from reprieve.settings import Settings
from reprieve.util.log import log


@attrs.frozen(kw_only=True)
class JobRequeue:
    """A launcher has only the installed plugins, and only the environment's `settings`."""

    job: Job
    scheduler: BaseScheduler
    plugins: Plugins
    journal: JournalWriter
    settings: Settings
    max_retries: int

    def decide(self, notice: Notice, signals_seen: Collection[str]) -> Decision:
        history = self.journal.history()
        return requeue.decide(
            notice,
            # The script's own settings are known once its guard has reported them.
            settings=attrs.evolve(self.settings, **self.journal.run.get("caps", {})),
            scheduler=self.scheduler,
            has_backend=self.plugins.implements("reprieve_requeue"),
            history=history,
            saved_step=history.last_saved_step if history else 0,
            signals_seen=signals_seen,
            reached_guard=bool(self.journal.run),
            max_retries=self.max_retries,
        )

    def after_failure(self, decision: Decision, notice: Notice, step: int) -> None:
        if decision.again:
            self.journal.report("retry", step, number=decision.retry, reason=notice.reason)
        self._request(decision, notice)

    def after_stop(self, decision: Decision, notice: Notice, step: int, code: int) -> None:
        """The notice came outside a guard, or the guard was frozen."""
        result = self._request(decision, notice)
        details = {"done": result.again, "reason": result.refusal, "cause": result.cause}
        self.journal.report("requeue", step, **details, exit_code=code)
        if result.again:
            log.info("requeued")

    def _request(self, decision: Decision, notice: Notice) -> Decision:
        result = requeue.request(
            decision, notice, plugins=self.plugins, job=self.job, environ=os.environ
        )
        if not result.again and self.plugins.implements("reprieve_requeue"):
            log.warning("not requeued: %s", result.refusal)
        return result
