"""A sampler's own state is saved and used, however it is meant and whenever training changes it."""

import copy
import signal

import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from loaders import PERSISTENT_WORKERS, draw, tracker_for, without_later_keys
from reprieve import Preempted
from reprieve_torch import guard
from samplers import SIZE, Eager, Incomplete, Prioritized, Restarting, Rewinding

KINDS = [Eager, Prioritized, Rewinding, Restarting, Incomplete]


def loader_over(sampler, size=2, **options):
    return DataLoader(range(SIZE), size, sampler=sampler, **options)


def three_passes(kind, make=loader_over, *, stops=(), learns=True, in_state=False, limit=None):
    """Return all batches. A stop can come after each batch, and after each pass."""
    sampler, seen, place = kind(), [], 0
    tracker = tracker_for(make(sampler))
    while seen.count(None) < 3:
        is_cut = tracker.is_open and tracker.position == limit
        batch = None if is_cut else next((each.tolist() for each in draw(tracker, 1)), None)
        if is_cut:
            tracker.end_pass()
        seen.append(batch)
        if learns:
            sampler.learn(batch or [0])
        if (place := place + 1) in stops:
            saved, own = copy.deepcopy((tracker.state_dict(), sampler.state_dict()))
            tracker.close()
            sampler = kind()
            if in_state:
                sampler.load_state_dict(own)
            tracker = tracker_for(make(sampler), saved)
    tracker.close()
    return seen


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("in_state", [False, True], ids=["alone", "in state"])
@pytest.mark.parametrize("learns", [False, True], ids=["fixed", "learning"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_stop_anywhere_changes_nothing(caplog, kind, learns, in_state, size):
    def passes(stops):
        make = lambda sampler: loader_over(sampler, size)  # noqa: E731
        return three_passes(kind, make, stops=stops, learns=learns, in_state=in_state)

    expected = passes(())
    for stops in [range(99), *([place] for place in range(1, len(expected)))]:
        assert passes(stops) == expected, stops
    assert not caplog.text


READING_AHEAD = {
    "workers": lambda sampler: loader_over(sampler, **PERSISTENT_WORKERS, prefetch_factor=1),
    "accelerate": lambda sampler: prepare_data_loader(loader_over(sampler), None, 1, 0),
}


@pytest.mark.parametrize("name", READING_AHEAD)
@pytest.mark.parametrize("kind", [Eager, Prioritized, Rewinding, Restarting])
def test_batches_that_were_read_ahead_come_back(caplog, kind, name):
    make = READING_AHEAD[name]
    assert three_passes(kind, make, stops=[1, 2, 5, 6, 10, 11]) == three_passes(kind, make)
    assert "not exact" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "learns"), [(Prioritized, True), (Restarting, False), (Restarting, True)]
)
def test_passes_that_are_left_early(kind, learns):
    options = {"learns": learns, "limit": 2}
    assert three_passes(kind, stops=range(99), **options) == three_passes(kind, **options)


@pytest.mark.parametrize("kind", [Eager, Rewinding, Restarting])
@pytest.mark.parametrize("change", ["batch size", "world size"])
def test_each_sample_comes_once_at_another_size(caplog, kind, change):
    sampler = kind()
    tracker = tracker_for(loader_over(sampler))
    draw(tracker)
    sampler.learn([1])
    seen = draw(tracker, 2)
    sampler.learn([2])
    for count in 1, SIZE:
        saved, sampler = copy.deepcopy(tracker.state_dict()), kind()
        if change == "world size":
            saved["moved"] = {"alike": False, "samplers_alike": True}
        tracker = tracker_for(loader_over(sampler, 3), saved)
        seen += draw(tracker, count)
    assert sorted(torch.cat(seen).tolist()) == list(range(SIZE))
    assert sorted(torch.cat(draw(tracker)).tolist()) == list(range(SIZE))
    assert sampler.weights[:4].tolist() == [1, 6, 6, 1]
    assert "not exact" not in caplog.text


def test_a_pass_that_depends_on_what_its_iterator_remembers_draws_a_warning(caplog):
    class WithoutReplacement(Eager):
        def __iter__(self):
            left = set(range(SIZE))
            while left:
                index = next(each for each in self.shuffled(self.source) if each in left)
                left.remove(index)
                yield index

        def learn(self, index):
            self.weights[SIZE - 3 :] *= 1000

    three_passes(WithoutReplacement, stops=[3])
    assert "not exact" in caplog.text


def test_the_state_of_a_batch_sampler_is_used():
    class Batches(Prioritized):
        def __iter__(self):
            return ([index] for index in super().__iter__())

    def make(sampler):
        return DataLoader(range(SIZE), batch_sampler=sampler)

    assert three_passes(Batches, make, stops=range(99)) == three_passes(Batches, make)


def test_torchdatas_sampler_skips_nothing_if_it_is_in_the_state_too():
    def kind():
        return StatefulDistributedSampler(range(SIZE), 1, 0)

    options = {"learns": False, "in_state": True}
    assert three_passes(kind, stops=range(99), **options) == three_passes(kind, **options)


def test_a_checkpoint_of_the_first_release_is_replayed(caplog):
    tracker = tracker_for(loader_over(Eager()))
    draw(tracker)
    draw(tracker, 2)
    resumed = tracker_for(loader_over(Eager()), without_later_keys(tracker.state_dict()))
    assert torch.cat(draw(resumed)).tolist() == torch.cat(draw(tracker)).tolist()
    assert not caplog.text


def test_a_state_that_cannot_be_saved_is_named_and_costs_no_checkpoint(tmp_path, caplog):
    class Pickled(Eager):
        def state_dict(self):
            return {"anything": object()}

    with guard(tmp_path, {}) as run:
        for _ in run.loader(loader_over(Pickled())):
            run.step()
    assert caplog.text.count("the state of the sampler of the loader cannot be saved") == 1


def test_a_guarded_loop_that_looks_at_a_batch_and_changes_the_sampler_between_epochs(tmp_path):
    def attempt(folder, looks, seen, stop_after=None, **settings):
        sampler = Eager()
        try:
            with guard(folder, {}, seed=0, **settings) as run:
                loader = run.loader(loader_over(sampler, 4))
                looks.add(tuple(next(iter(loader)).tolist()))
                for epoch in run.epochs(3):
                    for batch in loader:
                        seen += batch.tolist()
                        run.step()
                    sampler.learn(seen[-4:])
                    if epoch == stop_after:
                        signal.raise_signal(signal.SIGTERM)
        except Preempted:
            pass

    looks, expected, seen = set(), [], []
    attempt(tmp_path / "alone", looks, expected)
    for stop in {"stop_after": 0}, {"simulate": "TERM@6"}, {"simulate": "TERM@7"}, {}:
        attempt(tmp_path / "stopped", looks, seen, **stop)
    assert (seen, len(looks)) == (expected, 1)
