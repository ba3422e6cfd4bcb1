"""The `simulate` setting, which raises real signals at chosen steps, each once in a run."""

from __future__ import annotations

import signal
from collections.abc import Collection

from reprieve.errors import SettingError
from reprieve.runtime.attempt import Attempt


class Simulator:
    """`already_raised` names the simulations of earlier attempts, as the journal has them."""

    def __init__(self, attempt: Attempt, already_raised: Collection[str]) -> None:
        job, wanted, self._journal = attempt.job, attempt.settings.simulate, attempt.journal
        for simulation in wanted:
            if (simulation.rank or 0) >= job.world_size:
                raise SettingError(
                    f"simulate='{simulation}' names rank {simulation.rank}, and this job's last "
                    f"rank is {job.world_size - 1}"
                )
        self._pending = [
            simulation
            for simulation in wanted
            if str(simulation) not in already_raised and simulation.rank in (None, job.rank)
        ]

    def next_step(self, after: int) -> int | None:
        return min((each.step for each in self._pending if each.step > after), default=None)

    def kills_at(self, step: int) -> bool:
        return any((each.step, each.signal.name) == (step, "SIGKILL") for each in self._pending)

    def raise_due(self, step: int) -> None:
        for simulation in self._pending:
            if simulation.step == step:
                # This rank records it beforehand, since nobody is left to do so after a SIGKILL.
                self._journal.record("simulate", step, what=str(simulation))
                signal.raise_signal(simulation.signal)
