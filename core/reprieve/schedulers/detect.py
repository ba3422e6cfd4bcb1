"""Reads the job from the environment."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping

import attrs

from reprieve.job import Job
from reprieve.schedulers import slurm
from reprieve.schedulers.base import Scheduler

# torchrun's variables. They win: under `srun torchrun`, Slurm counts launchers and not ranks.
_LAUNCHER = {
    "rank": "RANK",
    "local_rank": "LOCAL_RANK",
    "world_size": "WORLD_SIZE",
    "node": "GROUP_RANK",
}


def detect(environ: Mapping[str, str] = os.environ) -> tuple[Job, Scheduler]:
    job = slurm.read_job(environ)
    scheduler = Scheduler() if job is None else slurm.Slurm(job)
    launched = {
        field: int(environ[variable])
        for field, variable in _LAUNCHER.items()
        if environ.get(variable, "").strip().isdecimal()
    }
    job = job or Job(hosts=(socket.gethostname(),))
    return attrs.evolve(job, **launched), scheduler  # type: ignore[arg-type]
