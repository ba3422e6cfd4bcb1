"""submitit, and so Hydra's launcher: on Slurm or with its local executor.

Its own handler would requeue at once, from rank 0, while the others go on training. A guard takes
the signal, and does after the commit what that handler does. This is the only module that uses
submitit's private parts; `tests/test_submitit.py` fails if they change.
"""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Mapping
from typing import Any

from reprieve.cluster.commands import number, port_for, text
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

_LOCAL_REQUEUE = 144


def find(environ: Mapping[str, str], slurm: Slurm | None) -> Submitit | None:
    executor = text(environ, "SUBMITIT_EXECUTOR")
    if executor == "slurm" and slurm is not None:
        return Submitit(slurm, environ)
    if executor == "local" and text(environ, "SUBMITIT_LOCAL_JOB_ID"):
        return Submitit(_Local(environ), environ)
    return None


class _Local(BaseScheduler):
    """The local executor starts its tasks again if one of them exits with 144."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        job_id, rank = environ["SUBMITIT_LOCAL_JOB_ID"], number(environ, "SUBMITIT_LOCAL_GLOBALID")
        size = number(environ, "SUBMITIT_LOCAL_NTASKS", default=1)
        place: dict[str, Any] = {"rank": rank, "local_rank": rank, "world_size": size}
        super().__init__(Job(scheduler="submitit", job_id=job_id, port=port_for(job_id), **place))
        self._limit = number(environ, "SUBMITIT_LOCAL_TIMEOUT_S")
        self._lead = number(environ, "SUBMITIT_LOCAL_SIGNAL_DELAY_S")

    def time_left(self) -> float | None:
        return self._limit - processes.process_age() if self._limit else None

    def cause(self, notice: Notice) -> str | None:
        left = self.time_left()
        warned = origin_of(notice) is Origin.SIGNAL and left is not None and left <= self._lead + 2
        return TIMEOUT if warned else None

    def reprieve_requeue(self) -> bool:
        return True

    def exit_code(self, usual: int, *, again: bool) -> int:
        return _LOCAL_REQUEUE if again else usual


class Submitit(BaseScheduler):
    def __init__(self, under: Slurm | _Local, environ: Mapping[str, str]) -> None:
        super().__init__(under.job)
        self._under, self.counts_requeues = under, under.counts_requeues
        self._timed_out = False
        self._signal = signal.SIGUSR2
        with contextlib.suppress(ValueError):
            self._signal = units.one_signal(text(environ, "SUBMITIT_PREEMPT_SIGNAL") or "USR2")
        self.signals = (self._signal,)
        owner = getattr(signal.getsignal(self._signal), "__self__", None)
        self._handler: Any = owner if hasattr(owner, "_delayed") else None
        if self._handler is not None:
            self.handlers = (self._handler.checkpoint_and_try_requeue, self._handler.bypass)

    def time_left(self) -> float | None:
        return self._under.time_left()

    def kill_timer(self) -> KillTimer | None:
        return self._under.kill_timer()

    def overtime(self) -> float:
        return self._under.overtime()

    def exit_code(self, usual: int, *, again: bool) -> int:
        return self._under.exit_code(usual, again=again)

    def verdict(self, notice: Notice) -> str:
        cause = self._under.classify(notice)
        self._timed_out, self.how_cancelled = cause == TIMEOUT, self._under.how_cancelled
        return cause

    def findings(self, settings: Settings) -> list[Finding]:
        found = self._under.findings(settings)
        if self._handler is None:
            problem = (
                f"submitit's handler of {self._signal.name} is not in this process, so the guard "
                "can neither hold back its requeue nor count its time-outs"
            )
            remedy = "enter the guard in the submitted function, with one task for each rank"
            found.append(Finding("requeue", problem, remedy))
        elif settings.requeue and self._handler._delayed._timeout_countdown < 1:
            problem = "submitit allows no more time-outs, so this job ends for good at its limit"
            remedy = "raise max_num_timeout (with Hydra, hydra.launcher.max_num_timeout)"
            found.append(Finding("requeue", problem, remedy))
        return found

    @hookimpl(trylast=True)
    def reprieve_requeue(self) -> bool:
        if self._handler is not None:
            self._resubmit(self._handler._delayed, self._handler._job_paths.submitted_pickle)
        return self._under.reprieve_requeue()

    def _resubmit(self, delayed: Any, path: Any) -> None:
        countdown = delayed._timeout_countdown - self._timed_out
        if countdown < 0:
            raise ReprieveError("it has timed out too often for submitit; raise max_num_timeout")
        if any(
            hasattr(delayed.function, name) for name in ("checkpoint", "__submitit_checkpoint__")
        ):
            following = delayed._checkpoint_function()
            if following is None:
                raise ReprieveError("the submitted function's checkpoint() returned None")
        else:
            # The guard makes any function resumable. From the file, as its arguments may change.
            following = type(delayed).load(path)
        following.set_timeout(delayed._timeout_min, countdown)
        with _utils().temporary_save_path(path) as draft:
            following.dump(draft)

    def leave(self, *, again: bool) -> None:
        """submitit records nothing for a `SystemExit`, and somebody may be waiting for it."""
        if self._handler is not None and not again:
            said = "reprieve.Preempted: the run was stopped and not requeued; its log says why"
            with _utils().temporary_save_path(self._handler._job_paths.result_pickle) as draft:
                _utils().cloudpickle_dump(("error", said), draft)


def _utils() -> Any:
    return sys.modules["submitit.core.utils"]
