"""Kubernetes: a Job, a JobSet or a PyTorchJob. A pod asks to come back by its exit code."""

from __future__ import annotations

import re
import socket
from collections.abc import Mapping

from reprieve.cluster import parent_launcher
from reprieve.cluster.commands import number, text
from reprieve.cluster.scheduler import BaseScheduler
from reprieve.errors import ReprieveError
from reprieve.event import Finding
from reprieve.hooks import hookimpl
from reprieve.job import Job
from reprieve.settings import Settings

# 75 is restarted without being counted, so a stop that is meant to last needs a code of its own.
STAY_STOPPED = 76


def find(environ: Mapping[str, str]) -> Kubernetes | None:
    if text(environ, "KUBERNETES_SERVICE_HOST") is None:
        return None
    host = text(environ, "HOSTNAME") or socket.gethostname()
    index = text(environ, "JOB_COMPLETION_INDEX")
    # The operator names its pods so, and tells each of them where the master is.
    replica = re.fullmatch(r"(.+)-(master|worker)-(\d+)", host)
    operator = index is None and replica and text(environ, "PET_NNODES", "MASTER_ADDR")
    name = host.removesuffix(f"-{index}") if index else replica[1] if replica and operator else host
    node = number(environ, "PET_NODE_RANK", "JOB_COMPLETION_INDEX")
    # Without a size, the pods of an Indexed Job have nothing to do with each other.
    alone = text(environ, "WORLD_SIZE", "PET_NNODES") is None
    job = Job(
        scheduler="kubernetes",
        job_id=name,
        array_job_id=name if alone and index else None,
        array_task_id=index if alone else None,
        rank=0 if alone else node,
        world_size=number(environ, "WORLD_SIZE", "PET_NNODES", default=1),
        node=0 if alone else node,
        hosts=(host,),
        address=text(environ, "PET_MASTER_ADDR") or "127.0.0.1",
        port=number(environ, "PET_MASTER_PORT", default=29500),
    )
    return Kubernetes(job, "PyTorchJob" if operator else "Job" if index else None)


class Kubernetes(BaseScheduler):
    """`workload` is None where the environment does not show one: a notebook, or a plain Job."""

    retries_failures = True

    def __init__(self, job: Job, workload: str | None) -> None:
        super().__init__(job)
        self._workload = workload

    def findings(self, settings: Settings) -> list[Finding]:
        if settings.requeue and settings.exit_code == 0:
            problem = "exit_code is 0, so Kubernetes will take a preempted run for a finished one"
            return [Finding("requeue", problem, "leave it at 75")]
        code = 1 if parent_launcher.torchrun() else settings.exit_code
        if settings.requeue and self._workload == "PyTorchJob" and code < 128:
            problem = f"under restartPolicy ExitCode, a PyTorchJob fails for good on status {code}"
            remedy = "set REPRIEVE_EXIT_CODE=143" + ", and leave torchrun out" * (code == 1)
            return [Finding("requeue", problem, remedy)]
        return []

    @hookimpl(trylast=True)
    def reprieve_requeue(self) -> bool:
        if self._workload is None:
            raise ReprieveError("it is up to this pod's controller, if it has one, to restart it")
        return True

    def exit_code(self, usual: int, *, again: bool) -> int:
        return usual if again or self._workload is None else STAY_STOPPED
