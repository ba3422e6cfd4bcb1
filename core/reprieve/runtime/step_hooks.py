"""Calls the plugins' hooks on the training thread: at the start, at chosen steps, and at the end.

A plugin names the next step that it wants, so all other steps stay on the driver's fast path.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from reprieve.errors import ReprieveError
from reprieve.plugins import registry
from reprieve.runtime.attempt import Attempt
from reprieve.runtime.heartbeat import Heartbeat
from reprieve.util import threads
from reprieve.util.log import log


class StepHooks:
    def __init__(
        self, attempt: Attempt, heartbeat: Heartbeat, *, any_rank_has_on_end: bool
    ) -> None:
        self._attempt, self._counter, self._heartbeat = attempt, attempt.counter, heartbeat
        self._any_rank_has_on_end = any_rank_has_on_end
        self._wanted: dict[Callable[..., Any], int] = {}  # Each `reprieve_on_step`, and its step.
        self._has_started = False
        self.due: int | None = None  # The next step that any plugin wants.

    def start(self) -> None:
        attempt, step, self._has_started = self._attempt, self._counter.steps, True
        if attempt.job.rank == 0:
            for finding in registry.check_start(attempt.settings, attempt.job.world_size, step):
                attempt.warn(finding)
        attempt.plugins.observe(
            "reprieve_on_start",
            settings=attempt.settings,
            job=attempt.job,
            attempt=attempt.journal.attempt,
            step=step,
        )
        self._wanted = dict.fromkeys(attempt.plugins.callers("reprieve_on_step"), step)
        self._call(save=None)

    def announce_if_due(self) -> bool:
        """Return whether a plugin wants this step, and if so tell the launcher at once.

        If the step then fails, the launcher gives the plugin time to write what it has recorded.
        """
        is_due = self._has_started and self.due is not None and self._counter.steps >= self.due
        if is_due:
            self._heartbeat.note_plugin_call()
        return is_due

    def call_due(self, save: Callable[[], None]) -> None:
        """`save` makes a checkpoint and waits for it."""
        self._attempt.timings.sample(self._counter.point)
        try:
            self._call(save)
        finally:
            # Otherwise every later deadline would allow for a step as slow as this one.
            self._attempt.timings.restart_step()

    def _call(self, save: Callable[[], None] | None) -> None:
        step = self._counter.steps
        raised: list[BaseException] = []

        def save_once() -> None:
            nonlocal save
            if save is not None:
                make, save = save, None
                try:
                    make()
                # An exception such as `Preempted` ends the run, and no plugin may swallow it.
                except BaseException as error:
                    raised.append(error)

        for call in [call for call, wanted in self._wanted.items() if wanted <= step]:
            answer = call(step=step, save=save_once)
            if type(answer) is int and answer > step:
                self._wanted[call] = answer
                continue
            del self._wanted[call]
            if answer is not None:
                log.warning(
                    "reprieve_on_step returned %r at step %d; give a later one", answer, step
                )
        save = None  # A plugin may have kept `save_once`, which must do nothing from now on.
        self.due = min(self._wanted.values(), default=None)
        if raised:
            raise raised[0]

    def end(self, error: BaseException | None) -> None:
        attempt, ending = self._attempt, self._attempt.machine.ending
        has_started, self._has_started = self._has_started, False
        if ending is None or not (has_started and self._any_rank_has_on_end):
            return
        self._heartbeat.note_plugin_call()
        attempt.plugins.observe(
            "reprieve_on_end", outcome=ending.outcome.value, error=error, step=self._counter.steps
        )
        if ending.error is None:
            # Once one rank has exited, srun or torchrun may kill the rest. So each waits for the
            # others' plugins, for as long as the grace period allows.
            left = attempt.machine.current.save_by - time.monotonic()
            barrier = attempt.ranks.channel("end").barrier
            threads.within(min(attempt.settings.grace, left), barrier, ignore=(ReprieveError,))
