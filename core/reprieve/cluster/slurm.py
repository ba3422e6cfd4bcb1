"""Slurm: who we are, how long we have, why we were signalled, and how to come back.

A signal does not say whether it is a warning, a preemption or `scancel`, so the controller is
asked. Each question is a call to it, so only one rank asks.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from collections.abc import Mapping

from reprieve.cluster import parent_launcher, sbatch
from reprieve.cluster.commands import number, port_for, run, text
from reprieve.cluster.hostlist import expand_hosts
from reprieve.cluster.parent_launcher import KillTimer
from reprieve.cluster.scheduler import CANCELLATION, PREEMPTION, TIMEOUT, BaseScheduler
from reprieve.cluster.worker_status import LauncherInfo
from reprieve.errors import ReprieveError
from reprieve.event import Finding
from reprieve.hooks import hookimpl
from reprieve.job import Job
from reprieve.notice import Notice, Origin, origin_of
from reprieve.settings import Settings
from reprieve.util import processes

_FIELDS = (
    "JobState",
    "Reason",
    "Requeue",
    "Restarts",
    "BatchFlag",
    "PreemptTime",
    "RunTime",
    "TimeLimit",
)
# How near the limit a signal is taken for the warning, if the lead that was asked for is unknown.
_NEAR_S, _NEAR_SHARE = 900.0, 0.2


def find(environ: Mapping[str, str]) -> Slurm | None:
    job_id = text(environ, "SLURM_JOB_ID")
    if job_id is None:
        return None
    allocated = expand_hosts(text(environ, "SLURM_JOB_NODELIST") or "")
    hosts = expand_hosts(text(environ, "SLURM_STEP_NODELIST") or "") or allocated
    # A node's name in Slurm need not resolve. srun's address does, where srun runs on that node.
    on_first = text(environ, "ENVIRONMENT") == "BATCH" and hosts[:1] == allocated[:1]
    # Open MPI starts the first node's ranks outside any step.
    by_srun = "OMPI_COMM_WORLD_RANK" not in environ
    address = text(environ, "SLURM_LAUNCH_NODE_IPADDR") if on_first and by_srun else None
    restarts = number(environ, "SLURM_RESTART_COUNT")
    job = Job(
        scheduler="slurm",
        job_id=job_id,
        array_job_id=text(environ, "SLURM_ARRAY_JOB_ID"),
        array_task_id=text(environ, "SLURM_ARRAY_TASK_ID"),
        rank=number(environ, "SLURM_PROCID"),
        local_rank=number(environ, "SLURM_LOCALID"),
        # The batch shell has SLURM_NTASKS too, but is one process.
        world_size=number(environ, "SLURM_STEP_NUM_TASKS", default=1),
        node=number(environ, "SLURM_NODEID"),
        hosts=hosts,
        restart_count=restarts,
        address=address or (*hosts, "127.0.0.1")[0],
        port=port_for(job_id, restarts, by_srun and text(environ, "SLURM_STEP_ID")),
    )
    return Slurm(job, environ)


class Slurm(BaseScheduler):
    counts_requeues = True

    def __init__(self, job: Job, environ: Mapping[str, str]) -> None:
        super().__init__(job)
        self._environ = environ
        # One task's job id is also the array's, and requeueing that would restart every task.
        in_array = job.array_job_id is not None and job.array_task_id is not None
        self._id = f"{job.array_job_id}_{job.array_task_id}" if in_array else str(job.job_id)
        self._warning: sbatch.Warning | None = None
        self._answers = True  # as at start-up
        self._has_timed = False

    def time_left(self) -> float | None:
        try:
            left = _left(self._show())
        except ReprieveError:
            if self._has_timed:
                raise  # the last answer stands
            # A container may have no scontrol. This is fixed at launch, and new in Slurm 23.02.
            end = number(self._environ, "SLURM_JOB_END_TIME")
            return end - time.time() if end else None
        self._has_timed = True
        return left

    def kill_timer(self) -> KillTimer | None:
        partition = self._ask("partition", text(self._environ, "SLURM_JOB_PARTITION") or "")
        if not self._kill_wait or "PreemptMode=OFF" in partition:
            return None
        grace_time = re.search(r"\bGraceTime=(\d+)", partition)
        return KillTimer(
            launcher="in a preemption, Slurm",
            seconds=self._kill_wait + (int(grace_time[1]) if grace_time else 0),
            remedy="unless its QOS adds a GraceTime, find a partition with one, or save more often",
        )

    def overtime(self) -> float:
        return self._kill_wait

    @functools.cached_property
    def _kill_wait(self) -> float:
        match = re.search(r"^KillWait\s*= (\d+)", self._ask("config"), re.MULTILINE)
        return max(5, int(match[1])) if match else 0

    def _ask(self, *about: str) -> str:
        with contextlib.suppress(ReprieveError):
            return run("scontrol", "show", *about) if self._answers and all(about) else ""
        return ""

    def findings(self, settings: Settings) -> list[Finding]:
        subject = f"Slurm job {self._id} cannot requeue itself"
        try:
            fields = self._show()
        except ReprieveError as error:
            self._answers = False
            remedy = "make scontrol work here, or use `reprieve submit`, whose script requeues"
            found = [Finding("requeue", f"{subject}: {error}", remedy)]
            return found if settings.requeue else []
        found = []
        if settings.requeue and (obstacle := _obstacle(fields)):
            found.append(Finding("requeue", f"{subject}: {obstacle[0]}", obstacle[1]))
        if fields.get("BatchFlag") == "1":
            found += self._signal_findings(settings, _duration(fields.get("TimeLimit")))
        return found

    def _signal_findings(self, settings: Settings, limit: float | None) -> list[Finding]:
        script, source = None, ""
        with contextlib.suppress(ReprieveError, ValueError):
            source = run("scontrol", "write", "batch_script", self._id, "-")
            script = sbatch.read(source)
            given = text(self._environ, "SBATCH_SIGNAL") or script.options.get("signal")
            self._warning = sbatch.warning(given) if given else None
        torchrun = parent_launcher.torchrun()
        own = LauncherInfo.current()
        launched = own.pid if own else os.getppid() if torchrun else os.getpid()
        if text(self._environ, "SLURM_STEP_ID"):
            place = sbatch.Place.STEP
        elif number(self._environ, "SLURM_TASK_PID") == launched:
            place = sbatch.Place.SHELL
        else:
            place = sbatch.Place.CHILD
        # Slurm does not show what sbatch's command line asked for, which is all that --wrap has.
        unknown = self._warning is None and (script is None or not script.options)
        if unknown and place is not sbatch.Place.CHILD:
            return []
        asked, found = self._warning, []
        to_step = asked and not asked.to_shell and place is sbatch.Place.STEP
        frail = parent_launcher.would_die_of(asked.signal) if asked and to_step else None
        if asked and frail and not torchrun:
            problem = f"{frail}, between srun and this process, dies of {asked.signal.name}"
            found.append(Finding("shell", problem, "have it exec Python, or ignore that signal"))
        return found + sbatch.check_warning(
            asked,
            place,
            limit=limit,
            signals=settings.signals,
            torchrun=None if asked and processes.ignores(os.getppid(), asked.signal) else torchrun,
            # `reprieve doctor` can say whether the trap is right.
            traps=re.search(r"^\s*trap ", source, re.MULTILINE) is not None,
        )

    def cause(self, notice: Notice) -> str | None:
        try:
            fields = self._show()
        except ReprieveError:
            return None  # `requeue Incomplete` leaves a cancelled job alone in any case
        preempted = fields.get("PreemptTime", "None") != "None"
        if _timed_out(fields) and not preempted:
            return TIMEOUT
        if self._requeued(fields) or (preempted and (_running(fields) or _timed_out(fields))):
            return PREEMPTION
        if not _running(fields):
            if preempted:
                self.how_cancelled += " while being preempted, or its PreemptMode is CANCEL"
            return CANCELLATION
        left, limit = _left(fields), _duration(fields.get("TimeLimit")) or 0
        near = max(_NEAR_S, limit * _NEAR_SHARE)
        near = self._warning.lead + sbatch.EARLY_S if self._warning else near
        warned = origin_of(notice) is Origin.SIGNAL and left is not None and left <= near
        return TIMEOUT if warned else None

    @hookimpl(trylast=True)
    def reprieve_requeue(self) -> bool:
        try:
            fields = self._show()
        except ReprieveError:
            fields = {}
        if self._requeued(fields):
            return True
        if obstacle := _obstacle(fields):
            raise ReprieveError("; ".join(obstacle))
        # A plain requeue would revive a job that was cancelled a moment ago. `Incomplete` does
        # not, but it also passes over a job that has reached its time limit.
        run("scontrol", "requeue", *(() if _timed_out(fields) else ("Incomplete",)), self._id)
        try:
            after = self._show()
        except ReprieveError:
            return True
        # `Incomplete` succeeds even when it does nothing.
        if "Restarts" in after and not self._requeued(after):
            raise ReprieveError(f"Slurm left the job as it was: {after.get('JobState')}")
        return True

    def _show(self) -> dict[str, str]:
        found: dict[str, str] = {}
        # The job's name comes first and is the user's text, so start after it.
        output = run("scontrol", "show", "job", self._id)
        start = re.search(r"^\s+JobState=", output, re.MULTILINE)
        for name, value in re.findall(
            r"(?<!\S)(\w+)=(\S*)", output[start.start() if start else 0 :]
        ):
            if name in _FIELDS:
                found.setdefault(name, value)
        return found

    def _requeued(self, fields: Mapping[str, str]) -> bool:
        return int(fields.get("Restarts", 0)) > self.job.restart_count


def _duration(shown: str | None) -> float | None:
    with contextlib.suppress(ValueError):
        return sbatch.duration(shown or "")
    return None


def _left(fields: Mapping[str, str]) -> float | None:
    """Not from EndTime, which is printed without its zone. RunTime leaves out suspensions."""
    limit = _duration(fields.get("TimeLimit"))
    return limit and limit - (_duration(fields.get("RunTime")) or 0) - 1


def _running(fields: Mapping[str, str]) -> bool:
    return fields.get("JobState") not in ("COMPLETING", "CANCELLED", "PREEMPTED")


def _timed_out(fields: Mapping[str, str]) -> bool:
    return fields.get("Reason") == "TimeLimit" and fields.get("JobState") != "RUNNING"


def _obstacle(fields: Mapping[str, str]) -> tuple[str, str] | None:
    if fields.get("BatchFlag") == "0":
        return "it is interactive", "use sbatch for a job that is to come back"
    if fields.get("Requeue") == "0":
        return "requeueing is turned off for it", "submit it with --requeue"
    return None
