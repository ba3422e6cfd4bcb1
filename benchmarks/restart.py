"""`reprieve run` beside torchrun: start-up, the way back from a SIGKILL, and cost while idle.

Usage: restart.py
Both run the same guarded job on two ranks, and take turns.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROUNDS = 7
SETTLE_S, IDLE_S = 10, 10

JOB = """
import os, time, torch, torch.distributed as dist
from reprieve_torch import guard

# torchrun keeps its store over a restart, and gloo would dial the old ranks.
store, rank, size = next(dist.rendezvous("env://"))
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer = torch.optim.AdamW(model.parameters())
with guard("run", {"model": model, "optimizer": optimizer}, save_every=100) as run:
    first = run.steps
    while True:
        model(torch.randn(8, 256)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        run.step()
        if run.steps == first + 1 and rank == 1:
            with open("steps", "a") as file:
                print(time.monotonic(), os.getpid(), file=file)
        time.sleep(0.02)
"""
LAUNCHERS = {
    "`reprieve run`": ["-m", "reprieve", "run"],
    "torchrun": ["-m", "torch.distributed.run", "--local-addr=127.0.0.1"],
}


def first_step(path, attempt):
    while not path.exists() or len(lines := path.read_text().splitlines()) <= attempt:
        time.sleep(0.02)
    moment, pid = lines[attempt].split()
    return float(moment), int(pid)


def busy_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def measure(launcher, place):
    (place / "job.py").write_text(JOB)
    flags = ["--standalone", "--nproc-per-node=2", "--max-restarts=3"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    began = time.monotonic()
    process = subprocess.Popen([sys.executable, *launcher, *flags, "job.py"], cwd=place, **quiet)
    try:
        moment, pid = first_step(place / "steps", 0)
        time.sleep(SETTLE_S)
        own = [psutil.Process(process.pid)]
        own += [
            child for child in own[0].children() if child.children()
        ]  # These are the fork servers.
        before = busy_seconds(own)
        time.sleep(IDLE_S)
        idle = (busy_seconds(own) - before) / IDLE_S
        memory = sum(each.memory_full_info().uss for each in own)
        killed = time.monotonic()
        os.kill(pid, signal.SIGKILL)
        back, _ = first_step(place / "steps", 1)
        return moment - began, back - killed, idle * 100, memory / 1e6
    finally:
        process.terminate()
        process.wait()


def main():
    results = {name: [] for name in LAUNCHERS}
    for _ in range(ROUNDS):
        for name, launcher in LAUNCHERS.items():
            with tempfile.TemporaryDirectory() as place:
                results[name].append(measure(launcher, Path(place)))
    print(f"| | {' | '.join(LAUNCHERS)} | Ratio |\n|---|---|---|---|")
    rows = (
        "To the first step, s",
        "SIGKILL to the next step, s",
        "Idle, % of a core",
        "Memory, MB",
    )
    for index, row in enumerate(rows):
        values = [[figures[index] for figures in own] for own in results.values()]
        ours, theirs = map(statistics.median, values)
        cells = (f"{statistics.median(v):.3g} ({min(v):.3g} to {max(v):.3g})" for v in values)
        print(f"| {row} | {' | '.join(cells)} | {theirs / ours:.3g} |")


if __name__ == "__main__":
    main()
