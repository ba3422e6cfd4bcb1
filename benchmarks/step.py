"""What a quiet `run.step()` costs, beside the usual way to learn that no signal has come."""

import logging
import socket
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing

from reprieve_torch import guard

ROUNDS = 60
logging.getLogger("reprieve").setLevel(logging.WARNING)


def microseconds(work, times):
    dist.barrier()
    began = time.perf_counter()
    for _ in range(times):
        work()
    return (time.perf_counter() - began) / times * 1e6


def measure(rank, ranks, folder, port, results):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=ranks)
    flag = torch.zeros(1)

    def broadcast():
        dist.broadcast(flag, src=0)
        flag.item()

    timings = {"step": [], "broadcast": []}
    with guard(folder, {}, ignore=["timings", "range"]) as run:
        run.step()
        # Interleaved, and in blocks short enough to fit a time slice when ranks share cores.
        for _ in range(ROUNDS):
            timings["step"].append(microseconds(run.step, 1000))
            timings["broadcast"].append(microseconds(broadcast, 50))
    results.put({name: statistics.median(values) for name, values in timings.items()})
    dist.destroy_process_group()


def main():
    print("| Ranks | `run.step()` | Broadcast and `.item()` | Ratio |\n|---|---|---|---|")
    for ranks in (2, 4):
        results = torch.multiprocessing.get_context("spawn").SimpleQueue()
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(measure, (ranks, folder, free_port(), results), ranks)
        medians = [results.get() for _ in range(ranks)]
        # The slowest rank sets the pace.
        step, broadcast = (max(each[name] for each in medians) for name in ("step", "broadcast"))
        print(f"| {ranks} | {step:.2f} µs | {broadcast:.0f} µs | {broadcast / step:.0f} |")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


if __name__ == "__main__":
    main()
