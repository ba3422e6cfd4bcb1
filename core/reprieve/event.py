"""Something about the set-up that will cost a checkpoint or an attempt."""

from __future__ import annotations

import attrs


@attrs.frozen
class Finding:
    """`check` is one of the names in `docs/doctor.md`."""

    check: str
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.problem}; {self.remedy}"
