"""The life of one rank in one attempt, as a table. No I/O, no clock, no threads.

A preemption is ARMED, SIGNALLED, AGREED, CHECKPOINTED, EXITED. Every save takes the same path and
returns to ARMED if nobody asked to stop.

Two things are kept apart on purpose. `stopping` is what this rank has heard, and may differ between
ranks for a moment. What the ranks do next is decided by inputs that all of them get alike (TARGET,
GO_ON, LEAVE), so a notice that arrives a moment later on one rank cannot split the group.
"""

from __future__ import annotations

import enum
import math

import attrs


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
    TARGET = "target reached"
    END = "end of block"
    COMMIT = "commit"
    HAND_OVER = "copy handed to the background"
    GIVE_UP = "save given up"
    GO_ON = "go on"
    LEAVE = "leave"
    FINISH = "finish"
    ERROR = "error"
    DEADLINE = "deadline"


class Outcome(enum.Enum):
    FINISHED = "finished"
    PREEMPTED = "preempted"
    CUT_SHORT = "cut short"  # preempted, and the steps since the last checkpoint are lost
    FAILED = "failed"


@attrs.frozen
class Row:
    state: State
    input: Input
    stopping: bool | None  # None: either way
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
    Row(_S.SIGNALLED, _I.TARGET, None, _S.AGREED),
    Row(_S.SIGNALLED, _I.END, None, _S.AGREED),
    Row(_S.SIGNALLED, _I.ERROR, False, _S.EXITED, _O.FAILED),
    Row(_S.SIGNALLED, _I.ERROR, True, _S.EXITED, _O.CUT_SHORT),
    Row(_S.SIGNALLED, _I.DEADLINE, False, _S.EXITED, _O.FAILED),
    Row(_S.SIGNALLED, _I.DEADLINE, True, _S.EXITED, _O.CUT_SHORT),
    #
    Row(_S.AGREED, _I.STOP, None, _S.AGREED),
    Row(_S.AGREED, _I.COMMIT, None, _S.CHECKPOINTED),
    Row(_S.AGREED, _I.HAND_OVER, None, _S.CHECKPOINTED),
    Row(_S.AGREED, _I.GIVE_UP, False, _S.ARMED),
    Row(_S.AGREED, _I.GIVE_UP, True, _S.SIGNALLED),
    Row(_S.AGREED, _I.ERROR, False, _S.EXITED, _O.FAILED),
    Row(_S.AGREED, _I.ERROR, True, _S.EXITED, _O.CUT_SHORT),
    Row(_S.AGREED, _I.DEADLINE, False, _S.EXITED, _O.FAILED),
    Row(_S.AGREED, _I.DEADLINE, True, _S.EXITED, _O.CUT_SHORT),
    #
    Row(_S.CHECKPOINTED, _I.STOP, None, _S.CHECKPOINTED),
    Row(_S.CHECKPOINTED, _I.GO_ON, False, _S.ARMED),
    Row(_S.CHECKPOINTED, _I.GO_ON, True, _S.SIGNALLED),
    Row(_S.CHECKPOINTED, _I.LEAVE, True, _S.EXITED, _O.PREEMPTED),
    Row(_S.CHECKPOINTED, _I.FINISH, None, _S.EXITED, _O.FINISHED),
    Row(_S.CHECKPOINTED, _I.ERROR, False, _S.EXITED, _O.FAILED),
    Row(_S.CHECKPOINTED, _I.ERROR, True, _S.EXITED, _O.PREEMPTED),
    Row(_S.CHECKPOINTED, _I.DEADLINE, False, _S.EXITED, _O.FAILED),
    Row(_S.CHECKPOINTED, _I.DEADLINE, True, _S.EXITED, _O.PREEMPTED),
)


class IllegalInput(RuntimeError):
    """The driver fed an input that has no row: a fault in Reprieve."""


@attrs.frozen(kw_only=True)
class Machine:
    state: State = State.ARMED
    stopping: bool = False
    deadline: float = math.inf
    outcome: Outcome | None = None

    def feed(self, input: Input, *, deadline: float = math.inf) -> Machine:
        """The machine after `input`. A deadline only ever moves earlier, and EXITED is final."""
        if self.state is State.EXITED:
            return self
        for row in TABLE:
            if (row.state, row.input) == (self.state, input) and (
                row.stopping in (None, self.stopping)
            ):
                return Machine(
                    state=row.next,
                    stopping=self.stopping or input is Input.STOP,
                    deadline=min(self.deadline, deadline),
                    outcome=row.outcome,
                )
        raise IllegalInput(f"no row for {input.name} in {self}")
