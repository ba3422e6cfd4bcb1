"""Continues a pass at another batch size, on a rank whose own order of samples stays the same."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
from torch.utils.data import BatchSampler

from reprieve.pytorch.data.source import SavedPosition


@attrs.frozen(kw_only=True)
class RebatchedPass:
    """A pass in the middle of which the batch size has changed, once or more."""

    pass_number: int
    samples_seen: int  # By this rank, before the latest change.
    position: int  # The position that the pass was given at the latest change.

    def samples_at(self, position: int, batch_size: int) -> int:
        return self.samples_seen + (position - self.position) * batch_size

    def to_state(self) -> dict[str, Any]:
        # Checkpoints store these keys, so they must never change.
        return {"pass": self.pass_number, "seen": self.samples_seen, "position": self.position}

    @classmethod
    def from_state(cls, state: Mapping[str, Any] | None) -> RebatchedPass | None:
        if not state:
            return None
        return cls(
            pass_number=state["pass"], samples_seen=state["seen"], position=state["position"]
        )


def samples_seen(saved: SavedPosition, batch_size: int) -> int:
    """Return how many samples the saved pass had given to its rank, if all batches were full."""
    earlier = RebatchedPass.from_state(saved.state.get("rebatched"))
    if earlier is not None and earlier.pass_number == saved.pass_number:
        return earlier.samples_at(saved.position, batch_size)
    return saved.position * batch_size


def position_after(seen: int, sample_count: int | None, batch_size: int, drop_last: bool) -> int:
    """Return the position from which the last batch of a pass gets the last index."""
    if sample_count is None:
        return batch_count(seen, batch_size, drop_last=False)
    left = batch_count(max(0, sample_count - seen), batch_size, drop_last)
    return batch_count(sample_count, batch_size, drop_last) - left


def batch_count(samples: int, batch_size: int, drop_last: bool) -> int:
    return samples // batch_size if drop_last else -(-samples // batch_size)


def only_groups(batch_sampler: Any) -> bool:
    """Whether a batch sampler does nothing but cut its sampler's order into batches."""
    if not isinstance(batch_sampler, BatchSampler):
        return False
    return type(batch_sampler).__iter__.__module__.startswith(("torch.utils.", "torchdata."))


def with_batch_size(batch_sampler: Any, batch_size: int) -> Any:
    """Return a copy of a batch sampler that `only_groups`. The copy drops no sample."""
    batch_sampler = copy.copy(batch_sampler)
    batch_sampler.batch_size, batch_sampler.drop_last = batch_size, False
    return batch_sampler


def in_batches(keys: Iterator[Any], batch_size: int, drop_last: bool) -> Iterator[list[Any]]:
    while batch := list(itertools.islice(keys, batch_size)):
        if len(batch) == batch_size or not drop_last:
            yield batch
