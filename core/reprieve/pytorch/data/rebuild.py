"""Builds the DataLoader that really runs the workers and pins the batches.

The sampler and the dataset of a DataLoader cannot be replaced once it is built. So a source leaves
the user's DataLoader alone, and makes another one with the same options.
"""

from __future__ import annotations

import functools
import multiprocessing
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from reprieve.pytorch import private_api
from reprieve.pytorch.data import worker_signals


def pins_memory(loader: DataLoader[Any]) -> bool:
    # transformers asks for pinning by default, even where there is no device to pin for.
    return bool(loader.pin_memory) and torch.accelerator.is_available()


def rebuild_loader(
    original: DataLoader[Any],
    dataset: Any,
    *,
    seed: int,
    num_workers: int,
    prepare_worker: Callable[[], None] | None,
    sampler: Iterable[Any] | None = None,
) -> DataLoader[Any]:
    """Return a DataLoader over `dataset`, with the worker and pinning options of `original`.

    Each item of `dataset` is a whole batch, and `dataset.user_dataset` is the dataset it wraps.
    Each worker calls `prepare_worker` before the `worker_init_fn` of the script.
    """
    worker_options: dict[str, Any] = {}
    if num_workers:
        context: Any = original.multiprocessing_context or multiprocessing
        if context.get_start_method() != "fork":
            worker_signals.start_resource_tracker()
        worker_options = {
            "persistent_workers": original.persistent_workers,
            "prefetch_factor": original.prefetch_factor,
            "multiprocessing_context": original.multiprocessing_context,
            "timeout": original.timeout,
            "worker_init_fn": functools.partial(
                _init_worker, prepare_worker, original.worker_init_fn
            ),
        }
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=sampler,
        num_workers=num_workers,
        collate_fn=_unchanged,
        pin_memory=pins_memory(original),
        pin_memory_device=original.pin_memory_device,
        # Without a generator here, iter() would draw the workers' base seed from the global one.
        generator=torch.Generator().manual_seed(seed),
        **worker_options,
    )


def _unchanged(batch: Any) -> Any:
    return batch


def _init_worker(
    prepare: Callable[[], None] | None, user_init: Callable[[int], None] | None, worker_id: int
) -> None:
    info: Any = get_worker_info()
    private_api.show_worker_dataset(info.dataset.user_dataset)
    if prepare is not None:
        prepare()
    if user_init is not None:
        user_init(worker_id)
