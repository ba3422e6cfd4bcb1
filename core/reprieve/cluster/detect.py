"""Reads the job from the environment."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping
from typing import Any

import attrs

from reprieve.cluster import kubernetes, lsf, pbs, slurm, submitit
from reprieve.cluster.commands import number, text
from reprieve.cluster.scheduler import BaseScheduler, Plugged
from reprieve.errors import SettingError
from reprieve.hooks import Plugins, require
from reprieve.job import Job

# The launcher nearest to the process wins: under `srun torchrun`, Slurm counts launchers and not
# ranks. These are torchrun's variables, then Open MPI's, then those of MPICH and its relatives.
_LAUNCHERS = {
    "rank": ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"),
    "local_rank": ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "PMI_LOCAL_RANK"),
    "world_size": ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"),
    "node": ("GROUP_RANK",),
    "port": ("MASTER_PORT",),
}


def detect(
    environ: Mapping[str, str] = os.environ, plugins: Plugins | None = None, directory: str = ""
) -> tuple[Job, BaseScheduler]:
    scheduler = _plugged(plugins or Plugins(())) or _built_in(environ, directory)
    job = scheduler.job
    launched: dict[str, Any] = {
        field: number(environ, *names, default=getattr(job, field))
        for field, names in _LAUNCHERS.items()
    }
    if launched["world_size"] > 1 and not launched["port"]:
        launched["port"] = 29500
    address = text(environ, "MASTER_ADDR") or job.address
    hosts = job.hosts or (socket.gethostname(),)
    return attrs.evolve(job, **launched, address=address, hosts=hosts), scheduler


def _plugged(plugins: Plugins) -> BaseScheduler | None:
    found = plugins.hook.reprieve_scheduler()
    if found is None:
        return None
    require(found, "reprieve_scheduler", "job", "time_left", "cause")
    if not isinstance(found.job, Job) or not found.job.scheduler:
        raise SettingError(
            f"{type(found).__name__}.job is {found.job!r}; make it a reprieve.Job(scheduler=...)"
        )
    return Plugged(found)


def _built_in(environ: Mapping[str, str], directory: str) -> BaseScheduler:
    # Slurm before the others: it can run in pods, and can set the variables of PBS.
    in_slurm = slurm.find(environ)
    found = (
        submitit.find(environ, in_slurm)
        or in_slurm
        or lsf.find(environ)
        or pbs.find(environ, directory)
        or kubernetes.find(environ)
    )
    return found or BaseScheduler(Job())
