"""submitit, which Hydra's launcher uses too, on Slurm or with its local executor.

submitit's signal handler would requeue the job at once, from rank 0, while the other ranks go on
training. So a guard takes the signal, and does that handler's work after the commit.

This is the only module that uses submitit's private API. `tests/system/test_submitit.py` fails if
that API changes.
"""

from __future__ import annotations

import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reprieve.cluster.commands import int_variable, port_for, variable
from reprieve.cluster.parent_launcher import KillTimer
from reprieve.cluster.scheduler import TIMEOUT, BaseScheduler
from reprieve.cluster.slurm import Slurm
from reprieve.errors import ReprieveError
from reprieve.event import Finding
from reprieve.hooks import hookimpl
from reprieve.job import Job
from reprieve.notice import Notice, Origin, origin_of
from reprieve.settings import Settings
from reprieve.util import processes, units

# The local executor starts its tasks again if one of them exits with this status.
_LOCAL_REQUEUE_STATUS = 144
# The local executor's clock starts a little before this process's does.
_LOCAL_CLOCK_SLACK_S = 2


def find(environ: Mapping[str, str], slurm: Slurm | None) -> Submitit | None:
    """`slurm` is the scheduler of the Slurm job that this process is in, if it is in one."""
    executor = variable(environ, "SUBMITIT_EXECUTOR")
    if executor == "slurm" and slurm is not None:
        return Submitit(slurm, environ)
    if executor == "local" and variable(environ, "SUBMITIT_LOCAL_JOB_ID"):
        return Submitit(_LocalExecutor(environ), environ)
    return None


class _LocalExecutor(BaseScheduler):
    """submitit's stand-in for Slurm, which runs the tasks on one machine."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        job_id = environ["SUBMITIT_LOCAL_JOB_ID"]
        rank = int_variable(environ, "SUBMITIT_LOCAL_GLOBALID")
        job = Job(
            scheduler="submitit",
            job_id=job_id,
            rank=rank,
            local_rank=rank,
            world_size=int_variable(environ, "SUBMITIT_LOCAL_NTASKS", default=1),
            port=port_for(job_id),
        )
        super().__init__(job)
        self._limit = int_variable(environ, "SUBMITIT_LOCAL_TIMEOUT_S")
        self._lead = int_variable(environ, "SUBMITIT_LOCAL_SIGNAL_DELAY_S")

    def time_left(self) -> float | None:
        return self._limit - processes.process_age() if self._limit else None

    def cause(self, notice: Notice) -> str | None:
        left = self.time_left()
        is_warning_due = left is not None and left <= self._lead + _LOCAL_CLOCK_SLACK_S
        return TIMEOUT if origin_of(notice) is Origin.SIGNAL and is_warning_due else None

    def reprieve_requeue(self) -> bool:
        return True  # The exit status does the asking.

    def exit_code(self, usual: int, *, again: bool) -> int:
        return _LOCAL_REQUEUE_STATUS if again else usual


class Submitit(BaseScheduler):
    """Adds submitit's bookkeeping to the scheduler that really runs the job."""

    def __init__(self, executor: Slurm | _LocalExecutor, environ: Mapping[str, str]) -> None:
        super().__init__(executor.job)
        self._executor = executor
        self.counts_requeues = executor.counts_requeues
        self._signal = _preemption_signal(environ)
        self.signals = (self._signal,)
        self._handler = _installed_handler(self._signal)
        if self._handler is not None:
            self.handlers = (self._handler.checkpoint_and_try_requeue, self._handler.bypass)
        self._has_timed_out = False

    def time_left(self) -> float | None:
        return self._executor.time_left()

    def overtime(self) -> float:
        return self._executor.overtime()

    def kill_timer(self) -> KillTimer | None:
        return self._executor.kill_timer()

    def findings(self, settings: Settings) -> list[Finding]:
        findings = self._executor.findings(settings)
        if self._handler is None:
            problem = (
                f"submitit's handler of {self._signal.name} is not in this process, so the guard "
                "can neither hold back its requeue nor count its time-outs"
            )
            remedy = "enter the guard in the submitted function, with one task for each rank"
            findings.append(Finding("requeue", problem, remedy))
        elif settings.requeue and self._handler._delayed._timeout_countdown < 1:
            problem = "submitit allows no more time-outs, so this job ends for good at its limit"
            remedy = "raise max_num_timeout (with Hydra, hydra.launcher.max_num_timeout)"
            findings.append(Finding("requeue", problem, remedy))
        return findings

    def cause(self, notice: Notice) -> str:
        cause = self._executor.classify(notice)
        self.how_cancelled = self._executor.how_cancelled
        # The requeue comes next, and only a time-out counts against max_num_timeout.
        self._has_timed_out = cause == TIMEOUT
        return cause

    @hookimpl(trylast=True)
    def reprieve_requeue(self) -> bool:
        if self._handler is not None:
            submission_file = self._handler._job_paths.submitted_pickle
            self._write_next_submission(self._handler._delayed, submission_file)
        return self._executor.reprieve_requeue()

    def _write_next_submission(self, submission: Any, path: Path) -> None:
        """Replace the pickled `DelayedSubmission` with the one that the next attempt is to run."""
        timeouts_left = submission._timeout_countdown
        if self._has_timed_out:
            timeouts_left -= 1
        if timeouts_left < 0:
            raise ReprieveError("it has timed out too often for submitit; raise max_num_timeout")

        function = submission.function
        if hasattr(function, "checkpoint") or hasattr(function, "__submitit_checkpoint__"):
            next_submission = submission._checkpoint_function()
            if next_submission is None:
                raise ReprieveError("the submitted function's checkpoint() returned None")
        else:
            # A guard makes any function resumable, so the function is submitted again as it was.
            # It is read from the file, because it may have changed its arguments in memory.
            next_submission = type(submission).load(path)
        next_submission.set_timeout(submission._timeout_min, timeouts_left)
        with _submitit_utils().temporary_save_path(path) as draft:
            next_submission.dump(draft)

    def leave(self, *, again: bool) -> None:
        """Record an error as this task's result, unless another attempt is to come.

        submitit records nothing for a `SystemExit`, and somebody may be waiting in `job.result()`.
        """
        if self._handler is None or again:
            return
        message = "reprieve.Preempted: the run was stopped and not requeued; its log says why"
        utils = _submitit_utils()
        with utils.temporary_save_path(self._handler._job_paths.result_pickle) as draft:
            utils.cloudpickle_dump(("error", message), draft)

    def exit_code(self, usual: int, *, again: bool) -> int:
        return self._executor.exit_code(usual, again=again)


def _preemption_signal(environ: Mapping[str, str]) -> signal.Signals:
    try:
        return units.one_signal(variable(environ, "SUBMITIT_PREEMPT_SIGNAL") or "USR2")
    except ValueError:
        return signal.SIGUSR2


def _installed_handler(number: signal.Signals) -> Any:
    """Return submitit's `SignalHandler` if one of its methods handles the signal, or else None."""
    instance = getattr(signal.getsignal(number), "__self__", None)
    return instance if hasattr(instance, "_delayed") else None


def _submitit_utils() -> Any:
    # submitit is no dependency of Reprieve, but it has been imported wherever its handler is.
    return sys.modules["submitit.core.utils"]
