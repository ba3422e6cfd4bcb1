"""What a run records about itself: the events of its journal, and findings about its set-up."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs


@attrs.frozen(kw_only=True)
class Event:
    """One line of the journal. `docs/reference/run-folder.md` lists the kinds and their details."""

    kind: str
    time: float
    attempt: int
    step: int
    details: Mapping[str, Any] = attrs.field(factory=dict)


@attrs.frozen
class Finding:
    """A problem with the set-up that will cost a checkpoint or an attempt.

    `check` is the name under which the manual lists the problem.
    """

    check: str
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.problem}; {self.remedy}"
