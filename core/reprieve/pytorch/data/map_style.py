"""The source for a DataLoader over a map-style dataset.

A resume skips the sampler's keys, and reads no sample that it does not deliver. Each batch is built
under a seed of its own, which travels with its keys. It therefore does not matter which worker
builds a batch, or when.
"""

from __future__ import annotations

import collections
import copy
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from reprieve.pytorch.data import rebatch, worker_drift
from reprieve.pytorch.data.attribute_history import AttributeHistory
from reprieve.pytorch.data.attribute_state import AttributeState, Following
from reprieve.pytorch.data.key_digest import RunningDigest, batch_digest, digest_of_all
from reprieve.pytorch.data.library_order import LibraryOrder
from reprieve.pytorch.data.rebatch import RebatchedPass
from reprieve.pytorch.data.rebuild import pins_memory, rebuild_loader
from reprieve.pytorch.data.reshard import ReshardedPass, SamplerSplit, SavedSplit, expected_keys
from reprieve.pytorch.data.sampler import LazyRecord, SamplerOrder, is_from_library
from reprieve.pytorch.data.sampler_state import SamplerState, without_attributes
from reprieve.pytorch.data.seeding import batch_seed, call_seeded, derive, seed_all
from reprieve.pytorch.data.source import (
    LazyState,
    NewPosition,
    SavedPosition,
    Seeds,
    batch_size_in,
    batch_size_of,
    length_of,
    proportional_position,
    warn_of_own_batches,
    warn_of_unknown_split,
)
from reprieve.pytorch.data.stateful_order import StatefulOrder, moved_record
from reprieve.pytorch.inexact import warn_inexact
from reprieve.pytorch.state.objects import is_stateful

# The seed of a batch, the dataset keys of its samples, and whether `worker_drift` is to check it.
BatchRequest = tuple[int, Any, bool]

_END = object()


class _BatchDataset(Dataset[Any]):
    """Builds a collated batch for each request, as the user's DataLoader would build it."""

    def __init__(self, loader: DataLoader[Any], attributes: AttributeState) -> None:
        self._attributes = attributes
        self.user_dataset: Any = loader.dataset
        self._collate = loader.collate_fn
        self._is_batched = loader.batch_sampler is not None

    def __getitem__(self, request: BatchRequest) -> Any:
        seed, keys, is_checked = request
        if is_checked:
            build = functools.partial(self.build, seed, keys)
            return worker_drift.build_and_check(self._attributes, build)
        if get_worker_info() is None:
            return call_seeded(None, self.build, seed, keys)
        return self.build(seed, keys)  # A worker has no random state that needs to be put back.

    def build(self, seed: int, keys: Any) -> Any:
        seed_all(seed)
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
    """`read_ahead` is how many batches a framework may draw before it trains on the first."""

    KIND = "IndexedSource"  # Checkpoints store this name.

    def __init__(
        self,
        loader: DataLoader[Any],
        seeds: Seeds,
        label: str,
        following: Following,
        read_ahead: int,
    ) -> None:
        self._loader = loader
        self._seeds = seeds
        self._label = label
        self._sampler: Any = loader.batch_sampler
        if self._sampler is None:
            self._sampler = loader.sampler
        # The run restores the dataset and the collator, which is enough if nothing reads ahead.
        is_followed = loader.num_workers or following.may_read_ahead
        attributes = following.follow([loader.dataset, loader.collate_fn] if is_followed else [])
        self._history = AttributeHistory(attributes, following, read_ahead, restores=False)
        self._worker_passes = 0
        state = self._sampler_state = SamplerState(self._sampler, label, following)
        self._order: SamplerOrder
        if is_from_library(self._sampler):
            self._order = LibraryOrder(self._sampler, seeds.order, label, state)
        else:
            read_ahead += loader.num_workers * (loader.prefetch_factor or 0)
            self._order = StatefulOrder(self._sampler, seeds.order, label, state, read_ahead)
        self._resharded: ReshardedPass | None = None
        self._global_orders: dict[int, Sequence[Any]] = {}  # That pass's order, by its number.
        self._rebatched: RebatchedPass | None = None
        self._dataset = _BatchDataset(loader, attributes)
        self._request_sampler = _RequestSampler()
        self._persistent_loader: DataLoader[Any] | None = None
        self._last_keys: Any = None  # The keys of the last batch that was delivered.
        self._saved_digest: int | None = None  # The digest of those keys in the checkpoint.
        # The digest of all keys that this pass has delivered, or those since it was resharded.
        self._delivered = RunningDigest()
        self._saved_delivered: int | None = None
        # Workers change only their copies of the dataset. If the dataset is a module, its
        # state_dict holds weights and not its progress.
        self._saves_dataset = (
            is_stateful(loader.dataset)
            and not loader.num_workers
            and not isinstance(loader.dataset, torch.nn.Module)
        )

    @property
    def _split(self) -> SamplerSplit | None:
        return SamplerSplit.of(self._sampler)  # Training may change the batch size.

    def batches(self, pass_number: int, start: int) -> Generator[Any]:
        batch_keys = self._keys_from(pass_number, start)
        pass_seed = derive(self._seeds.noise, pass_number)
        history, has_workers = self._history, self._loader.num_workers > 0
        is_saved_pass = history.begin_pass(is_resumed=start > 0)
        if has_workers:
            loader = self._loader_for(pass_seed, is_saved_pass=is_saved_pass)
            yield from self._through_loader(loader, batch_keys, pass_seed, start)
            return
        history.catch_up()
        if pins_memory(self._loader):
            loader = self._rebuild(pass_seed, None)
            yield from history.reading(self._through_loader(loader, batch_keys, pass_seed, start))
        else:
            yield from history.reading(self._in_process(batch_keys, pass_seed, start))

    def _in_process(self, batch_keys: Iterator[Any], pass_seed: int, start: int) -> Generator[Any]:
        order, build, note_delivered = self._order, self._dataset.build, self._delivered.add
        if isinstance(order, LibraryOrder):
            for index, keys in enumerate(batch_keys, start):
                self._last_keys = keys
                note_delivered(keys)
                yield call_seeded(None, build, batch_seed(pass_seed, index), keys)
            return

        # A custom sampler's draw is seeded too, and one saving of the random state serves both.
        def draw_and_build(index: int) -> Any:
            order.is_random_state_kept = True
            try:
                keys = next(batch_keys, _END)
            finally:
                order.is_random_state_kept = False
            if keys is _END:
                return _END
            self._last_keys = keys
            note_delivered(keys)
            return build(batch_seed(pass_seed, index), keys)

        # The first draw opens the sampler, whose `set_epoch` may use the global generators.
        batch_keys = itertools.chain(list(itertools.islice(batch_keys, 1)), batch_keys)
        for index in itertools.count(start):
            if (batch := call_seeded(None, draw_and_build, index)) is _END:
                return
            yield batch

    def _through_loader(
        self, loader: DataLoader[Any], batch_keys: Iterator[Any], pass_seed: int, start: int
    ) -> Generator[Any]:
        # The DataLoader prefetches, so it asks for keys well before it delivers their batch.
        in_flight: collections.deque[Any] = collections.deque()
        note_delivered = self._delivered.add
        checks = self._should_check_workers()

        def requests() -> Iterator[BatchRequest]:
            for index, keys in enumerate(batch_keys, start):
                in_flight.append(keys)
                yield batch_seed(pass_seed, index), keys, checks and index == start

        self._request_sampler.requests = requests()
        for index, batch in enumerate(loader):
            self._last_keys = in_flight.popleft()
            note_delivered(self._last_keys)
            yield self._checked(batch) if checks and not index else batch

    def _should_check_workers(self) -> bool:
        """Check ever more rarely. An evaluation is not resumed, so its new workers do no harm."""
        loader = self._loader
        if not (loader.num_workers and (loader.persistent_workers or torch.is_grad_enabled())):
            return False
        self._worker_passes += 1
        return not self._worker_passes & (self._worker_passes - 1)

    def _checked(self, result: list[Any]) -> Any:
        batch, culprit = result
        if culprit is not None:
            worker_drift.warn_of_drift(self._label, culprit)
        return batch

    def _keys_from(self, pass_number: int, start: int) -> Iterator[Any]:
        """Return the keys of each batch of a pass, from batch `start` on."""
        self._delivered = RunningDigest()
        resharded, split = self._resharded, self._split
        if self._rebatched is not None and self._rebatched.pass_number == pass_number:
            return self._rebatched_keys_from(self._rebatched, start)
        self._rebatched = None
        if resharded is not None and resharded.pass_number == pass_number and split is not None:
            order = self._global_order(resharded)
            if resharded.first_split["shuffle"] is None:
                self._order.note_whole_pass(pass_number)
            batch_keys: Iterator[Any] = iter(split.remaining_batches(order, resharded.samples_seen))
            to_skip = start - resharded.position
        else:
            self._resharded = None
            if any(number < pass_number for number in self._global_orders):
                self._global_orders.clear()
            batch_keys = self._order.keys(pass_number)
            to_skip = start
        if to_skip > 0:
            self._last_keys = None
            for keys in itertools.islice(batch_keys, to_skip):
                self._last_keys = keys
                self._delivered.add(keys)
            self._check_order_is_repeated()
        return batch_keys

    def _rebatched_keys_from(self, rebatched: RebatchedPass, start: int) -> Iterator[Any]:
        sampler = self._sampler
        keys = itertools.chain.from_iterable(self._order.keys(rebatched.pass_number))
        skipped = itertools.islice(keys, rebatched.samples_at(start, sampler.batch_size))
        # An earlier release saved only the digest of its last batch, which had the first size.
        first_size = self._order.earlier_sizes[rebatched.pass_number]
        for batch in rebatch.in_batches(skipped, first_size, drop_last=False):
            self._last_keys = batch
            self._delivered.add(batch)
        self._check_order_is_repeated()
        return rebatch.in_batches(keys, sampler.batch_size, sampler.drop_last)

    def _check_order_is_repeated(self) -> None:
        """Warn if the keys that were skipped are not those delivered before the checkpoint."""
        if self._order.is_repeated is not None:
            is_repeated = self._order.is_repeated
        elif self._saved_delivered is not None:
            is_repeated = self._delivered.value == self._saved_delivered
        else:
            is_repeated = self._saved_digest in (None, batch_digest(self._last_keys))
        if not is_repeated:
            warn_inexact(
                "%s does not repeat the order that it had, so this resume is not exact: samples "
                "may be skipped or seen twice in this pass. Has the dataset, the batch size or the "
                "sampler changed, or does the sampler use an unseeded generator of its own? If "
                "training changes the sampler, its state_dict() must hold all that decides the "
                "rest of a pass",
                self._label,
            )

    def _loader_for(self, pass_seed: int, *, is_saved_pass: bool) -> DataLoader[Any]:
        if not self._loader.persistent_workers:
            return self._rebuild(pass_seed, self._history.start_workers(as_saved=is_saved_pass))
        if self._persistent_loader is None:
            # Persistent workers start in another pass after a resume, so their base seed must not
            # depend on the pass.
            prepare = self._history.start_workers(as_saved=True)
            self._persistent_loader = self._rebuild(self._seeds.noise, prepare)
        return self._persistent_loader

    def _rebuild(self, seed: int, prepare_worker: Callable[[], None] | None) -> DataLoader[Any]:
        return rebuild_loader(
            self._loader,
            self._dataset,
            seed=seed,
            num_workers=self._loader.num_workers,
            prepare_worker=prepare_worker,
            sampler=self._request_sampler,
        )

    def _global_order(self, resharded: ReshardedPass) -> Sequence[Any]:
        # The order is computed only once, since each run of a custom sampler may advance it.
        number = resharded.pass_number
        if number not in self._global_orders:
            assert self._split is not None
            order = self._split.global_order(resharded.first_split, self._order, number)
            self._global_orders[number] = order
        return self._global_orders[number]

    def split_info(self, pass_number: int) -> dict[str, Any]:
        split = self._split.describe(self._seeds.order, pass_number) if self._split else None
        # Checkpoints store these keys, so they must never change.
        return {
            "length": length_of(self._sampler),
            "deal": split,
            "batch": batch_size_of(self._sampler),
            "grouped": rebatch.only_groups(self._sampler),
        }

    def reshard(self, saved: SavedPosition) -> NewPosition:
        old_size, new_size = batch_size_in(saved.split_info), batch_size_of(self._sampler)
        sizes = dict(saved.state.get("sizes", {}))
        if old_size and old_size != new_size and saved.pass_number >= 0:
            sizes.setdefault(saved.pass_number, old_size)
        # The saved digests are of batches that this rank will not come across.
        forgotten = {"mark": None, "keys": None, "rest": None, "rebatched": None}
        state: dict[str, Any] = {**saved.state, **forgotten, "sizes": sizes}
        if saved.is_resized and not saved.same_attributes_on_all_ranks:
            state["attributes"] = None
        if saved.is_resized and state.get("sampler"):
            state["sampler"] = self._resized_record(state["sampler"], saved)
        if not saved.is_open:
            return NewPosition(state=state, position=saved.position)
        if old_size and new_size and self._keeps_own_order(saved):
            return self._rebatch(saved, state, old_size, new_size)
        self._order.reset(state["cut"], sizes, state.get("sampler"))
        if (resharded := self._split_anew(saved)) is not None:
            return NewPosition(
                state=state | {"rest": resharded.to_state()}, position=resharded.position
            )

        length = length_of(self._sampler)
        is_rebatched = bool(old_size and new_size and old_size != new_size)
        position = proportional_position(saved, length)
        state["sampler"] = moved_record(state.get("sampler"), position)
        if is_rebatched and not saved.is_resized and not self._split:
            warn_of_own_batches(self._label, old_size)
        elif is_rebatched or self._may_be_split(saved):
            warn_of_unknown_split(self._label)
        else:
            return NewPosition(state=state, position=position)
        return NewPosition(state=state, position=position, is_exact=False)

    def _resized_record(self, record: Mapping[str, Any], saved: SavedPosition) -> Any:
        has_own_state = any(name.startswith("own") for name in record["states"]["now"])
        if has_own_state and saved.same_sampler_on_all_ranks:
            return without_attributes(record)  # They may be derived from the old rank.
        if saved.same_sampler_on_all_ranks and saved.same_attributes_on_all_ranks:
            return record
        if has_own_state or record["states"]["now"].get("attributes"):
            warn_inexact(
                "the sampler of %s had another state on each rank, and the world size has changed, "
                "so whatever training has changed in it is lost",
                self._label,
            )
        return None

    def _may_be_split(self, saved: SavedPosition) -> bool:
        """A loader that is not known to be split, and keeps its length, is taken not to be."""
        length = length_of(self._sampler)
        if self._split or saved.state.get("rebatched") or length is None:
            return True
        return bool(length != saved.split_info.get("length"))

    def _keeps_own_order(self, saved: SavedPosition) -> bool:
        """Whether this rank's samples come in the saved order, whatever their batches."""
        old_split: SavedSplit | None = saved.split_info.get("deal")
        new_split = self._split
        was_grouped = saved.split_info.get("grouped", bool(old_split))
        if not (was_grouped and rebatch.only_groups(self._sampler)) or _resharded_in(saved):
            return False
        if not old_split or not new_split:
            return not saved.is_resized and not old_split and not new_split
        if old_split["in_blocks"] or old_split["ranks"] != new_split.ranks:
            return False
        # On another world size, the order stays only if each rank reads all of the data.
        reads_all = new_split.ranks == 1 and old_split["size"] == new_split.sample_count
        return reads_all or not saved.is_resized

    def _rebatch(
        self, saved: SavedPosition, state: dict[str, Any], old_size: int, new_size: int
    ) -> NewPosition:
        if saved.is_own:  # Another rank may rightly have another order.
            state |= {"mark": saved.state["mark"], "keys": saved.state.get("keys")}
        if saved.pass_number not in state["sizes"]:
            return NewPosition(state=state, position=saved.position)
        seen = rebatch.samples_seen(saved, old_size)
        sample_count = length_of(self._sampler.sampler)
        position = rebatch.position_after(seen, sample_count, new_size, self._sampler.drop_last)
        rebatched = RebatchedPass(
            pass_number=saved.pass_number, samples_seen=seen, position=position
        )
        return NewPosition(state=state | {"rebatched": rebatched.to_state()}, position=position)

    def _split_anew(self, saved: SavedPosition) -> ReshardedPass | None:
        """Split what is left of the global order, or return None if that order is not known."""
        old_split: SavedSplit | None = saved.split_info.get("deal")
        new_split = self._split
        if not old_split or not new_split or old_split["size"] != new_split.sample_count:
            return None
        if resharded := _resharded_in(saved):
            batches_since = saved.position - resharded.position
            seen = resharded.samples_seen + batches_since * old_split["ranks"] * old_split["batch"]
        else:
            first_split = old_split.copy()
            if saved.state.get("rebatched"):
                first_split["batch"] = saved.state["sizes"].get(
                    saved.pass_number, old_split["batch"]
                )
            resharded = ReshardedPass(
                pass_number=saved.pass_number, first_split=first_split, samples_seen=0, position=0
            )
            seen_by_rank = rebatch.samples_seen(saved, old_split["batch"])
            if not self._followed_global_order(saved, resharded, seen_by_rank):
                return None
            seen = seen_by_rank * old_split["ranks"]
        # The position is counted from the end, so that the last batch still has the last index.
        position = max(0, len(self._sampler) - new_split.batches_left(seen))
        return attrs.evolve(resharded, samples_seen=seen, position=position)

    def _followed_global_order(
        self, saved: SavedPosition, resharded: ReshardedPass, seen_by_rank: int
    ) -> bool:
        """Check the keys from before the checkpoint against the order as it is rebuilt here."""
        if not seen_by_rank or saved.position >= saved.split_info["length"]:
            return True  # Either no batch was delivered, or none is left.
        split = resharded.first_split
        keys = expected_keys(split, self._global_order(resharded), seen_by_rank)
        if saved.state.get("keys") is not None:
            return bool(digest_of_all(keys) == saved.state["keys"])
        return bool(batch_digest(keys[-split["batch"] :]) == saved.state["mark"])

    def state_dict(self) -> dict[str, Any]:
        return self._lazy_state(copies=False)()

    def lazy_state(self) -> LazyState:
        return self._lazy_state(copies=True)

    def _lazy_state(self, *, copies: bool) -> LazyState:
        dataset_state = self._dataset.user_dataset.state_dict() if self._saves_dataset else None
        return functools.partial(
            self._state_after,
            self._last_keys,
            self._delivered.value,
            self._resharded,
            self._rebatched,
            self._order.lazy_record(),
            self._history.lazy_record(is_read_ahead=copies),
            copy.deepcopy(dataset_state) if copies and self._saves_dataset else dataset_state,
        )

    def _state_after(
        self,
        last_keys: Any,
        delivered: int,
        resharded: ReshardedPass | None,
        rebatched: RebatchedPass | None,
        record: LazyRecord,
        attributes: LazyRecord,
        dataset_state: Any,
    ) -> dict[str, Any]:
        # Checkpoints store these keys, so they must never change. Those of earlier releases lack
        # "keys", "rebatched", "sizes", "sampler" and "attributes".
        return {
            "mark": self._saved_digest if last_keys is None else batch_digest(last_keys),
            "keys": self._saved_delivered if last_keys is None else delivered,
            "rest": resharded.to_state() if resharded else None,
            "rebatched": rebatched.to_state() if rebatched else None,
            "cut": dict(self._order.partial_passes),
            "sizes": dict(self._order.earlier_sizes),
            "dataset": dataset_state,
            "sampler": record(),
            "attributes": attributes(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved_digest = state["mark"]
        self._saved_delivered = state.get("keys")
        self._last_keys = None
        self._resharded = ReshardedPass.from_state(state["rest"]) if state.get("rest") else None
        self._rebatched = RebatchedPass.from_state(state.get("rebatched"))
        self._order.reset(state["cut"], state.get("sizes", {}), state.get("sampler"))
        if state.get("attributes") and state["attributes"]["start"] is not None:
            self.close()  # Any workers that set-up code has started are not like the saved ones.
        start = self._history.start
        self._history.load(state.get("attributes"))
        if self._persistent_loader is not None:
            self._history.start = start
        if state["dataset"] is not None:
            self._dataset.user_dataset.load_state_dict(state["dataset"])

    def restore_layout(self, state: Mapping[str, Any]) -> None:
        if state.get("sampler"):
            self._sampler_state.attributes.restore(
                {
                    path: entry
                    for path, entry in state["sampler"]["states"]["now"]
                    .get("attributes", {})
                    .items()
                    if path.endswith("/batch_size")
                }
            )

    def close(self) -> None:
        self._persistent_loader = None


def _resharded_in(saved: SavedPosition) -> ReshardedPass | None:
    rest = saved.state.get("rest")
    return ReshardedPass.from_state(rest) if rest and rest["pass"] == saved.pass_number else None
