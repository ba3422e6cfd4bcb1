"""Picks the source and the seeds for whatever was given to `run.loader`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from reprieve.pytorch.data import accelerate, fabric
from reprieve.pytorch.data.iterable import StreamSource
from reprieve.pytorch.data.map_style import IndexedSource
from reprieve.pytorch.data.source import Seeds, Source
from reprieve.pytorch.state.objects import is_stateful
from reprieve.util.log import log


def source_for(loader: Any, seeds: Seeds, label: str) -> Source:
    if accelerate.is_prepared(loader):
        return accelerate.PreparedSource(loader, source_for(loader.base_dataloader, seeds, label))
    if fabric.is_set_up(loader):
        return fabric.FabricSource(loader, source_for(fabric.inner(loader), seeds, label))
    if _is_stock(loader):
        if not getattr(loader, "in_order", True):
            log.warning("%s has in_order=False, which cannot be resumed; it runs in order", label)
        if isinstance(loader.dataset, IterableDataset):
            return StreamSource(loader.dataset, loader, seeds, label)
        # Only torchdata can collect a map-style dataset's state from the workers.
        if not (loader.num_workers and is_stateful(loader.dataset) and is_stateful(loader)):
            return IndexedSource(loader, seeds, label)
    if getattr(loader, "num_workers", 0) and (
        is_stateful(loader) or getattr(loader, "persistent_workers", False)
    ):
        log.warning(
            "%s runs workers in a way of its own, so what they draw at random is not repeated "
            "after a resume",
            label,
        )
    return StreamSource(loader, None, seeds, label)


def _is_stock(loader: object) -> bool:
    """A DataLoader whose iteration is torch's or torchdata's, and so can be rebuilt."""
    module = getattr(getattr(type(loader), "__iter__", None), "__module__", "")
    return isinstance(loader, DataLoader) and module.startswith(("torch.utils.", "torchdata."))


def _samplers(loader: Any) -> Iterator[Any]:
    sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader, "sampler", None) if sampler is None else sampler
    for _ in range(8):
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def order_salt(loader: Any, otherwise: int) -> int:
    """Ranks shuffle alike or apart just as they would without us."""
    if accelerate.is_prepared(loader):
        return 0  # every rank takes its share of one order
    for sampler in _samplers(loader):
        if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
            return generator.initial_seed()
    return otherwise


def noise_rank(loader: Any, otherwise: int) -> int:
    """Ranks that read the same samples (tensor parallel, a sliced stream) need the same noise."""
    if accelerate.slices_one_stream(loader):
        return 0
    for sampler in _samplers(loader):
        for name in ("rank", "process_index"):
            if isinstance(rank := getattr(sampler, name, None), int):
                return rank
    return otherwise
