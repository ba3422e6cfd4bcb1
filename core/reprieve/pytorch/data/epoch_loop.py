"""The count of one loop over `run.epochs`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from reprieve.event import Finding
from reprieve.pytorch import inexact


@attrs.define(kw_only=True)
class EpochLoop:
    """All loops without a name share one of these, and each named loop has its own."""

    epoch: int = 0  # The epoch that is under way, or else the next one.
    in_epoch: bool = False
    limit: int = 0  # The largest n that `epochs(n)` has been given.
    # The loop broke out of `epochs(n)` for this n, or the run finished. From then on, `epochs(m)`
    # yields nothing for m <= n.
    ended_limit: int = 0
    is_over: bool = False  # Whether a later loop has begun, so that this one cannot go on.
    entries: int = 0  # How often this attempt has come to it. This is not saved.

    def has_epoch_below(self, n: int) -> bool:
        return not self.is_over and self.ended_limit < n and self.epoch < n

    def to_state(self) -> dict[str, Any]:
        # Checkpoints store these keys, so they must never change.
        return {
            "epoch": self.epoch,
            "in_epoch": self.in_epoch,
            "limit": self.limit,
            "left": self.ended_limit,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> EpochLoop:
        for key, example in cls().to_state().items():
            if type(state[key]) is not type(example):
                raise TypeError(f"its {key} is a {type(state[key]).__name__}")
        return cls(
            epoch=state["epoch"],
            in_epoch=state["in_epoch"],
            limit=state["limit"],
            ended_limit=state["left"],
            is_over=state.get("over", False),
        )


def warn_of_shared_count(name: str | None) -> None:
    which = "without a name" if name is None else f"named {name!r}"
    problem = (
        f"this is the second loop over run.epochs {which}. Such loops share one count, so it goes "
        "on from the epoch at which the first ended"
    )
    remedy = 'give each loop a name of its own, as in run.epochs(2, name="fine-tune")'
    inexact.warn(Finding("loop", problem, remedy))


def warn_of_unknown_loop(name: str, saved_name: str) -> None:
    was = f"the loop {saved_name!r}" if saved_name else "a loop without a name"
    problem = f"the checkpoint is from {was}, and knows no loop {name!r} before that"
    outcome = "the new loop is skipped" if saved_name else "the named loop goes on with its count"
    inexact.warn(Finding("changed", problem, outcome))
