"""The count of one loop over `run.epochs`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs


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
