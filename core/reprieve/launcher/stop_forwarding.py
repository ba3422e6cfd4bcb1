"""Passes stops on to this node's workers, and keeps the time by which they must be gone.

A stop may begin as a signal to any launcher, as the time limit, as a notice that a guard has had by
itself, or as a request to let more nodes join. Each of them is acted on once.
"""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Hashable, Sequence

from reprieve.cluster.worker_status import LauncherInfo
from reprieve.launcher.event_loop import EventLoop
from reprieve.launcher.messages import Stop
from reprieve.launcher.node_sync import STOP, NodeSync
from reprieve.launcher.worker import Worker
from reprieve.notice import TIME_LIMIT, Notice

# A guard keeps its own deadline. If it is still running this much later, it must be frozen.
_AFTER_GRACE_S = 5.0
_AFTER_SECOND_CTRL_C_S = 5.0
# A script with no guard exits with this status, EX_TEMPFAIL, to say that it was preempted.
_PREEMPTED_STATUS = 75


class StopForwarder:
    """`default_grace` is for workers that have no guard."""

    def __init__(
        self,
        workers: Sequence[Worker],
        *,
        loop: EventLoop,
        sync: NodeSync,
        launcher: LauncherInfo,
        default_grace: float,
    ) -> None:
        self.is_stopping = False
        self.kill_at = math.inf  # This is on the loop's clock.
        # Whether a guard is stopping for a notice that has a deadline. Its save may use all of that
        # time, so no limit for hangs applies.
        self.has_deadline = False
        self._workers, self._loop, self._sync = workers, loop, sync
        self._launcher, self._default_grace = launcher, default_grace
        self._handled: set[Hashable] = set()
        # For each worker that has been notified, this is how many guards it had started by then.
        self._notified_guards: dict[Worker, int] = {}

    def forward(self) -> None:
        """Act on whatever is new. This must be called on every tick."""
        self._forward_signals()
        self._check_time_limit()
        self._follow_workers()
        if stop := self._sync.heard(STOP):
            if not self._loop.signals and self._is_new("posted stop"):
                self._notify_all(stop.signal)
            self._notify_later_guards(stop.signal)

    def regroup(self) -> None:
        """Stop the workers so that more nodes can join."""
        if self._is_new("regroup"):
            for worker in self._running:
                worker.request_regroup()
            all_in_guards = all(worker.in_guard for worker in self._running)
            self._stop_within(math.inf if all_in_guards else self._default_grace)

    def grace(self, margin: float = 0.0) -> float:
        """Return the seconds that workers get to leave. `margin` is added to a guard's grace."""
        graces = [worker.guard.grace + margin for worker in self._workers if worker.guard]
        return self._launcher.kill_after or max(graces, default=self._default_grace)

    @property
    def grace_without_guard(self) -> float:
        return self._launcher.kill_after or self._default_grace

    @property
    def _running(self) -> list[Worker]:
        return [worker for worker in self._workers if worker.running]

    def _is_new(self, event: Hashable) -> bool:
        """Return True the first time that this is called with `event`."""
        is_new = event not in self._handled
        self._handled.add(event)
        return is_new

    def _stop_within(self, seconds: float) -> None:
        self.is_stopping = True
        self.kill_at = min(self.kill_at, self._loop.clock.now + seconds)

    def _forward_signals(self) -> None:
        for number in list(self._loop.signals):
            if self._is_new(("signal", number)):
                self._sync.post(STOP, Stop.of_signal(number))
                self._notify_all(number)
        if self._loop.second_ctrl_c and self._is_new("second Ctrl-C"):
            self._notify_all(signal.SIGINT)
            self._stop_within(_AFTER_SECOND_CTRL_C_S)

    def _check_time_limit(self) -> None:
        deadline = self._launcher.deadline
        if deadline is None:
            return
        # A guard stops in time by itself. Any other worker has to be warned ahead of the limit.
        if all(worker.in_guard for worker in self._running):
            warning_s = 0.0
        else:
            warning_s = min(self._default_grace, (deadline - self._launcher.began) / 4)
        seconds_left = deadline - time.monotonic()
        if seconds_left <= warning_s and self._is_new("time limit"):
            self._sync.post(STOP, Stop.of_notice(TIME_LIMIT))
            self._stop_within(max(0.0, seconds_left))

    def _follow_workers(self) -> None:
        """Take in the stops that began in a worker."""
        for worker in self._workers:
            guard = worker.guard
            if guard is None:
                if worker.returncode == _PREEMPTED_STATUS:
                    notice = Notice(f"exit status {_PREEMPTED_STATUS}")
                    self._sync.post(STOP, Stop.of_notice(notice))
            elif guard.stop is not None and guard.stop_grace is not None:
                if not self._is_new(("guard's stop", worker.rank, guard.stop_grace)):
                    continue
                self._stop_within(guard.stop_grace + _AFTER_GRACE_S)
                if guard.stop_grace < math.inf and guard.stop.requeue:
                    self.has_deadline = True

    def _notify_all(self, number: int) -> None:
        for worker in self._running:
            self._notified_guards[worker] = worker.guards_started
            # A guard that is already stopping has heard from the other ranks, or from the system.
            # Only Ctrl-C means more when it is repeated.
            guard = worker.guard
            is_stopping = guard is not None and not guard.closed and guard.stop is not None
            if number == signal.SIGINT or not is_stopping:
                worker.notify(number)
        self._stop_within(math.inf if number == signal.SIGINT else self.grace(_AFTER_GRACE_S))

    def _notify_later_guards(self, number: int) -> None:
        """Notify again where a script has finished the notified guard, and entered another."""
        for worker in self._running:
            notified = self._notified_guards.get(worker)
            if worker.in_guard and notified is not None and notified < worker.guards_started:
                self._notified_guards[worker] = worker.guards_started
                worker.notify(number)
