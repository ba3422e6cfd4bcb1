"""The source for a DataLoader over a map-style dataset.

A resume skips the sampler's keys, and reads no sample that it does not deliver. Each batch is built
under a seed of its own, which travels with its keys. It therefore does not matter which worker
builds a batch, or when.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from reprieve.pytorch.data.rebuild import pins_memory, rebuild_loader
from reprieve.pytorch.data.reshard import ReshardedPass, SamplerSplit, SavedSplit, expected_batch
from reprieve.pytorch.data.sampler import SamplerOrder
from reprieve.pytorch.data.seeding import call_seeded, derive, seed_all
from reprieve.pytorch.data.source import (
    LazyState,
    SavedPosition,
    Seeds,
    copy_now,
    length_of,
    proportional_position,
)
from reprieve.pytorch.inexact import warn_inexact
from reprieve.pytorch.state.objects import is_stateful

# The seed of a batch, and the dataset keys of its samples.
BatchRequest = tuple[int, Any]


class _BatchDataset(Dataset[Any]):
    """Builds a collated batch for each request, as the user's DataLoader would build it."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.user_dataset: Any = loader.dataset
        self._collate = loader.collate_fn
        self._is_batched = loader.batch_sampler is not None

    def __getitem__(self, request: BatchRequest) -> Any:
        seed, keys = request
        if get_worker_info() is None:
            return call_seeded(seed, self._build, keys)
        seed_all(seed)  # A worker has no random state that needs to be put back.
        return self._build(keys)

    def _build(self, keys: Any) -> Any:
        dataset = self.user_dataset
        if not self._is_batched:
            return self._collate(dataset[keys])
        if getattr(dataset, "__getitems__", None):
            return self._collate(dataset.__getitems__(keys))
        return self._collate([dataset[key] for key in keys])


class _RequestSampler:
    """A sampler that is handed each pass in turn, so that one DataLoader can serve all passes."""

    requests: Iterator[BatchRequest] = iter(())

    def __iter__(self) -> Iterator[BatchRequest]:
        return self.requests


class MapStyleSource:
    KIND = "IndexedSource"  # Checkpoints store this name.

    def __init__(self, loader: DataLoader[Any], seeds: Seeds, label: str) -> None:
        self._loader = loader
        self._seeds = seeds
        self._label = label
        self._sampler: Any = loader.batch_sampler
        if self._sampler is None:
            self._sampler = loader.sampler
        self._order = SamplerOrder(self._sampler, seeds.order, label)
        self._split = SamplerSplit.of(self._sampler)
        self._resharded: ReshardedPass | None = None
        self._resharded_order: Sequence[Any] | None = None  # The global order of that pass.
        self._dataset = _BatchDataset(loader)
        self._request_sampler = _RequestSampler()
        self._persistent_loader: DataLoader[Any] | None = None
        self._last_keys: Any = None  # The keys of the last batch that was delivered.
        self._saved_digest: int | None = None  # The digest of those keys in the checkpoint.
        # Workers change only their copies of the dataset. If the dataset is a module, its
        # state_dict holds weights and not its progress.
        self._saves_dataset = (
            is_stateful(loader.dataset)
            and not loader.num_workers
            and not isinstance(loader.dataset, torch.nn.Module)
        )

    def batches(self, pass_number: int, start: int) -> Generator[Any]:
        batch_keys = self._keys_from(pass_number, start)
        pass_seed = derive(self._seeds.noise, pass_number)
        if not self._loader.num_workers and not pins_memory(self._loader):
            for index, keys in enumerate(batch_keys, start):
                self._last_keys = keys
                yield self._dataset[derive(pass_seed, index), keys]
            return

        # The DataLoader prefetches, so it asks for keys well before it delivers their batch.
        in_flight: collections.deque[Any] = collections.deque()

        def requests() -> Iterator[BatchRequest]:
            for index, keys in enumerate(batch_keys, start):
                in_flight.append(keys)
                yield derive(pass_seed, index), keys

        self._request_sampler.requests = requests()
        for batch in self._loader_for(pass_seed):
            self._last_keys = in_flight.popleft()
            yield batch

    def _keys_from(self, pass_number: int, start: int) -> Iterator[Any]:
        """Return the keys of each batch of a pass, from batch `start` on."""
        resharded, split = self._resharded, self._split
        if resharded is not None and resharded.pass_number == pass_number and split is not None:
            order = self._global_order(resharded)
            batch_keys: Iterator[Any] = iter(split.remaining_batches(order, resharded.samples_seen))
            to_skip = start - resharded.position
        else:
            self._resharded = self._resharded_order = None
            batch_keys = self._order.keys(pass_number)
            to_skip = start
        if to_skip > 0:
            self._last_keys = next(itertools.islice(batch_keys, to_skip - 1, None), None)
            self._check_order_is_repeated()
        return batch_keys

    def _check_order_is_repeated(self) -> None:
        """Warn if the last batch that was skipped is not the last one before the checkpoint."""
        if self._saved_digest is not None and _digest(self._last_keys) != self._saved_digest:
            warn_inexact(
                "%s does not repeat the order that it had, so this resume is not exact: samples "
                "may be skipped or seen twice in this pass. Has the dataset, the batch size or the "
                "sampler changed, or does the sampler use an unseeded generator of its own?",
                self._label,
            )

    def _loader_for(self, pass_seed: int) -> DataLoader[Any]:
        if not self._loader.persistent_workers:
            return self._rebuild(pass_seed)
        if self._persistent_loader is None:
            # Persistent workers start in another pass after a resume, so their base seed must not
            # depend on the pass.
            self._persistent_loader = self._rebuild(self._seeds.noise)
        return self._persistent_loader

    def _rebuild(self, seed: int) -> DataLoader[Any]:
        return rebuild_loader(
            self._loader,
            self._dataset,
            seed=seed,
            num_workers=self._loader.num_workers,
            sampler=self._request_sampler,
        )

    def _global_order(self, resharded: ReshardedPass) -> Sequence[Any]:
        # The order is computed only once, since each run of a custom sampler may advance it.
        if self._resharded_order is None:
            assert self._split is not None
            self._resharded_order = self._split.global_order(
                resharded.first_split, self._seeds.order, resharded.pass_number, self._label
            )
        return self._resharded_order

    def split_info(self, pass_number: int) -> dict[str, Any]:
        split = self._split.describe(self._seeds.order, pass_number) if self._split else None
        # Checkpoints store these keys, so they must never change.
        return {"length": length_of(self._sampler), "deal": split}

    def reshard(self, saved: SavedPosition) -> tuple[Mapping[str, Any], int]:
        # The saved digest is of a batch that this rank will not come across.
        state = {**saved.state, "mark": None, "rest": None}
        if not saved.is_open:
            return state, saved.position
        old_split: SavedSplit | None = saved.split_info.get("deal")
        new_split, length = self._split, length_of(self._sampler)
        if not old_split or not new_split or old_split["size"] != new_split.sample_count:
            return state, proportional_position(saved, length, self._label)

        if saved.state.get("rest"):
            resharded = ReshardedPass.from_state(saved.state["rest"])
        elif old_split["ranks"] == new_split.ranks == 1:
            # Each rank reads all of the data, before the change and after it.
            return state, proportional_position(saved, length, self._label)
        else:
            resharded = ReshardedPass(
                pass_number=saved.pass_number, first_split=old_split, samples_seen=0, position=0
            )
            if not self._followed_global_order(saved, resharded):
                return state, proportional_position(saved, length, self._label, order_differs=True)

        batches_since = saved.position - resharded.position
        seen = resharded.samples_seen + batches_since * old_split["ranks"] * old_split["batch"]
        # The position is counted from the end, so that the last batch still has the last index.
        position = max(0, len(self._sampler) - new_split.batches_left(seen))
        state["rest"] = attrs.evolve(resharded, samples_seen=seen, position=position).to_state()
        return state, position

    def _followed_global_order(self, saved: SavedPosition, resharded: ReshardedPass) -> bool:
        """Check the last batch before the checkpoint against the order as it is rebuilt here."""
        if not 0 < saved.position < saved.split_info["length"]:
            return True  # Either no batch was delivered, or none is left.
        order = self._global_order(resharded)
        last_keys = expected_batch(resharded.first_split, order, saved.position - 1)
        return bool(_digest(last_keys) == saved.state["mark"])

    def state_dict(self) -> dict[str, Any]:
        return self._state_after(self._last_keys)

    def lazy_state(self) -> LazyState:
        if self._saves_dataset:
            return copy_now(self.state_dict())
        return functools.partial(self._state_after, self._last_keys)

    def _state_after(self, last_keys: Any) -> dict[str, Any]:
        # Checkpoints store these keys, so they must never change.
        return {
            "mark": self._saved_digest if last_keys is None else _digest(last_keys),
            "rest": self._resharded.to_state() if self._resharded else None,
            "cut": dict(self._order.partial_passes),
            "dataset": self._dataset.user_dataset.state_dict() if self._saves_dataset else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved_digest = state["mark"]
        self._last_keys = None
        self._resharded = ReshardedPass.from_state(state["rest"]) if state.get("rest") else None
        self._order.reset(state["cut"])
        if state["dataset"] is not None:
            self._dataset.user_dataset.load_state_dict(state["dataset"])

    def close(self) -> None:
        self._persistent_loader = None


def _digest(keys: Any) -> int | None:
    """Return a hash of a batch's keys that is the same in every process. Checkpoints store it.

    There is none unless all keys are integers or strings, since another `repr` may hold an address.
    """
    keys = _as_builtin(keys)
    if not isinstance(keys, (list, tuple)):
        keys = [keys]
    keys = [_as_builtin(key) for key in keys]
    return derive(keys) if all(type(key) in (int, str) for key in keys) else None


def _as_builtin(value: Any) -> Any:
    """Turn a tensor, a NumPy array or a NumPy scalar into a list or a number."""
    return value.tolist() if hasattr(value, "tolist") else value
