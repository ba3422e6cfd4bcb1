"""The state machine of one rank in one attempt. It has no I/O, no clock and no threads.

A preemption passes through the five states in order:

    ARMED         Training runs, and nobody has asked for anything.
    SIGNALLED     This rank has a notice. If it is a stop, the deadline is running.
    AGREED        This rank has reached the safe point that all ranks agreed on.
    CHECKPOINTED  The state of that safe point is committed, or needs no save. For a periodic
                  save, it may instead have been handed to a background thread.
    EXITED        The attempt is over, and has an `Outcome`.

A periodic save takes the same path, and then returns to ARMED.

The machine holds everything that decides how an attempt ends: the stop notice, the failure, and
the times by which the attempt must be over. `runtime/driver.py` feeds it from the training thread,
and `runtime/watchdog.py` ends the attempt when `Machine.abort_at` comes.

`Machine.stop` is what this rank has heard, so for a moment it may differ between ranks. What the
ranks do next depends only on inputs that all of them get alike (AGREE, CONTINUE and LEAVE). A
notice that reaches one rank a moment later therefore cannot split the group.
"""

from __future__ import annotations

import enum
import math

import attrs

from reprieve.notice import Notice, strongest

# Once an attempt is known to be lost, the training thread gets this long to leave by itself.
UNWIND_S = 2.0


class State(enum.Enum):
    """Where a rank is between a notice and its exit."""

    ARMED = "armed"
    SIGNALLED = "signalled"
    AGREED = "agreed"
    CHECKPOINTED = "checkpointed"
    EXITED = "exited"


class Input(enum.Enum):
    STOP = "stop notice"
    SAVE = "save request"
    AGREE = "agreed safe point reached"
    END = "end of block"
    COMMIT = "commit"
    HAND_OVER = "copy handed to the background"
    UNCHANGED = "nothing new to save"
    SKIP = "save skipped"
    CONTINUE = "continue"
    LEAVE = "leave"
    FINISH = "finish"
    ERROR = "error"
    DEADLINE = "deadline"


class Outcome(enum.Enum):
    FINISHED = "finished"
    PREEMPTED = "preempted"
    CUT_SHORT = "cut short"  # Preempted, and the steps since the last checkpoint are lost.
    FAILED = "failed"


@attrs.frozen
class Row:
    state: State
    input: Input
    stopping: bool | None  # True: only with a stop notice. False: only without. None: either way.
    next: State
    outcome: Outcome | None = None


_S, _I, _O = State, Input, Outcome

TABLE: tuple[Row, ...] = (
    Row(_S.ARMED, _I.STOP, None, _S.SIGNALLED),
    Row(_S.ARMED, _I.SAVE, None, _S.SIGNALLED),
    Row(_S.ARMED, _I.END, None, _S.AGREED),
    Row(_S.ARMED, _I.ERROR, None, _S.EXITED, _O.FAILED),
    Row(_S.ARMED, _I.DEADLINE, None, _S.EXITED, _O.FAILED),
    #
    Row(_S.SIGNALLED, _I.STOP, None, _S.SIGNALLED),
    Row(_S.SIGNALLED, _I.SAVE, None, _S.SIGNALLED),
    Row(_S.SIGNALLED, _I.AGREE, None, _S.AGREED),
    Row(_S.SIGNALLED, _I.END, None, _S.AGREED),
    Row(_S.SIGNALLED, _I.ERROR, False, _S.EXITED, _O.FAILED),
    Row(_S.SIGNALLED, _I.ERROR, True, _S.EXITED, _O.CUT_SHORT),
    Row(_S.SIGNALLED, _I.DEADLINE, False, _S.EXITED, _O.FAILED),
    Row(_S.SIGNALLED, _I.DEADLINE, True, _S.EXITED, _O.CUT_SHORT),
    #
    Row(_S.AGREED, _I.STOP, None, _S.AGREED),
    Row(_S.AGREED, _I.COMMIT, None, _S.CHECKPOINTED),
    Row(_S.AGREED, _I.HAND_OVER, None, _S.CHECKPOINTED),
    Row(_S.AGREED, _I.UNCHANGED, None, _S.CHECKPOINTED),
    Row(_S.AGREED, _I.SKIP, False, _S.ARMED),
    Row(_S.AGREED, _I.SKIP, True, _S.SIGNALLED),
    Row(_S.AGREED, _I.ERROR, False, _S.EXITED, _O.FAILED),
    Row(_S.AGREED, _I.ERROR, True, _S.EXITED, _O.CUT_SHORT),
    Row(_S.AGREED, _I.DEADLINE, False, _S.EXITED, _O.FAILED),
    Row(_S.AGREED, _I.DEADLINE, True, _S.EXITED, _O.CUT_SHORT),
    #
    Row(_S.CHECKPOINTED, _I.STOP, None, _S.CHECKPOINTED),
    Row(_S.CHECKPOINTED, _I.CONTINUE, False, _S.ARMED),
    Row(_S.CHECKPOINTED, _I.CONTINUE, True, _S.SIGNALLED),
    Row(_S.CHECKPOINTED, _I.LEAVE, True, _S.EXITED, _O.PREEMPTED),
    Row(_S.CHECKPOINTED, _I.FINISH, None, _S.EXITED, _O.FINISHED),
    Row(_S.CHECKPOINTED, _I.ERROR, False, _S.EXITED, _O.FAILED),
    Row(_S.CHECKPOINTED, _I.ERROR, True, _S.EXITED, _O.PREEMPTED),
    Row(_S.CHECKPOINTED, _I.DEADLINE, False, _S.EXITED, _O.FAILED),
    Row(_S.CHECKPOINTED, _I.DEADLINE, True, _S.EXITED, _O.PREEMPTED),
)


class IllegalInput(RuntimeError):
    """The table has no row for an input. That is a bug in Reprieve."""


def exit_reserve(grace: float) -> float:
    """Return the part of a grace period that is kept for the requeue and the exit."""
    return min(5.0, grace / 4)


@attrs.frozen(kw_only=True)
class Machine:
    """Each method returns the next machine. Times are readings of the caller's clock."""

    state: State = State.ARMED
    outcome: Outcome | None = None
    stop: Notice | None = None  # The strongest stop notice so far.
    deadline: float = math.inf  # When the kill that follows a stop notice will come.
    reserve: float = 0.0  # The `exit_reserve` of the notice that set the deadline.
    failure: str | None = None  # Why the attempt cannot go on, such as a lost rank.
    leave_by: float = math.inf  # When the training thread must have left after a failure.

    def feed(self, input: Input) -> Machine:
        """Follow the table. EXITED is final. A stop notice goes to `on_stop` instead."""
        if self.state is State.EXITED:
            return self
        for row in TABLE:
            applies = row.stopping in (None, self.stop is not None)
            if (row.state, row.input) == (self.state, input) and applies:
                return attrs.evolve(self, state=row.next, outcome=row.outcome)
        raise IllegalInput(f"no row for {input.name} in {self}")

    def on_stop(self, notice: Notice, *, grace: float, now: float) -> Machine:
        """Take in a stop notice whose kill comes in `grace` seconds. A repeat changes nothing."""
        if self.state is State.EXITED:
            return self
        if self.failure and self.stop is None:
            # A launcher signals the other ranks when one has failed. That is no preemption.
            return self._leaving_by(now + UNWIND_S)
        stop, deadline = strongest(self.stop, notice), now + grace
        # A source that counts down repeats the same deadline, to within a second.
        if stop is self.stop and deadline >= self.deadline - 1:
            return self
        stopping = attrs.evolve(self.feed(Input.STOP), stop=stop)
        if deadline < self.deadline:
            return attrs.evolve(stopping, deadline=deadline, reserve=exit_reserve(grace))
        return stopping

    def on_failure(self, reason: str, *, patience: float, now: float) -> Machine:
        """Take in that the attempt cannot go on. The first reason is the one that is kept.

        The training thread normally learns of it at its next safe point, and leaves with ERROR. It
        gets `patience` seconds for that, or just time to unwind if a kill is on its way.
        """
        failed = attrs.evolve(self, failure=self.failure or reason)
        return failed._leaving_by(now + (UNWIND_S if self.stop else patience))

    def _leaving_by(self, time: float) -> Machine:
        return attrs.evolve(self, leave_by=min(self.leave_by, time))

    @property
    def stopped(self) -> bool:
        """Whether the attempt has ended because of a stop notice."""
        return self.outcome in (Outcome.PREEMPTED, Outcome.CUT_SHORT)

    @property
    def save_by(self) -> float:
        """When a save that is under way is cut short. It may use up half of the reserve."""
        return self.deadline - self.reserve / 2

    @property
    def abort_at(self) -> float:
        """When the watchdog is to end the attempt, or the process if the attempt has ended."""
        if self.state is State.EXITED:
            # The script's own clean-up may use the time until the kill.
            return math.inf if self.outcome is Outcome.FINISHED else self.deadline
        if self.state in (State.AGREED, State.CHECKPOINTED):
            return min(self.leave_by, self.save_by)
        return min(self.leave_by, self.deadline - self.reserve)
