"""Threads that take turns, under a fake clock that moves only when the test moves it.

Each simulated thread is a real thread, but only one of them runs at a time. It runs until it waits,
and then the next one that is ready gets its turn, in the order in which they were started. So the
same calls always give the same history.

The one exception is a call inside `SimulatedThread.may_block`. A plugin's agreement may wait for
other ranks by real means, so the other threads have to run while that call is under way.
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

from reprieve.testing.calls import format_stack

# Both times are real. A call that may block has the first to itself, before other threads run
# beside it. After the second, it is taken to be waiting for another rank if its thread is asleep.
_HEAD_START_S = 0.002
_BLOCKED_AFTER_S = 0.05

_local = threading.local()


class Killed(BaseException):
    """Unwinds a thread whose simulated process has exited."""


@attrs.define(eq=False)
class SimulatedProcess:
    simulation: Simulation
    started_at: float
    exit_code: int | None = None

    @property
    def is_alive(self) -> bool:
        return self.exit_code is None

    def exit(self, status: int) -> None:
        """End the process, unless it has ended already. Its threads get no further turn."""
        if self.is_alive:
            self.exit_code = status


def is_simulated() -> bool:
    """Whether the calling thread belongs to a simulation."""
    return hasattr(_local, "thread")


def current_thread() -> SimulatedThread:
    thread: SimulatedThread = _local.thread
    return thread


def _always() -> bool:
    return True


class SimulatedThread:
    """The thread itself calls `wait` and `may_block`. The rest is for its `Simulation`."""

    def __init__(self, process: SimulatedProcess, work: Callable[[], object]) -> None:
        self.process = process
        self.simulation = process.simulation
        self.real_thread = threading.Thread(target=self._main, name="reprieve-testing", daemon=True)
        self.is_done = False
        # The thread wants its next turn when this condition holds, or else at the fake time
        # `wake_at`. The condition is None while the thread is running.
        self.condition: Callable[[], object] | None = _always
        self.wake_at = math.inf
        # Inside `may_block`, this tells whether the call has any reason left to block.
        self.must_return: Callable[[], bool] | None = None
        self._work = work
        self._turns: queue.SimpleQueue[None] = queue.SimpleQueue()

    def _main(self) -> None:
        _local.thread = self
        try:
            if self.process.is_alive:
                self._work()
        except BaseException as error:
            if self.process.is_alive:
                self.simulation.errors.append(error)
        self.is_done = True
        self.simulation.note_end_of_turn()

    def wait(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Let others run until `condition` holds or `seconds` of fake time have passed.

        Return whether the condition holds. Raises `Killed` if the process has exited.
        """
        if self.process.is_alive and not condition():
            wake_at = math.inf if seconds is None else self.simulation.now + seconds
            self._wait_for_turn(condition, wake_at)
        self._raise_if_killed()
        return bool(condition())

    @contextlib.contextmanager
    def may_block(self, must_return: Callable[[], bool]) -> Iterator[None]:
        """Wrap a call that may wait for other ranks by real means, such as a `threading.Barrier`.

        `must_return` tells whether all ranks have made the same call, so that it has to return.
        """
        self.must_return = must_return
        try:
            yield
        finally:
            if self.process.is_alive:
                # Another thread may have been given the turn meanwhile.
                self._wait_for_turn(_always, math.inf)
            self.must_return = None
            self._raise_if_killed()

    def _wait_for_turn(self, condition: Callable[[], object], wake_at: float) -> None:
        self.wake_at = wake_at
        self.condition = condition  # This comes last, since it shows that the turn is over.
        self.simulation.note_end_of_turn()
        self._turns.get()

    def _raise_if_killed(self) -> None:
        if not self.process.is_alive:
            raise Killed

    def give_turn(self) -> None:
        self.condition = None
        self.wake_at = math.inf
        if self.real_thread.ident is None:
            self.real_thread.start()
        else:
            self._turns.put(None)

    @property
    def is_running(self) -> bool:
        """Whether the thread has the turn, or is still inside a call that may block."""
        return self.condition is None and not self.is_done

    def is_ready(self) -> bool:
        """Whether the thread is waiting for a turn, and its condition holds."""
        condition = self.condition
        return condition is not None and bool(condition())

    def is_blocked_on_other_ranks(self) -> bool:
        """Whether a running thread is rightly waiting for a rank that has yet to make its call."""
        must_return = self.must_return
        if must_return is not None and must_return():
            return False
        # A thread that is slow only because the machine is busy is not asleep.
        with contextlib.suppress(OSError, IndexError):
            stat = Path(f"/proc/self/task/{self.real_thread.native_id}/stat").read_text()
            return stat.rpartition(")")[2].split()[0] == "S"
        return True


class Simulation:
    """Hands out the turns and keeps the fake clock.

    Simulated threads may call `start_thread` and `note_end_of_turn`. Only the test's own thread
    calls the other methods. A turn that takes `patience_s` of real time fails the test.
    """

    def __init__(self, patience_s: float) -> None:
        self.now = 0.0
        self.errors: list[BaseException] = []  # They are raised on the test's thread.
        self._patience_s = patience_s
        self._threads: list[SimulatedThread] = []
        self._ended_turns: queue.SimpleQueue[None] = queue.SimpleQueue()

    def new_process(self) -> SimulatedProcess:
        return SimulatedProcess(self, started_at=self.now)

    def start_thread(
        self, process: SimulatedProcess, work: Callable[[], object]
    ) -> SimulatedThread:
        """Add a thread to `process`. It starts to run when it gets its first turn."""
        thread = SimulatedThread(process, work)
        self._threads.append(thread)
        return thread

    def note_end_of_turn(self) -> None:
        self._ended_turns.put(None)

    def run_until_idle(self) -> None:
        """Run the threads until nothing more can happen without a step, or without time."""
        while self._give_turns() or self._wait_for_blocking_calls():
            if self.errors:
                raise self.errors.pop(0)

    def advance(self, seconds: float) -> None:
        """Move the clock on, and stop it on the way wherever a thread's wait runs out."""
        end = round(self.now + seconds, 9)  # Without rounding, 0.1 + 0.2 would not be 0.3.
        while self.now < end:
            wake_ups = [thread.wake_at for thread in self._live() if thread.wake_at > self.now]
            self.now = min([end, *wake_ups])
            self.run_until_idle()

    def _live(self) -> list[SimulatedThread]:
        return [each for each in self._threads if each.process.is_alive and not each.is_done]

    def _give_turns(self) -> bool:
        """Give one turn to each thread that wants one, and return whether any did."""
        any_ran = False
        for thread in self._live():
            # An earlier turn of this round may have ended the thread's process.
            if not thread.process.is_alive or thread.condition is None:
                continue
            if thread.wake_at <= self.now or thread.is_ready():
                thread.give_turn()
                self._wait_for_end_of_turn(thread)
                any_ran = True
        return any_ran

    def _wait_for_end_of_turn(self, thread: SimulatedThread) -> None:
        """Wait until the thread waits, ends, or is in a call that may block."""
        give_up_at = time.monotonic() + self._patience_s
        while not self._stops_running(thread, _HEAD_START_S) and thread.must_return is None:
            self._check_patience(thread, give_up_at)

    def _wait_for_blocking_calls(self) -> bool:
        """Wait for the calls in `may_block` that can return. Return whether a thread is ready."""
        give_up_at = time.monotonic() + self._patience_s
        for thread in [each for each in self._live() if each.is_running]:
            while not self._stops_running(thread, _BLOCKED_AFTER_S):
                if self._is_any_ready():
                    return True
                if thread.is_blocked_on_other_ranks():
                    break
                self._check_patience(thread, give_up_at)
        return self._is_any_ready()

    def _is_any_ready(self) -> bool:
        return any(thread.is_ready() for thread in self._live())

    def _stops_running(self, thread: SimulatedThread, seconds: float) -> bool:
        """Wait for the thread to stop running, but give up if no turn ends for `seconds`."""
        with contextlib.suppress(queue.Empty):
            while thread.is_running:
                self._ended_turns.get(timeout=seconds)
        return not thread.is_running

    def _check_patience(self, thread: SimulatedThread, give_up_at: float) -> None:
        if time.monotonic() > give_up_at:
            raise AssertionError(
                f"a plugin has not returned within {self._patience_s:g} s of real time; give what "
                "it waits for a timeout, or raise patience_s. It is at:\n"
                + format_stack(thread.real_thread)
            )

    def join_killed_threads(self) -> list[threading.Thread]:
        """Unwind and join the threads of processes that have exited. Return the threads left.

        Once all processes have exited, the only threads left are those stuck in a plugin.
        """
        for thread in self._threads:
            if not thread.process.is_alive and thread.condition is not None:
                thread.give_turn()
                thread.real_thread.join(self._patience_s)
        self._threads = [thread for thread in self._threads if not thread.is_done]
        return [thread.real_thread for thread in self._threads]
