"""Asks the scheduler for another attempt of the whole job, where no guard has."""

from __future__ import annotations

import attrs

from reprieve.cluster import caps, requeue
from reprieve.cluster.scheduler import CANCELLATION, TIMEOUT, BaseScheduler
from reprieve.hooks import Plugins
from reprieve.job import Job
from reprieve.launcher.journal_writer import Chronicle
from reprieve.notice import Notice
from reprieve.settings import Settings
from reprieve.util.log import log


class Sequel:
    """Of the plugins, a launcher has the installed ones. `settings` are the environment's."""

    def __init__(
        self,
        job: Job,
        scheduler: BaseScheduler,
        plugins: Plugins,
        chronicle: Chronicle,
        settings: Settings,
    ) -> None:
        self._job, self._scheduler, self._plugins = job, scheduler, plugins
        self._chronicle, self._own_settings = chronicle, settings
        if hasattr(scheduler, "reprieve_requeue"):
            plugins.add(scheduler)

    @property
    def _settings(self) -> Settings:
        return attrs.evolve(self._own_settings, **self._chronicle.run.get("caps", {}))

    @property
    def _possible(self) -> bool:
        return bool(self._settings.requeue and self._plugins.hook.reprieve_requeue.get_hookimpls())

    def next_retry(self, most: int) -> int | None:
        """Its number, if the job may have one after a failure."""
        # A Kubernetes workload counts failures by itself.
        if not self._possible or self._job.scheduler == "kubernetes":
            return None
        if (events := self._chronicle.events()) is not None:
            used = sum(event.kind == "retry" for event in events)
        else:  # there is no journal, and only Slurm's own count is sure to grow
            used = self._job.restart_count if self._job.scheduler == "slurm" else most
        return used + 1 if used < most else None

    def retry(self, why: str, number: int, step: int) -> None:
        self._chronicle.report("retry", step, number=number, reason=why)
        notice = Notice(why)
        cancelled = self._scheduler.verdict(notice) == CANCELLATION
        self._ask(notice, self._scheduler.how_cancelled if cancelled else None)

    def after_stop(self, reason: str, step: int, code: int) -> None:
        """The notice came outside a guard, or the guard was frozen."""
        if not self._possible:
            return
        notice, events = Notice(reason), self._chronicle.events() or []
        cause = self._scheduler.verdict(notice)
        saved = max((event.step for event in events if event.kind == "save"), default=0)
        refusal = caps.exceeded(events, cause, self._settings)
        refusal = refusal or caps.stalled(events, saved, self._settings)
        if cause == CANCELLATION:
            refusal = self._scheduler.how_cancelled
        elif cause == TIMEOUT and not self._chronicle.run:
            refusal = "the limit came before any guard had begun, as it would again"
        why = self._ask(notice, refusal)
        details = {"done": why is None, "reason": why, "cause": cause, "exit_code": code}
        self._chronicle.report("requeue", step, **details)
        if why is None:
            log.info("requeued")

    def _ask(self, notice: Notice, refusal: str | None) -> str | None:
        """Returns why there is no requeue, if there is none."""
        requeue.leave_word(again=refusal is None)
        why = refusal or requeue.call_backend(self._plugins, self._job, notice)
        if why:
            log.warning("not requeued: %s", why)
        return why
