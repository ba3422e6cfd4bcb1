"""The state machine with a clock and threads around it: notices in, a deadline kept, one ending.

Any thread may bring a notice or end the attempt. Whichever moves the machine to EXITED carries the
ending out. The deadline thread never touches the store or the disk without a time limit.
"""

from __future__ import annotations

import collections
import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable

import attrs

from reprieve.errors import describe
from reprieve.machine import Input, Machine, Outcome, State
from reprieve.notice import Notice, kept_for_exit, strongest
from reprieve.runtime.attempt import Attempt
from reprieve.runtime.shutdown import Ending, conclude, exit_now
from reprieve.util import redact, threads

# How long a training thread gets to leave by itself, once the run is known to be over.
_UNWIND_S = 2.0


class Lifecycle:
    def __init__(self, attempt: Attempt, attend: Callable[[], None]) -> None:
        self.machine = Machine()
        self.stop: Notice | None = None
        self.trouble: str | None = None  # why the run cannot go on
        self.ending: Ending | None = None
        self.requeued = False
        self.wind_up: Callable[[float], None] = lambda seconds: None  # a save in the background
        self._attempt, self._attend = attempt, attend
        self._changed = threading.Condition()
        self._leave_by = self._margin = math.inf
        self._transitions: collections.deque[tuple[State, State]] = collections.deque()
        self._observing = threading.RLock()
        self._concluded = threading.Event()
        self._closed = False
        self._trainer = threading.get_ident()
        self._thread = threads.start("deadline", self._keep_deadline)

    def feed(self, *inputs: Input) -> None:
        with self._changed:
            for input in inputs:
                self._move(input)
        self._observe()

    def _move(self, input: Input, deadline: float = math.inf) -> None:
        old, self.machine = self.machine, self.machine.feed(input, deadline=deadline)
        if old.state is not self.machine.state:
            self._transitions.append((old.state, self.machine.state))
        self._changed.notify_all()

    def _observe(self) -> None:
        with self._observing:
            while self._transitions:
                old, new = self._transitions.popleft()
                self._attempt.plugins.observe("reprieve_on_transition", old=old, new=new)

    def hear_stop(self, notice: Notice, if_new: Callable[[Notice], None] | None = None) -> None:
        """Take a stop notice in. `if_new` is called, under the lock, unless it is a repeat."""
        grace = self._attempt.settings.grace if notice.grace is None else notice.grace
        deadline = time.monotonic() + grace
        self._attempt.heard.add(notice.reason)
        with self._changed:
            if self.ending or self._closed:
                return
            if self.trouble and not self.machine.stopping:
                # The launcher is clearing up after a failure. That is no preemption.
                self._hurry(_UNWIND_S)
                return
            stop = strongest(self.stop, notice)
            # A source that counts down repeats one deadline, give or take.
            if stop is self.stop and deadline >= self.machine.deadline - 1:
                return
            self.stop = stop
            if deadline < self.machine.deadline:
                self._margin = kept_for_exit(grace)
            self._move(Input.STOP, deadline)
            assert stop is not None
            left = grace if grace < math.inf else None
            self._attempt.beacon.tell(stop=stop.reason, stop_grace=left, wants_requeue=stop.requeue)
            if if_new is not None:
                if_new(notice)
        self._observe()

    def break_off(self, why: str, notice: Notice | None = None, *, at_once: bool = False) -> None:
        """The run cannot go on. The training thread may leave by itself, but not take for ever."""
        if notice is not None:
            self.hear_stop(notice)
        with self._changed:
            self.trouble = self._attempt.peers.lost = self.trouble or why
            hurried = at_once or self.machine.stopping
            self._hurry(_UNWIND_S if hurried else self._attempt.settings.grace)
        self._attend()

    def _hurry(self, seconds: float) -> None:
        self._leave_by = min(self._leave_by, time.monotonic() + seconds)
        self._changed.notify_all()

    def end(
        self, input: Input, why: str | None = None, notice: Notice | None = None, status: int = 1
    ) -> Ending:
        """Move to EXITED and carry the ending out, or wait for the thread that is doing so."""
        with self._changed:
            mine = self.ending is None
            if self.ending is None:
                self._move(input)
                outcome = self.machine.outcome
                assert outcome is not None, input
                code = self._attempt.settings.exit_code
                self.ending = Ending.of(outcome, notice or self.stop, why, code, status)
            ending = self.ending
        if mine:
            tell, secondary = self._attempt.beacon.tell, self.trouble is not None
            facts = {"outcome": ending.outcome.value, "why": why, "exit_code": ending.exit_code}
            tell(**facts, secondary=secondary, at=time.time())
            try:
                with contextlib.suppress(Exception):
                    ending = attrs.evolve(ending, traceback=self._traceback(input, why))
                left = (self.machine.deadline - time.monotonic()) / 2
                patience = _UNWIND_S if self.trouble else self._attempt.settings.grace
                self.wind_up(max(0.0, min(left, patience)))
                # A notice may come with no time at all. The requeue is still worth a try.
                deadline = max(self.machine.deadline, time.monotonic() + 1)
                self.requeued, self.ending = conclude(self._attempt, ending, deadline)
                if ending.stopped and self._attempt.journal.attempt:
                    tell(requeued=self.requeued, exit_code=self.ending.exit_code)
                if why is None:
                    self._observe()
                else:
                    threads.within(0.5, self._observe)
            finally:
                self._concluded.set()
        self._concluded.wait(60 + self._attempt.settings.grace)
        return self.ending

    def _traceback(self, input: Input, why: str | None) -> list[str]:
        """Of the error that is being handled, or of where training stands as time runs out."""
        if input is Input.DEADLINE:
            return redact.of_frame(sys._current_frames()[self._trainer])
        error = sys.exc_info()[1]
        return redact.of_error(error) if error is not None and describe(error) == why else []

    @property
    def save_by(self) -> float:
        """When a save that is under way will be cut short. It may use half of the margin."""
        return self.machine.deadline - (0 if self._margin == math.inf else self._margin / 2)

    def _due(self) -> float:
        if self.ending is not None:
            # All is recorded. Whatever is still running gets until the kill.
            finished = self.ending.outcome is Outcome.FINISHED
            busy_until = 0.0 if self._concluded.is_set() else time.monotonic() + 0.1
            return math.inf if finished else max(self.machine.deadline, busy_until)
        if self.machine.state in (State.AGREED, State.CHECKPOINTED):
            return min(self._leave_by, self.save_by)
        margin = 0 if self._margin == math.inf else self._margin
        return min(self._leave_by, self.machine.deadline - margin)

    def _keep_deadline(self) -> None:
        with self._changed:
            while not self._closed and (wait := self._due() - time.monotonic()) > 0:
                self._changed.wait(min(wait, 3600))
            if self._closed:
                return
            late = {
                State.AGREED: "the save did not finish before the deadline",
                State.CHECKPOINTED: "the clean-up did not finish before the deadline",
            }.get(self.machine.state, "no safe point came before the deadline")
        exit_now(self.end(Input.DEADLINE, self.trouble or late).status(self._attempt))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()
