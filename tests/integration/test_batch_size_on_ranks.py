"""Another batch size on several ranks, also together with another world size."""

import accelerate
import lightning
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

import reprieve_accelerate
from harness import rank
from reprieve_torch import guard
from samplers import Eager
from training import note, trace, world_size

SIZE = 72


class Whole(IterableDataset):
    def __iter__(self):
        left = list(range(SIZE))
        while left:
            yield left.pop(int(torch.randint(len(left), ())))

    def __len__(self):
        return SIZE


PREPARED = {
    "prepared": (range(SIZE), {}),
    "split batches": (range(SIZE), {"split_batches": True}),
    "dispatched": (range(SIZE), {"dispatch_batches": True}),
    "dispatched stream": (Whole(), {"dispatch_batches": True}),
    "sliced stream": (Whole(), {"dispatch_batches": False}),
}


def loaders(size):
    """Return a loader of each kind, so that one job tests them all."""
    made = {"sampler": DataLoader(range(SIZE), size, sampler=DistributedSampler(range(SIZE)))}
    for name, (dataset, options) in PREPARED.items():
        config = accelerate.DataLoaderConfiguration(**options)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        factor = world_size() if config.split_batches else 1
        loader = DataLoader(dataset, size * factor, shuffle=isinstance(dataset, range))
        made[name] = accelerator.prepare(loader)
    return made, accelerator


def reading(directory, size, **settings):
    torch.manual_seed(0)
    made, accelerator = loaders(size)
    with reprieve_accelerate.guard(
        directory, {"a": {}}, accelerator=accelerator, **settings
    ) as run:
        wrapped = {name: run.loader(loader, name) for name, loader in made.items()}
        for batches in zip(*(loader.enumerate() for loader in wrapped.values()), strict=True):
            for (name, loader), (index, batch) in zip(wrapped.items(), batches, strict=True):
                note(directory, name, len(loader) - 1 - index, batch.tolist())
            dist.barrier()
            run.step()


def noted(folder, name):
    return [[row[1:] for row in trace(folder, each) if row[0] == name] for each in range(3)]


@pytest.mark.parametrize(
    "attempts",
    [
        [(3, 1, 2), (3, 4, 3), (3, 4, 4), (3, 7, None)],
        [(3, 1, 2), (3, 2, 3), (2, 3, 5), (3, 4, None)],
    ],
    ids=["three ranks", "resized"],
)
def test_each_sample_comes_once_and_the_last_batch_has_the_last_index(launch, folder, attempts):
    for ranks, size, stop in attempts:
        settings = {"simulate": f"TERM@{stop}"} if stop else {}
        job = launch(reading, folder, size, ranks=ranks, **settings).expect(75 if stop else 0)
        assert "seen twice" not in job.output
        assert "split or content" not in job.output
    assert "the batch size of the loader 'sampler' was" in job.output
    for name in ("sampler", *PREPARED):
        rows = noted(folder, name)
        assert [each[-1][0] for each in rows] == [0, 0, 0], name
        seen = [index for each in rows for _, batch in each for index in batch]
        assert set(seen) == set(range(SIZE)), name
        # Accelerate pads the last batch of a sliced stream to the full size, as in any pass.
        assert len(seen) == SIZE or name == "sliced stream", name


def under_fabric(directory, size, **settings):
    loader = DataLoader(range(SIZE), size, shuffle=True)
    loader = lightning.Fabric(accelerator="cpu").setup_dataloaders(loader)
    with guard(directory, {}, **settings) as run:
        for batch in run.loader(loader):
            note(directory, *batch.tolist())
            run.step()


def test_a_loader_of_fabric(launch, folder):
    launch(under_fabric, folder, 5, simulate="TERM@3").expect(75)
    launch(under_fabric, folder, 8).expect(0)
    assert sorted(index for row in trace(folder) for index in row) == list(range(SIZE))


def gathering(directory, size, **settings):
    accelerator = accelerate.Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(range(17), size))
    with reprieve_accelerate.guard(
        directory, {"a": {}}, accelerator=accelerator, **settings
    ) as run:
        for batch in run.loader(loader):
            note(directory, *accelerator.gather_for_metrics(batch).tolist())
            run.step()


def test_gather_for_metrics_cuts_no_sample_from_the_last_batch(launch, folder):
    launch(gathering, folder, 3, simulate="TERM@1").expect(75)
    launch(gathering, folder, 8).expect(0)
    assert [index for row in trace(folder) for index in row] == list(range(17))


def learning(directory, by_rank=False, **settings):
    sampler = Eager()
    accelerator = accelerate.Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(range(12), 1, sampler=sampler))
    with reprieve_accelerate.guard(
        directory, {"a": {}}, accelerator=accelerator, **settings
    ) as run:
        for batch in run.loader(loader):
            note(directory, *batch.tolist())
            sampler.learn([rank() if by_rank else 0])
            dist.barrier()
            run.step()
    return sampler.weights[0]


def test_a_samplers_state_survives_another_world_size_if_the_ranks_had_the_same(launch, folder):
    launch(learning, folder, ranks=3, simulate="TERM@2").expect(75)
    assert launch(learning, folder, ranks=2).values == [1 + 5 * (2 + 3)] * 2
    assert sorted(row[0] for each in range(3) for row in trace(folder, each)) == list(range(12))


def test_a_sampler_with_another_state_on_each_rank_is_named(launch, folder):
    launch(learning, folder, True, ranks=2, simulate="TERM@2").expect(75)
    assert "had another state on each rank" in launch(learning, folder, ranks=3).expect(0).output


def own_shards(directory, **settings):
    shard = Subset(range(SIZE), list(range(rank(), SIZE, world_size())))
    with guard(directory, {}, **settings) as run:
        for _ in run.loader(DataLoader(shard, 4)):
            dist.barrier()
            run.step()


def test_ranks_that_hold_their_own_shards_are_not_told_of_another_split(launch, folder):
    launch(own_shards, folder, ranks=2, simulate="TERM@1").expect(75)
    output = launch(own_shards, folder, ranks=2, simulate="TERM@2").expect(75).output
    output += launch(own_shards, folder, ranks=3).expect(0).output
    assert "and is now" not in output
