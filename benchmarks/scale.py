"""How time, memory and store traffic grow with the job.

Usage: scale.py [FOLDER] [bytes] [tensors] [agreement]
Each size runs in a process of its own, so that the peaks of memory are its own.
"""

import contextlib
import multiprocessing
import os
import resource
import signal
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import reprieve
from gpt2 import fsync, prime
from reprieve.pytorch.distributed import TorchStore
from reprieve.runtime.agreement import StoreAgreement
from reprieve_torch import guard, load

ROUNDS, STREAMS = 3, 4


@contextlib.contextmanager
def measured(results, name):
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    try:
        yield
    finally:
        seconds = time.perf_counter() - began
        peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        results[name] = seconds, peak - before


def nested(count, elements):
    """Ten to a level: torch's load_state_dict is quadratic in a module's number of children."""
    if count <= 10:
        return torch.nn.ParameterList(torch.ones(elements) for _ in range(count))
    return torch.nn.ModuleList(nested(count // 10, elements) for _ in range(10))


def save_and_load(place, count, elements, peer):
    model = nested(count, elements)
    runs = []
    for index in range(ROUNDS):
        results = {}
        for work in (with_reprieve, peer)[:: -1 if index % 2 else 1]:
            with tempfile.TemporaryDirectory(dir=place) as folder:
                os.sync()
                work(Path(folder), model, results)
        runs.append(results)
    # Later rounds find memory that the first has left with the allocator.
    return {
        name: (statistics.median(run[name][0] for run in runs), runs[0][name][1])
        for name in runs[0]
    }


def with_reprieve(folder, model, results):
    with (
        contextlib.suppress(reprieve.Preempted),
        guard(folder, {"model": model}, grace=600, save_every=None) as run,
    ):
        run.step()
        prime()
        with measured(results, "save"):
            signal.raise_signal(signal.SIGTERM)
            run.step()
    with contextlib.suppress(InterruptedError), contextlib.ExitStack() as stack:
        with measured(results, "resume"):
            stack.enter_context(guard(folder, {"model": model}, save_every=None))
        raise InterruptedError
    with measured(results, "load"):
        load(folder, {"model": model})


def with_raw_writes(folder, model, results):
    arrays = [each.detach().numpy() for each in model.parameters()]

    def write(index):
        with (folder / str(index)).open("wb") as file:
            file.writelines(arrays[index::STREAMS])
        fsync(folder / str(index))

    prime()
    with measured(results, "their save"), ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(write, range(STREAMS)))


def with_torch(folder, model, results):
    prime()
    with measured(results, "their save"):
        torch.save(model.state_dict(), folder / "state")
        fsync(folder / "state")
    with measured(results, "their load"):
        model.load_state_dict(torch.load(folder / "state"))


def cell(result):
    return f"{result[0]:.3g} s, {result[1] / 1e6:,.0f} MB"


def sizes(place, cases, peer, columns):
    """A column is the name of a measurement, or two names for a ratio."""
    print(f"\n| Tensors | Size | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 2)}")
    for count, size in cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found = pool.submit(save_and_load, place, count, int(size / count / 4), peer).result()
        cells = [
            f"{found[ours][0] / found[theirs][0]:.2f}" if theirs else cell(found[ours])
            for ours, _, theirs in (column.partition(" / ") for column in columns)
        ]
        print(f"| {count:,} | {size / 1e9:g} GB | {' | '.join(cells)} |", flush=True)


class Counted:
    """A connection that counts its calls. One that reads many keys counts once for each."""

    def __init__(self, store, calls):
        self._store, self._calls = store, calls

    def __getattr__(self, name):
        def call(*arguments):
            self._calls.append(len(arguments[0]) if name == "fetch" else 1)
            return getattr(self._store, name)(*arguments)

        return call


def agreement_round(ranks):
    """Each rank is a thread with a connection of its own to one real TCPStore."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    calls, answers = [], []
    quick = Counted(TorchStore.connect(server), calls)
    links = [Counted(TorchStore.connect(server), calls) for _ in range(ranks)]
    members = [
        StoreAgreement(quick, link, prefix="", rank=rank, world_size=ranks, patience_s=60)
        for rank, link in enumerate(links)
    ]
    while len(calls) < ranks:  # until every watcher is waiting
        time.sleep(0.01)
    calls.clear()
    began = time.perf_counter()
    members[-1].request(reprieve.Notice("one rank's notice"))
    answers.append(members[-1].reach(1))
    answers += [member.reach(1) for member in members[:-1]]
    seconds, operations = time.perf_counter() - began, sum(calls)
    closing = [threading.Thread(target=member.close) for member in members]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, closing))
    assert all(answers)
    return seconds, operations


def rounds():
    print("\n| Ranks | Store operations | For each rank | One round |\n|---|---|---|---|")
    for ranks in (64, 256, 1024):
        seconds, operations = agreement_round(ranks)
        print(
            f"| {ranks:,} | {operations:,} | {operations / ranks:.1f} | {seconds * 1000:.0f} ms |"
        )


def main():
    parts = ("bytes", "tensors", "agreement")
    chosen = [word for word in sys.argv[1:] if word in parts] or parts
    place = next((word for word in sys.argv[1:] if word not in parts), None)
    saves = ["save", "their save", "save / their save"]
    if "bytes" in chosen:
        cases = [(600, size) for size in (0.75e9, 1.5e9, 7.5e9, 15e9)]
        sizes(place, cases, with_raw_writes, [*saves, "resume"])
    if "tensors" in chosen:
        loads = ["load", "their load", "load / their load", "resume"]
        sizes(place, [(10_000, 0.15e9), (100_000, 1.5e9)], with_torch, saves + loads)
    if "agreement" in chosen:
        rounds()


if __name__ == "__main__":
    main()
