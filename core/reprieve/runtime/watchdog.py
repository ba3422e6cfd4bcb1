"""Ends an attempt whose training thread does not get to the end by itself in time.

The training thread may be in a long step, in a collective with a dead rank, or in a write to a
stalled disk. The machine says when time is up. The watchdog's thread then runs the same shutdown
that the training thread would have run, and ends the process.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from reprieve.machine import Machine, State
from reprieve.runtime.shared_machine import SharedMachine
from reprieve.util import threads


class Watchdog:
    """While its `with` block runs, `abort` is called with the reason once time is up."""

    def __init__(self, machine: SharedMachine, abort: Callable[[str], None]) -> None:
        self._machine, self._abort = machine, abort
        self._closed = False

    def __enter__(self) -> None:
        self._thread = threads.start("watchdog", self._watch)

    def __exit__(self, *error: object) -> None:
        with self._machine.changed:
            self._closed = True
            self._machine.changed.notify_all()
        self._thread.join()

    def _watch(self) -> None:
        machine = self._machine
        with machine.changed:
            while not self._closed and (left := machine.current.abort_at - time.monotonic()) > 0:
                machine.changed.wait(min(left, 3600))
            if self._closed:
                return
            reason = _why_late(machine.current)
        self._abort(reason)


def _why_late(machine: Machine) -> str:
    if machine.failure:
        return machine.failure
    if machine.state is State.AGREED:
        return "the save did not finish before the deadline"
    if machine.state is State.CHECKPOINTED:
        return "the clean-up did not finish before the deadline"
    return "no safe point came before the deadline"
