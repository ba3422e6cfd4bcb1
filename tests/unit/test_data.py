"""`run.loader` gives the same batches, whatever it wraps and wherever it is stopped."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, get_worker_info

from harness import events, rank, slow, wait_for
from loaders import (
    LOADERS,
    WORKERS,
    Items,
    SamplerWithGenerator,
    Stream,
    as_lists,
    attempt,
    check_every_stop,
    three_epochs,
    tracker_for,
    without_later_keys,
)
from reprieve import ReprieveError
from reprieve.pytorch.data import seeding
from reprieve.util import progress_log
from reprieve_torch import Loader, guard

SLOWEST = "torchdata, stateful items"


@pytest.mark.parametrize("name", [*(name for name in LOADERS if name != SLOWEST), *slow(SLOWEST)])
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
        "Restarting, main",
        "WithStatefulIterator, workers",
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
    attempt(tmp_path, lambda: DataLoader(items, 5, True), three_epochs, ignore="*/reads")
    assert items.reads == 300 - 28 * 5


@pytest.mark.parametrize(
    "name", ["shuffled", "in bulk", "lazy sampler", "Stream, main", "subclass"]
)
@pytest.mark.parametrize("has_cached_normal", [False, True])
def test_the_global_random_state_is_left_alone(tmp_path, name, has_cached_normal):
    def states():
        numpy = np.random.get_state()
        return random.getstate(), torch.get_rng_state().tolist(), numpy[1].tolist(), numpy[2:]

    with guard(tmp_path, {}) as run:
        loader = run.loader(LOADERS[name]())
        np.random.seed(0)
        random.seed(0)
        if has_cached_normal:
            random.gauss(0, 1), np.random.normal()
        before = states()
        assert list(loader)
        assert states() == before


def test_numpy_with_another_bit_generator_is_left_alone_too():
    earlier = np.random.get_bit_generator()
    assert seeding._twister_memory(earlier), "NumPy's layout has changed, so each batch is slower"
    np.random.set_bit_generator(np.random.PCG64(1))
    try:
        before = np.random.get_state(legacy=False)
        assert seeding.call_seeded(5, np.random.normal) == seeding.call_seeded(5, np.random.normal)
        assert np.random.get_state(legacy=False) == before
    finally:
        np.random.set_bit_generator(earlier)


def test_a_seeded_call_leaves_no_cached_normal_in_pythons_generator():
    before = random.getstate()
    assert seeding.call_seeded(5, random.gauss, 0, 1) == seeding.call_seeded(5, random.gauss, 0, 1)
    assert random.getstate() == before


def test_the_fast_seed_of_a_batch_is_the_released_one():
    for index in (-1, 0, 10**12):
        assert seeding.batch_seed(2**63 - 1, index) == seeding.derive(2**63 - 1, index)


def test_a_replay_warns_and_shows_progress(tmp_path, caplog, monkeypatch):
    class Slow(Stream):
        def __iter__(self):
            wait_for(lambda: "replaying the loader: 0%" in caplog.text)
            return super().__iter__()

    attempt(tmp_path, Stream, three_epochs, simulate="TERM@24")
    monkeypatch.setattr(progress_log, "PROGRESS_EVERY_S", 0.01)
    attempt(tmp_path, Slow, three_epochs)
    assert "no state_dict(), so it is read again up to batch 4" in caplog.text


def test_a_stream_keeps_its_worker_count_to_the_end_of_the_pass(tmp_path, caplog):
    seen = attempt(tmp_path, LOADERS["Restarting, workers"], three_epochs, simulate="TERM@1")
    seen += attempt(tmp_path, LOADERS["Restarting, main"], three_epochs)
    assert sorted(i % 100 for row in seen for i in row[2][0]) == sorted([*range(10)] * 3)
    assert "was saved with 2 workers" in caplog.text


class Reversed(SamplerWithGenerator):
    def __iter__(self):
        return reversed(range(10))


@pytest.mark.parametrize(
    "changed",
    [
        lambda: DataLoader(Items(), 3, sampler=Reversed()),
        lambda: DataLoader(Items(), 3),
    ],
)
def test_an_order_that_is_not_repeated_is_reported_as_inexact(tmp_path, caplog, changed):
    attempt(tmp_path, LOADERS["seeded sampler"], three_epochs, simulate="TERM@2")
    attempt(tmp_path, changed, three_epochs)
    assert "this resume is not exact" in caplog.text
    assert "does not repeat" in events(tmp_path, "inexact")[0].details["reason"]


def test_the_seed_is_fixed_by_the_first_attempt(tmp_path, caplog):
    make = LOADERS["shuffled"]
    seen = attempt(tmp_path / "a", make, three_epochs, seed=1, simulate="TERM@2")
    seen += attempt(tmp_path / "a", make, three_epochs, seed=2)
    assert seen == attempt(tmp_path / "b", make, three_epochs, seed=1)
    assert "seed=2 is ignored" in caplog.text


def set_size_in_worker(worker):
    get_worker_info().dataset.size = 1000 + worker


class ReturnsItsSize(Items):
    def __getitem__(self, index):
        return self.size


def test_a_wrapped_loader_still_looks_like_the_users_loader(tmp_path):
    original = DataLoader(ReturnsItsSize(), 3, worker_init_fn=set_size_in_worker, **WORKERS)
    with guard(tmp_path, {}) as run:
        loader = run.loader(original)
        assert (len(loader), loader.batch_size, loader.dataset) == (4, 3, original.dataset)
        assert [batch[0].item() for batch in loader] == [1000, 1001, 1000, 1001]
        assert next(loader.enumerate(1))[0] == 1


def nest_two_loops(run):
    loader = run.loader([1, 2])
    for _ in loader:
        list(loader)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda run: [run.loader([1]), run.loader([2])], "a second loader needs a name"),
        (lambda run: [run.loader([1], "a"), run.loader([2], "a")], "already a loader named 'a'"),
        (lambda run: run.loader(run.loader([1]), "a"), "already wrapped"),
        (lambda run: run.loader(5), "something to iterate"),
        (lambda run: list(run.loader([]).cycle(3)), "yields no batches"),
        (lambda run: run.epochs(-1), "epochs=-1"),
        (nest_two_loops, "inside a loop over it"),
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
    torch.manual_seed(rank() if apart else 0)
    with guard(directory, {}) as run:
        return as_lists(next(iter(run.loader(DataLoader(Items(100), 10, shuffle=True)))))


@pytest.mark.parametrize("apart", [False, True])
def test_ranks_shuffle_alike_only_if_they_were_seeded_alike(launch, folder, apart):
    first, second = launch(first_batch, folder, apart, ranks=2).values
    assert (first[0] != second[0]) == apart
    assert first[1] != second[1]


def test_a_loader_hides_no_more_attributes_than_it_documents(tmp_path):
    with guard(tmp_path, {}) as run:
        names = {*vars(Loader), *vars(run.loader([1]))}
    assert {name for name in names if not name.startswith("_")} == {"enumerate", "cycle"}


def test_a_resharded_pass_is_stored_as_released():
    """No run folder among the fixtures was saved after a change of world size."""

    def state_after_one_batch(ranks, saved):
        sampler = DistributedSampler(range(24), ranks, 0, shuffle=False)
        tracker = tracker_for(DataLoader(range(24), 2, sampler=sampler), saved)
        tracker.draw()
        return tracker.state_dict()

    split = {"ranks": 2, "rank": 0, "batch": 2, "size": 24, "in_blocks": False, "shuffle": "none"}
    state = state_after_one_batch(3, saved=state_after_one_batch(2, saved=None))
    assert without_later_keys(state) == {
        "kind": "IndexedSource",
        "salt": 0,
        "pass": 0,
        "position": 1,
        "open": True,
        "cycled_to": 0,
        "done": 0,
        "source": {
            "mark": seeding.derive([4, 7]),
            "rest": {"pass": 0, "position": 0, "seen": 4, "deal": split},
            "cut": {},
            "dataset": None,
        },
        "spread": {"length": 4, "deal": split | {"ranks": 3}},
    }
