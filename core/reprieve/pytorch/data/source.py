"""The interface that a resumable loader draws its batches from, and what all sources share."""

from __future__ import annotations

import copy
from collections.abc import Callable, Generator, Mapping
from typing import Any, Protocol

import attrs

from reprieve.util.log import log

# Returns the state that a source had at an earlier moment. It is called only if a save needs it.
LazyState = Callable[[], dict[str, Any]]


@attrs.frozen(kw_only=True)
class Seeds:
    order: int  # Decides in which order the samples come.
    noise: int  # Decides what the dataset and the collate function draw, as for augmentation.


@attrs.frozen(kw_only=True)
class SavedPosition:
    """Where rank 0 was in a pass, in a job that split the data over another number of ranks."""

    state: Mapping[str, Any]  # What `Source.state_dict` returned in that job.
    split_info: Mapping[str, Any]  # What `Source.split_info` returned. Format 1 did not save it.
    pass_number: int
    position: int
    is_open: bool  # Whether the pass had begun and not yet ended.
    same_on_all_ranks: bool  # Whether the source of every rank had this `state`.
    may_restart: bool  # Whether the user allows a stream to start its pass again.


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

    def split_info(self, pass_number: int) -> dict[str, Any]:
        """Describe how a pass is split over the ranks, for `reshard`. The keys are stored."""

    def reshard(self, saved: SavedPosition) -> tuple[Mapping[str, Any], int]:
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
        return copy_now(self.state_dict())

    def split_info(self, pass_number: int) -> dict[str, Any]:
        return self.inner.split_info(pass_number)

    def reshard(self, saved: SavedPosition) -> tuple[Mapping[str, Any], int]:
        return self.inner.reshard(saved)

    def close(self) -> None:
        self.inner.close()


def copy_now(state: dict[str, Any]) -> LazyState:
    """Return a `LazyState` for a state that the next batch may change in place."""
    state = copy.deepcopy(state)
    return lambda: state


def proportional_position(
    saved: SavedPosition, length: int | None, label: str, *, order_differs: bool = False
) -> int:
    """Return the position that is as far into a pass of `length` batches as the saved one was.

    This is the fallback for a loader whose split over the ranks is unknown. If the length has not
    changed, the loader is taken not to be split at all, and there is no warning unless the caller
    has seen that the `order_differs`.
    """
    old_length: int | None = saved.split_info.get("length")
    if old_length is None or old_length != length or order_differs:
        log.warning(
            "%s is split over the ranks in an unknown way, so it continues from the same fraction "
            "of its pass; in this pass, samples may be skipped or seen twice",
            label,
        )
    if old_length and length:
        return saved.position * length // old_length
    return saved.position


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
