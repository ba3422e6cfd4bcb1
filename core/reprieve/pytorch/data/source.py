"""What a resumable loader draws from, and what its two kinds share."""

from __future__ import annotations

import copy
import functools
import multiprocessing
from collections.abc import Callable, Generator, Mapping
from typing import Any, Protocol

import attrs
import torch
from torch.utils.data import DataLoader, get_worker_info

from reprieve.pytorch import private_api
from reprieve.pytorch.data import worker_signals
from reprieve.util.log import log


@attrs.frozen(kw_only=True)
class Seeds:
    """`order` decides what comes when, and `noise` what the dataset draws while it builds it."""

    order: int
    noise: int


# A source's state at some moment, worked out only if a save asks for it.
Bookmark = Callable[[], dict[str, Any]]


@attrs.frozen(kw_only=True)
class Move:
    """Rank 0's place in a pass, as a job of another world size saved it."""

    state: Mapping[str, Any]  # the source's
    spread: Mapping[str, Any]  # what `Source.spread` said then
    number: int
    position: int
    is_open: bool
    alike: bool  # every rank's source had this state
    may_restart: bool


def scaled(move: Move, length: int | None, label: str, *, sure: bool = True) -> int:
    """The same share of the pass, for a loader that is split in a way that is not known."""
    old = move.spread.get("length")
    if old is None or old != length or not sure:
        log.warning(
            "%s is split over the ranks in a way of its own, so it goes on from the same share of "
            "its pass; in this pass, samples may be skipped or seen twice",
            label,
        )
    return move.position * length // old if old and length else move.position


class Source(Protocol):
    # Checkpoints store this name, so it must never change, whatever the class is called.
    KIND: str

    def batches(self, number: int, start: int) -> Generator[Any]:
        """Pass `number`, from batch `start` on. Above 0, `start` is where the state was taken."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    def spread(self, number: int) -> dict[str, Any]:
        """How pass `number` is split over the ranks."""

    def move(self, move: Move) -> tuple[Mapping[str, Any], int]:
        """The state and the position from which this rank goes on."""

    def bookmark(self) -> Bookmark: ...

    def close(self) -> None: ...


class Layer:
    """A source that a framework's loader adds to another."""

    def __init__(self, inner: Source) -> None:
        self.inner = inner

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.inner.load_state_dict(state)

    def spread(self, number: int) -> dict[str, Any]:
        return self.inner.spread(number)

    def move(self, move: Move) -> tuple[Mapping[str, Any], int]:
        return self.inner.move(move)

    def bookmark(self) -> Bookmark:
        return copied(self.state_dict())

    def close(self) -> None:
        self.inner.close()


def length_of(batches: Any) -> int | None:
    try:
        return len(batches)
    except (TypeError, NotImplementedError):
        return None


def copied(state: dict[str, Any]) -> Bookmark:
    state = copy.deepcopy(state)
    return lambda: state


def set_epoch(number: int, *holders: Any) -> None:
    """On each holder, and on every sampler inside it, that has the method."""
    seen: set[int] = set()
    waiting = list(holders)
    while waiting:
        holder = waiting.pop()
        if holder is None or id(holder) in seen:
            continue
        seen.add(id(holder))
        if callable(getattr(holder, "set_epoch", None)):
            holder.set_epoch(number)
        else:
            waiting += (getattr(holder, name, None) for name in ("sampler", "batch_sampler"))


def pins(loader: DataLoader[Any]) -> bool:
    """transformers asks for pinning by default, also where there is no device to pin for."""
    return bool(loader.pin_memory) and torch.accelerator.is_available()


def rebuild(like: DataLoader[Any], dataset: Any, *, seed: int, **options: Any) -> DataLoader[Any]:
    """A loader with the workers and the pinning of `like`, for a dataset that yields whole batches.

    A DataLoader's sampler and dataset cannot be changed once it is built. `dataset.inner` is the
    user's dataset.
    """
    options = {
        "num_workers": like.num_workers,
        "persistent_workers": like.persistent_workers,
    } | options
    if options["num_workers"]:
        context: Any = like.multiprocessing_context or multiprocessing
        if context.get_start_method() != "fork":
            worker_signals.start_tracker()
        options |= {
            "prefetch_factor": like.prefetch_factor,
            "multiprocessing_context": like.multiprocessing_context,
            "timeout": like.timeout,
            "worker_init_fn": functools.partial(_init_worker, like.worker_init_fn),
        }
    else:
        options["persistent_workers"] = False
    return DataLoader(
        dataset,
        batch_size=None,
        collate_fn=_unchanged,
        pin_memory=pins(like),
        pin_memory_device=like.pin_memory_device,
        # With no generator of its own, iter() draws from the global one.
        generator=torch.Generator().manual_seed(seed),
        **options,
    )


def _unchanged(batch: Any) -> Any:
    return batch


def _init_worker(own: Callable[[int], None] | None, worker: int) -> None:
    info: Any = get_worker_info()
    private_api.show_worker_dataset(info.dataset.inner)
    if own is not None:
        own(worker)
