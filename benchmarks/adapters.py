"""What each adapter adds to a step of the bare framework, its loader included.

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

STEPS, ROUNDS = 200, 41


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.unit, self.times = nn.Linear(1, 1), []

    def forward(self, x):
        self.times.append(time.perf_counter())
        return {"loss": self.unit(x).sum()}


def microseconds(loop, way, folder, ranks):
    model, data = Model(), [{"x": torch.ones(1)}] * (STEPS * loops.BATCH * ranks)
    loop(
        model,
        data,
        folder,
        way=way,
        epochs=1,
        window=1,
        **({"devices": ranks} if ranks > 1 else {}),
    )
    return statistics.median(b - a for a, b in itertools.pairwise(model.times)) * 1e6


def measure(name, loop, rank, ranks, port, scratch):
    loops.quiet()
    if ranks > 1:
        os.environ |= {
            "LOCAL_RANK": str(rank),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
        }
    rounds = []
    for index in range(ROUNDS):
        times = [
            microseconds(loop, way, f"{scratch}/{way}-{index}", ranks)
            for way in ("bare", "reprieve")
        ]
        with mock.patch("reprieve.pytorch.data.map_style.seeded", lambda _, work, keys: work(keys)):
            times.append(microseconds(loop, "reprieve", f"{scratch}/unseeded-{index}", ranks))
        rounds.append(times)
    bare = statistics.median(times[0] for times in rounds)
    added, unseeded = (statistics.median(times[i] - times[0] for times in rounds) for i in (1, 2))
    if rank == 0:
        print(f"| {name} | {bare:.0f} µs | {added:+.0f} µs | {1 + added / bare:.2f} ", end="")
        print(f"| {unseeded:+.0f} µs |", flush=True)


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
