"""Picks the scheduler that this process runs under, and reads its job from the environment.

A plugin's scheduler comes first, then the built-in ones in the order of `_find_built_in`, which is
where a new one is listed. Detection runs no command, since every rank does it.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping

import attrs

from reprieve.cluster import kubernetes, lsf, pbs, slurm, submitit
from reprieve.cluster.commands import DEFAULT_PORT, int_variable, variable
from reprieve.cluster.scheduler import BaseScheduler, PluginScheduler
from reprieve.errors import SettingError
from reprieve.hooks import Plugins, require
from reprieve.job import Job

# Each of these has torchrun's variable, then Open MPI's, then those of MPICH and its relatives.
_RANK = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_LOCAL_RANK = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "PMI_LOCAL_RANK")
_WORLD_SIZE = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def detect(
    environ: Mapping[str, str] = os.environ, plugins: Plugins | None = None, directory: str = ""
) -> tuple[Job, BaseScheduler]:
    """Return this process's job and its scheduler, which is a `BaseScheduler` if there is none.

    Without `plugins`, only installed plugins are asked. `directory` is the run folder, if known.
    """
    scheduler = _find_in_plugins(plugins or Plugins(())) or _find_built_in(environ, directory)
    return _apply_launcher_variables(scheduler.job, environ), scheduler


def _find_in_plugins(plugins: Plugins) -> BaseScheduler | None:
    scheduler = plugins.hook.reprieve_scheduler()
    if scheduler is None:
        return None
    require(scheduler, "reprieve_scheduler", "job", "time_left", "cause")
    if not isinstance(scheduler.job, Job) or not scheduler.job.scheduler:
        raise SettingError(
            f"{type(scheduler).__name__}.job is {scheduler.job!r}; make it a "
            "reprieve.Job(scheduler=...)"
        )
    return PluginScheduler(scheduler)


def _find_built_in(environ: Mapping[str, str], directory: str) -> BaseScheduler:
    """Return the first built-in scheduler whose variables are set.

    A scheduler must be listed before any that it can run inside or imitate. submitit runs on Slurm,
    Slurm can set the variables of PBS, and any of them can run in a Kubernetes pod.
    """
    slurm_scheduler = slurm.find(environ)
    return (
        submitit.find(environ, slurm_scheduler)
        or slurm_scheduler
        or lsf.find(environ)
        or pbs.find(environ, directory)
        or kubernetes.find(environ)
        or BaseScheduler(Job())
    )


def _apply_launcher_variables(job: Job, environ: Mapping[str, str]) -> Job:
    """Return the job with the ranks and the address that torchrun or MPI has set.

    Those overrule the scheduler's. Under `srun torchrun`, Slurm counts launchers and not ranks.
    """
    world_size = int_variable(environ, *_WORLD_SIZE, default=job.world_size)
    port = int_variable(environ, "MASTER_PORT", default=job.port)
    if world_size > 1 and not port:
        port = DEFAULT_PORT
    return attrs.evolve(
        job,
        rank=int_variable(environ, *_RANK, default=job.rank),
        local_rank=int_variable(environ, *_LOCAL_RANK, default=job.local_rank),
        world_size=world_size,
        node=int_variable(environ, "GROUP_RANK", default=job.node),
        hosts=job.hosts or (socket.gethostname(),),
        address=variable(environ, "MASTER_ADDR") or job.address,
        port=port,
    )
