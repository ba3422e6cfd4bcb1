"""A resume at another batch size gives each sample of the pass once, or warns."""

import copy
import itertools
import random

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from harness import events
from loaders import (
    PERSISTENT_WORKERS,
    WORKERS,
    CustomIterLoader,
    Items,
    attempt,
    draw,
    tracker_for,
    without_later_keys,
)

SIZE = 37


def share():
    info = get_worker_info()
    return list(range(SIZE) if info is None else range(SIZE)[info.id :: info.num_workers])


class Lazy:
    """Draws from the global generator for each index, and has no length."""

    def __iter__(self):
        left = share()
        while left:
            yield left.pop(random.randrange(len(left)))


class Carrying:
    """Each pass depends on the draws of all earlier ones."""

    def __init__(self):
        self.order = share()

    def __len__(self):
        return SIZE

    def __iter__(self):
        for index in range(SIZE):
            other = random.randrange(index, SIZE)
            self.order[index], self.order[other] = self.order[other], self.order[index]
            yield self.order[index]


class LazyStream(Lazy, data.IterableDataset):
    pass


class SizedStream(LazyStream):
    def __len__(self):
        return SIZE


class StatefulStream(data.IterableDataset):
    position = 0

    def __iter__(self):
        for index in share()[self.position :]:
            self.position += 1
            yield index
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class OwnBatches:
    def __init__(self, batch_size):
        self.batch_size = batch_size

    def __iter__(self):
        return iter(data.BatchSampler(range(SIZE), self.batch_size, drop_last=False))


LOADERS = {
    "shuffled": lambda size: DataLoader(range(SIZE), size, shuffle=True),
    "workers": lambda size: DataLoader(range(SIZE), size, shuffle=True, **PERSISTENT_WORKERS),
    "torchdata": lambda size: StatefulDataLoader(range(SIZE), size, shuffle=True),
    "lazy sampler": lambda size: DataLoader(range(SIZE), size, sampler=Lazy()),
    "carrying sampler": lambda size: DataLoader(range(SIZE), size, sampler=Carrying()),
    "batches as keys": lambda size: DataLoader(
        torch.arange(SIZE), None, sampler=data.BatchSampler(Carrying(), size, drop_last=False)
    ),
    "stream": lambda size: DataLoader(LazyStream(), size),
    "sized stream": lambda size: DataLoader(SizedStream(), size),
    "stream, workers": lambda size: DataLoader(LazyStream(), size, **PERSISTENT_WORKERS),
    "stateful stream": lambda size: DataLoader(StatefulStream(), size),
    "stateful stream, workers": lambda size: DataLoader(StatefulStream(), size, **WORKERS),
}


def samples(batches):
    return [index for batch in batches for index in batch.tolist()]


def resumed(tracker, loader):
    state = copy.deepcopy(tracker.state_dict())
    tracker.close()
    return tracker_for(loader, state)


@pytest.mark.parametrize(
    "attempts", [[(4, 3), (7, 1), (7, 1), (2, 2), (4, 1)], [(2, 1), (16, 0), (5, 1), (3, 0)]]
)
@pytest.mark.parametrize("name", LOADERS)
def test_each_sample_comes_once_however_often_the_size_changes(caplog, name, attempts):
    make, last_size = LOADERS[name], attempts[0][0]
    tracker, seen = tracker_for(make(last_size)), []
    draw(tracker)
    for size, count in attempts:
        tracker = resumed(tracker, make(size))
        assert tracker.was_moved == (size != last_size)
        seen += samples(draw(tracker, count))
        last_size = size
    assert sorted(seen + samples(draw(tracker))) == list(range(SIZE))
    if name in ("shuffled", "workers", "torchdata", "carrying sampler", "sized stream"):
        assert tracker.position == len(tracker.loader)

    seen = samples(draw(tracker, 2))
    state, rest = copy.deepcopy(tracker.state_dict()), samples(draw(tracker))
    tracker.close()
    tracker = tracker_for(make(last_size), state)
    assert samples(draw(tracker)) == rest
    assert sorted(seen + rest) == list(range(SIZE))
    tracker.close()
    assert "not exact" not in caplog.text


@pytest.mark.parametrize("dataset", [range(SIZE), SizedStream()], ids=["map-style", "stream"])
def test_drop_last_drops_less_than_one_new_batch(dataset):
    tracker = tracker_for(DataLoader(dataset, 4, drop_last=True))
    seen = samples(draw(tracker, 2))
    tracker = resumed(tracker, DataLoader(dataset, 6, drop_last=True))
    seen += samples(draw(tracker))
    assert len(seen) == len(set(seen)) == 8 + 24
    assert tracker.position == len(tracker.loader)


@pytest.mark.parametrize("name", ["shuffled", "carrying sampler", "stream"])
def test_a_checkpoint_of_the_first_release_is_converted_too(caplog, name):
    tracker = tracker_for(LOADERS[name](4))
    seen = samples(draw(tracker, 3))
    tracker = tracker_for(LOADERS[name](5), without_later_keys(tracker.state_dict()))
    assert sorted(seen + samples(draw(tracker))) == list(range(SIZE))
    assert "was 4, and is now 5" in caplog.text
    assert "not exact" not in caplog.text


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_distributed_sampler_keeps_its_own_padding(drop_last):
    def make(size):
        sampler = data.DistributedSampler(range(SIZE), 3, 2, drop_last=drop_last)
        return DataLoader(range(SIZE), size, sampler=sampler)

    tracker = tracker_for(make(2))
    seen = samples(draw(tracker, 2))
    seen += samples(draw(resumed(tracker, make(5))))
    assert seen == samples(make(1))


@pytest.mark.parametrize(
    "make",
    [
        lambda size: DataLoader(range(SIZE), batch_sampler=OwnBatches(size)),
        lambda size: CustomIterLoader(Items(SIZE), size),
    ],
)
def test_batches_that_cannot_be_cut_draw_a_warning(caplog, make):
    tracker = tracker_for(make(4))
    draw(tracker, 3)
    draw(resumed(tracker, make(5)))
    assert "not exact: samples may be skipped or seen twice" in caplog.text
    assert "Keep the batch size of 4" in caplog.text


@pytest.mark.parametrize("size", [1, 2])
def test_an_order_that_differs_only_before_the_last_batch_is_noticed(caplog, size):
    class Given:
        def __init__(self, *order):
            self._order = order

        def __iter__(self):
            return iter(self._order)

    tracker = tracker_for(DataLoader(range(4), 1, sampler=Given(0, 1, 2, 3)))
    draw(tracker, 2)
    draw(resumed(tracker, DataLoader(range(4), size, sampler=Given(3, 1, 2, 0))))
    assert "does not repeat the order" in caplog.text


def two_epochs_after_a_look(run, make, seen):
    loader = run.loader(make())
    next(iter(loader))
    for _ in run.epochs(2):
        for batch in loader:
            seen.append(batch.tolist())
            run.step()


@pytest.mark.parametrize("name", ["shuffled", "stream"])
def test_the_change_is_named_once_and_survives_a_look_at_the_first_batch(tmp_path, name):
    seen = []
    for size, stop in (2, 1), (8, 2), (8, 1000):
        make = lambda size=size: LOADERS[name](size)  # noqa: E731
        seen += attempt(tmp_path, make, two_epochs_after_a_look, simulate=f"TERM@{stop}")
    seen = list(itertools.chain(*seen))
    assert sorted(seen[:SIZE]) == sorted(seen[SIZE:]) == list(range(SIZE))
    changes = [each for each in events(tmp_path, "finding") if each.details["check"] == "changed"]
    assert [each.details["problem"] for each in changes] == [
        "the batch size of the loader was 2, and is now 8"
    ]
    assert not events(tmp_path, "inexact")


def test_a_change_between_passes_is_named(caplog):
    tracker = tracker_for(LOADERS["shuffled"](4))
    draw(tracker)
    assert len(draw(resumed(tracker, LOADERS["shuffled"](8)))) == 5
    assert "was 4, and is now 8; no pass was under way" in caplog.text
