"""Slurm: who we are, why we were signalled, and how to come back.

A signal does not say whether it is a warning, a preemption or `scancel`, so the controller is
asked. Each question is a call to it, so only one rank asks, and only at the start and at the end.
"""

from __future__ import annotations

import itertools
import re
import shutil
import signal
import subprocess
from collections.abc import Mapping

from reprieve import threads
from reprieve.errors import ReprieveError, describe
from reprieve.hooks import hookimpl
from reprieve.job import Job
from reprieve.schedulers.base import Scheduler

_TIMEOUT_S = 10.0
_MOST_HOSTS = 100_000
_FIELDS = ("JobState", "Reason", "Requeue", "Restarts", "BatchFlag", "PreemptTime")


def read_job(environ: Mapping[str, str]) -> Job | None:
    def text(name: str) -> str | None:
        return environ.get(f"SLURM_{name}", "").strip() or None

    def number(name: str, default: int = 0) -> int:
        value = text(name)
        return int(value) if value and value.isdecimal() else default

    if text("JOB_ID") is None:
        return None
    return Job(
        scheduler="slurm",
        job_id=text("JOB_ID"),
        array_job_id=text("ARRAY_JOB_ID"),
        array_task_id=text("ARRAY_TASK_ID"),
        rank=number("PROCID"),
        local_rank=number("LOCALID"),
        # The batch shell has SLURM_NTASKS too, but is one process.
        world_size=number("STEP_NUM_TASKS", 1),
        node=number("NODEID"),
        hosts=expand_hosts(text("STEP_NODELIST") or text("JOB_NODELIST") or ""),
        restart_count=number("RESTART_COUNT"),
    )


def expand_hosts(hostlist: str) -> tuple[str, ...]:
    """`r[0-1]n[01-02,09],login` as seven names. Leading zeros fix a number's width."""
    problem = ReprieveError(f"Slurm's node list {hostlist[:80]!r} cannot be read")
    hosts: list[str] = []
    for group in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hostlist):
        choices = []
        for index, piece in enumerate(re.split(r"\[([^\]]*)\]", group)):
            options = [] if index % 2 else [piece]
            for span in piece.split(",") if index % 2 else ():
                match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", span)
                if not match or int(match[2] or 0) - int(match[1]) > _MOST_HOSTS:
                    raise problem
                numbers = range(int(match[1]), int(match[2] or match[1]) + 1)
                options += [str(number).zfill(len(match[1])) for number in numbers]
            choices.append(options)
        hosts += map("".join, itertools.islice(itertools.product(*choices), _MOST_HOSTS + 1))
        if len(hosts) > _MOST_HOSTS:
            raise problem
    return tuple(hosts)


class Slurm(Scheduler):
    def __init__(self, job: Job) -> None:
        self._restart_count = job.restart_count
        # One task's job id is also the array's, and requeueing that would restart every task.
        in_array = job.array_job_id is not None and job.array_task_id is not None
        self._id = f"{job.array_job_id}_{job.array_task_id}" if in_array else str(job.job_id)

    def check(self) -> list[str]:
        try:
            obstacle = self._obstacle(self._show())
        except ReprieveError as error:
            obstacle = str(error)
        return [f"Slurm job {self._id} cannot requeue itself: {obstacle}"] if obstacle else []

    def cancelled(self) -> str | None:
        try:
            fields = self._show()
        except ReprieveError:
            return None  # `requeue Incomplete` leaves a cancelled job alone in any case
        if self._running(fields) or self._requeued(fields) or self._timed_out(fields):
            return None
        if fields.get("PreemptTime", "None") != "None":
            return "the job was cancelled while being preempted, or its PreemptMode is CANCEL"
        return "the job was cancelled"

    @hookimpl
    def reprieve_requeue(self) -> bool:
        try:
            fields = self._show()
        except ReprieveError:
            fields = {}
        if self._requeued(fields):
            return True
        if obstacle := self._obstacle(fields):
            raise ReprieveError(obstacle)
        # A plain requeue would revive a job that was cancelled a moment ago. `Incomplete` does
        # not, but it also passes over a job that has reached its time limit.
        _scontrol("requeue", *(() if self._timed_out(fields) else ("Incomplete",)), self._id)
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
        output = _scontrol("show", "job", self._id)
        start = re.search(r"^\s+JobState=", output, re.MULTILINE)
        for name, value in re.findall(
            r"(?<!\S)(\w+)=(\S*)", output[start.start() if start else 0 :]
        ):
            if name in _FIELDS:
                found.setdefault(name, value)
        return found

    def _requeued(self, fields: Mapping[str, str]) -> bool:
        return int(fields.get("Restarts", 0)) > self._restart_count

    @staticmethod
    def _running(fields: Mapping[str, str]) -> bool:
        return fields.get("JobState") not in ("COMPLETING", "CANCELLED", "PREEMPTED")

    @staticmethod
    def _timed_out(fields: Mapping[str, str]) -> bool:
        return fields.get("Reason") == "TimeLimit" and fields.get("JobState") != "RUNNING"

    @staticmethod
    def _obstacle(fields: Mapping[str, str]) -> str | None:
        if fields.get("BatchFlag") == "0":
            return "it is interactive, and only jobs from sbatch can be requeued"
        if fields.get("Requeue") == "0":
            return "requeueing is turned off for it; submit it with --requeue"
        return None


def _scontrol(*arguments: str) -> str:
    if shutil.which("scontrol") is None:
        raise ReprieveError(
            "scontrol is not on PATH; add it, or have the batch script requeue on the exit status"
        )
    command = ["scontrol", *arguments]
    try:
        # Slurm signals every process of the step, and a requeue does so at once.
        with threads.blocking([signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2]):
            result = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT_S,
                check=False,
            )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ReprieveError(f"`{' '.join(command)}` failed: {describe(error)}") from None
    if result.returncode:
        said = " ".join((result.stderr or result.stdout).split())[:300]
        raise ReprieveError(f"`{' '.join(command)}` failed: {said or result.returncode}")
    return result.stdout
