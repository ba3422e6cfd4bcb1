"""LSF: the limit from `bjobs`, and `brequeue`."""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping

from reprieve.cluster.commands import number, port_for, run, text
from reprieve.cluster.parent_launcher import KillTimer
from reprieve.cluster.scheduler import CANCELLATION, TIMEOUT, BaseScheduler
from reprieve.errors import ReprieveError
from reprieve.event import Finding
from reprieve.hooks import hookimpl
from reprieve.job import Job
from reprieve.notice import Notice, Origin, origin_of
from reprieve.settings import Settings

# How near the limit a signal is taken for the warning of `bsub -wt`.
_NEAR_S = 900.0


def find(environ: Mapping[str, str]) -> LSF | None:
    job_id = text(environ, "LSB_JOBID")
    if job_id is None:
        return None
    index = number(environ, "LSB_JOBINDEX")  # 0 outside an array
    # Each host is followed by its number of slots.
    hosts = tuple(dict.fromkeys((text(environ, "LSB_MCPU_HOSTS") or "").split()[::2]))
    job = Job(
        scheduler="lsf",
        job_id=job_id,
        array_job_id=job_id if index else None,
        array_task_id=str(index) if index else None,
        hosts=hosts,
        address=(*hosts, "127.0.0.1")[0],
        port=port_for(job_id, index),
    )
    return LSF(job, interactive=text(environ, "LSB_INTERACTIVE") == "Y")


class LSF(BaseScheduler):
    how_cancelled = "LSF is ending the job, as it does for bkill"
    fatal = ("SIGINT", "SIGTERM")

    def __init__(self, job: Job, *, interactive: bool) -> None:
        super().__init__(job)
        self._interactive = interactive
        # The bare id would be the whole array.
        self._id = f"{job.job_id}[{job.array_task_id}]" if job.array_task_id else str(job.job_id)
        # USR2 comes at the run limit. Termination starts with INT, which is no Ctrl-C here.
        self.signals = (signal.SIGUSR2,) if interactive else (signal.SIGUSR2, signal.SIGINT)

    def time_left(self) -> float | None:
        # Not its time_left, which is in whole minutes, and counts to an estimate if there is one.
        shown = run("bjobs", "-noheader", "-o", "runtimelimit run_time", self._id)
        match = re.match(r"\s*(\d[\d.:]*)\S*\s+(\d[\d:]*)", shown)
        return _seconds(match[1], 60) - _seconds(match[2], 1) if match else None

    def kill_timer(self) -> KillTimer:
        remedy = "ask for a longer JOB_TERMINATE_INTERVAL, or save more often"
        return KillTimer(launcher="LSF", seconds=20, remedy=remedy)

    def cause(self, notice: Notice) -> str | None:
        if origin_of(notice) is not Origin.SIGNAL:
            return None
        try:
            left = self.time_left()
        except ReprieveError:
            left = None
        # A job shows as running until it is dead, and brequeue would undo a bkill.
        if notice.reason in self.fatal:
            return TIMEOUT if left is not None and left <= 0 else CANCELLATION
        return TIMEOUT if left is not None and left <= _NEAR_S else None

    def findings(self, settings: Settings) -> list[Finding]:
        subject = f"LSF job {self._id} cannot requeue itself"
        try:
            self.time_left()
        except ReprieveError as error:
            remedy = "make bjobs and brequeue work here, or set time_limit"
            return [Finding("requeue", f"{subject} or see its limit: {error}", remedy)]
        if self._interactive and settings.requeue:
            return [Finding("requeue", f"{subject}: it is interactive", "submit it without -I")]
        return []

    @hookimpl(trylast=True)
    def reprieve_requeue(self) -> bool:
        if self._interactive:
            raise ReprieveError("the job is interactive")
        run("brequeue", self._id)
        return True


def _seconds(shown: str, unit: float) -> float:
    """A site may have bjobs print HH:MM:SS."""
    if ":" not in shown:
        return float(shown) * unit
    return sum(float(field) * 60.0**i for i, field in enumerate(reversed(shown.split(":"))))
