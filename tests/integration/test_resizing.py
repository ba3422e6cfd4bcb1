"""A resume on another world size."""

import itertools
import shutil

import accelerate
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

import reprieve_accelerate
import with_lightning
from harness import checkpoints, events, rank
from reprieve_torch import guard
from sharding import ADAPTERS, SAMPLES, plain, under_accelerate
from training import digest, note, trace, train, world_size


@pytest.mark.parametrize(
    ("adapter", "saved", "loaded"),
    [
        ("torch", ("FSDP2", 3), [("FSDP2", 2), ("FSDP2", 4), ("FSDP2", 1), ("DDP", 2), ("2D", 4)]),
        ("torch", ("2D", 4), [("tensor parallel", 3), ("HSDP", 4)]),
        ("torch", ("tensor parallel", 2), [("tensor parallel", 3)]),
        ("torch", ("DDP", 1), [("FSDP2", 3), ("DDP", 3)]),
        ("torch", ("ZeRO", 3), [("ZeRO", 2), ("ZeRO", 4)]),
        ("lightning", ("FSDP2", 2), [("FSDP2", 3), ("FSDP2", 1)]),
        ("lightning", ("ZeRO", 3), [("ZeRO", 2)]),
        ("accelerate", ("FSDP2", 3), [("FSDP2", 2)]),
        ("transformers", ("ZeRO", 2), [("ZeRO", 3)]),
    ],
    ids=str,
)
def test_the_state_arrives_bit_for_bit(launch, folder, adapter, saved, loaded):
    job = ADAPTERS[adapter]
    expected = launch(job, folder, saved[0], 1, ranks=saved[1]).value
    for how, ranks in loaded:
        assert launch(job, folder, how, 1, ranks=ranks).values == [expected] * ranks, (how, ranks)


def batches(folder):
    """Return each rank's batches since the last call."""
    traces = [trace(folder, each) for each in range(4)]
    for path in folder.parent.glob(f"{folder.name}.trace-*"):
        path.unlink()
    return [rank_batches for rank_batches in traces if rank_batches]


def samples_over(launch, folder, job, attempts, **options):
    """Run the attempts, and return the samples in the order of the steps."""
    seen = []
    for index, more in enumerate(attempts):
        attempt = launch(job, folder, **options, **more).expect(75 if "simulate" in more else 0)
        if index > 0 and more["ranks"] != attempts[index - 1]["ranks"]:
            assert "bit for" in attempt.output
        assert "not exact" not in attempt.output
        for step in zip(*batches(folder), strict=True):
            seen += itertools.chain(*step)
    return seen


def assert_each_epoch_has_every_sample(seen):
    """The stops are placed so that no batch needs padding."""
    assert len(seen) == 2 * SAMPLES
    assert sorted(seen[:SAMPLES]) == sorted(seen[SAMPLES:]) == list(range(SAMPLES))


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_no_sample_is_lost_or_repeated_as_the_job_grows_and_shrinks(launch, folder, adapter):
    attempts = [
        {"ranks": 1, "simulate": "TERM@5"},
        {"ranks": 3, "simulate": "TERM@7"},
        {"ranks": 3, "simulate": "TERM@8"},
        {"ranks": 2, "simulate": "TERM@16"},
        {"ranks": 4},
    ]
    seen = samples_over(launch, folder, ADAPTERS[adapter], attempts, how="DDP")
    assert_each_epoch_has_every_sample(seen)
    assert len(seen) == 2 * SAMPLES
    assert len(events(folder, "inexact")) == 3


@pytest.mark.parametrize("adapter", ["lightning", "transformers"])
def test_windows_of_accumulation_that_no_longer_line_up(launch, folder, adapter):
    attempts = [{"ranks": 2, "simulate": "TERM@1"}, {"ranks": 3}]
    seen = samples_over(launch, folder, ADAPTERS[adapter], attempts, how="DDP", accumulate=3)
    assert_each_epoch_has_every_sample(seen)


def test_a_trainer_that_counts_steps_gets_the_epochs_that_it_needs(launch, folder):
    attempts = [
        {"ranks": 4, "simulate": "TERM@14"},
        {"ranks": 1, "simulate": "TERM@20"},
        {"ranks": 1},
    ]
    options = {"how": "DDP", "max_steps": 34}
    seen = samples_over(launch, folder, ADAPTERS["transformers"], attempts, **options)
    assert (len(seen), events(folder, "end")[-1].step) == (14 * 8 + 20 * 2, 34)
    assert sorted(seen[2 * SAMPLES : 3 * SAMPLES]) == list(range(SAMPLES))


def test_another_batch_size_with_workers_and_padding(launch, folder):
    attempts = [{"ranks": 2, "simulate": "TERM@2"}, {"ranks": 3, "batch": 5, "workers": 1}]
    seen = samples_over(launch, folder, plain, attempts, how="FSDP2", epochs=1)
    assert (set(seen), len(seen)) == (set(range(SAMPLES)), SAMPLES + 2)


@pytest.mark.fast
def test_after_the_change_resumes_are_exact_again(launch, folder, tmp_path):
    launch(plain, folder, "FSDP2", ranks=2, simulate="TERM@2").expect(75)
    shutil.copytree(folder, tmp_path / "alone")
    launch(plain, folder, "FSDP2", ranks=3, simulate="TERM@4").expect(75)
    values = [launch(plain, each, "FSDP2", ranks=3).value for each in (folder, tmp_path / "alone")]
    assert values[0] == values[1]


def test_fewer_shares_of_the_data_at_the_same_world_size(launch, folder):
    launch(plain, folder, "FSDP2", ranks=2, simulate="TERM@4").expect(75)
    seen = [index for rank_batches in batches(folder) for batch in rank_batches for index in batch]
    launch(plain, folder, "tensor parallel", 1, ranks=2).expect(0)
    assert sorted(itertools.chain(seen, *batches(folder)[0])) == list(range(SAMPLES))


def test_lightning_keeps_a_due_validation_and_stretches_its_schedule(launch, folder, tmp_path):
    options = {"plateau": "one cycle", "size": 40, "trainer": {"val_check_interval": 4}}
    launch(with_lightning.train, folder, ranks=2, simulate="TERM@2", **options).expect(75)
    batches(folder)
    env = {"REPRIEVE_PER_RANK": "trainer"}
    launch(with_lightning.train, folder, env=env, simulate="TERM@6", **options).expect(75)
    assert trace(folder)[0][:3] == ["validation", 0, 2]
    shutil.copytree(folder, tmp_path / "grown")
    launch(with_lightning.train, folder, **options).expect(0)
    launch(with_lightning.train, tmp_path / "grown", ranks=2, env=env, **options).expect(0)


@pytest.mark.parametrize(("before", "stop", "after"), [(2, 3, 3), (3, 1, 1), (1, 3, 3)])
def test_a_loader_that_rank_0_reads_for_all(launch, folder, before, stop, after):
    attempts = [{"ranks": before, "simulate": f"TERM@{stop}"}, {"ranks": after}]
    options = {"how": "DDP", "loading": {"dispatch_batches": True}}
    assert_each_epoch_has_every_sample(
        samples_over(launch, folder, under_accelerate, attempts, **options)
    )


def test_state_that_differs_between_ranks_is_refused_by_key(launch, folder):
    launch(train, folder, ranks=3, simulate="TERM@2").expect(75)
    job = launch(train, folder, ranks=2).expect(1)
    for each in (0, 1):
        assert "state 'history/losses/0' differs between the 3 ranks" in job.output_of(each)
    assert "per_rank='history/losses'" in job.output
    assert checkpoints(folder) == ["step-00000002"]
    launch(train, folder, ranks=2, env={"REPRIEVE_PER_RANK": " history/losses"}).expect(0)


def with_values_by_rank(directory, odd_one=None):
    torch.manual_seed(rank())
    norm = torch.nn.BatchNorm1d(2)
    state = {"norm": norm, "table": torch.zeros(3)}
    with guard(directory, state) as run:
        if not run.resumed:
            norm(torch.randn(5, 2))
            state["table"] += 1 + (rank() == odd_one)
    return digest(norm.running_mean, state["table"]), torch.rand(1).item()


def test_buffers_come_from_rank_0_and_new_ranks_get_fresh_random_streams(launch, folder):
    before = launch(with_values_by_rank, folder, ranks=2).values
    states, draws = zip(*launch(with_values_by_rank, folder, ranks=4).values, strict=True)
    assert before[0][0] != before[1][0]
    assert set(states) == {before[0][0]}
    assert (draws[:2], len(set(draws))) == (tuple(draw for _, draw in before), 4)


def test_a_tensor_that_differs_on_a_rank_that_is_gone(launch, folder):
    launch(with_values_by_rank, folder, 3, ranks=4).expect(0)
    assert "state 'table' differs" in launch(with_values_by_rank, folder, ranks=2).expect(1).output


class Split(IterableDataset):
    def __iter__(self):
        return iter(range(rank(), 24, world_size()))


class Global(IterableDataset):
    """Keeps one position for all ranks, as streams that are made for elastic jobs do."""

    start = 0

    def __iter__(self):
        while self.start < 24:
            self.start += world_size()
            yield self.start - world_size() + rank()

    def state_dict(self):
        return {"start": self.start}

    def load_state_dict(self, state):
        self.start = state["start"]


class Whole(IterableDataset):
    def __iter__(self):
        return iter(range(24))


class Reversed(DistributedSampler):
    def __iter__(self):
        return (23 - index for index in super().__iter__())


class InBlocks(DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank * self.num_samples, (self.rank + 1) * self.num_samples))


class Eager(DistributedSampler):
    """Shuffles when it is asked for an iterator, as transformers' LengthGroupedSampler does."""

    def __iter__(self):
        return iter(torch.randperm(24).tolist()[self.rank :: self.num_replicas])


def reading(directory, kind, **settings):
    torch.manual_seed(0)
    if kind in ("sliced", "dispatched"):
        options = accelerate.DataLoaderConfiguration(dispatch_batches=kind == "dispatched")
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=options)
        loader = accelerator.prepare(DataLoader(Whole(), 1))
        guarded = reprieve_accelerate.guard(
            directory, {"a": {}}, accelerator=accelerator, **settings
        )
    else:
        loader = {
            "split": lambda: DataLoader(Split(), 1),
            "global": lambda: DataLoader(Global(), 1),
            "subclass": lambda: DataLoader(range(24), 1, sampler=Reversed(range(24))),
            "eager": lambda: DataLoader(range(24), 1, sampler=Eager(range(24))),
            "blocks": lambda: DataLoader(range(24), 1, sampler=InBlocks(range(24))),
            "subset": lambda: DataLoader(Subset(range(24), list(Split())), 1),
        }[kind]()
        guarded = guard(directory, {}, **settings)
    with guarded as run:
        for batch in run.loader(loader):
            note(directory, *batch.tolist())
            dist.barrier()
            run.step()


@pytest.mark.parametrize("kind", ["global", "sliced", "dispatched", "subclass", "eager", "subset"])
def test_other_loaders_go_on_where_they_were(launch, folder, kind):
    attempts = [{"ranks": 2, "simulate": "TERM@3"}, {"ranks": 3}]
    assert sorted(samples_over(launch, folder, reading, attempts, kind=kind)) == list(range(24))


@pytest.mark.parametrize("stop", [1, 2])
def test_a_dispatcher_goes_on_inside_a_group(launch, folder, stop):
    attempts = [
        {"ranks": 2, "simulate": f"TERM@{stop}"},
        {"ranks": 3, "simulate": "TERM@4"},
        {"ranks": 3},
    ]
    assert samples_over(launch, folder, reading, attempts, kind="dispatched")[:24] == list(
        range(24)
    )


@pytest.mark.parametrize("kind", ["blocks", "global"])
def test_a_split_that_cannot_be_known_draws_a_warning(launch, folder, kind):
    launch(reading, folder, kind, ranks=2, simulate="TERM@3").expect(75)
    assert "skipped or seen twice" in launch(reading, folder, kind, ranks=3).expect(0).output


def with_a_set(directory):
    # These two numbers collide in a set, so the order in which they are added is kept.
    order = [0, 8] if rank() else [8, 0]
    with guard(directory, {"box": {"seen": set(order)}}):
        pass


def test_equal_sets_in_another_order_are_equal(launch, folder):
    for ranks in (2, 1):
        launch(with_a_set, folder, ranks=ranks).expect(0)


def test_a_stream_with_a_place_on_each_rank_is_refused_or_starts_again(launch, folder):
    launch(reading, folder, "split", ranks=2, simulate="TERM@3").expect(75)
    batches(folder)
    assert "per_rank='loader'" in launch(reading, folder, "split", ranks=3).expect(1).output
    attempts = [{"ranks": 3, "per_rank": "loader"}]
    assert samples_over(launch, folder, reading, attempts, kind="split") == list(range(24))
