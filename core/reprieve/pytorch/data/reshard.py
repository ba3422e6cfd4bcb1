"""Splits the rest of a pass over another number of ranks.

DistributedSampler and Accelerate both split one *global order*, which does not depend on the number
of ranks, and each step uses up the next stretch of that order. So the samples that a pass has left
are the tail of the global order.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

import attrs
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from reprieve.pytorch.data.rebatch import only_groups
from reprieve.pytorch.data.sampler import SamplerOrder
from reprieve.pytorch.data.seeding import derive

_NOT_SHUFFLED = "none"  # Checkpoints store this value.


class SavedSplit(TypedDict):
    """A `SamplerSplit` in one pass, as checkpoints store it. These keys must never change."""

    ranks: int
    rank: int
    batch: int  # The batch size of one rank.
    size: int  # The number of samples in the global order.
    in_blocks: bool
    # The seed of the pass's permutation, or `_NOT_SHUFFLED`, or None if only the sampler knows.
    shuffle: int | str | None


@attrs.frozen(kw_only=True)
class SamplerSplit:
    """How a batch sampler splits the global order over the ranks."""

    sampler: Any  # Yields the global order, or one rank's share if it is a DistributedSampler.
    ranks: int
    rank: int
    batch_size: int  # The batch size of one rank.
    drop_last: bool
    in_blocks: bool  # Whether a rank takes a run of samples at a time, and not every n-th sample.

    @classmethod
    def of(cls, batch_sampler: Any) -> SamplerSplit | None:
        """Return the split of a batch sampler, or None if it splits the data in an unknown way."""
        accelerate_shard = None
        if type(batch_sampler).__name__ == "BatchSamplerShard":
            accelerate_shard, batch_sampler = batch_sampler, batch_sampler.batch_sampler
        if not only_groups(batch_sampler) or not hasattr(batch_sampler.sampler, "__len__"):
            return None
        sampler, batch_size = batch_sampler.sampler, batch_sampler.batch_size
        if accelerate_shard is None and isinstance(sampler, DistributedSampler):
            ranks, rank = sampler.num_replicas, sampler.rank
        elif hasattr(sampler, "rank"):
            return None
        elif accelerate_shard is not None:
            ranks, rank = accelerate_shard.num_processes, accelerate_shard.process_index
            if accelerate_shard.split_batches:
                batch_size //= ranks
        else:
            ranks, rank = 1, 0
        return cls(
            sampler=sampler,
            ranks=ranks,
            rank=rank,
            batch_size=batch_size,
            drop_last=batch_sampler.drop_last,
            in_blocks=accelerate_shard is not None,
        )

    @property
    def sample_count(self) -> int:
        """The length of the global order."""
        if isinstance(self.sampler, DistributedSampler):
            return len(self.sampler.dataset)  # type: ignore[arg-type]
        return len(self.sampler)

    def describe(self, seed: int, pass_number: int) -> SavedSplit:
        return {
            "ranks": self.ranks,
            "rank": self.rank,
            "batch": self.batch_size,
            "size": self.sample_count,
            "in_blocks": self.in_blocks,
            "shuffle": self._shuffle(seed, pass_number),
        }

    def _shuffle(self, seed: int, pass_number: int) -> int | str | None:
        """Return the "shuffle" of a `SavedSplit`.

        Scripts and frameworks swap these samplers for one another when the world size changes, so
        the next attempt must be able to rebuild the order without the sampler that made it.
        """
        sampler = self.sampler
        kind = type(sampler)
        if kind is DistributedSampler:
            return int(sampler.seed + pass_number) if sampler.shuffle else _NOT_SHUFFLED
        if kind is SequentialSampler:
            return _NOT_SHUFFLED
        is_permutation = (
            isinstance(sampler, RandomSampler)
            and not sampler.replacement
            and len(sampler) == len(sampler.data_source)
        )
        if is_permutation and kind.__name__ == "SeedableRandomSampler":  # This is Accelerate's.
            return int(sampler.initial_seed + pass_number)
        if is_permutation and kind is RandomSampler:
            return derive(seed, pass_number)  # `SamplerOrder` gives this seed to its generator.
        return None

    def global_order(
        self, first_split: SavedSplit, order: SamplerOrder, pass_number: int
    ) -> Sequence[Any]:
        """Return the keys of all ranks in a pass that began under `first_split`."""
        shuffle = first_split["shuffle"]
        if isinstance(shuffle, int):
            generator = torch.Generator().manual_seed(shuffle)
            return torch.randperm(self.sample_count, generator=generator, device="cpu").tolist()
        if shuffle is not None:
            return range(self.sample_count)
        # What a custom sampler draws is seeded batch by batch, so the old batch size is needed.
        return order.whole_pass(pass_number, functools.partial(self._unsplit, first_split["batch"]))

    @contextlib.contextmanager
    def _unsplit(self, batch_size: int) -> Iterator[BatchSampler]:
        """Have the sampler yield the global order. A copy would not carry its state onwards."""
        sampler, whole = self.sampler, {}
        if isinstance(sampler, DistributedSampler):
            size = self.sample_count
            whole = {"num_replicas": 1, "rank": 0, "num_samples": size, "total_size": size}
        before = {name: getattr(sampler, name, None) for name in whole}
        try:
            for name, value in whole.items():
                setattr(sampler, name, value)
            yield BatchSampler(sampler, batch_size, drop_last=False)
        finally:
            for name, old_value in before.items():
                setattr(sampler, name, old_value)

    def batches_left(self, samples_seen: int) -> int:
        """Return how many batches each rank has left once all ranks have seen so many samples."""
        samples_left = max(0, self.sample_count - samples_seen)
        full_batches, leftover = divmod(samples_left, self.ranks * self.batch_size)
        return full_batches + 1 if leftover and not self.drop_last else full_batches

    def remaining_batches(self, order: Sequence[Any], samples_seen: int) -> list[list[Any]]:
        """Return the keys of each batch that this rank has left of the global order."""
        keys = list(order[samples_seen:])
        # Like DistributedSampler, pad from the start until all ranks get equally many.
        padding = -len(keys) % self.ranks
        keys += [order[index % len(order)] for index in range(padding)]
        share, size = keys[self.rank :: self.ranks], self.batch_size
        count = self.batches_left(samples_seen)
        return [share[index * size : (index + 1) * size] for index in range(count)]


@attrs.frozen(kw_only=True)
class ReshardedPass:
    """A pass in the middle of which the world size has changed, once or more."""

    pass_number: int
    first_split: SavedSplit  # The split under which the pass began.
    samples_seen: int  # By all ranks together, before the latest change.
    position: int  # The position that the pass was given at the latest change.

    def to_state(self) -> dict[str, Any]:
        # Checkpoints store these keys, so they must never change.
        return {
            "pass": self.pass_number,
            "position": self.position,
            "seen": self.samples_seen,
            "deal": self.first_split,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> ReshardedPass:
        return cls(
            pass_number=state["pass"],
            position=state["position"],
            samples_seen=state["seen"],
            first_split=state["deal"],
        )


def expected_keys(split: SavedSplit, order: Sequence[Any], count: int) -> list[Any]:
    """Return the first `count` keys of the rank that saved `split`, if it followed `order`."""
    ranks, rank, size = split["ranks"], split["rank"], split["batch"]
    if not split["in_blocks"]:
        return list(order[rank : count * ranks : ranks])
    starts = range(rank * size, count * ranks, size * ranks)
    return [key for start in starts for key in order[start : start + size]]
