"""`run.loader` gives the same batches, whatever it wraps and wherever it is stopped."""

import itertools
import random
import signal

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from harness import rank
from reprieve import Preempted, ReprieveError, console
from reprieve.backend.data import seeding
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


@pytest.mark.parametrize("name", LOADERS)
def test_a_stop_at_every_batch_and_epoch_end(tmp_path, name):
    expected = check_every_stop(tmp_path, LOADERS[name], three_epochs)
    assert len(expected) >= 5
    seen = []
    for epoch in range(4):

        def body(run, make, seen, epoch=epoch):
            three_epochs(run, make, seen, stop_after=epoch)

        seen += attempt(tmp_path / "ends", LOADERS[name], body)
    assert seen == expected


@pytest.mark.parametrize(
    "name",
    [
        "shuffled",
        "in bulk",
        "buckets",
        "seeded sampler",
        "Stream, persistent",
        "Rewinding, main",
        "Rewinding, persistent",
    ],
)
def test_epochs_that_are_cut_short_by_a_break(tmp_path, name):
    def body(*arguments):
        three_epochs(*arguments, limit=2)

    assert len(check_every_stop(tmp_path, LOADERS[name], body)) == 6


@pytest.mark.parametrize(
    "name",
    [
        "sequential",
        "distributed",
        "Rewinding, workers",
        "Rewinding, persistent",
        "Bookmarked, main",
        "WithCursor, workers",
        "stream, drop last",
    ],
)
def test_the_batches_are_those_of_the_unwrapped_loader(tmp_path, name):
    loader, expected = LOADERS[name](), []
    for epoch in range(3):
        for holder in (loader.sampler, loader.dataset):
            if hasattr(holder, "set_epoch") and not loader.persistent_workers:
                holder.set_epoch(epoch)
        expected += [batch[0].tolist() for batch in loader]
    if name == "stream, drop last":
        assert len(expected) == 12
    assert [row[2][0] for row in attempt(tmp_path, LOADERS[name], three_epochs)] == expected


def test_each_pass_is_whole_and_has_its_own_order_and_noise(tmp_path):
    def passes(seed):
        rows = attempt(
            tmp_path / str(seed), lambda: DataLoader(Items(100), 5, True), three_epochs, seed=seed
        )
        assert len({value for row in rows for column in row[2][1:] for value in column}) == 900
        return [
            tuple(i for row in rows if row[0] == epoch for i in row[2][0]) for epoch in range(3)
        ]

    orders = passes(1) + passes(2)
    assert len(set(orders)) == 6
    assert all(sorted(order) == list(range(100)) for order in orders)


def test_a_resume_reads_no_skipped_sample(tmp_path):
    items = Items(100)
    attempt(tmp_path, lambda: DataLoader(Items(100), 5, True), three_epochs, simulate="TERM@28")
    attempt(tmp_path, lambda: DataLoader(items, 5, True), three_epochs)
    assert items.reads == 300 - 28 * 5


@pytest.mark.parametrize(
    "name", ["shuffled", "in bulk", "lazy sampler", "Stream, main", "subclass"]
)
@pytest.mark.parametrize("spare", [False, True])
def test_the_global_random_state_is_left_alone(tmp_path, name, spare):
    def states():
        numpy = np.random.get_state()
        return random.getstate(), torch.get_rng_state().tolist(), numpy[1].tolist(), numpy[2:]

    with guard(tmp_path, {}) as run:
        loader = run.loader(LOADERS[name]())
        np.random.seed(0)
        random.seed(0)
        if spare:
            random.gauss(0, 1), np.random.normal()
        before = states()
        assert list(loader)
        assert states() == before


def test_numpy_with_another_bit_generator_is_left_alone_too():
    earlier = np.random.get_bit_generator()
    assert seeding._numpy_words(earlier), "NumPy's layout has changed, so each batch is slower"
    np.random.set_bit_generator(np.random.PCG64(1))
    try:
        before = np.random.get_state(legacy=False)
        assert seeding.seeded(5, np.random.normal) == seeding.seeded(5, np.random.normal)
        assert np.random.get_state(legacy=False) == before
    finally:
        np.random.set_bit_generator(earlier)


def test_python_with_an_unknown_layout_is_left_alone_too(monkeypatch):
    assert seeding._python_words(), "Python's layout has changed, so each batch is slower"
    monkeypatch.setattr(seeding, "_python_words", lambda: None)
    before = random.getstate()
    assert seeding.seeded(5, random.gauss, 0, 1) == seeding.seeded(5, random.gauss, 0, 1)
    assert random.getstate() == before


def two_loaders(run, make, seen):
    first, second = run.loader(make()), run.loader(make(), name="second")
    for _ in run.epochs(2):
        for batch in itertools.chain(first, second):
            seen.append(plain(batch))
            run.step()


def with_set_up_code(run, make, seen):
    loader = run.loader(make())
    sample = plain(next(iter(loader))), torch.rand(1).item()
    for _ in run.epochs(2):
        for batch in loader:
            seen.append((sample, plain(batch), torch.rand(1).item()))
            run.step()


def while_loop(run, make, seen):
    loader = run.loader(make())
    while run.steps < 12:
        for batch in loader:
            seen.append(plain(batch))
            run.step()


def one_pass(run, make, seen):
    for batch in run.loader(make()):
        seen.append(plain(batch))
        run.step()


def cycles_in_epochs(run, make, seen):
    loader = run.loader(make())
    for epoch in run.epochs(3):
        for batch in loader.cycle(steps=2 * (epoch + 1)):
            seen.append((epoch, plain(batch)))
            run.step()


def full_batch(run, make, seen):
    for epoch in run.epochs(4):
        seen.append((epoch, torch.rand(1).item()))
        run.step()


def flush_after_the_loop(run, make, seen):
    loader = run.loader(make())
    for epoch in run.epochs(2):
        for batch in loader:
            seen.append(plain(batch))
            run.step()
        seen.append(epoch)
        run.step()


def side_loader(run, make, seen):
    loader, side = run.loader(make()), run.loader([1], name="side")
    extra = iter(side)
    for _ in run.epochs(2):
        for batch in loader:
            if (item := next(extra, None)) is None:
                item = next(extra := iter(side))
            seen.append((plain(batch), item))
            run.step()


def early_stopping(run, make, seen):
    loader = run.loader(make())
    for epoch in run.epochs(9):
        for batch in loader:
            seen.append(plain(batch))
            run.step()
        if epoch == 1:
            break


def validation_before_the_step(run, make, seen):
    loader, validation = run.loader(make()), run.loader(make(), name="validation")
    for batch in loader.cycle(steps=7):
        with torch.no_grad():
            seen.append((plain(batch), plain(list(validation)) if run.steps % 2 else None))
        run.step()


@pytest.mark.parametrize("name", ["shuffled", "seeded sampler"])
@pytest.mark.parametrize(
    "body",
    [
        two_loaders,
        with_set_up_code,
        while_loop,
        one_pass,
        cycles_in_epochs,
        full_batch,
        flush_after_the_loop,
        side_loader,
        early_stopping,
        validation_before_the_step,
    ],
)
def test_other_shapes_of_loop(tmp_path, body, name):
    assert len(check_every_stop(tmp_path, LOADERS[name], body)) >= 3


def test_a_run_that_broke_off_goes_on_only_when_n_has_grown(tmp_path):
    def epochs(n):
        with guard(tmp_path, {}) as run:
            return run.resumed, run.finished, list(itertools.islice(run.epochs(n), 2))

    assert epochs(5) == (False, False, [0, 1])
    assert epochs(5) == (True, True, [])
    assert epochs(6) == (True, True, [2, 3])


def test_an_epoch_end_is_passed_over_while_gradients_may_be_pending(tmp_path):
    def body(run, make, seen):
        loader = run.loader(make())
        for epoch in run.epochs(2):
            for index, _ in loader.enumerate():
                if (epoch, index) == (0, 2):
                    signal.raise_signal(signal.SIGTERM)
                if (epoch * 3 + index) % 2:
                    seen.append((epoch, index))
                    run.step()

    assert attempt(tmp_path, LOADERS["list"], body) == [(0, 1), (1, 0)]


def test_a_replay_warns_and_shows_progress(tmp_path, caplog, monkeypatch):
    class Slow(Stream):
        def __iter__(self):
            from harness import wait_for

            wait_for(lambda: "replaying the loader: 0%" in caplog.text)
            return super().__iter__()

    attempt(tmp_path, Stream, three_epochs, simulate="TERM@24")
    monkeypatch.setattr(console, "PROGRESS_EVERY_S", 0.01)
    attempt(tmp_path, Slow, three_epochs)
    assert "no state_dict(), so it is read again up to batch 4" in caplog.text


def test_a_stream_keeps_its_worker_count_to_the_end_of_the_pass(tmp_path, caplog):
    seen = attempt(tmp_path, LOADERS["Bookmarked, workers"], three_epochs, simulate="TERM@1")
    seen += attempt(tmp_path, LOADERS["Bookmarked, main"], three_epochs)
    assert sorted(i % 100 for row in seen for i in row[2][0]) == sorted([*range(10)] * 3)
    assert "was saved with 2 workers" in caplog.text


@pytest.mark.parametrize(
    "changed",
    [lambda: DataLoader(Items(), 3, sampler=OwnGenerator(4)), lambda: DataLoader(Items(), 2)],
)
def test_an_order_that_is_not_repeated_is_said_to_be_inexact(tmp_path, caplog, changed):
    attempt(tmp_path, LOADERS["seeded sampler"], three_epochs, simulate="TERM@2")
    attempt(tmp_path, changed, three_epochs)
    assert "this resume is not exact" in caplog.text


def test_the_seed_is_fixed_by_the_first_attempt(tmp_path, caplog):
    make = LOADERS["shuffled"]
    seen = attempt(tmp_path / "a", make, three_epochs, seed=1, simulate="TERM@2")
    seen += attempt(tmp_path / "a", make, three_epochs, seed=2)
    assert seen == attempt(tmp_path / "b", make, three_epochs, seed=1)
    assert "seed=2 is ignored" in caplog.text


def mark_dataset(worker):
    get_worker_info().dataset.size = 1000 + worker


class Marked(Items):
    def __getitem__(self, index):
        return self.size


def test_it_still_looks_like_the_users_loader(tmp_path):
    own = DataLoader(Marked(), 3, worker_init_fn=mark_dataset, **TWO)
    with guard(tmp_path, {}) as run:
        loader = run.loader(own)
        assert (len(loader), loader.batch_size, loader.dataset) == (4, 3, own.dataset)
        assert [batch[0].item() for batch in loader] == [1000, 1001, 1000, 1001]
        assert next(loader.enumerate(1))[0] == 1


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda run: [run.loader([1]), run.loader([2])], "a second loader needs a name"),
        (lambda run: [run.loader([1], "a"), run.loader([2], "a")], "already a loader named 'a'"),
        (lambda run: run.loader(run.loader([1]), "a"), "already wrapped"),
        (lambda run: run.loader(5), "something to iterate"),
        (lambda run: list(run.loader([]).cycle(3)), "yields no batches"),
        (lambda run: run.epochs(-1), "epochs=-1"),
        (
            lambda run: [list(it) for it in [run.loader([1, 2])] for _ in it],
            "inside a loop over it",
        ),
    ],
)
def test_misuse_is_named(tmp_path, misuse, message):
    with pytest.raises(ReprieveError, match=message), guard(tmp_path, {}) as run:
        misuse(run)


def test_a_step_after_the_block_is_refused(tmp_path):
    with guard(tmp_path, {}) as run:
        run.step()
    with pytest.raises(ReprieveError, match="inside its with block"):
        run.step()


def first_batch(directory, apart):
    torch.manual_seed(rank() * apart)
    with guard(directory, {}) as run:
        return plain(next(iter(run.loader(DataLoader(Items(100), 10, shuffle=True)))))


@pytest.mark.parametrize("apart", [False, True])
def test_ranks_shuffle_alike_only_if_they_were_seeded_alike(launch, folder, apart):
    first, second = launch(first_batch, folder, apart, ranks=2).values
    assert (first[0] != second[0]) == apart
    assert first[1] != second[1]


def test_a_loop_that_cannot_find_its_place_is_warned_of(tmp_path, caplog):
    def unwrapped(run, make, seen):
        for _ in run.epochs(2):
            for _ in make():
                run.step()

    attempt(tmp_path, LOADERS["list"], unwrapped, simulate="TERM@2")
    attempt(tmp_path, LOADERS["list"], unwrapped)
    assert "no loader went through run.loader" in caplog.text


def test_a_value_that_an_empty_pass_leaves_unset_gets_a_hint(tmp_path, caplog):
    def body(run, make, seen):
        loader = run.loader(make())
        for _ in run.epochs(2):
            for batch in loader:
                last = batch
                run.step()
            seen.append(last)

    attempt(tmp_path, LOADERS["list"], body, simulate="TERM@3")
    with pytest.raises(NameError):
        attempt(tmp_path, LOADERS["list"], body)
    assert "keep that in a dict in state" in caplog.text
