"""Calls plugins at the steps that they have asked for, and at no other."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from reprieve.plugins import registry
from reprieve.runtime.attempt import Attempt
from reprieve.runtime.shutdown import Ending
from reprieve.util import threads
from reprieve.util.log import log


class Appointments:
    """`save` makes a checkpoint and waits for it. `announce` tells the launcher of a call.

    `due` is the next step that a plugin wants.
    """

    def __init__(
        self, attempt: Attempt, save: Callable[[], None], announce: Callable[[], None]
    ) -> None:
        self._attempt, self._save, self._announce = attempt, save, announce
        self._wanted: dict[Callable[..., Any], int] = {}
        self._started = self._has_ends = False
        self.due: int | None = None

    def meet(self) -> None:
        """On all ranks together, whose plugins may differ."""
        own = bool(self._attempt.plugins.callers("reprieve_on_end"))
        self._has_ends = self._attempt.peers.together(lambda: own, any)

    def start(self) -> None:
        attempt, self._started = self._attempt, True
        if attempt.job.rank == 0:
            for finding in registry.check_start(
                attempt.settings, attempt.job.world_size, attempt.steps
            ):
                attempt.warn(finding)
        attempt.plugins.observe(
            "reprieve_on_start",
            settings=attempt.settings,
            job=attempt.job,
            attempt=attempt.journal.attempt,
            step=attempt.steps,
        )
        self._wanted = dict.fromkeys(attempt.plugins.callers("reprieve_on_step"), attempt.steps)
        self._call(can_save=False)

    def arrive(self) -> bool:
        """Whether a plugin wants this step. The launcher hears of it before anything can fail."""
        appointed = self._started and self.due is not None and self._attempt.steps >= self.due
        if appointed:
            self._announce()
        return appointed

    def keep(self) -> None:
        try:
            self._call(can_save=True)
        finally:
            self._attempt.pace.restart_step()  # or else deadlines would allow for it in every step

    def _call(self, *, can_save: bool) -> None:
        step, endings = self._attempt.steps, list[BaseException]()

        def save() -> None:
            nonlocal can_save
            if can_save:
                can_save = False
                try:
                    self._save()
                except BaseException as ending:  # it is the run's, and no plugin may swallow it
                    endings.append(ending)

        for call in [call for call, wanted in self._wanted.items() if wanted <= step]:
            answer = call(step=step, save=save)
            if type(answer) is int and answer > step:
                self._wanted[call] = answer
                continue
            del self._wanted[call]
            if answer is not None:
                log.warning(
                    "reprieve_on_step returned %r at step %d; give a later one", answer, step
                )
        can_save = False  # a plugin may have kept the function
        self.due = min(self._wanted.values(), default=None)
        if endings:
            raise endings[0]

    def end(self, ending: Ending, error: BaseException | None, deadline: float) -> None:
        """Other ranks' plugins are waited for until `deadline`, or for the grace."""
        attempt, started, self._started = self._attempt, self._started, False
        if not (started and self._has_ends):
            return
        self._announce()
        facts = {"outcome": ending.outcome.value, "error": error, "step": attempt.steps}
        attempt.plugins.observe("reprieve_on_end", **facts)
        if ending.why is None:
            # All ranks are here. Once one has exited, srun or torchrun may kill the rest.
            patience = min(attempt.settings.grace, deadline - time.monotonic())
            threads.within(patience, lambda: attempt.peers.lane("end").share(lambda: None))
