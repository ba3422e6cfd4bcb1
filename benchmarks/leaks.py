"""Memory, threads, descriptors and time, over many steps, saves and guards in one process.

Usage: leaks.py
Each is looked at after the first tenth, and at the end.
"""

import gc
import logging
import statistics
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
from torch.utils.data import DataLoader

from reprieve_torch import guard


def look():
    for thread in threading.enumerate():
        if thread.name == "reprieve-save":
            thread.join()
    gc.collect()
    process = psutil.Process()
    return {
        "memory, MB": process.memory_info().rss / 1e6,
        "objects": len(gc.get_objects()),
        "threads": threading.active_count(),
        "descriptors": process.num_fds(),
    }


def state():
    model = torch.nn.Linear(256, 256)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(256)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def steps(folder, count):
    with guard(folder, state()) as run:
        for _ in run.loader(DataLoader(range(1000), shuffle=True)).cycle(steps=count):
            run.step()
            yield


def saves(folder, count):
    own = state()
    with guard(folder, own) as run:
        for _ in range(count):
            own["optimizer"].step()
            run.step(save=True)
            yield


def guards(folder, count):
    for number in range(count):
        own = state()
        with guard(folder, own) as run:
            for _ in run.loader(DataLoader(range(8))).cycle(steps=number + 1):
                own["optimizer"].step()
                run.step()
        yield


def measure(work, folder, count):
    """What is seen after the first tenth and after the last, with the time for one in each."""
    seen, tenth, rounds = [], count // 10, work(folder, count)
    block = max(1, tenth // 100)
    for _ in range(10):
        times = []
        for _ in range(tenth // block):
            began = time.perf_counter()
            for _ in range(block):
                next(rounds)
            times.append((time.perf_counter() - began) / block * 1000)
        seen.append(look() | {"ms for one": statistics.median(times)})
    list(rounds)
    return seen[0], seen[-1]


def main():
    logging.getLogger("reprieve").setLevel(logging.WARNING)
    for work, count in ((steps, 1_000_000), (saves, 1000), (guards, 100)):
        with tempfile.TemporaryDirectory() as name:
            first, last = measure(work, Path(name), count)
        cells = (f"{name} {first[name]:.6g} to {last[name]:.6g}" for name in first)
        print(f"| {count:,} {work.__name__} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
