"""What a drill finds out."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from reprieve.diagnostics.drill.causes import Cause
from reprieve.diagnostics.drill.comparison import Difference

# These are the values of `FaultResult.result`.
PASSED = "passed"
FAILED = "failed"
NOT_TRIED = "not tried"
NOT_JUDGED = "not judged"  # The fault was injected, but the drill failed for another reason.


@attrs.define(kw_only=True)
class FaultResult:
    """What became of one fault. The JSON output has these fields, so they must not be renamed."""

    fault: str
    step: int | None = None  # The step at which it was injected.
    rank: int | None = None  # The rank that it was aimed at, if it was aimed at only one.
    resumed_from: int | None = None
    seconds: float | None = None  # The time from a notice to the exit.
    result: str = NOT_TRIED


class DrillFailure(Exception):
    """Ends a drill that does not pass. `output` has the last lines that the command printed."""

    def __init__(
        self, cause: Cause, difference: Difference | None = None, output: Sequence[str] = ()
    ) -> None:
        self.cause = cause
        self.difference = difference
        self.output = output


@attrs.define(kw_only=True)
class Results:
    """This is filled in as the drill goes, so that a failure leaves all that was known by then."""

    step_limit: int | None  # The value of `--steps` that repeats this drill.
    steps: int = 0  # The number of steps over which the runs are compared.
    ranks: int = 0
    grace: float | None = None
    faults: list[FaultResult] = attrs.field(factory=list)
    notes: list[str] = attrs.field(factory=list)
    failure: DrillFailure | None = None

    def add_note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
