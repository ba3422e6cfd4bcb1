"""PBS: the limit from `qstat`. Only an operator may rerun a job, so a successor is submitted."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path

from reprieve.cluster.commands import port_for, run, text
from reprieve.cluster.parent_launcher import KillTimer
from reprieve.cluster.scheduler import CANCELLATION, TIMEOUT, BaseScheduler
from reprieve.errors import ReprieveError
from reprieve.event import Finding
from reprieve.hooks import hookimpl
from reprieve.job import Job
from reprieve.notice import Notice, Origin, origin_of
from reprieve.settings import Settings

# The server hears of the time used only every two minutes or so.
_STALE_S = 130.0
_PLACE = re.compile(
    r"(\w+_)?(RANK|WORLD_SIZE)$|MASTER_|OMPI_|PMIX?_|PALS_|MPI_LOCAL|TORCHELASTIC_|_REPRIEVE_"
    r"|CUDA_VISIBLE_DEVICES$"
)


def find(environ: Mapping[str, str], directory: str) -> PBS | None:
    """`directory` is the run's."""
    job_id = text(environ, "PBS_JOBID")
    if job_id is None:
        return None
    hosts: tuple[str, ...] = ()
    with contextlib.suppress(OSError, KeyError):
        hosts = tuple(dict.fromkeys(Path(environ["PBS_NODEFILE"]).read_text().split()))
    job = Job(
        scheduler="pbs",
        job_id=job_id,
        array_job_id=text(environ, "PBS_ARRAY_ID"),
        array_task_id=text(environ, "PBS_ARRAY_INDEX", "PBS_ARRAYID"),
        hosts=hosts,
        address=(*hosts, "127.0.0.1")[0],
        port=port_for(job_id),
    )
    return PBS(job, environ, directory)


class PBS(BaseScheduler):
    how_cancelled = "PBS is ending the job, as it does for qdel"
    fatal = ("SIGTERM",)

    def __init__(self, job: Job, environ: Mapping[str, str], directory: str) -> None:
        super().__init__(job)
        self._id = str(job.job_id)
        self._submitted_in = text(environ, "PBS_O_WORKDIR") or "."
        self._interactive = text(environ, "PBS_ENVIRONMENT") == "PBS_INTERACTIVE"
        self._directory = directory

    def _show(self) -> dict[str, str]:
        # A long value goes on after a tab on the next line.
        output = run("qstat", "-f", self._id).replace("\n\t", "")
        return dict(re.findall(r"^ +([\w.]+) = (.*)$", output, re.MULTILINE))

    def time_left(self) -> float | None:
        fields = self._show()
        limit = _seconds(fields.get("Resource_List.walltime"))
        if limit is None:
            return None
        used = _seconds(fields.get("resources_used.walltime")) or 0.0
        # By the clock where that can be read; a suspension stops the walltime and not the clock.
        since = used + _STALE_S
        with contextlib.suppress(KeyError, ValueError, OverflowError):
            since = min(since, max(used, time.time() - time.mktime(time.strptime(fields["stime"]))))
        return limit - since

    def kill_timer(self) -> KillTimer:
        remedy = "ask for a queue with a longer kill_delay, or save more often"
        return KillTimer(launcher="PBS", seconds=10, remedy=remedy)

    def cause(self, notice: Notice) -> str | None:
        if origin_of(notice) is not Origin.SIGNAL or notice.reason != "SIGTERM":
            return None
        # qdel, qrerun and a preemption all look like this, and none of them wants a successor.
        with contextlib.suppress(ReprieveError):
            if (left := self.time_left()) is not None and left <= 0:
                return TIMEOUT
        return CANCELLATION

    def _arguments(self) -> list[str]:
        """What the job was submitted with, less its dependencies."""
        if self._interactive:
            raise _Obstacle("it is interactive", "submit a script")
        if self.job.array_task_id is not None:
            raise _Obstacle("it is part of an array", "submit each task as a job of its own")
        if re.search(rf"(?<!\d){re.escape(self._id.partition('.')[0])}(?!\d)", self._directory):
            raise _Obstacle(
                "the run's folder has the job's id in it, and a successor gets a new id",
                "give a fixed folder",
            )
        fields = self._show()
        line = fields.get("Submit_arguments") or fields.get("submit_args") or ""
        words = re.sub(r"(?<!\S)-W ?depend=\S+", "", line).split()
        # qstat does not show where an argument with a space in it begins and ends.
        loose = any("-" not in (a[0], b[0]) for a, b in itertools.pairwise(words[:-1]))
        if not words or loose or not Path(self._submitted_in, words[-1]).is_file():
            raise _Obstacle(
                "its qsub command cannot be repeated",
                "submit a script file, and put options that have spaces in it as #PBS lines",
            )
        return words

    def findings(self, settings: Settings) -> list[Finding]:
        subject = f"PBS job {self._id} cannot submit a successor"
        try:
            self._arguments() if settings.requeue else self._show()
        except _Obstacle as obstacle:
            return [Finding("requeue", f"{subject}: {obstacle.problem}", obstacle.remedy)]
        except ReprieveError as error:
            remedy = "make qstat and qsub work here, or set time_limit"
            return [Finding("requeue", f"{subject} or see its limit: {error}", remedy)]
        return []

    @hookimpl(trylast=True)
    def reprieve_requeue(self) -> bool:
        after = f"depend=afterany:{self._id}"
        # With -V, every rank of the successor would inherit this rank's place in this job.
        env = {name: value for name, value in os.environ.items() if not _PLACE.match(name)}
        run("qsub", "-W", after, *self._arguments(), cwd=self._submitted_in, env=env)
        return True


class _Obstacle(ReprieveError):
    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(f"{problem}; {remedy}")
        self.problem, self.remedy = problem, remedy


def _seconds(shown: str | None) -> float | None:
    match = re.fullmatch(r"(\d+):(\d\d):(\d\d)", (shown or "").strip())
    return int(match[1]) * 3600.0 + int(match[2]) * 60 + int(match[3]) if match else None
