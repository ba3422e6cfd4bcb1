"""Picks the source and the seeds for whatever was given to `run.loader`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch.utils.data import DataLoader, IterableDataset

from reprieve.pytorch.data import accelerate, fabric
from reprieve.pytorch.data.attribute_state import Following
from reprieve.pytorch.data.iterable import IterableSource
from reprieve.pytorch.data.map_style import MapStyleSource
from reprieve.pytorch.data.sampler import MAX_NESTING
from reprieve.pytorch.data.source import Seeds, Source
from reprieve.pytorch.state.objects import is_stateful
from reprieve.util.log import log


def source_for(
    loader: Any, seeds: Seeds, label: str, following: Following, read_ahead: int = 2
) -> Source:
    """Return the source that can resume `loader`. Messages call the loader by its `label`.

    `read_ahead` allows for the batch in training, and one that a framework reads ahead.
    """
    if accelerate.is_prepared(loader):
        read_ahead *= accelerate.group_size(loader)
        following = attrs.evolve(following, may_read_ahead=True)
        inner = source_for(loader.base_dataloader, seeds, label, following, read_ahead)
        return accelerate.AccelerateSource(loader, inner)
    if fabric.is_fabric_loader(loader):
        return fabric.FabricSource(
            loader, source_for(fabric.unwrap(loader), seeds, label, following)
        )
    if _can_be_rebuilt(loader):
        if not getattr(loader, "in_order", True):
            log.warning("%s has in_order=False, which cannot be resumed; it runs in order", label)
        if isinstance(loader.dataset, IterableDataset):
            return IterableSource(loader.dataset, loader, seeds, label, following, read_ahead)
        # Only torchdata's loader can collect the state of a map-style dataset from its workers.
        collects_state = loader.num_workers and is_stateful(loader.dataset) and is_stateful(loader)
        if not collects_state:
            return MapStyleSource(loader, seeds, label, following, read_ahead)
    # What is left is read as a plain iterable. Its workers get the same seeds after a resume only
    # if they start anew in each pass, and the pass is replayed from its start.
    if getattr(loader, "num_workers", 0) and (
        is_stateful(loader) or getattr(loader, "persistent_workers", False)
    ):
        log.warning(
            "%s manages its workers itself, so what they draw at random is not repeated after a "
            "resume; use a plain DataLoader if they draw anything",
            label,
        )
    return IterableSource(loader, None, seeds, label, following, read_ahead)


def _can_be_rebuilt(loader: object) -> bool:
    """Whether this is a DataLoader whose `__iter__` is that of torch or of torchdata."""
    module = getattr(getattr(type(loader), "__iter__", None), "__module__", "")
    return isinstance(loader, DataLoader) and module.startswith(("torch.utils.", "torchdata."))


def order_salt(loader: Any, default: int) -> int:
    """Return a number for the order's seed, equal on the ranks that are to shuffle alike.

    Ranks thus shuffle alike or differently just as they would without Reprieve.
    """
    if accelerate.is_prepared(loader):
        return 0  # Every rank takes its share of one order.
    for sampler in _nested_samplers(loader):
        generator = getattr(sampler, "generator", None)
        if isinstance(generator, torch.Generator):
            return generator.initial_seed()
    return default


def data_parallel_rank(loader: Any, default: int) -> int:
    """Return the rank that goes into the seed of the noise.

    Ranks that read the same samples need the same noise. They do so under tensor parallelism, and
    when Accelerate slices one stream.
    """
    if accelerate.slices_one_stream(loader):
        return 0
    for sampler in _nested_samplers(loader):
        for name in ("rank", "process_index"):
            rank = getattr(sampler, name, None)
            if isinstance(rank, int):
                return rank
    return default


def _nested_samplers(loader: Any) -> Iterator[Any]:
    """Yield the loader's samplers, from the outermost to the innermost."""
    sampler = getattr(loader, "batch_sampler", None)
    if sampler is None:
        sampler = getattr(loader, "sampler", None)
    for _ in range(MAX_NESTING):
        if sampler is None:
            return
        yield sampler
        sampler = getattr(sampler, "sampler", None)
