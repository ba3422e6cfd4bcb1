"""Notices a dataset or a collator whose batches depend on what its worker has built before.

A resumed run's workers start from fresh copies, so such a resume is not exact. Many datasets count
their reads or cache rows, which does no harm. So a change is confirmed by building a batch again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from reprieve.event import Finding
from reprieve.pytorch import inexact
from reprieve.pytorch.data import attribute_values as values
from reprieve.pytorch.data.attribute_state import AttributeState, Snapshot, differences
from reprieve.pytorch.data.content import content_digest

_LATER = 1_000_003  # A count is moved on by this much, since it may take effect only slowly.


def build_and_check(state: AttributeState, build: Callable[[], Any]) -> list[Any]:
    """Return a batch, and the path of an attribute that makes it unrepeatable, or else None."""
    before = state.capture()
    batch = build()
    after = state.capture()
    suspects = [path for path in differences(before, after) if _may_drift(after[path]["now"])]
    culprit = None
    if suspects:
        with contextlib.suppress(Exception):  # An experiment must not end the training.
            culprit = _confirm(state, after, suspects, build, _digest(batch))
        state.restore(after)
    return [batch, culprit]


def _confirm(
    state: AttributeState,
    after: Snapshot,
    suspects: list[str],
    build: Callable[[], Any],
    digest: int,
) -> str | None:
    is_repeated = _digest(build()) == digest
    again = state.capture()
    moving = [path for path in differences(after, again) if path in suspects]
    generators = [path for path in moving if values.is_generator(again[path]["now"])]
    if generators or not is_repeated:
        return (generators or moving or suspects)[0]
    if not moving:
        return None
    later = {path: {**again[path], "now": [again[path]["now"][0] + _LATER]} for path in moving}
    state.restore({**again, **later})
    return None if _digest(build()) == digest else moving[0]


def _may_drift(saved: Any) -> bool:
    return values.is_generator(saved) or (bool(saved) and type(saved[0]) in (int, float))


def _digest(batch: Any) -> int:
    return content_digest(batch, read_devices=False)


def warn_of_drift(label: str, path: str) -> None:
    problem = (
        f"each worker of {label} changes its own copy of {path!r}, and its batches depend on that. "
        "No checkpoint can reach those copies, so a resume would not be exact"
    )
    remedy = (
        "draw from the global generators, which are seeded for each batch, or set num_workers=0. "
        f"If a resume does not need it, set ignore=[{path!r}]"
    )
    inexact.warn(Finding("state", problem, remedy))
