"""How time, memory and store traffic grow with the job.

Usage: scale.py [FOLDER]
Each size runs in a process of its own, so that the peaks of memory are its own.
"""

import contextlib
import multiprocessing
import resource
import signal
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import reprieve
from gpt2 import prime
from reprieve.pytorch.distributed import TorchStore
from reprieve.runtime.agreement import StoreAgreement
from reprieve_torch import guard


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


def save_and_load(place, count, elements):
    model = nested(count, elements)
    runs = [save_and_load_once(place, model) for _ in range(3)]
    # Later rounds find memory that the first has left with the allocator.
    return [(statistics.median(run[name][0] for run in runs), runs[0][name][1]) for name in runs[0]]


def save_and_load_once(place, model):
    results = {}
    with tempfile.TemporaryDirectory(dir=place) as folder:
        with (
            contextlib.suppress(reprieve.Preempted),
            guard(folder, {"model": model}, grace=600) as run,
        ):
            run.step()
            prime()
            with measured(results, "save"):
                signal.raise_signal(signal.SIGTERM)
                run.step()
        with contextlib.suppress(InterruptedError), contextlib.ExitStack() as stack:
            with measured(results, "load"):
                stack.enter_context(guard(folder, {"model": model}))
            raise InterruptedError
    return results


def sizes(place):
    print("| Tensors | Size | Emergency save | Its extra memory | Load | Its extra memory |")
    print("|---|---|---|---|---|---|")
    for count, size in [(600, 1.5e9), (600, 15e9), (10_000, 0.15e9), (100_000, 1.5e9)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found = pool.submit(save_and_load, place, count, int(size / count / 4)).result()
        cells = [f"{seconds:.2g} s | {extra / 1e6:.0f} MB" for seconds, extra in found]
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


if __name__ == "__main__":
    rounds()
    sizes(sys.argv[1] if len(sys.argv) > 1 else None)
