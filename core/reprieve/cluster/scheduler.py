"""What the core asks of a scheduler: the public `Scheduler`, and a little more of the built-ins."""

from __future__ import annotations

import signal
from typing import Any

from reprieve import hooks
from reprieve.cluster.parent_launcher import KillTimer
from reprieve.errors import describe
from reprieve.event import Finding
from reprieve.job import Job
from reprieve.notice import Notice, Origin, origin_of
from reprieve.settings import Settings
from reprieve.util.log import log

TIMEOUT, PREEMPTION, CANCELLATION = "timeout", "preemption", "cancellation"


class BaseScheduler:
    """As it stands, no scheduler: no limit, nothing to warn of, and nobody who cancels."""

    how_cancelled = "the job was cancelled"
    signals: tuple[signal.Signals, ...] = ()  # notices here, whatever the setting says
    fatal: tuple[str, ...] = ()  # the signals with which it ends a job, by name
    handlers: tuple[Any, ...] = ()  # signal handlers whose work this object takes over
    retries_failures = False  # Whether it starts a failed job again by itself.
    counts_requeues = False  # Whether `job.restart_count` is sure to grow with each requeue.

    def __init__(self, job: Job) -> None:
        self.job = job

    def time_left(self) -> float | None:
        """Seconds to the job's limit, or None if it has none. Raises if there is no answer."""
        return None

    def cause(self, notice: Notice) -> str | None:
        """Why the job is being stopped, if the scheduler knows."""
        return None

    def classify(self, notice: Notice) -> str:
        """Return the cause of a stop. If the scheduler cannot say, the notice itself decides."""
        try:
            cause = self.cause(notice)
        except Exception as error:
            # An answer that cannot be read must not cost the requeue.
            log.warning("the scheduler cannot say why the job is stopping: %s", describe(error))
            cause = None
        return cause or (TIMEOUT if origin_of(notice) is Origin.TIME_LIMIT else PREEMPTION)

    def findings(self, settings: Settings) -> list[Finding]:
        return []

    def kill_timer(self) -> KillTimer | None:
        return None

    def overtime(self) -> float:
        """From the limit to the kill."""
        return 0.0

    def exit_code(self, usual: int, *, again: bool) -> int:
        """After a stop. `again`: another attempt is to come."""
        return usual

    def leave(self, *, again: bool) -> None:
        """After a stop, on every rank."""


class Plugged(BaseScheduler):
    """A plugin's scheduler. Its faults cost no checkpoint and no requeue."""

    def __init__(self, given: hooks.Scheduler) -> None:
        super().__init__(given.job)
        self._given = given

    def time_left(self) -> float | None:
        left = self._given.time_left()
        return None if left is None else float(left)

    def cause(self, notice: Notice) -> str | None:
        name = f"{type(self._given).__name__}.cause"
        try:
            cause = self._given.cause(notice)
        except Exception as error:
            log.warning("%s raised %s", name, describe(error))
            return None
        if cause in (None, TIMEOUT, PREEMPTION, CANCELLATION):
            return cause
        log.warning(
            "%s returned %r; return %r, %r, %r or None",
            *(name, cause, TIMEOUT, PREEMPTION, CANCELLATION),
        )
        return None
