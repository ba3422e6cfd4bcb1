"""Finds where a run differs from the baseline. `pytorch/drill/digests.py` describes digests."""

from __future__ import annotations

import fnmatch
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs

from reprieve.diagnostics.drill.traces import RANDOM_PREFIX, Record, Trace

# A loop counter is told apart by the function that the loop goes over.
RANGE = ("range", "count")
ENUMERATE = ("enumerate", "zip")

_TIMING_PATH = re.compile(r"(^|[_/.])(\w*time|seconds?|secs?|elapsed|duration|speed)(_[^/]*)?$")


@attrs.frozen(kw_only=True)
class Change:
    """A path that has another digest than in the baseline. A run that lacks the path has None."""

    path: str
    expected: Any
    actual: Any

    @property
    def size(self) -> float | None:
        """The relative difference, if there is one. For tensors it is only an estimate."""
        expected, actual = _magnitudes(self.expected), _magnitudes(self.actual)
        if not expected or len(expected) != len(actual):
            return None
        gap = max(abs(one - other) for one, other in zip(expected, actual, strict=True))
        scale = max(map(abs, expected + actual)) or 1
        size = gap / scale
        return size if math.isfinite(size) else None

    @property
    def is_of_numbers(self) -> bool:
        return not (isinstance(self.expected, list) or isinstance(self.actual, list))

    def __str__(self) -> str:
        if self.expected is None or self.actual is None:
            return f"{self.path} is there in only one of the runs"
        if self.is_of_numbers:
            return f"{self.path} is {self.actual!r}, not {self.expected!r}"
        if self.size:
            return f"{self.path} differs by about {self.size:.1g}"
        return f"{self.path} differs"


def _magnitudes(digest: Any) -> list[float]:
    """Return a float itself, or the sum and the norm of a floating-point tensor, or nothing."""
    if isinstance(digest, list):
        return digest[1:]
    return [digest] if isinstance(digest, float) else []


@attrs.frozen(kw_only=True)
class Difference:
    record: Record  # The record that differs from its counterpart in the baseline.
    changes: Sequence[Change]


@attrs.frozen(kw_only=True)
class Comparison:
    """The rules for which changes count."""

    tolerance: float
    ignored: Sequence[str]  # The patterns of `--ignore`.
    unrepeatable: frozenset[str] = frozenset()  # Numbers that differ between undisturbed runs too.

    def differences(self, baseline: Trace, other: Trace) -> Iterator[Difference]:
        """Yield each step of `other`, and its finish, that differs. The earliest comes first."""
        records = [
            record for record in other.records if record["at"] == "step" or record.get("finished")
        ]
        records.sort(key=lambda record: (record["attempt"], record["step"], record["at"] == "end"))
        for record in records:
            expected = baseline.counterpart(record)
            if expected is not None and "state" in expected:
                if changes := self._record_changes(expected, record):
                    yield Difference(record=record, changes=changes)
            elif record["step"] < baseline.steps or baseline.finished:
                # Either this run finished too early, or it went on after the baseline had finished.
                change = Change(
                    path="the number of steps", expected=baseline.steps, actual=record["step"]
                )
                yield Difference(record=record, changes=[change])

    def first_difference(self, baseline: Trace, other: Trace) -> Difference | None:
        return next(self.differences(baseline, other), None)

    def _record_changes(self, expected: Record, actual: Record) -> list[Change]:
        state_changes = self.changes(expected["state"], actual["state"])
        return [
            # Random state that is never used does no harm, and any that is used shows elsewhere.
            *(change for change in state_changes if not change.path.startswith(RANDOM_PREFIX)),
            *self.changes(expected["unsaved"], actual["unsaved"], shared_only=True),
            # A `range` that starts over makes the run longer, which a drill is too short to see.
            *self.counter_changes(expected, actual, RANGE),
        ]

    def changes(
        self, expected: Mapping[str, Any], actual: Mapping[str, Any], *, shared_only: bool = False
    ) -> list[Change]:
        """Compare two mappings from paths to digests, or only the paths that both of them have."""
        changes = []
        for path in {**expected, **actual}:
            if shared_only and not (path in expected and path in actual):
                continue
            one, other = expected.get(path), actual.get(path)
            # NaN is not equal to itself, but its repr is.
            if one != other and repr(one) != repr(other):
                changes.append(Change(path=path, expected=one, actual=other))
        return [change for change in changes if self._counts(change)]

    def counter_changes(
        self, expected: Record, actual: Record, functions: Collection[str]
    ) -> list[Change]:
        """Compare the variables of the loops that go over one of these functions."""
        return self.changes(
            _counters(expected, functions), _counters(actual, functions), shared_only=True
        )

    def _counts(self, change: Change) -> bool:
        path = change.path
        is_timing = isinstance(change.actual, float) and _TIMING_PATH.search(path)
        if is_timing or path in self.unrepeatable:
            return False
        if any(fnmatch.fnmatchcase(f"{path}/", f"{pattern}/*") for pattern in self.ignored):
            return False
        return not self.tolerance or change.size is None or change.size > self.tolerance


def _counters(record: Record, functions: Collection[str]) -> dict[str, int]:
    return {
        counter["name"]: counter["value"]
        for counter in record["counters"].values()
        if counter["function"] in functions
    }
