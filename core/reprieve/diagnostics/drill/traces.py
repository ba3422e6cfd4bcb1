"""What the ranks have written down (see `backend/probe.py`), and where two runs first differ."""

from __future__ import annotations

import contextlib
import fnmatch
import json
import math
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

Record = dict[str, Any]

_OF_THE_CLOCK = re.compile(r"(^|[_/.])(\w*time|seconds?|secs?|elapsed|duration|speed)(_[^/]*)?$")


class Trace:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: dict[Path, int] = {}
        self._first: dict[tuple[int, str, int], Record] = {}
        self.records: list[Record] = []

    def poll(self) -> list[Record]:
        """The new records. Each gets its `rank`."""
        new = []
        for path in self._folder.glob("trace-*.jsonl"):
            with path.open("rb") as file:
                file.seek(self._read.get(path, 0))
                whole, newline, _ = file.read().rpartition(b"\n")
            self._read[path] = self._read.get(path, 0) + len(whole + newline)
            for line in whole.splitlines():
                with contextlib.suppress(ValueError):
                    new.append(json.loads(line) | {"rank": int(path.stem.partition("-")[2])})
        for record in new:
            self._first.setdefault((record["rank"], record["at"], record["step"]), record)
        self.records += new
        return new

    def at(self, place: str, **facts: Any) -> list[Record]:
        return [r for r in self.records if r["at"] == place and facts.items() <= r.items()]

    def get(self, rank: int, place: str, step: int) -> Record | None:
        return self._first.get((rank, place, step))

    def twin(self, record: Record) -> Record | None:
        """This run's record of the same rank, at the same place."""
        return self.get(record["rank"], record["at"], record["step"])

    def processes(self, after: int) -> list[int]:
        """On this machine, of the attempts after that one."""
        starts = self.at("start", host=socket.gethostname())
        return [record["pid"] for record in starts if record["attempt"] > after]

    @property
    def steps(self) -> int:
        return min((record["step"] for record in self.at("end")), default=0)

    @property
    def finished(self) -> bool:
        return not self.at("end", finished=False)

    @property
    def epoch_end(self) -> int | None:
        steps = self.at("step", rank=0)
        return next((r["step"] - 1 for r in steps if r["lap"] != steps[0]["lap"]), None)


@attrs.frozen(kw_only=True)
class Change:
    path: str
    undisturbed: Any
    found: Any

    @property
    def size(self) -> float | None:
        """Relative. For tensors it is an estimate, from their sums and norms."""
        one, other = (
            mark[1:] if isinstance(mark, list) else [mark] if isinstance(mark, float) else []
            for mark in (self.undisturbed, self.found)
        )
        if not one or len(one) != len(other):
            return None
        gap = max(abs(a - b) for a, b in zip(one, other, strict=True))
        size = gap / (max(map(abs, one + other)) or 1)
        return size if math.isfinite(size) else None

    @property
    def is_of_numbers(self) -> bool:
        return not (isinstance(self.undisturbed, list) or isinstance(self.found, list))

    def __str__(self) -> str:
        if self.undisturbed is None or self.found is None:
            return f"{self.path} is there in only one of the runs"
        if self.is_of_numbers:
            return f"{self.path} is {self.found!r}, not {self.undisturbed!r}"
        return f"{self.path} differs" + (f" by about {self.size:.1g}" if self.size else "")


@attrs.frozen(kw_only=True)
class Difference:
    record: Record  # the first that differs
    changes: Sequence[Change]


@attrs.frozen(kw_only=True)
class Comparison:
    tolerance: float
    patterns: Sequence[str]  # of paths to leave out
    unsteady: frozenset[str] = frozenset()  # numbers that differ even between undisturbed runs

    def _counts(self, change: Change) -> bool:
        path, found = change.path, change.found
        if path in self.unsteady or (isinstance(found, float) and _OF_THE_CLOCK.search(path)):
            return False
        if any(fnmatch.fnmatchcase(f"{path}/", f"{each}/*") for each in self.patterns):
            return False
        return not self.tolerance or change.size is None or change.size > self.tolerance

    def changes(
        self, base: Mapping[str, Any], other: Mapping[str, Any], *, common: bool = False
    ) -> list[Change]:
        """`common`: only in what both have."""
        paths = [path for path in base if path in other] if common else {**base, **other}
        found = (
            Change(path=path, undisturbed=base.get(path), found=other.get(path))
            for path in paths
            # By their text, since NaN is not equal to itself.
            if base.get(path) != other.get(path) and repr(base.get(path)) != repr(other.get(path))
        )
        return [change for change in found if self._counts(change)]

    def counters(self, base: Record, record: Record, *by: str) -> list[Change]:
        """Of the loops over these built-ins."""
        one, other = (
            {c["name"]: c["value"] for c in each["counters"].values() if c["by"] in by}
            for each in (base, record)
        )
        return self.changes(one, other, common=True)

    def _of(self, base: Record, record: Record) -> list[Change]:
        # Random state that is never used does no harm, and any other shows in the weights.
        state = self.changes(base["state"], record["state"])
        return [
            *(change for change in state if not change.path.startswith(".random/")),
            *self.changes(base["outside"], record["outside"], common=True),
            # Such a loop would go on for longer, which a few steps cannot show.
            *self.counters(base, record, "range", "trange"),
        ]

    def differences(self, base: Trace, other: Trace) -> Iterator[Difference]:
        marked = [r for r in other.records if r["at"] == "step" or r.get("finished")]
        for record in sorted(marked, key=lambda r: (r["attempt"], r["step"], r["at"] == "end")):
            twin = base.twin(record)
            if twin is not None and "state" in twin:
                if changes := self._of(twin, record):
                    yield Difference(record=record, changes=changes)
            elif record["step"] < base.steps or base.finished:
                path = "the number of steps"
                change = Change(path=path, undisturbed=base.steps, found=record["step"])
                yield Difference(record=record, changes=[change])
