"""The `simulate` setting: real signals, at chosen steps, once per run."""

from __future__ import annotations

import signal
from collections.abc import Collection, Iterable

from reprieve.checkpoint.journal import Journal
from reprieve.errors import SettingError
from reprieve.job import Job
from reprieve.settings import Simulation


class Simulator:
    def __init__(self, wanted: Iterable[Simulation], made: Collection[str], job: Job) -> None:
        for simulation in wanted:
            if (simulation.rank or 0) >= job.world_size:
                raise SettingError(
                    f"simulate='{simulation}' names rank {simulation.rank}, and this job's last "
                    f"rank is {job.world_size - 1}"
                )
        self._ahead = [
            simulation
            for simulation in wanted
            if str(simulation) not in made and simulation.rank in (None, job.rank)
        ]

    @property
    def steps(self) -> list[int]:
        return [simulation.step for simulation in self._ahead]

    def kills_at(self, step: int) -> bool:
        return any((each.step, each.signal.name) == (step, "SIGKILL") for each in self._ahead)

    def raise_due(self, step: int, journal: Journal) -> None:
        for simulation in self._ahead:
            if simulation.step == step:
                # By this rank and beforehand: after a SIGKILL, nobody is left to write it down.
                journal.record("simulate", step, what=str(simulation))
                signal.raise_signal(simulation.signal)
