"""Measures the time that `run.loader` adds to a batch.

The data is so cheap to load that little but the overhead is left.
"""

import logging
import statistics
import tempfile
import time
import warnings

import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader

from reprieve_torch import guard

SAMPLES = 16_000
BATCH = 16
ROUNDS = 15


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(SAMPLES))


class Tensors(IterableDataset):
    def __iter__(self):
        return iter([torch.zeros(8)] * SAMPLES)


class Backwards(Sampler):
    def __iter__(self):
        return reversed(range(SAMPLES))


# Each case returns a dataset and the options of its DataLoader.
CASES = {
    "Map-style, shuffled": lambda: (range(SAMPLES), {"shuffle": True}),
    "Map-style, 2 workers": lambda: (
        range(SAMPLES),
        {"shuffle": True, "num_workers": 2, "persistent_workers": True, "collate_fn": list},
    ),
    "Map-style, own sampler": lambda: (range(SAMPLES), {"sampler": Backwards()}),
    "Stream": lambda: (Stream(), {}),
    "Stream of tensors": lambda: (Tensors(), {}),
    "Stream, 2 workers": lambda: (
        Stream(),
        {"num_workers": 2, "persistent_workers": True, "collate_fn": list},
    ),
}


def microseconds_per_batch(loader):
    began = time.perf_counter()
    count = sum(1 for _ in loader)
    return (time.perf_counter() - began) / count * 1e6


def main():
    torch.set_num_threads(1)
    logging.getLogger("reprieve").setLevel(logging.WARNING)
    warnings.simplefilter("ignore")
    print("| Loader | DataLoader | StatefulDataLoader | `run.loader` | Added | Ratio to fastest |")
    print("|---|---|---|---|---|---|")
    for name, case in CASES.items():
        data, options = case()
        with tempfile.TemporaryDirectory() as folder, guard(folder, {}) as run:
            loaders = [kind(data, BATCH, **options) for kind in (DataLoader, StatefulDataLoader)]
            loaders.append(run.loader(DataLoader(data, BATCH, **options)))
            rounds = [[microseconds_per_batch(loader) for loader in loaders] for _ in range(ROUNDS)]
        stock, stateful, wrapped = map(statistics.median, zip(*rounds, strict=True))
        times = " | ".join(f"{value:.0f} µs" for value in (stock, stateful, wrapped))
        ratio = wrapped / min(stock, stateful)
        print(f"| {name} | {times} | {wrapped - stock:+.0f} µs | {ratio:.2f} |")


if __name__ == "__main__":
    main()
