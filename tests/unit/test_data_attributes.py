"""What training or reading changes in a sampler, a stream, a dataset or a collator comes back."""

import queue
import random
import signal
import threading

import numpy as np
import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from torch.utils import data
from torch.utils.data import DataLoader

from loaders import as_lists
from reprieve import Preempted
from reprieve_torch import guard

SIZE = 8
LARGE = 20_000
ONE_WORKER = {"num_workers": 1}
PERSISTENT = {"num_workers": 1, "persistent_workers": True}


def train(folder, make, stops=(), *, in_state=False, epochs=3, limit=None, ignore=()):
    """Return all batches. A stop is a step, or an epoch as text.

    `make` returns a loader, its part that changes, and the hooks for after a step and an epoch.
    """
    seen = []
    for stop in [*stops, None]:
        loader, part, after_step, after_epoch = make()
        more = {"simulate": f"TERM@{stop}"} if isinstance(stop, int) else {}
        try:
            with guard(
                folder, {"part": part} if in_state else {}, seed=0, ignore=["seen", *ignore], **more
            ) as run:
                loader = run.loader(loader)
                for epoch in run.epochs(epochs):
                    for index, batch in loader.enumerate():
                        if index == limit:
                            break
                        seen.append(as_lists(batch))
                        after_step(run.steps)
                        run.step()
                    after_epoch(epoch)
                    if stop == str(epoch):
                        signal.raise_signal(signal.SIGTERM)
        except Preempted:
            pass
    return seen


def check_exact(tmp_path, caplog, make, stops=(1, 2, "0", 6, 8, "1", 9), **options):
    expected = train(tmp_path / "alone", make, **options)
    assert train(tmp_path / "stopped", make, stops, **options) == expected
    alarms = [line for line in caplog.messages if "not exact" in line or "ignore=" in line]
    assert not "\n".join(line for line in alarms if "leaves out" not in line)
    assert "batch size" not in caplog.text


def nothing(_):
    pass


# Samplers


class Curriculum:
    def __init__(self, size=SIZE):
        self.source, self.weights, self.level = np.random.default_rng(0), np.ones(size), 0

    def __len__(self):
        return SIZE

    def draw(self, count):
        chances = self.weights / self.weights.sum()
        return (self.source.choice(len(chances), count, p=chances) + self.level).tolist()

    def __iter__(self):
        return iter(self.draw(SIZE))

    def learn(self, step):
        self.weights[step % SIZE] += 5 * len(self.weights)
        self.level += 1


class Adaptive(Curriculum):
    def __iter__(self):
        return (self.draw(1)[0] for _ in range(SIZE))


def custom(kind, each_step, size=SIZE, **options):
    sampler = kind(size)
    hooks = (sampler.learn, nothing) if each_step else (nothing, sampler.learn)
    return DataLoader(range(LARGE + 99), 2, sampler=sampler, **options), sampler, *hooks


def weighted(in_place, size=SIZE):
    sampler = data.WeightedRandomSampler(torch.ones(size), SIZE)

    def learn(step):
        if not in_place:
            sampler.weights = sampler.weights.clone()
        sampler.weights[step % SIZE] += size

    return DataLoader(range(size), 2, sampler=sampler), sampler, learn, nothing


def growing_batches():
    loader = DataLoader(range(SIZE), 2, shuffle=True)
    sampler = loader.batch_sampler
    return loader, sampler, nothing, lambda epoch: setattr(sampler, "batch_size", 2 - epoch % 2)


def moving_subset():
    sampler = data.SubsetRandomSampler(list(range(SIZE)))

    def move(epoch):
        sampler.indices = [index + 1 for index in sampler.indices]

    return DataLoader(range(99), 2, sampler=sampler), sampler, nothing, move


SAMPLERS = {
    "between epochs": lambda: custom(Curriculum, False),
    "for the next pass": lambda: custom(Curriculum, True),
    "for the next index": lambda: custom(Adaptive, True),
    "weights in place": lambda: weighted(True),
    "weights rebound": lambda: weighted(False),
    "batch size": growing_batches,
    "subset": moving_subset,
}


@pytest.mark.parametrize("in_state", [False, True], ids=["alone", "in state"])
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_that_training_changes_keeps_its_order(tmp_path, caplog, name, in_state):
    check_exact(tmp_path, caplog, SAMPLERS[name], in_state=in_state)
    assert "split" not in caplog.text


@pytest.mark.parametrize(
    "make",
    [
        lambda: weighted(True, LARGE),
        lambda: weighted(False, LARGE),
        lambda: custom(Curriculum, True, LARGE),
        lambda: custom(Curriculum, False, LARGE),
    ],
)
def test_large_weights_are_named_early_and_are_saved_in_state(tmp_path, caplog, make):
    train(tmp_path / "named", make)
    assert caplog.text.count("/weights' has changed, and is too large") == 1
    caplog.clear()
    check_exact(tmp_path, caplog, make, ["0", 6], in_state=True)


def test_a_large_order_that_the_sampler_shuffles_itself_is_no_alarm(tmp_path, caplog):
    class Shuffling:
        def __init__(self):
            self.order, self.source = list(range(LARGE)), random.Random(0)

        def __iter__(self):
            self.source.shuffle(self.order)
            return iter(self.order[:SIZE])

    def make():
        return DataLoader(range(LARGE), 2, sampler=Shuffling()), None, nothing, nothing

    check_exact(tmp_path, caplog, make, ["0", 6])


def test_an_edit_to_what_training_leaves_alone_counts(tmp_path):
    def make(level):
        loader, sampler, *_ = custom(Curriculum, False)
        sampler.level = level
        return loader, sampler, nothing, nothing

    levels = iter([0, 1000])
    assert min(train(tmp_path, lambda: make(next(levels)), ["0"])[-1]) >= 1000


def test_a_row_of_the_scripts_schedule_is_not_written_to(tmp_path, caplog):
    def make():
        loader, sampler, *_ = custom(Curriculum, False)
        rows = [sampler.weights, np.arange(1.0, SIZE + 1) ** 4]
        return loader, sampler, nothing, lambda epoch: setattr(sampler, "weights", rows[~epoch % 2])

    check_exact(tmp_path, caplog, make)
    check_exact(tmp_path / "in state", caplog, make, in_state=True)


# Streams


class Epochs(data.IterableDataset):
    def __init__(self):
        self.epoch, self.source, self.scale = 0, random.Random(0), 1

    def __iter__(self):
        self.epoch += 1
        for index in self.source.sample(range(SIZE), SIZE):
            yield (100 * self.epoch + index + self.source.random()) * self.scale


class Endless(data.IterableDataset):
    position, scale = 0, 1

    def __iter__(self):
        for _ in range(SIZE):
            self.position += 1
            yield self.position * self.scale


class Complete(data.IterableDataset):
    """It also keeps a tally, which decides nothing."""

    position = reads = 0
    scale = 1

    def __iter__(self):
        while self.position < SIZE:
            self.position += 1
            self.reads += 1
            yield self.position * self.scale
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Incomplete(Complete):
    def __init__(self):
        self.epoch, self.source = 0, random.Random(0)

    def __iter__(self):
        self.epoch += 1
        return (100 * self.epoch + each + self.source.random() for each in super().__iter__())


class Jitter:
    def __init__(self):
        self.source = np.random.default_rng(0)

    def __call__(self, samples):
        return torch.tensor(samples) + self.source.random()


def stream(kind, wrap=lambda loader: loader, **options):
    items = kind()
    loader = wrap(DataLoader(items, 2, collate_fn=Jitter(), **options))
    return loader, items, nothing, lambda epoch: setattr(items, "scale", epoch + 2)


def prepared(loader):
    return prepare_data_loader(loader, None, 1, 0)


@pytest.mark.parametrize("in_state", [False, True], ids=["alone", "in state"])
@pytest.mark.parametrize("kind", [Epochs, Endless, Complete, Incomplete])
def test_a_stream_and_its_collator_go_on_as_they_would_have(tmp_path, caplog, kind, in_state):
    check_exact(tmp_path, caplog, lambda: stream(kind), in_state=in_state)
    assert ("leaves out" in caplog.text) == (kind is Incomplete)


@pytest.mark.parametrize(
    "options", [ONE_WORKER, PERSISTENT, {"wrap": prepared}], ids=["new", "persistent", "prepared"]
)
@pytest.mark.parametrize("kind", [Epochs, Incomplete])
def test_a_stream_that_is_read_ahead(tmp_path, caplog, kind, options):
    check_exact(tmp_path, caplog, lambda: stream(kind, **options), [2, "0", 6, 8])


@pytest.mark.parametrize("options", [{}, PERSISTENT], ids=["main", "persistent"])
def test_a_stream_whose_passes_are_left_early(tmp_path, caplog, options):
    check_exact(tmp_path, caplog, lambda: stream(Epochs, **options), [1, "0", 4], limit=2)


def test_an_iterable_that_is_no_dataset(tmp_path, caplog):
    class Batches:
        __init__, __iter__ = Epochs.__init__, Epochs.__iter__

    check_exact(tmp_path, caplog, lambda: (Batches(), None, nothing, nothing))


def test_a_stream_that_shuffles_a_large_list_in_place_is_named(tmp_path, caplog):
    class Files(data.IterableDataset):
        def __init__(self):
            self.files = list(range(LARGE))

        def __iter__(self):
            random.shuffle(self.files)
            return iter(self.files[:SIZE])

    train(tmp_path, lambda: stream(Files))
    assert caplog.text.count("'Files/files' has changed") == 1
    caplog.clear()
    check_exact(tmp_path, caplog, lambda: stream(Files), [6], in_state=True)


def test_a_function_that_a_hook_swaps_is_named(tmp_path, caplog):
    def make():
        loader, items, *_ = stream(Endless)
        items.transform = abs
        return loader, items, nothing, lambda epoch: setattr(items, "transform", round)

    train(tmp_path, make)
    assert caplog.text.count("'Endless/transform' now holds another function") == 1


# Datasets


class Scaled(data.Dataset):
    def __init__(self):
        self.scale, self.reads, self.source = 1, 0, np.random.default_rng(0)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.reads += 1
        return index * self.scale


class Noisy(Scaled):
    def __getitem__(self, index):
        return super().__getitem__(index) + self.source.random()


class Warming(Scaled):
    def __getitem__(self, index):
        return super().__getitem__(index) + self.reads // 1000


def items(kind, wrap=lambda loader: loader, **options):
    dataset = kind()
    loader = wrap(DataLoader(dataset, 2, shuffle=True, **options))
    return loader, dataset, lambda step: setattr(dataset, "scale", step + 1), nothing


@pytest.mark.parametrize("options", [{}, {"wrap": prepared}], ids=["plain", "read ahead"])
def test_a_datasets_own_generator_is_exact_without_workers(tmp_path, caplog, options):
    check_exact(tmp_path, caplog, lambda: items(Noisy, collate_fn=Jitter(), **options))


@pytest.mark.parametrize("options", [ONE_WORKER, PERSISTENT], ids=["new", "persistent"])
def test_resumed_workers_see_no_change_that_the_old_ones_did_not(tmp_path, caplog, options):
    check_exact(tmp_path, caplog, lambda: items(Scaled, **options), [2, "0", 6, 7])


@pytest.mark.parametrize(
    ("kind", "collate", "path"),
    [
        (Noisy, None, "Noisy/source"),
        (Warming, None, "Warming/reads"),
        (Scaled, Jitter, "Jitter/source"),
    ],
)
def test_what_only_a_worker_changes_is_named_once(tmp_path, caplog, kind, collate, path):
    def make():
        return items(kind, collate_fn=collate and collate(), **ONE_WORKER)

    train(tmp_path / "named", make, epochs=2)
    train(tmp_path / "ignored", make, epochs=1, ignore=[path])
    assert caplog.text.count(f"changes its own copy of {path!r}") == 1


class Locking(Scaled):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()

    def __getstate__(self):
        return vars(self) | {"lock": None}


def test_a_spawned_worker_gets_only_what_the_dataset_pickles(tmp_path):
    def make():
        return items(Locking, multiprocessing_context="spawn", **ONE_WORKER)

    assert sorted(np.ravel(train(tmp_path, make, [2], epochs=1))) == list(range(SIZE))


# Prefetchers


def one_ahead(loader):
    batches = iter(loader)
    held = next(batches)
    for batch in batches:
        yield held
        held = batch
    yield held


def on_a_thread(loader):
    ready = queue.Queue(1)
    thread = threading.Thread(target=lambda: [*map(ready.put, loader), ready.put(None)])
    thread.start()
    yield from iter(ready.get, None)
    thread.join()


def in_pairs(loader):
    batches = iter(loader)
    yield from zip(batches, batches, strict=True)


@pytest.mark.parametrize("wrap", [one_ahead, on_a_thread, in_pairs, iter])
def test_a_prefetcher_is_named_once(tmp_path, caplog, wrap):
    with guard(tmp_path, {}) as run:
        loader = run.loader(DataLoader(range(20), 2))
        for _ in run.epochs(2):
            batches = wrap(loader)
            if wrap is iter:
                next(batches)  # A loop may spend a batch on something else.
            for _ in batches:
                run.step()
    assert caplog.text.count("ahead of the training") == (wrap in (one_ahead, on_a_thread))
