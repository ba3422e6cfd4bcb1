"""Makes a sampler's order a function of the seed and the number of the pass."""

from __future__ import annotations

import contextlib
import copy
import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch.utils.data import Dataset

from reprieve.pytorch.data.rebatch import only_groups, with_batch_size
from reprieve.pytorch.data.seeding import call_seeded, derive, draw_seed, seed_all
from reprieve.pytorch.data.source import set_epoch
from reprieve.util.progress_log import log_progress

# Samplers are followed this far into one another, so that a cycle among them does no harm.
MAX_NESTING = 8

# Returns what a checkpoint is to hold of a sampler's state, or None if there is nothing to hold.
LazyRecord = Callable[[], "dict[str, Any] | None"]

_END = object()
_LIBRARY_MODULES = ("torch.utils.data.", "torchdata.stateful_", "accelerate.data_loader")
_NESTED_SAMPLERS = ("batch_sampler", "sampler")


class SamplerOrder:
    """Yields the dataset keys of each batch of a pass, for any sampler.

    A library's sampler only has to be seeded. A custom sampler may carry something from pass to
    pass, such as a generator, a counter, or a list that it shuffles in place. So after a resume it
    is first run through the earlier passes, unless one of them turns out to leave it unchanged. No
    sample is read for that.
    """

    def __init__(self, sampler: Any, seed: int, label: str) -> None:
        self._sampler = sampler
        self._seed = seed
        self._label = label
        self._is_from_library = is_from_library(sampler)
        self._next_pass = 0  # The pass that a custom sampler is ready for.
        # For each pass that was not read to its end, the number of batches that it drew.
        self.partial_passes: dict[int, int] = {}
        # Each batch size that the run has given up, by the last pass that began with it. What a
        # custom sampler draws is seeded batch by batch, so a pass is repeated at its own size.
        self.earlier_sizes: dict[int, int] = {}
        # Whether a resumed pass goes on as it would have, or None if only its keys can tell.
        self.is_repeated: bool | None = None
        # Whether the caller of the next draw puts the global generators back, which is costly.
        self.is_random_state_kept = False

    def reset(
        self,
        partial_passes: Mapping[int, int],
        earlier_sizes: Mapping[int, int],
        record: Mapping[str, Any] | None = None,
    ) -> None:
        """Take the sampler to be before its first pass, and set what a replay is to draw.

        `record` is what `lazy_record` gave. It is of use only to a subclass.
        """
        self._next_pass = 0
        self.partial_passes = dict(partial_passes)
        self.earlier_sizes = dict(earlier_sizes)

    def lazy_record(self) -> LazyRecord:
        return _no_record

    def keys(self, pass_number: int) -> Iterator[Any]:
        sampler = self._sampler_for(pass_number)
        if self._is_from_library:
            set_epoch(pass_number, sampler)
            _forget_loaded_position(sampler)
            yield from _with_seeded_generator(sampler, derive(self._seed, pass_number))
            return
        self._catch_up(pass_number)
        self._next_pass = pass_number + 1
        for count, keys in enumerate(self._custom_keys(sampler, pass_number), start=1):
            self.partial_passes[pass_number] = count
            yield keys
        self.partial_passes.pop(pass_number, None)

    def whole_pass(
        self, pass_number: int, stand_in: Callable[[], contextlib.AbstractContextManager[Any]]
    ) -> list[Any]:
        """Return all keys of a pass, from a batch sampler that stands in for the usual one."""
        if not self._is_from_library:
            self._catch_up(pass_number)
        with stand_in() as sampler:
            order = SamplerOrder(sampler, self._seed, self._label)
            order._next_pass = pass_number
            return [key for batch in order.keys(pass_number) for key in batch]

    def note_whole_pass(self, pass_number: int) -> None:
        """Note that `whole_pass` has run the sampler, which must not repeat that pass."""
        self._next_pass = pass_number + 1
        self.partial_passes.pop(pass_number, None)

    def _catch_up(self, pass_number: int) -> None:
        if self._next_pass < pass_number:
            self._replay(range(self._next_pass, pass_number))

    def _sampler_for(self, pass_number: int) -> Any:
        """Return the batch sampler, with the batch size that this pass began with."""
        later = [last_pass for last_pass in self.earlier_sizes if last_pass >= pass_number]
        if not later or not only_groups(self._sampler):
            return self._sampler
        return with_batch_size(self._sampler, self.earlier_sizes[min(later)])

    def _custom_keys(self, sampler: Any, pass_number: int) -> Iterator[Any]:
        set_epoch(pass_number, sampler)
        yield from self._draw(sampler, pass_number, 0)

    def _draw(self, sampler: Any, pass_number: int, first_index: int) -> Iterator[Any]:
        """Run a custom sampler. It may draw from the global generators in any call of `next`."""
        iterator = call_seeded(derive(self._seed, pass_number), iter, sampler)
        for index in itertools.count(first_index):
            seed = draw_seed(self._seed, pass_number, index)
            if self.is_random_state_kept:
                seed_all(seed)
                keys = next(iterator, _END)
            else:
                keys = call_seeded(seed, next, iterator, _END)
            if keys is _END:
                return
            # Some batch samplers refill the same list for every batch.
            yield list(keys) if type(keys) is list else keys

    def _replay(self, pass_numbers: Sequence[int]) -> None:
        title = f"replaying the sampler of {self._label}"
        with log_progress(title, len(pass_numbers)) as advance:
            for pass_number in pass_numbers:
                set_epoch(pass_number, self._sampler)
                hash_before = _hash_attributes(self._sampler)
                limit = self.partial_passes.get(pass_number)
                batches = self._custom_keys(self._sampler_for(pass_number), pass_number)
                for _ in itertools.islice(batches, limit):
                    pass
                is_conclusive = limit is None and hash_before is not None
                if is_conclusive and hash_before == _hash_attributes(self._sampler):
                    return  # The sampler carries nothing from one pass to the next.
                advance(1)


def _no_record() -> None:
    return None


def nested_samplers(sampler: Any) -> Iterator[Any]:
    """Yield a sampler and the samplers inside it, from the outermost to the innermost."""
    for _ in range(MAX_NESTING):
        if sampler is None:
            return
        yield sampler
        if type(sampler).__name__ == "DistributedSamplerWrapper":
            # This class of Lightning's keeps the real sampler inside its dataset.
            sampler = getattr(sampler.dataset, "_sampler", None)
        else:
            sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))


def _forget_loaded_position(sampler: Any) -> None:
    """Keep torchdata's sampler from skipping samples by itself, as it does if it is in `state`."""
    for each in nested_samplers(sampler):
        if type(each).__name__ == "StatefulDistributedSampler":
            each.load_state_dict(each.state_dict() | {"yielded": 0})


def is_library_class(sampler: Any) -> bool:
    return type(sampler).__module__.startswith(_LIBRARY_MODULES)


def is_from_library(sampler: Any) -> bool:
    """Whether the sampler's order is known to depend only on its `generator` and its epoch."""
    if isinstance(sampler, (list, tuple, range)):
        return True
    if not is_library_class(sampler):
        return False
    nested = (getattr(sampler, name) for name in _NESTED_SAMPLERS if hasattr(sampler, name))
    return all(map(is_from_library, nested))


def _with_seeded_generator(sampler: Any, seed: int) -> Any:
    """Return a shallow copy of the sampler, with a new generator in its innermost sampler.

    The user's generator is not reseeded, because the training may draw from it too.
    """
    for name in _NESTED_SAMPLERS:
        if hasattr(sampler, name):
            sampler = copy.copy(sampler)
            setattr(sampler, name, _with_seeded_generator(getattr(sampler, name), seed))
            return sampler
    if hasattr(sampler, "generator"):
        sampler = copy.copy(sampler)
        sampler.generator = torch.Generator().manual_seed(seed)
    return sampler


def _hash_attributes(sampler: Any, depth: int = 0) -> int | None:
    """Return a hash of all that the sampler holds but its dataset, or None if there is none."""
    if type(sampler).__name__ == "DistributedSamplerWrapper":
        return None  # This class of Lightning's keeps the real sampler inside its dataset.
    try:
        parts = []
        for name, value in vars(sampler).items():
            if isinstance(value, Dataset):
                continue
            if name.endswith("sampler") and depth < MAX_NESTING:
                nested_hash = _hash_attributes(value, depth + 1)
                if nested_hash is None:
                    return None
                parts.append(nested_hash)
            else:
                parts.append(_by_value(value))
        return xxhash.xxh3_64_intdigest(pickle.dumps(parts))
    except Exception:
        return None


def _by_value(value: Any) -> Any:
    """Turn a tensor or a generator into a list, since a pickled tensor includes its address."""
    if isinstance(value, torch.Generator):
        value = value.get_state()
    return value.tolist() if isinstance(value, torch.Tensor) else value
