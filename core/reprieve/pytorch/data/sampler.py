"""A sampler's order as a function of the seed and the pass."""

from __future__ import annotations

import copy
import itertools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch.utils.data import Dataset

from reprieve.pytorch.data.seeding import derive, seeded
from reprieve.pytorch.data.source import set_epoch
from reprieve.util.progress_log import log_progress

_END = object()
_STOCK = ("torch.utils.data.", "torchdata.stateful_", "accelerate.data_loader")
_INNER = ("batch_sampler", "sampler")


def _is_stock(sampler: Any) -> bool:
    """A library's own, whose only randomness is its `generator` or its epoch."""
    if isinstance(sampler, (list, tuple, range)):
        return True
    if not type(sampler).__module__.startswith(_STOCK):
        return False
    return all(_is_stock(getattr(sampler, name)) for name in _INNER if hasattr(sampler, name))


def _with_generator(sampler: Any, seed: int) -> Any:
    """A shallow copy, since the user's generator may be shared with the training."""
    if inner := next((name for name in _INNER if hasattr(sampler, name)), None):
        sampler = copy.copy(sampler)
        setattr(sampler, inner, _with_generator(getattr(sampler, inner), seed))
    elif hasattr(sampler, "generator"):
        sampler = copy.copy(sampler)
        sampler.generator = torch.Generator().manual_seed(seed)
    return sampler


def _contents(sampler: Any, depth: int = 0) -> int | None:
    """A hash of what the sampler holds, less its dataset. None if that cannot be told."""
    if type(sampler).__name__ == "DistributedSamplerWrapper":
        return None  # Lightning's keeps the real sampler inside its dataset
    try:
        fields = [
            _contents(value, depth + 1) if name.endswith("sampler") and depth < 8 else _plain(value)
            for name, value in vars(sampler).items()
            if not isinstance(value, Dataset)
        ]
        unknown = any(field is None for field in fields)
        return None if unknown else xxhash.xxh3_64_intdigest(pickle.dumps(fields))
    except Exception:
        return None


def _plain(value: Any) -> Any:
    # A pickled tensor includes its address.
    if isinstance(value, torch.Generator):
        value = value.get_state()
    return (value.tolist() if isinstance(value, torch.Tensor) else value,)


class Order:
    """The keys of each batch of a pass, for any sampler.

    A sampler of the user's own may carry something from pass to pass: a generator, a counter, a
    list that it shuffles in place. So after a resume it is run through the earlier passes first,
    unless one pass shows that they leave it unchanged. No sample is read for that.
    """

    def __init__(self, sampler: Any, seed: int, label: str) -> None:
        self._sampler, self._seed, self._label = sampler, seed, label
        self._stock = _is_stock(sampler)
        self._next = 0  # the pass that the sampler is ready for
        self.cut: dict[int, int] = {}  # passes that were left early, and how much they drew

    def start_over(self, cut: Mapping[int, int]) -> None:
        self._next, self.cut = 0, dict(cut)

    def keys(self, number: int) -> Iterator[Any]:
        if self._stock:
            set_epoch(number, self._sampler)
            yield from _with_generator(self._sampler, derive(self._seed, number))
            return
        if self._next < number:
            self._catch_up(range(self._next, number))
        self._next = number + 1
        for count, keys in enumerate(self._own_keys(number), start=1):
            self.cut[number] = count
            yield keys
        self.cut.pop(number, None)

    def _own_keys(self, number: int) -> Iterator[Any]:
        set_epoch(number, self._sampler)
        iterator = seeded(derive(self._seed, number), iter, self._sampler)
        for index in itertools.count():
            keys = seeded(derive(self._seed, number, index), next, iterator, _END)
            if keys is _END:
                return
            # Some batch samplers fill one list again and again.
            yield list(keys) if type(keys) is list else keys

    def _catch_up(self, numbers: Sequence[int]) -> None:
        with log_progress(f"replaying the sampler of {self._label}", len(numbers)) as advance:
            for number in numbers:
                set_epoch(number, self._sampler)
                before = _contents(self._sampler)
                for _ in itertools.islice(self._own_keys(number), self.cut.get(number)):
                    pass
                if (
                    number not in self.cut
                    and before is not None
                    and before == _contents(self._sampler)
                ):
                    return
                advance(1)
