"""An attempt's polled sources of notices, and what becomes of the long ones."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import time
from collections.abc import Callable
from datetime import timedelta

from reprieve.cluster import clouds, parent_launcher
from reprieve.cluster.preflight import time_budget
from reprieve.cluster.scheduler import BaseScheduler
from reprieve.hooks import hookimpl
from reprieve.notice import Notice
from reprieve.runtime.attempt import Attempt
from reprieve.runtime.kvstore import StoreLost
from reprieve.runtime.polling import Pollers
from reprieve.runtime.request_files import RequestFiles
from reprieve.runtime.save_schedule import SaveTimer
from reprieve.runtime.time_limit import Countdown
from reprieve.util.log import log
from reprieve.util.units import show_seconds

# Each question is a call to a controller that serves the whole cluster.
_RAREST_ASK_S, _MOST_FREQUENT_ASK_S = 60.0, 3.0


class _Limit:
    """For rank 0: keeps the countdown in step with a limit that may be changed."""

    def __init__(
        self, scheduler: BaseScheduler, countdown: Countdown, look: Callable[[], None]
    ) -> None:
        self._scheduler, self._countdown, self._look = scheduler, countdown, look
        self._asked = -math.inf
        self._pause = 0.0

    @hookimpl
    def reprieve_poll_notice(self) -> None:
        if time.monotonic() - self._asked < self._pause:
            return
        self._asked, self._pause = time.monotonic(), _RAREST_ASK_S
        self._look()  # a suspension that has just ended must not be added to the new answer
        left = self._scheduler.time_left()
        self._countdown.set_limit("scheduler", left, self._scheduler.overtime(), pauses=True)
        # More often towards the end, when an extension is most likely and matters most.
        half = self._countdown.time_to_train() / 2
        self._pause = min(_RAREST_ASK_S, max(_MOST_FREQUENT_ASK_S, half))


class Sources:
    """`point` gives the count of safe points, or 0 before the first step."""

    def __init__(
        self, attempt: Attempt, notify: Callable[[Notice], None], point: Callable[[], int]
    ) -> None:
        self._attempt, self._notify, self._point = attempt, notify, point
        self._pollers = Pollers(self._hear)
        self._heard: collections.Counter[str] = collections.Counter()
        self._stopped = self._asked_for_timing = self._warned = False

    def start(self) -> None:
        attempt, settings, plugins = self._attempt, self._attempt.settings, self._attempt.plugins
        self._countdown = Countdown(attempt.pace, settings.grace)
        launcher = attempt.beacon.launcher
        if settings.time_limit is not None:
            # A worker that is started again does not get the time again.
            age = time.monotonic() - launcher.began if launcher else parent_launcher.process_age()
            self._countdown.set_limit("setting", settings.time_limit - age)
        if launcher and launcher.deadline is not None:
            self._countdown.set_limit("launcher", launcher.deadline - time.monotonic())
        plugins.add(self)
        if attempt.first_on_node and (cloud := clouds.watch(settings, os.environ, self._withdraw)):
            plugins.add(cloud)
        if attempt.job.rank == 0:
            self._timers = [parent_launcher.kill_timer(), attempt.scheduler.kill_timer()]
            plugins.add(RequestFiles(attempt.folder.storage))
            if attempt.job.scheduler is not None:
                plugins.add(_Limit(attempt.scheduler, self._countdown, self._look))
            every = settings.save_every
            if isinstance(every, timedelta):
                plugins.add(SaveTimer(every.total_seconds))
            elif every == "auto":
                plugins.add(SaveTimer(lambda: attempt.pace.interval))
        self._pollers.start(plugins.callers("reprieve_poll_notice"))

    def _look(self) -> None:
        self._attempt.pace.look(self._point())

    @hookimpl
    def reprieve_poll_notice(self) -> None:
        self._look()
        if not self._stopped and (notice := self._countdown.due()):
            self._stopped = True
            self._notify(notice)
        elif self._attempt.job.rank == 0 and self._point():
            self._check_fit()

    def _check_fit(self) -> None:
        attempt, pace, settings = self._attempt, self._attempt.pace, self._attempt.settings
        # A save that may not fit is timed now, and not when a notice depends on it.
        in_doubt = not pace.has_timed_a_save and pace.save > settings.grace / 2
        if in_doubt and settings.save_every is not None and not self._asked_for_timing:
            self._asked_for_timing = True
            self._notify(Notice("to time a save", stop=False))
        if not self._warned and (finding := time_budget.check(pace, settings.grace, self._timers)):
            self._warned = True
            attempt.warn(finding)

    def _hear(self, notice: Notice) -> None:
        attempt, repeat = self._attempt, self._countdown.holds(notice)
        if not self._countdown.postpone(notice):
            self._notify(notice)
        elif not repeat:
            self._heard[notice.reason] += 1
            with contextlib.suppress(StoreLost):
                # Every node may have it, and one save serves them all.
                if attempt.peers.is_first(f"long/{self._heard[notice.reason]}/{notice.reason}"):
                    left = show_seconds(notice.grace or 0)
                    log.info("%s in %s: saving now, and again before then", notice.reason, left)
                    attempt.journal.record(
                        "deadline", attempt.steps, reason=notice.reason, grace=notice.grace
                    )
                    self._notify(Notice(notice.reason, stop=False))

    def _withdraw(self, reason: str) -> None:
        if self._countdown.withdraw(reason):
            log.info("%s has been called off", reason)

    def close(self) -> None:
        self._pollers.close()
