"""The launcher's one place to wait: for signals, for its children, and for its own threads."""

from __future__ import annotations

import contextlib
import os
import select
import signal
from collections.abc import Iterable
from typing import Any

from reprieve.util.clock import AwakeClock
from reprieve.util.ctrl_c import CtrlCCounter

_TICK_S = 0.2


class Inbox:
    def __init__(self) -> None:
        self.clock = AwakeClock()
        self.signals: list[int] = []  # each once, in the order in which they came
        self.impatient = False  # Ctrl-C has been pressed twice
        self._ctrl_c = CtrlCCounter()
        self._read, self._write = os.pipe()
        os.set_blocking(self._write, False)
        signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)

    def take(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            # nohup and a shell's `&` mean what they say.
            meant = number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)
            if not (meant and signal.getsignal(number) is signal.SIG_IGN):
                signal.signal(number, self._record)

    def _record(self, number: int, frame: object) -> None:
        if number not in self.signals:
            self.signals.append(number)
        if number == signal.SIGINT:
            self.impatient = self._ctrl_c.press()

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            os.write(self._write, b"\0")

    def wait(self, others: Iterable[Any] = (), seconds: float = _TICK_S) -> None:
        if self._read in select.select([self._read, *others], [], [], seconds)[0]:
            os.read(self._read, 1 << 12)
        self.clock.tick()

    @staticmethod
    def reap_orphans() -> None:
        """A container's first process inherits them all."""
        with contextlib.suppress(ChildProcessError):
            while os.getpid() == 1 and os.waitpid(-1, os.WNOHANG)[0]:
                pass
