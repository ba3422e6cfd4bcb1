"""The shared memory through which `reprieve run` sees a worker.

It is a file with no name: a page of counters, and after it the guard's reports as lines of JSON.
The launcher holds it open, so it outlives the worker and goes with the launcher.
"""

from __future__ import annotations

import contextlib
import enum
import faulthandler
import json
import mmap
import os
from collections.abc import Mapping
from typing import Any

import attrs

VARIABLE = "_REPRIEVE_LAUNCHER"
PAGE = 4096
# A real-time signal that makes a worker write its stacks. faulthandler needs no GIL for that.
DUMP = 40

# The counters. PHASE holds only while PHASE_AT is STEPS: a quiet step writes nothing but STEPS.
TOKEN, PID, STEPS, POINT, PHASE, PHASE_AT, PULSE, COLLECTIVES, BUSY, REGROUP = range(10)


class Phase(enum.IntEnum):
    STARTUP = 0
    STEP = 1
    SAVE = 2
    EVALUATION = 3
    OUTSIDE = 4  # the guard has finished
    PLUGIN = 5  # a step at which a plugin is called, such as a profiler


@attrs.frozen(kw_only=True)
class Launcher:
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
    def current(cls, environ: Mapping[str, str] = os.environ) -> Launcher | None:
        with contextlib.suppress(KeyError, ValueError, TypeError):
            return cls(**json.loads(environ[VARIABLE]))
        return None


def counters(descriptor: int) -> Any:
    return memoryview(mmap.mmap(descriptor, PAGE)).cast("q")


class Beacon:
    """A guard's end. With no launcher, its counters are private and its reports go nowhere."""

    def __init__(self) -> None:
        self.launcher: Launcher | None = None
        self.cells: Any = memoryview(bytearray(PAGE)).cast("q")
        launcher = Launcher.current()
        # In another container, the path may lead nowhere, or to somebody else's file.
        with contextlib.suppress(OSError, ValueError):
            if launcher is not None:
                self._attach(launcher)

    def _attach(self, launcher: Launcher) -> None:
        with open(launcher.beacon, "r+b") as file:
            cells = counters(file.fileno())
        # A process that a worker starts has the variable too.
        if cells[TOKEN] == launcher.token and cells[PID] in (0, os.getpid()):
            self.launcher, self.cells = launcher, cells

    def arm(self, **facts: Any) -> None:
        """The guard has its signals. It starts from nothing, whatever one before it has said."""
        if self.launcher is None:
            return
        if not self.cells[PID]:
            faulthandler.register(DUMP, os.open(self.launcher.stacks, os.O_WRONLY | os.O_APPEND))
        self.tell(armed=True, **facts)
        self.cells[PID] = os.getpid()

    def tell(self, **facts: Any) -> None:
        if self.launcher is not None:
            with contextlib.suppress(OSError), open(self.launcher.beacon, "ab", 0) as file:
                file.write(json.dumps(facts).encode() + b"\n")
