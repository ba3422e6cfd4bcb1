"""Keeps `reprieve run` told of what the training thread is doing, at no cost to a step."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

from reprieve.cluster import worker_status
from reprieve.cluster.worker_status import Phase
from reprieve.notice import REGROUP, Notice
from reprieve.runtime.attempt import Attempt
from reprieve.runtime.startup import Backend
from reprieve.util import threads

INTERVAL_S = 0.1


class Pulse:
    """`point` gives the count of safe points, or 0 until the first step is over."""

    def __init__(
        self,
        attempt: Attempt,
        backend: Backend,
        point: Callable[[], int],
        notify: Callable[[Notice], None],
    ) -> None:
        self._attempt, self._backend, self._cells = attempt, backend, attempt.beacon.cells
        self._point, self._notify = point, notify
        self.is_evaluating: Callable[[], bool] = lambda: False
        self.saved_at = -1  # the step that asked for a save, as one does before an evaluation
        self._saving = False
        self._plugin_at = -1
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        attempt = self._attempt
        if attempt.beacon.launcher is not None:
            attempt.beacon.arm(signals=list(attempt.settings.signals), grace=attempt.settings.grace)
            self._cells[worker_status.STEPS] = 0
            self.update()
            self._thread = threads.start("pulse", self._beat)

    def saves(self, saving: bool) -> None:
        self._saving = saving
        self.update()

    def serves_plugin(self) -> None:
        self._plugin_at, self._saving = self._attempt.steps, False
        self.update()

    def update(self) -> None:
        """Also for the training thread, where the phase changes: it may then hold the GIL."""
        if self._attempt.beacon.launcher is None:
            return
        steps, point, cells = self._attempt.steps, self._point(), self._cells
        if self._saving:
            phase = Phase.SAVE
        elif self._plugin_at == steps:
            phase = Phase.PLUGIN
        elif not point:
            phase = Phase.STARTUP
        else:
            evaluating = self.saved_at == steps or self.is_evaluating()
            phase = Phase.EVALUATION if evaluating else Phase.STEP
        cells[worker_status.PHASE], cells[worker_status.POINT], cells[worker_status.PHASE_AT] = (
            phase,
            point,
            steps,
        )

    def _beat(self) -> None:
        cells = self._cells
        while not self._closing.wait(INTERVAL_S):
            with contextlib.suppress(Exception):
                self.update()
                cells[worker_status.COLLECTIVES] = self._backend.count_collectives()
                stepping = cells[worker_status.PHASE] == Phase.STEP
                cells[worker_status.BUSY] += stepping and not self._backend.waits_for_peers()
            cells[worker_status.PULSE] += 1
            if cells[worker_status.REGROUP]:
                cells[worker_status.REGROUP] = 0
                threads.start("regroup", lambda: self._notify(REGROUP))

    def close(self, *, finished: bool) -> None:
        self._closing.set()
        if self._thread is not None:
            self._thread.join()
        # A script may catch a failure and go on to other work. It may also hang as it cleans up.
        self._cells[worker_status.PHASE] = Phase.OUTSIDE if finished else Phase.EVALUATION
        self._cells[worker_status.PHASE_AT] = self._cells[worker_status.STEPS]
        self._attempt.beacon.tell(closed=True)
