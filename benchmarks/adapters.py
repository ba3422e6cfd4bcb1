"""Measures the time that each adapter, with its loader, adds to a step of the bare framework.

The last column leaves out the seeding of each batch, to show where the time goes.
The model is one linear unit, so that the step is as short as the framework can make it.
"""

import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from unittest import mock

import torch
from torch import nn

import loops
from step import free_port

STEPS = 200
ROUNDS = 21


class Model(nn.Module):
    """Records the time of each forward pass. The gaps between those times are the steps."""

    def __init__(self):
        super().__init__()
        self.unit = nn.Linear(1, 1)
        self.times = []

    def forward(self, x):
        self.times.append(time.perf_counter())
        return {"loss": self.unit(x).sum()}


def microseconds_per_step(loop, way, folder, ranks):
    model = Model()
    data = [{"x": torch.ones(1)}] * (STEPS * loops.BATCH * ranks)
    options = {"devices": ranks} if ranks > 1 else {}
    loop(model, data, folder, way=way, epochs=1, window=1, **options)
    return statistics.median(end - start for start, end in itertools.pairwise(model.times)) * 1e6


def without_seeding():
    target = "reprieve.pytorch.data.map_style.call_seeded"
    return mock.patch(target, lambda seed, work, *arguments: work(*arguments))


def measure(name, loop, rank, ranks, port, scratch):
    loops.quiet()
    if ranks > 1:
        os.environ |= {
            "LOCAL_RANK": str(rank),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
        }
    # Each round times all three variants, so that a drift in the machine's speed cancels out.
    bare_times, added_times, added_unseeded_times = [], [], []
    for index in range(ROUNDS):
        bare = microseconds_per_step(loop, "bare", f"{scratch}/bare-{index}", ranks)
        guarded = microseconds_per_step(loop, "reprieve", f"{scratch}/reprieve-{index}", ranks)
        with without_seeding():
            unseeded = microseconds_per_step(loop, "reprieve", f"{scratch}/unseeded-{index}", ranks)
        bare_times.append(bare)
        added_times.append(guarded - bare)
        added_unseeded_times.append(unseeded - bare)
    bare = statistics.median(bare_times)
    added = statistics.median(added_times)
    added_unseeded = statistics.median(added_unseeded_times)
    if rank == 0:
        print(f"| {name} | {bare:.0f} µs | {added:+.0f} µs | {1 + added / bare:.2f} ", end="")
        print(f"| {added_unseeded:+.0f} µs |", flush=True)


def main():
    print("| Adapter | Bare step | Added | Ratio | Added without seeding |")
    print("|---|---|---|---|---|", flush=True)
    for name, loop, ranks in [
        ("Plain loop", loops.plain, 1),
        ("Lightning", loops.with_lightning, 1),
        ("Lightning, two ranks", loops.with_lightning, 2),
        ("Accelerate", loops.with_accelerate, 1),
        ("transformers", loops.with_transformers, 1),
    ]:
        with tempfile.TemporaryDirectory() as scratch:
            port, fork = free_port(), multiprocessing.get_context("fork")
            processes = [
                fork.Process(target=measure, args=(name, loop, rank, ranks, port, scratch))
                for rank in range(ranks)
            ]
            for process in processes:
                process.start()
            for process in processes:
                process.join()
                assert process.exitcode == 0


if __name__ == "__main__":
    main()
