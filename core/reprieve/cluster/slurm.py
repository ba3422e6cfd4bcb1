"""Slurm: the job's identity, its time limit, the cause of a stop, and the requeue.

A signal does not say whether it is the warning before the limit, a preemption or `scancel`, so this
module asks `scontrol`. `slurm_record.py` reads its answers.

The files that the comments cite are those of SchedMD/slurm.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from collections.abc import Mapping, Sequence

from reprieve.cluster import parent_launcher, sbatch, stop_status
from reprieve.cluster.commands import first_host, int_variable, port_for, run, variable
from reprieve.cluster.hostlist import expand_hosts
from reprieve.cluster.parent_launcher import KillTimer
from reprieve.cluster.sbatch import Place
from reprieve.cluster.scheduler import CANCELLATION, PREEMPTION, TIMEOUT, BaseScheduler
from reprieve.cluster.slurm_record import JobRecord
from reprieve.cluster.worker_status import LauncherInfo
from reprieve.errors import ReprieveError
from reprieve.event import Finding
from reprieve.hooks import hookimpl
from reprieve.job import Job
from reprieve.notice import Notice, Origin, origin_of
from reprieve.settings import Settings
from reprieve.util import processes

# If the lead of the warning is unknown, a signal is taken for the warning when it comes this many
# seconds before the limit, or this share of the limit, whichever is more.
_NEAR_LIMIT_S = 900.0
_NEAR_LIMIT_SHARE = 0.2
# slurmd waits this long before SIGKILL even if KillWait is shorter (slurmd/req.c).
_LEAST_KILL_WAIT_S = 5


def find(environ: Mapping[str, str]) -> Slurm | None:
    job_id = variable(environ, "SLURM_JOB_ID")
    if job_id is None:
        return None
    allocated = expand_hosts(variable(environ, "SLURM_JOB_NODELIST") or "")
    hosts = expand_hosts(variable(environ, "SLURM_STEP_NODELIST") or "") or allocated
    if components := _component_hosts(environ):
        # In a step of a heterogeneous job, both variables list only the step's nodes, and sorted by
        # name, while ranks are numbered by component (common/env.c, `env_array_for_step`; srun.c,
        # `_reorder_het_job_recs`).
        allocated = tuple(dict.fromkeys(host for component in components for host in component))
        positions = {host: position for position, host in enumerate(allocated)}
        hosts = tuple(sorted(hosts, key=lambda host: positions.get(host, len(allocated))))
    restarts = int_variable(environ, "SLURM_RESTART_COUNT")

    # Open MPI starts the first node's ranks outside any job step, so its ranks cannot agree on an
    # address or a port by the variables of a job step.
    address = step_id = None
    if "OMPI_COMM_WORLD_RANK" not in environ:
        step_id = variable(environ, "SLURM_STEP_ID")
        # A node's name in Slurm need not resolve. In a batch job, srun runs on the first allocated
        # node, so its address is the better one if rank 0 is on that node too.
        if variable(environ, "ENVIRONMENT") == "BATCH" and hosts[:1] == allocated[:1]:
            address = variable(environ, "SLURM_LAUNCH_NODE_IPADDR")

    job = Job(
        scheduler="slurm",
        job_id=job_id,
        array_job_id=variable(environ, "SLURM_ARRAY_JOB_ID"),
        array_task_id=variable(environ, "SLURM_ARRAY_TASK_ID"),
        rank=int_variable(environ, "SLURM_PROCID"),
        local_rank=int_variable(environ, "SLURM_LOCALID"),
        # SLURM_NTASKS would be wrong in the batch shell, which has it too but is one process.
        world_size=int_variable(environ, "SLURM_STEP_NUM_TASKS", default=1),
        node=int_variable(environ, "SLURM_NODEID"),
        hosts=hosts,
        restart_count=restarts,
        address=address or first_host(hosts),
        port=port_for(job_id, restarts, step_id),
    )
    return Slurm(job, environ)


def _component_hosts(environ: Mapping[str, str]) -> list[tuple[str, ...]]:
    """Return the nodes of each component of a heterogeneous job. Any other job has no component."""
    components: list[tuple[str, ...]] = []
    while hostlist := variable(environ, f"SLURM_JOB_NODELIST_HET_GROUP_{len(components)}"):
        components.append(expand_hosts(hostlist))
    return components


class Slurm(BaseScheduler):
    counts_requeues = True

    def __init__(self, job: Job, environ: Mapping[str, str]) -> None:
        super().__init__(job)
        self._environ = environ
        # One task's job id is also the array's, and requeueing that id would restart every task
        # (job_array.shtml). In a heterogeneous job, every task has the leader's id, which is the
        # only one that can be requeued (heterogeneous_jobs.shtml).
        in_array = job.array_job_id is not None and job.array_task_id is not None
        self._id = f"{job.array_job_id}_{job.array_task_id}" if in_array else str(job.job_id)
        self._components = _component_hosts(environ)
        # `findings` learns these two at start-up.
        self._warning: sbatch.Warning | None = None
        self._scontrol_works = True
        self._has_read_limit = False

    def time_left(self) -> float | None:
        try:
            record = self._show_job()
        except ReprieveError:
            if self._has_read_limit:
                raise  # The last answer stays in force.
            # A container may have no scontrol. Slurm sets this variable from 23.02 on, and does not
            # update it when the limit is changed (sbatch(1); slurmstepd/task.c).
            end = int_variable(self._environ, "SLURM_JOB_END_TIME")
            return end - time.time() if end else None
        self._has_read_limit = True
        return record.time_left

    def overtime(self) -> float:
        return self._kill_wait

    def kill_timer(self) -> KillTimer | None:
        name = variable(self._environ, "SLURM_JOB_PARTITION")
        partition = self._try_show("partition", name) if name else ""
        if not self._kill_wait or "PreemptMode=OFF" in partition:
            return None
        grace_time = re.search(r"\bGraceTime=(\d+)", partition)
        return KillTimer(
            launcher="in a preemption, Slurm",
            seconds=self._kill_wait + (int(grace_time[1]) if grace_time else 0),
            remedy="unless its QOS adds a GraceTime, find a partition with one, or save more often",
        )

    @functools.cached_property
    def _kill_wait(self) -> float:
        """The cluster's seconds between SIGTERM and SIGKILL, or 0 if they are unknown."""
        match = re.search(r"^KillWait\s*= (\d+)", self._try_show("config"), re.MULTILINE)
        return max(_LEAST_KILL_WAIT_S, int(match[1])) if match else 0

    def findings(self, settings: Settings) -> list[Finding]:
        findings = stop_status.check_batch_script(settings, self._environ)
        subject = f"Slurm job {self._id} cannot requeue itself"
        try:
            record = self._show_job()
        except ReprieveError as error:
            self._scontrol_works = False
            if settings.requeue:
                remedy = "make scontrol work here, or use `reprieve submit`, whose script requeues"
                findings.append(Finding("requeue", f"{subject}: {error}", remedy))
            return findings
        if settings.requeue and record.requeue_obstacle:
            problem, remedy = record.requeue_obstacle
            findings.append(Finding("requeue", f"{subject}: {problem}", remedy))
        if record.is_batch_job:
            findings += self._check_warning(settings, record.time_limit)
        return findings

    def _check_warning(self, settings: Settings, limit: float | None) -> list[Finding]:
        """Check that the batch script asks for a warning signal that will reach this process."""
        script, has_directives = "", False
        with contextlib.suppress(ReprieveError, ValueError):
            # This command would cut an array task's id down to the array's, which is the id of
            # another task, whose record may be gone (scontrol/info_job.c, `scontrol_batch_script`).
            script = run("scontrol", "write", "batch_script", str(self.job.job_id), "-")
            directives = sbatch.read(script).options
            has_directives = bool(directives)
            if option := variable(self._environ, "SBATCH_SIGNAL") or directives.get("signal"):
                self._warning = sbatch.warning(option)
        warning, torchrun = self._warning, parent_launcher.torchrun()
        place = self._place(under_torchrun=torchrun is not None)
        # Slurm does not show the --signal of sbatch's command line. A script with no directives,
        # such as that of --wrap, probably got all its options there.
        if warning is None and not has_directives and place is not Place.CHILD:
            return []

        findings = []
        if warning and not warning.to_shell and place is Place.STEP and not torchrun:
            findings += _check_wrappers(warning)
        if warning and processes.ignores(os.getppid(), warning.signal):
            torchrun = None  # A torchrun that ignores the signal is in no danger from it.
        return findings + sbatch.check_warning(
            warning,
            place,
            limit=limit,
            signals=settings.signals,
            torchrun=torchrun,
            # Any trap is trusted here. `reprieve doctor` can say whether it passes the signal on.
            traps=re.search(r"^\s*trap ", script, re.MULTILINE) is not None,
        )

    def _place(self, *, under_torchrun: bool) -> Place:
        """Return how the batch script has started this process, or its launcher if it has one."""
        if variable(self._environ, "SLURM_STEP_ID"):
            return Place.STEP
        if launcher := LauncherInfo.current():
            pid = launcher.pid
        else:
            pid = os.getppid() if under_torchrun else os.getpid()
        batch_shell = int_variable(self._environ, "SLURM_TASK_PID")
        return Place.SHELL if pid == batch_shell else Place.CHILD

    def cause(self, notice: Notice) -> str | None:
        try:
            record = self._show_job()
        except ReprieveError:
            # That is safe, because `requeue Incomplete` leaves a cancelled job alone.
            return None
        if record.has_timed_out:
            return PREEMPTION if record.is_preempted else TIMEOUT
        if self._is_requeued(record):
            return PREEMPTION
        if record.is_ending:
            if record.is_preempted:
                self.how_cancelled = (
                    "the job was cancelled while being preempted, or its PreemptMode is CANCEL"
                )
            return CANCELLATION
        if record.is_preempted:
            return PREEMPTION
        if origin_of(notice) is Origin.SIGNAL and self._is_warning_due(record):
            return TIMEOUT
        return None

    def _is_warning_due(self, record: JobRecord) -> bool:
        """Whether the job is so near its limit that a signal is taken for Slurm's warning."""
        left, limit = record.time_left, record.time_limit
        if left is None or limit is None:
            return False
        if self._warning is not None:
            return left <= self._warning.lead + sbatch.EARLY_S
        return left <= max(_NEAR_LIMIT_S, limit * _NEAR_LIMIT_SHARE)

    @hookimpl(trylast=True)
    def reprieve_requeue(self) -> bool:
        before = self._show_job_or_nothing()
        if self._is_requeued(before):
            return True
        if before.requeue_obstacle:
            raise ReprieveError("; ".join(before.requeue_obstacle))
        # A plain requeue would revive a job that was cancelled a moment ago. `Incomplete` does
        # not, but it also passes over a job that has reached its time limit (scontrol(1);
        # job_mgr.c, `_job_requeue_op`).
        if before.has_timed_out:
            run("scontrol", "requeue", self._id)
        else:
            run("scontrol", "requeue", "Incomplete", self._id)
        # `Incomplete` succeeds even when it does nothing, so only the count of restarts can tell.
        after = self._show_job_or_nothing()
        if after.restarts is not None and not self._is_requeued(after):
            raise ReprieveError(f"Slurm left the job as it was: {after.state}")
        return True

    def exclude(self, hosts: Sequence[str]) -> bool:
        # Slurm changes the excluded nodes only of a job that is waiting in the queue.
        record = self._show_job()
        if not self._is_requeued(record):
            return False
        if self._components:
            # An update would replace the list of every component (heterogeneous_jobs.shtml).
            raise ReprieveError("the job is heterogeneous")
        if required := set(hosts).intersection(record.hosts("ReqNodeList")):
            raise ReprieveError(f"the job's --nodelist asks for {min(required)}")
        excluded = sorted({*record.hosts("ExcNodeList"), *hosts})
        # A job for which too few nodes are left would wait for ever.
        partitions = f"--partition={record.fields.get('Partition', '')}"
        listed = run("sinfo", "--noheader", "--Node", "--format=%N", partitions).split()
        # The record's NumNodes falls as the nodes of this attempt finish.
        needed = int_variable(self._environ, "SLURM_JOB_NUM_NODES", default=len(self.job.hosts))
        if len(set(listed).difference(excluded)) < needed:
            raise ReprieveError("its partition has too few other nodes")
        run("scontrol", "update", f"JobId={self._id}", f"ExcNodeList={','.join(excluded)}")
        return True

    def _is_requeued(self, record: JobRecord) -> bool:
        """Whether the job is known to have been requeued since this attempt began."""
        return record.restarts is not None and record.restarts > self.job.restart_count

    def _show_job(self) -> JobRecord:
        output = run("scontrol", "show", "job", self._id)
        if not self._components:
            return JobRecord.parse(output)
        hosts = set(self.job.hosts)
        used = [index for index, nodes in enumerate(self._components) if hosts.intersection(nodes)]
        return JobRecord.parse_components(output, used)

    def _show_job_or_nothing(self) -> JobRecord:
        try:
            return self._show_job()
        except ReprieveError:
            return JobRecord()

    def _try_show(self, *subject: str) -> str:
        """Return the output of `scontrol show`, or no text if scontrol does not work."""
        if self._scontrol_works:
            with contextlib.suppress(ReprieveError):
                return run("scontrol", "show", *subject)
        return ""


def _check_wrappers(warning: sbatch.Warning) -> list[Finding]:
    """Check that the processes between srun and this one survive the warning, which all get."""
    wrapper = parent_launcher.wrapper_killed_by(warning.signal)
    if not wrapper:
        return []
    problem = f"{wrapper}, between srun and this process, dies of {warning.signal.name}"
    return [Finding("shell", problem, "have it exec Python, or ignore that signal")]
