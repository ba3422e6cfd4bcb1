"""Loaders of every kind, and a way to stop a loop over one at each of its steps."""

import random
import signal

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from reprieve import Preempted
from reprieve_torch import guard


def noisy(index):
    return float(index), torch.rand(1).item(), random.random(), np.random.normal()


class Items(data.Dataset):
    def __init__(self, size=10):
        self.size, self.reads = size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads += 1
        return noisy(index)


class InBulk(Items):
    def __getitems__(self, indices):
        return [noisy(-index) for index in indices]


class Counting(Items):
    def __getitem__(self, index):
        self.reads += 1
        return float(index), float(self.reads)

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


def share(size):
    """Unequal shares, so that one worker ends before the other."""
    info = get_worker_info()
    return range(size) if info is None else range(7) if info.id == 0 else range(7, size)


class Stream(data.IterableDataset):
    def __iter__(self):
        indices = list(share(10))
        random.shuffle(indices)
        return map(noisy, indices)


class Rewinding(data.IterableDataset):
    """Its state is back at the start once it has ended. It also counts its passes."""

    position = passes = 0

    def __iter__(self):
        indices = share(10)
        while self.position < len(indices):
            self.position += 1
            yield noisy(indices[self.position - 1] + 100 * self.passes)
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"position": self.position, "passes": self.passes}

    def load_state_dict(self, state):
        self.position, self.passes = state["position"], state["passes"]


class Bookmarked(data.IterableDataset):
    """Starts over on each iter(), unless a state was just loaded. Its state stays at the end."""

    position = bookmark = epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.position, self.bookmark = self.bookmark, 0
        for index in share(10)[self.position :]:
            self.position += 1
            yield noisy(index + 100 * self.epoch)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.bookmark = self.position = state["position"]


class Cursor:
    def __init__(self):
        self.left = list(share(10))

    def __next__(self):
        if not self.left:
            raise StopIteration
        return noisy(self.left.pop())

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


class WithCursor(data.IterableDataset):
    def __iter__(self):
        return Cursor()


class Buckets:
    """Shuffles one list in place, so each pass depends on all those before."""

    def __init__(self):
        self.batches = [[0, 1], [2, 3, 4], [5], [6, 7, 8, 9]]

    def __iter__(self):
        random.shuffle(self.batches)
        return iter(self.batches)


class OwnGenerator:
    def __init__(self, seed=3):
        self.generator = np.random.default_rng(seed)

    def __iter__(self):
        return (int(self.generator.integers(10)) for _ in range(10))


class Lazy:
    def __iter__(self):
        return (int(torch.randint(10, ())) for _ in range(10))


class OwnIteration(DataLoader):
    def __iter__(self):
        return (batch[::-1] for batch in super().__iter__())


def jitter(items):
    return [items, random.random()]


TWO = {"num_workers": 2}
KEPT = {"num_workers": 2, "persistent_workers": True}
LOADERS = {
    "sequential": lambda: DataLoader(Items(), 3),
    "shuffled": lambda: DataLoader(Items(), 3, shuffle=True, drop_last=True),
    "own generator": lambda: DataLoader(Items(), 3, True, generator=torch.Generator()),
    "unbatched": lambda: DataLoader(Items(4), None, shuffle=True, **TWO),
    "in bulk": lambda: DataLoader(InBulk(), 3, shuffle=True, collate_fn=jitter, **KEPT),
    "weighted": lambda: DataLoader(Items(), 3, sampler=data.WeightedRandomSampler([1] * 10, 10)),
    "subset": lambda: DataLoader(Items(), 2, sampler=data.SubsetRandomSampler(range(7))),
    "distributed": lambda: DataLoader(Items(), 2, sampler=data.DistributedSampler(Items(), 2, 1)),
    "buckets": lambda: DataLoader(Items(), batch_sampler=Buckets()),
    "buckets, workers": lambda: DataLoader(Items(), batch_sampler=Buckets(), **TWO),
    "seeded sampler": lambda: DataLoader(Items(), 3, sampler=OwnGenerator()),
    "lazy sampler": lambda: DataLoader(Items(), 3, sampler=Lazy()),
    "stateful items": lambda: DataLoader(Counting(), 3, shuffle=True),
    "subclass": lambda: OwnIteration(Items(), 3, shuffle=True),
    "torchdata": lambda: StatefulDataLoader(Items(), 3, shuffle=True),
    "torchdata, workers": lambda: StatefulDataLoader(Items(), 3, shuffle=True, **TWO),
    "torchdata, stream": lambda: StatefulDataLoader(Rewinding(), 3, **TWO),
    "torchdata, stateful items": lambda: StatefulDataLoader(Counting(), 3, **TWO),
    "stream, whole batches": lambda: DataLoader(Rewinding(), 5),
    "stream, drop last": lambda: DataLoader(Bookmarked(), 2, drop_last=True, **TWO),
    "list": lambda: [10, 20, 30],
    "iterable": Stream,
    "stateful iterable": Rewinding,
    "generator": lambda: (noisy(index) for index in range(5)),
    **{
        f"{kind.__name__}, {name}": lambda kind=kind, how=how: DataLoader(kind(), 2, **how)
        for kind in (Stream, Rewinding, Bookmarked, WithCursor)
        for name, how in {"main": {}, "workers": TWO, "persistent": KEPT}.items()
    },
}


def plain(batch):
    if isinstance(batch, (list, tuple)):
        return [plain(item) for item in batch]
    return batch.tolist() if isinstance(batch, torch.Tensor) else batch


def attempt(directory, make, body, **settings):
    """One attempt, from fresh objects. Returns what `body` recorded."""
    torch.manual_seed(0)
    seen = []
    try:
        with guard(directory, {}, **settings) as run:
            body(run, make, seen)
    except Preempted:
        pass
    return seen


def three_epochs(run, make, seen, limit=None, stop_after=None):
    loader = run.loader(make())
    for epoch in run.epochs(3):
        for index, batch in loader.enumerate():
            if index == limit:
                break
            seen.append((epoch, index, plain(batch), torch.rand(1).item()))
            run.step()
        if epoch == stop_after:
            signal.raise_signal(signal.SIGTERM)


def check_every_stop(tmp_path, make, body):
    """Stops at each step in one run, and at every third in another."""
    expected = attempt(tmp_path / "alone", make, body)
    for stride in (1, 3):
        seen = []
        for step in [*range(stride, len(expected) + 1, stride), 10**6, 10**6]:
            seen += attempt(tmp_path / f"by-{stride}", make, body, simulate=f"TERM@{step}")
        assert seen == expected, stride
    return expected
