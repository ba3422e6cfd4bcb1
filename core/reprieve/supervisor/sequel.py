"""Asks the scheduler for another attempt of the whole job, where no guard has."""

from __future__ import annotations

from collections.abc import Callable

from reprieve import requeue
from reprieve.console import log
from reprieve.errors import describe
from reprieve.hooks import Plugins
from reprieve.job import Job
from reprieve.notices.notice import Notice
from reprieve.schedulers.base import CANCELLATION, TIMEOUT, Scheduler
from reprieve.supervisor.chronicle import Chronicle


class Sequel:
    """Of the plugins, a launcher has the installed ones. `allowed` gives the `requeue` setting."""

    def __init__(
        self,
        job: Job,
        scheduler: Scheduler,
        plugins: Plugins,
        chronicle: Chronicle,
        *,
        allowed: bool,
    ) -> None:
        self._job, self._scheduler, self._plugins = job, scheduler, plugins
        self._chronicle, self._allowed = chronicle, allowed
        if hasattr(scheduler, "reprieve_requeue"):
            plugins.add(scheduler)

    @property
    def _possible(self) -> bool:
        allowed = self._chronicle.run.get("requeue", self._allowed)
        return bool(allowed and self._plugins.hook.reprieve_requeue.get_hookimpls())

    def next_retry(self, most: int) -> int | None:
        """Its number, if the job may have one after a failure."""
        # A Kubernetes workload counts failures by itself.
        if not self._possible or self._job.scheduler == "kubernetes":
            return None
        used = self._chronicle.count("retry")
        if used is None:  # there is no journal, and only Slurm's own count is sure to grow
            used = self._job.restart_count if self._job.scheduler == "slurm" else most
        return used + 1 if used < most else None

    def retry(self, why: str, number: int, step: int) -> None:
        self._chronicle.report("retry", step, number=number, reason=why)
        self._ask(Notice(why), lambda cause: True)

    def after_stop(self, why: str) -> None:
        """The notice came before a guard had begun, or the guard was frozen."""
        # A job whose limit ends before its guard begins would do that for ever.
        if self._possible and self._ask(
            Notice(why), lambda c: c != TIMEOUT or bool(self._chronicle.run)
        ):
            log.info("requeued")

    def _ask(self, notice: Notice, worthwhile: Callable[[str], bool]) -> bool:
        cause = self._scheduler.verdict(notice)
        wanted = cause != CANCELLATION and worthwhile(cause)
        requeue.leave_word(again=wanted)
        try:
            return wanted and bool(
                self._plugins.hook.reprieve_requeue(job=self._job, notice=notice)
            )
        except Exception as error:
            log.warning("not requeued: %s", describe(error))
            return False
