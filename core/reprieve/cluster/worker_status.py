"""The shared memory through which `reprieve run` sees a worker.

It is a file with no name: a page of counters, and after it the guard's reports as lines of JSON.
The launcher holds it open, so it outlives the worker and goes with the launcher.
"""

from __future__ import annotations

import contextlib
import enum
import faulthandler
import json
import math
import mmap
import os
import time
from collections.abc import Mapping
from typing import Any

import attrs

from reprieve.checkpoint.timing import PastTimings
from reprieve.notice import Notice, encode_notice

VARIABLE = "_REPRIEVE_LAUNCHER"
PAGE = 4096
# A real-time signal that makes a worker write its stacks. faulthandler needs no GIL for that.
DUMP = 40

# The counters. PHASE holds only while PHASE_AT is STEPS: a quiet step writes nothing but STEPS.
TOKEN, PID, STEPS, POINT, PHASE, PHASE_AT, BEATS, COLLECTIVES, BUSY, NEW_NODES = range(10)


class Phase(enum.IntEnum):
    STARTUP = 0
    STEP = 1
    SAVE = 2
    EVALUATION = 3
    OUTSIDE = 4  # the guard has finished
    PLUGIN = 5  # a step at which a plugin is called, such as a profiler


@attrs.frozen(kw_only=True)
class LauncherInfo:
    """What it tells a worker. Times are on the monotonic clock, which all processes share."""

    pid: int
    token: int = 0
    beacon: str = ""  # this and the next two are paths
    stacks: str = ""
    slots: list[str] = attrs.field(factory=list)  # for snapshots; none if they are off
    share: float  # of the training time, that snapshots may cost
    began: float
    deadline: float | None
    kill_after: float | None  # from a notice, if the user has limited that

    @classmethod
    def current(cls, environ: Mapping[str, str] = os.environ) -> LauncherInfo | None:
        with contextlib.suppress(KeyError, ValueError, TypeError):
            return cls(**json.loads(environ[VARIABLE]))
        return None


def counters(descriptor: int) -> Any:
    return memoryview(mmap.mmap(descriptor, PAGE)).cast("q")


class StatusWriter:
    """A guard's end. With no launcher, its counters are private and its reports go nowhere."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.launcher: LauncherInfo | None = None
        self.counters: Any = memoryview(bytearray(PAGE)).cast("q")
        launcher = LauncherInfo.current(environ)
        # In another container, the path may lead nowhere, or to somebody else's file.
        with contextlib.suppress(OSError, ValueError):
            if launcher is not None:
                self._attach(launcher)

    def _attach(self, launcher: LauncherInfo) -> None:
        with open(launcher.beacon, "r+b") as file:
            shared = counters(file.fileno())
        # A process that a worker starts has the variable too.
        if shared[TOKEN] == launcher.token and shared[PID] in (0, os.getpid()):
            self.launcher, self.counters = launcher, shared

    def report_start(self, *, signals: list[int], grace: float) -> None:
        """The guard has its signal handlers. What an earlier guard reported no longer holds."""
        if self.launcher is None:
            return
        if not self.counters[PID]:
            faulthandler.register(DUMP, os.open(self.launcher.stacks, os.O_WRONLY | os.O_APPEND))
        self._tell(armed=True, signals=signals, grace=grace)
        self.counters[PID] = os.getpid()

    def report_run(
        self,
        *,
        directory: str,
        attempt: int,
        session: str,
        requeue_settings: dict[str, Any],
        past: PastTimings,
    ) -> None:
        run = {"directory": directory, "attempt": attempt, "session": session}
        limits = {"caps": requeue_settings, "longest": past.longest, "hung_at": past.hung_at}
        self._tell(run=run | limits)

    def report_stop(self, stop: Notice, grace: float) -> None:
        self._tell(stop=encode_notice(stop), stop_grace=grace if grace < math.inf else None)

    def report_save(self, seconds: float) -> None:
        self._tell(saved_in=seconds)

    def report_exit(
        self, outcome: str, error: str | None, exit_code: int, *, secondary: bool
    ) -> None:
        """`secondary` means that this rank ends only because something else failed first."""
        facts = {"outcome": outcome, "why": error, "exit_code": exit_code}
        self._tell(**facts, secondary=secondary, at=time.time())

    def report_requeue(self, *, requeued: bool, exit_code: int) -> None:
        self._tell(requeued=requeued, exit_code=exit_code)

    def report_closed(self) -> None:
        self._tell(closed=True)

    def _tell(self, **facts: Any) -> None:
        if self.launcher is not None:
            with contextlib.suppress(OSError), open(self.launcher.beacon, "ab", 0) as file:
                file.write(json.dumps(facts).encode() + b"\n")
