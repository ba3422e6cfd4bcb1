"""Threads that take turns, under a clock that moves only when it is told to.

One runs at a time, until it waits, and they are tried in the order in which they were started. So
the same calls give the same history.
"""

from __future__ import annotations

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import attrs

from reprieve.testing.calls import whereabouts

# In real time: when others may run beside a call that can wait for them, and when it does wait.
_BRIEF_S, _ASLEEP_S = 0.002, 0.05

_local = threading.local()


class Killed(BaseException):
    """Unwinds a thread whose process is gone."""


@attrs.define(eq=False)
class Process:
    world: World
    born: float
    exit_code: int | None = None


def current() -> Task | None:
    return getattr(_local, "task", None)


def running() -> Task:
    task: Task = _local.task
    return task


class Task:
    """A thread of a `Process`."""

    def __init__(self, process: Process, work: Callable[[], object]) -> None:
        self.process, self.world, self._work = process, process.world, work
        self.ready: Callable[[], object] | None = lambda: True  # None: it is not waiting its turn
        self.until = math.inf
        self.done = False
        self.is_owed: Callable[[], bool] | None = None
        self.thread = threading.Thread(target=self._main, name="reprieve-testing", daemon=True)
        self._turns: queue.SimpleQueue[None] = queue.SimpleQueue()

    def _main(self) -> None:
        _local.task = self
        try:
            if self.process.exit_code is None:
                self._work()
        except BaseException as error:
            if self.process.exit_code is None:
                self.world.errors.append(error)
        self.done = True
        self.world.yielded.put(None)

    def resume(self) -> None:
        self.ready, self.until = None, math.inf
        if self.thread.ident is None:
            self.thread.start()
        else:
            self._turns.put(None)

    def wait(self, ready: Callable[[], object], seconds: float | None = None) -> bool:
        """Let others run until `ready`, or until `seconds` of the fake clock have passed."""
        if self.process.exit_code is None and not ready():
            self._park(ready, math.inf if seconds is None else self.world.now + seconds)
        if self.process.exit_code is not None:
            raise Killed
        return bool(ready())

    def _park(self, ready: Callable[[], object], until: float) -> None:
        self.until, self.ready = until, ready
        self.world.yielded.put(None)
        self._turns.get()

    @contextlib.contextmanager
    def outside(self, is_owed: Callable[[], bool]) -> Iterator[None]:
        """For a call that may wait for other ranks by real means. `is_owed`: all have come."""
        self.is_owed = is_owed
        try:
            yield
        finally:
            if self.process.exit_code is None:
                self._park(lambda: True, math.inf)  # its turn may have been taken meanwhile
            self.is_owed = None
            self.wait(lambda: True)

    @property
    def is_out(self) -> bool:
        return self.ready is None and not self.done

    def is_asleep(self) -> bool:
        """As opposed to kept from a processor by other work."""
        with contextlib.suppress(OSError, IndexError):
            stat = Path(f"/proc/self/task/{self.thread.native_id}/stat").read_text()
            return stat.rpartition(")")[2].split()[0] == "S"
        return True


class World:
    """Its methods are for the test's own thread, but for `start`."""

    def __init__(self, patience_s: float) -> None:
        self.now = 0.0
        self.contents: dict[str, str] = {}  # of the ranks' store
        self.errors: list[BaseException] = []
        self.yielded: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._patience_s = patience_s
        self._tasks: list[Task] = []

    def start(self, process: Process, work: Callable[[], object]) -> Task:
        self._tasks.append(task := Task(process, work))
        return task

    def settle(self) -> None:
        """Run until nothing more can happen without a step, or without time."""
        while self._take_turns() or self._await_calls():
            if self.errors:
                raise self.errors.pop(0)

    def advance(self, seconds: float) -> None:
        end = round(self.now + seconds, 9)
        while self.now < end:
            self.now = min([end, *(task.until for task in self._live() if task.until > self.now)])
            self.settle()

    def _live(self) -> list[Task]:
        return [task for task in self._tasks if task.process.exit_code is None and not task.done]

    def _take_turns(self) -> bool:
        moved = False
        for task in self._live():
            ready = task.ready if task.process.exit_code is None else None
            if ready is not None and (task.until <= self.now or ready()):
                task.resume()
                self._await_turn(task)
                moved = True
        return moved

    def _await_turn(self, task: Task) -> None:
        give_up = time.monotonic() + self._patience_s
        while not self._has_yielded(task, _BRIEF_S) and task.is_owed is None:
            self._check_patience(task, give_up)

    def _await_calls(self) -> bool:
        """Whether a thread has come back from `outside`. One that waits for a peer is left."""
        give_up = time.monotonic() + self._patience_s
        for task in [task for task in self._live() if task.is_out]:
            while not self._has_yielded(task, _ASLEEP_S):
                if self._any_ready():
                    return True
                if not (task.is_owed and task.is_owed()) and task.is_asleep():
                    break
                self._check_patience(task, give_up)
        return self._any_ready()

    def _any_ready(self) -> bool:
        return any((ready := task.ready) and ready() for task in self._live())

    def _has_yielded(self, task: Task, seconds: float) -> bool:
        with contextlib.suppress(queue.Empty):
            while task.is_out:
                self.yielded.get(timeout=seconds)
        return not task.is_out

    def _check_patience(self, task: Task, give_up: float) -> None:
        if time.monotonic() > give_up:
            raise AssertionError(
                f"a plugin has not returned within {self._patience_s:g} s of real time; give what "
                "it waits for a timeout, or raise patience_s. It is at:\n"
                + whereabouts(task.thread)
            )

    def bury(self) -> list[threading.Thread]:
        """Unwind the threads of processes that have ended. Returns those still in a plugin."""
        for task in self._tasks:
            if task.process.exit_code is not None and task.ready is not None:
                task.resume()
                task.thread.join(self._patience_s)
        self._tasks = [task for task in self._tasks if not task.done]
        return [task.thread for task in self._tasks]
