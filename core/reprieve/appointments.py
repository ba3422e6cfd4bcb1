"""Calls plugins at the steps that they have asked for, and at no other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from reprieve.attempt import Attempt
from reprieve.console import log
from reprieve.errors import Preempted, ReprieveError


class Appointments:
    """`save` makes a checkpoint and waits for it. `due` is the next step that a plugin wants."""

    def __init__(self, attempt: Attempt, save: Callable[[], None]) -> None:
        self._attempt, self._save = attempt, save
        self._wanted: dict[Callable[..., Any], int] = {}
        self._started = False
        self.due: int | None = None

    def start(self) -> None:
        attempt, self._started = self._attempt, True
        attempt.plugins.observe(
            "reprieve_on_start",
            settings=attempt.settings,
            job=attempt.job,
            attempt=attempt.journal.attempt,
            step=attempt.steps,
        )
        self._wanted = dict.fromkeys(attempt.plugins.callers("reprieve_on_step"), attempt.steps)
        self.keep(can_save=False)

    def keep(self, *, can_save: bool = True) -> None:
        step, endings = self._attempt.steps, list[BaseException]()

        def save() -> None:
            nonlocal can_save
            if can_save:
                can_save = False
                try:
                    self._save()
                except (Preempted, ReprieveError) as ending:  # it must not pass through a plugin
                    endings.append(ending)

        for call in [call for call, wanted in self._wanted.items() if wanted <= step]:
            del self._wanted[call]
            answer = call(step=step, save=save)
            if type(answer) is int and answer > step:
                self._wanted[call] = answer
            elif answer is not None:
                log.warning(
                    "reprieve_on_step returned %r at step %d; give a later one", answer, step
                )
        self.due = min(self._wanted.values(), default=None)
        if endings:
            raise endings[0]

    def end(self, outcome: str, error: BaseException | None) -> None:
        if self._started:
            self._started = False
            self._attempt.plugins.observe("reprieve_on_end", outcome=outcome, error=error)
