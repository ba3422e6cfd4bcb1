"""The one place where the launcher's main thread waits: for signals, workers and its own threads.

The main thread must stay responsive, so it never calls a store or a disk that may hang. It gives
such a call to `EventLoop.submit`, and goes on waiting here.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from reprieve.util import threads
from reprieve.util.clock import AwakeClock
from reprieve.util.ctrl_c import CtrlCCounter

T = TypeVar("T")

TICK_S = 0.2


class EventLoop:
    def __init__(self) -> None:
        self.clock = AwakeClock()
        self.signals: list[int] = []  # Each signal is listed once, in the order of arrival.
        self.second_ctrl_c = False
        self._ctrl_c = CtrlCCounter()
        self._wakeup_reader, self._wakeup_writer = os.pipe()
        os.set_blocking(self._wakeup_writer, False)
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)

    def handle_signals(self, numbers: Iterable[int]) -> None:
        """From now on, add these signals to `signals` when they arrive."""
        # nohup and a shell's `&` make a program ignore these on purpose, so they stay ignored.
        may_be_ignored = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
        for number in numbers:
            if number in may_be_ignored and signal.getsignal(number) is signal.SIG_IGN:
                continue
            signal.signal(number, self._record)

    def _record(self, number: int, frame: object) -> None:
        if number not in self.signals:
            self.signals.append(number)
        if number == signal.SIGINT:
            self.second_ctrl_c = self._ctrl_c.press()

    def wake(self) -> None:
        """Make `wait` return. Any thread may call this."""
        with contextlib.suppress(OSError):
            os.write(self._wakeup_writer, b"\0")

    def wait(self, files: Iterable[Any] = (), seconds: float = TICK_S) -> None:
        """Wait up to `seconds` for a signal, a call of `wake`, or data in one of `files`."""
        readable, _, _ = select.select([self._wakeup_reader, *files], [], [], seconds)
        if self._wakeup_reader in readable:
            os.read(self._wakeup_reader, 1 << 12)
        self.clock.tick()

    def submit(self, name: str, work: Callable[[], T]) -> Future[T]:
        """Run `work` on a daemon thread, and wake the loop once it has returned or raised.

        An executor would not do, since Python joins its threads at exit.
        """
        future: Future[T] = Future()

        def call() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
            self.wake()

        threads.start(name, call)
        return future


def reap_orphans() -> None:
    """Reap the orphans that the launcher inherits if it is a container's first process."""
    if os.getpid() != 1:
        return
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
