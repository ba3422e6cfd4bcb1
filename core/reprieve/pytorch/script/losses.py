"""What a resume would lose."""

from __future__ import annotations

from types import CodeType
from typing import Literal

import attrs

from reprieve.pytorch.script.expressions import Path


@attrs.frozen(kw_only=True)
class Origin:
    """The loop that carries something."""

    code: CodeType
    line: int
    head: int  # The offset at which a round of the loop starts.


@attrs.frozen(kw_only=True)
class LostVariable:
    """A value that the loop carries from one step to the next, and that no resume restores.

    rebound      The loop assigns it, so it has to be kept under a key of the state.
    in place     The loop changes its object, which has to be put into the state.
    overwritten  It is in the state, but the code at the top of an epoch replaces what was restored.
    """

    path: Path
    how: Literal["rebound", "in place", "overwritten"]
    origin: Origin
    is_scalar: bool = False
    is_made_in_block: bool = False  # Whether it gets its first value only inside the guard.
    is_set_in_block: bool = False  # Whether the block assigns it on the way to the loop.
    is_set_each_epoch: bool = False
    is_changed_after_step: bool = (
        False  # Whether that happens between run.step() and the next step.
    )

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def key(self) -> object:
        """Two losses with the same key are one to the user."""
        return self.name


@attrs.frozen(kw_only=True)
class RestartedLoop:
    """A loop or an iterator that starts from its beginning after a resume."""

    function: str  # One of "enumerate", "islice", "zip", "cycle", "range", "count" and "iter".
    name: str  # The variable that has the count, or else the function.
    origin: Origin
    remedy: str
    index: Path | None = None
    # It is the innermost loop, and is harmless if it always has the same index at a safe point.
    may_be_one_step: bool = False

    @property
    def key(self) -> object:
        return self.name, self.origin.line


Loss = LostVariable | RestartedLoop
