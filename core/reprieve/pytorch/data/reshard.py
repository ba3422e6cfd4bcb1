"""The rest of a pass, dealt out to another number of ranks.

DistributedSampler and Accelerate both split one order that does not depend on the number of ranks,
and each step uses up the next stretch of it. So what is left is that order's tail.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from reprieve.pytorch.data.sampler import Order
from reprieve.pytorch.data.seeding import derive


@attrs.frozen(kw_only=True)
class Deal:
    """How a batch sampler splits one order over the ranks."""

    sampler: Any  # yields the whole order, but for `ranks` and `rank` if it has them
    ranks: int
    rank: int
    batch: int  # of one rank
    drop_last: bool
    in_blocks: bool  # a rank takes a whole batch at a time, and not every n-th sample

    @classmethod
    def of(cls, batches: Any) -> Deal | None:
        """None for a sampler that splits the data in a way of its own."""
        shard = batches if type(batches).__name__ == "BatchSamplerShard" else None
        batches = batches if shard is None else shard.batch_sampler
        if type(batches) is not BatchSampler or not hasattr(batches.sampler, "__len__"):
            return None
        inner, ranks, rank, batch = batches.sampler, 1, 0, batches.batch_size
        if shard is None and isinstance(inner, DistributedSampler):
            ranks, rank = inner.num_replicas, inner.rank
        elif hasattr(inner, "rank"):
            return None
        elif shard is not None:
            ranks, rank = shard.num_processes, shard.process_index
            batch //= ranks if shard.split_batches else 1
        return cls(
            sampler=inner,
            ranks=ranks,
            rank=rank,
            batch=batch,
            drop_last=batches.drop_last,
            in_blocks=shard is not None,
        )

    @property
    def size(self) -> int:
        sampler = self.sampler
        return len(sampler.dataset if isinstance(sampler, DistributedSampler) else sampler)  # type: ignore[arg-type]

    def describe(self, seed: int, number: int) -> dict[str, Any]:
        about = {"ranks": self.ranks, "rank": self.rank, "batch": self.batch, "size": self.size}
        return about | {"in_blocks": self.in_blocks, "shuffle": self._shuffle(seed, number)}

    def _shuffle(self, seed: int, number: int) -> int | str | None:
        """The seed of the pass's permutation, or "none". None: only the sampler can tell.

        Scripts and frameworks swap these samplers for one another as the world size changes.
        """
        sampler = self.sampler
        kind = type(sampler)
        if kind is DistributedSampler:
            return int(sampler.seed + number) if sampler.shuffle else "none"
        if kind is SequentialSampler:
            return "none"
        if isinstance(sampler, RandomSampler) and not sampler.replacement:
            if len(sampler) != len(sampler.data_source):
                return None
            if kind.__name__ == "SeedableRandomSampler":
                return int(sampler.initial_seed + number)  # type: ignore[attr-defined]
            return derive(seed, number) if kind is RandomSampler else None
        return None

    def count(self, seen: int) -> int:
        """The batches that each rank has left."""
        left, stride = max(0, self.size - seen), self.ranks * self.batch
        return left // stride if self.drop_last else -(-left // stride)

    def rest(self, order: Sequence[Any], seen: int) -> list[list[Any]]:
        """This rank's batches. The end is padded from the start, as DistributedSampler does."""
        keys = list(order[seen:])
        keys += [order[index % len(order)] for index in range(-len(keys) % self.ranks)]
        own = keys[self.rank :: self.ranks]
        return [
            own[at : at + self.batch] for at in range(0, self.count(seen) * self.batch, self.batch)
        ]

    def order(self, first: Mapping[str, Any], seed: int, number: int, label: str) -> Sequence[Any]:
        """The whole order of the pass. `first` describes the deal under which it began."""
        shuffle = first["shuffle"]
        if isinstance(shuffle, int):
            generator = torch.Generator().manual_seed(shuffle)
            return torch.randperm(self.size, generator=generator, device="cpu").tolist()
        if shuffle is not None:
            return range(self.size)
        whole = self.sampler
        if isinstance(whole, DistributedSampler):
            whole = copy.copy(whole)
            whole.num_replicas, whole.rank = 1, 0
            whole.num_samples = whole.total_size = self.size
        # In batches, since that is how what a sampler draws is seeded.
        batches = Order(BatchSampler(whole, first["batch"], False), seed, label).keys(number)
        return [key for batch in batches for key in batch]


def batch_of(deal: Mapping[str, Any], order: Sequence[Any], index: int) -> list[Any]:
    """The batch that the described rank got, if its sampler splits `order` as it is taken to."""
    stride = deal["ranks"] * deal["batch"]
    step = list(order[index * stride : (index + 1) * stride])
    if deal["in_blocks"]:
        return step[deal["rank"] * deal["batch"] :][: deal["batch"]]
    return step[deal["rank"] :: deal["ranks"]]
