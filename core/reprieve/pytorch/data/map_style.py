"""Map-style datasets. A resume skips indices, and reads no sample that it does not deliver."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from reprieve.pytorch.data.reshard import Deal, batch_of
from reprieve.pytorch.data.sampler import Order
from reprieve.pytorch.data.seeding import derive, seed_all, seeded
from reprieve.pytorch.data.source import (
    Bookmark,
    Move,
    Seeds,
    copied,
    length_of,
    pins,
    rebuild,
    scaled,
)
from reprieve.pytorch.inexact import warn_inexact
from reprieve.pytorch.state.objects import is_stateful

# A batch's seed travels with its keys, so it does not matter which worker builds it, or when.
Ticket = tuple[int, Any]


class _Batches(Dataset[Any]):
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.inner: Any = loader.dataset
        self._collate = loader.collate_fn
        self._batched = loader.batch_sampler is not None

    def __getitem__(self, ticket: Ticket) -> Any:
        seed, keys = ticket
        if get_worker_info() is None:
            return seeded(seed, self._build, keys)
        seed_all(seed)
        return self._build(keys)

    def _build(self, keys: Any) -> Any:
        dataset = self.inner
        if not self._batched:
            return self._collate(dataset[keys])
        if getattr(dataset, "__getitems__", None):
            return self._collate(dataset.__getitems__(keys))
        return self._collate([dataset[key] for key in keys])


class _Tickets:
    """A sampler that yields whichever pass it has been handed."""

    current: Iterator[Ticket] = iter(())

    def __iter__(self) -> Iterator[Ticket]:
        return self.current


def _mark(keys: Any) -> int | None:
    """Tells one batch's keys from another's, in any process."""
    keys = keys.tolist() if hasattr(keys, "tolist") else keys
    items = keys if isinstance(keys, (list, tuple)) else [keys]
    items = [item.tolist() if hasattr(item, "tolist") else item for item in items]
    return derive(items) if all(type(item) in (int, str) for item in items) else None


class IndexedSource:
    KIND = "IndexedSource"

    def __init__(self, loader: DataLoader[Any], seeds: Seeds, label: str) -> None:
        self._loader, self._seeds, self._label = loader, seeds, label
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._sampler, self._order = sampler, Order(sampler, seeds.order, label)
        self._deal = Deal.of(sampler)
        # If the world size changed in a pass: its number, first deal, samples seen and position.
        self._rest: Mapping[str, Any] | None = None
        self._whole: Sequence[Any] | None = None  # that pass's order
        self._batches, self._tickets = _Batches(loader), _Tickets()
        self._persistent: DataLoader[Any] | None = None
        self._delivered: Any = None  # the keys of the last batch
        self._saved_mark: int | None = None
        # A module's state_dict is not a dataset's progress, and workers have copies of their own.
        self._stateful = is_stateful(loader.dataset) and not (
            loader.num_workers or isinstance(loader.dataset, torch.nn.Module)
        )

    def batches(self, number: int, start: int) -> Generator[Any]:
        rest, first = self._rest, 0
        if rest is not None and rest["pass"] == number and self._deal is not None:
            dealt = self._deal.rest(self._whole_order(rest), rest["seen"])
            keys, first = iter(dealt), rest["position"]
        else:
            keys, self._rest, self._whole = self._order.keys(number), None, None
        if start > first:
            self._check(next(itertools.islice(keys, start - first - 1, None), None))
        noise = derive(self._seeds.noise, number)
        if not self._loader.num_workers and not pins(self._loader):
            for index, self._delivered in enumerate(keys, start):
                yield self._batches[derive(noise, index), self._delivered]
            return

        issued: collections.deque[Any] = collections.deque()

        def tickets() -> Iterator[Ticket]:
            for index, batch_keys in enumerate(keys, start):
                issued.append(batch_keys)
                yield derive(noise, index), batch_keys

        self._tickets.current = tickets()
        for batch in self._workers(noise):
            self._delivered = issued.popleft()
            yield batch

    def _workers(self, seed: int) -> DataLoader[Any]:
        if not self._loader.persistent_workers:
            return rebuild(self._loader, self._batches, seed=seed, sampler=self._tickets)
        # These outlive a pass, so their own seeds cannot depend on the one that starts them.
        if self._persistent is None:
            self._persistent = rebuild(
                self._loader, self._batches, seed=self._seeds.noise, sampler=self._tickets
            )
        return self._persistent

    def _check(self, keys: Any) -> None:
        self._delivered = keys
        if self._saved_mark is not None and _mark(keys) != self._saved_mark:
            warn_inexact(
                "%s does not repeat the order that it had, so this resume is not exact: samples "
                "may be skipped or seen twice in this pass. Has the dataset, the batch size or the "
                "sampler changed, or does the sampler use an unseeded generator of its own?",
                self._label,
            )

    def _whole_order(self, rest: Mapping[str, Any]) -> Sequence[Any]:
        # Worked out once, as a sampler of the user's own may move on each time that it is asked.
        if self._whole is None:
            assert self._deal is not None
            self._whole = self._deal.order(
                rest["deal"], self._seeds.order, rest["pass"], self._label
            )
        return self._whole

    def spread(self, number: int) -> dict[str, Any]:
        deal = self._deal and self._deal.describe(self._seeds.order, number)
        return {"length": length_of(self._sampler), "deal": deal}

    def move(self, move: Move) -> tuple[Mapping[str, Any], int]:
        old, new, rest = move.spread.get("deal"), self._deal, move.state.get("rest")
        state = {**move.state, "mark": None, "rest": None}
        if not move.is_open:
            return state, move.position
        if not (old and new and old["size"] == new.size and (rest or old["ranks"] * new.ranks > 1)):
            return state, scaled(move, length_of(self._sampler), self._label)
        rest = rest or {"pass": move.number, "position": 0, "seen": 0, "deal": old}
        if rest["deal"] is old and 0 < move.position < move.spread["length"]:
            last = batch_of(old, self._whole_order(rest), move.position - 1)
            if _mark(last) != move.state["mark"]:
                return state, scaled(move, length_of(self._sampler), self._label, sure=False)
        seen = rest["seen"] + (move.position - rest["position"]) * old["ranks"] * old["batch"]
        # Counted from the end, so that the pass's last batch still has the last index.
        position = max(0, len(self._sampler) - new.count(seen))  # type: ignore[arg-type]
        return state | {"rest": {**rest, "seen": seen, "position": position}}, position

    def state_dict(self) -> dict[str, Any]:
        return self._state(self._delivered)

    def _state(self, delivered: Any) -> dict[str, Any]:
        return {
            "mark": self._saved_mark if delivered is None else _mark(delivered),
            "rest": self._rest,
            "cut": dict(self._order.cut),
            "dataset": self._batches.inner.state_dict() if self._stateful else None,
        }

    def bookmark(self) -> Bookmark:
        if self._stateful:
            return copied(self.state_dict())
        return functools.partial(self._state, self._delivered)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved_mark, self._delivered = state["mark"], None
        self._rest = state.get("rest")
        self._order.start_over(state["cut"])
        if state["dataset"] is not None:
            self._loader.dataset.load_state_dict(state["dataset"])  # type: ignore[attr-defined]

    def close(self) -> None:
        self._persistent = None
