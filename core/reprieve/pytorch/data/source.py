"""The interface that a resumable loader draws its batches from, and what all sources share."""

from __future__ import annotations

import copy
from collections.abc import Callable, Generator, Mapping
from typing import Any, Protocol

import attrs

from reprieve.pytorch.inexact import warn_inexact

# Returns the state that a source had at an earlier moment. It is called only if a save needs it.
LazyState = Callable[[], dict[str, Any]]


@attrs.frozen(kw_only=True)
class Seeds:
    order: int  # Decides in which order the samples come.
    noise: int  # Decides what the dataset and the collate function draw, as for augmentation.


@attrs.frozen(kw_only=True)
class SavedPosition:
    """Where a pass was, in a job with another batch size or another split over the ranks.

    After a change of world size it is where rank 0 was, and otherwise where this rank was.
    """

    state: Mapping[str, Any]  # What `Source.state_dict` returned in that job.
    split_info: Mapping[str, Any]  # What `Source.split_info` returned. Format 1 did not save it.
    pass_number: int
    position: int
    is_open: bool  # Whether the pass had begun and not yet ended.
    is_resized: bool  # Whether the world size has changed.
    is_own: bool  # Whether a rank of this number saved it.
    same_on_all_ranks: bool  # Whether the source of every rank had this `state`.
    same_sampler_on_all_ranks: bool  # Whether at least their samplers had the same state.
    same_attributes_on_all_ranks: bool  # The two above leave the followed attributes out.
    may_restart: bool  # Whether the user allows a stream to start its pass again.


@attrs.frozen(kw_only=True)
class NewPosition:
    """Where this rank continues a `SavedPosition`."""

    state: Mapping[str, Any]  # For `Source.load_state_dict`.
    position: int
    is_exact: bool = True  # Whether just the samples that the pass has not yet given will follow.


class Source(Protocol):
    """Yields the batches of a user's loader, so that any pass can be repeated or continued."""

    # Checkpoints store this name, so it must never change, whatever the class is called.
    KIND: str

    def batches(self, pass_number: int, start: int) -> Generator[Any]:
        """Yield a pass from batch `start` on.

        If `start` is above 0, the state that was taken at that position has been loaded.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return the state after the last batch that was delivered. Its keys are stored."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    def lazy_state(self) -> LazyState:
        """Remember the present `state_dict` as cheaply as possible."""

    def restore_layout(self, state: Mapping[str, Any]) -> None:
        """Restore a batch size that training has changed, lest it be taken for an edit."""

    def split_info(self, pass_number: int) -> dict[str, Any]:
        """Describe how a pass is split into batches and over the ranks. The keys are stored."""

    def reshard(self, saved: SavedPosition) -> NewPosition:
        """Return the state and the position from which this rank continues the saved pass."""

    def close(self) -> None:
        """Release any persistent workers."""


class WrapperSource:
    """The base of a source for a framework's loader. `inner` reads the loader that it wraps."""

    def __init__(self, inner: Source) -> None:
        self.inner = inner

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.inner.load_state_dict(state)

    def lazy_state(self) -> LazyState:
        return self.inner.lazy_state()

    def restore_layout(self, state: Mapping[str, Any]) -> None:
        self.inner.restore_layout(state)

    def split_info(self, pass_number: int) -> dict[str, Any]:
        return self.inner.split_info(pass_number)

    def reshard(self, saved: SavedPosition) -> NewPosition:
        return self.inner.reshard(saved)

    def close(self) -> None:
        self.inner.close()


def copy_now(state: dict[str, Any]) -> LazyState:
    """Return a `LazyState` for a state that the next batch may change in place."""
    state = copy.deepcopy(state)
    return lambda: state


def proportional_position(saved: SavedPosition, length: int | None) -> int:
    """Return the position that is as far into a pass of `length` batches as the saved one was."""
    old_length: int | None = saved.split_info.get("length")
    if old_length and length:
        return saved.position * length // old_length
    return saved.position


def warn_of_unknown_split(label: str) -> None:
    warn_inexact(
        "%s is split over the ranks in an unknown way, so it continues from the same fraction "
        "of its pass; in this pass, samples may be skipped or seen twice",
        label,
    )


def warn_of_own_batches(label: str, old_size: int | None) -> None:
    warn_inexact(
        "%s forms its batches in a way of its own, and their size has changed in the middle of a "
        "pass, so this resume is not exact: samples may be skipped or seen twice in this pass. "
        "Keep the batch size%s until the pass has ended",
        label,
        "" if old_size is None else f" of {old_size}",
    )


def batch_size_in(split_info: Mapping[str, Any]) -> int | None:
    """Return the batch size that the script gave, if it is known."""
    # Earlier releases saved only the share of one rank, and only as a part of the split.
    size: int | None = split_info.get("batch") or (split_info.get("deal") or {}).get("batch")
    return size


def batch_size_of(batches: Any) -> int | None:
    """Return the `batch_size` of a batch sampler or a loader, or None if it has none."""
    size = getattr(batches, "batch_size", None)
    return size if type(size) is int and size > 0 else None


def length_of(batches: Any) -> int | None:
    """Return the length of a loader or a sampler, or None if it has none."""
    try:
        return len(batches)
    except (TypeError, NotImplementedError):
        return None


def set_epoch(pass_number: int, target: Any) -> None:
    """Call `set_epoch` on a sampler or a dataset, or else on the samplers nested in it."""
    visited: set[int] = set()
    pending = [target]
    while pending:
        candidate = pending.pop()
        if candidate is None or id(candidate) in visited:
            continue
        visited.add(id(candidate))
        if callable(getattr(candidate, "set_epoch", None)):
            candidate.set_epoch(pass_number)
        else:
            pending.append(getattr(candidate, "sampler", None))
            pending.append(getattr(candidate, "batch_sampler", None))
