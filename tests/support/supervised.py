"""Jobs for `reprieve run`, with faults that each happen once.

As a script: supervised.py DIRECTORY OPTIONS, where OPTIONS are JSON. "job" names a module with a
`train`, or is "count". "faults" lists [what, rank, batch], with batches counted in each process.
"""

import contextlib
import ctypes
import importlib
import itertools
import json
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import training
from harness import events, is_gone, wait_for
from reprieve.checkpoint import shared_memory
from reprieve.cluster.worker_status import LauncherInfo


def reprieve_run(directory, *words):
    """For `launch`."""
    from reprieve.cli import main

    os.chdir(directory)
    main(["run", *map(str, words)])


def job(folder, *faults, **options):
    return __file__, folder, json.dumps({"faults": faults, **options})


def family(launcher):
    return [member.pid for member in psutil.Process(launcher.processes[0].pid).children(True)]


def all_go(pids):
    wait_for(lambda: all(map(is_gone, pids)), "the processes to go")


def reasons(folder, kind):
    return [event.details["reason"] for event in events(folder, kind)]


def has_snapshot():
    with contextlib.ExitStack() as stack:
        slots = [stack.enter_context(open(path)).fileno() for path in LauncherInfo.current().slots]
        return any("manifest.json" in files for files in shared_memory.contents(slots).values())


def wait(directory):
    Path(f"{directory}.waiting-{training.rank()}").write_text(str(os.getpid()))
    wait_for(lambda: Path(f"{directory}.go").exists() or events(directory, "notice"))


def fail(directory):
    raise ValueError("a bad batch")


FAULTS = {
    "kill": lambda _: signal.raise_signal(signal.SIGKILL),
    "raise": fail,
    "exit": lambda _: os._exit(7),
    "sleep": lambda _: time.sleep(1000),
    "freeze": lambda _: signal.raise_signal(signal.SIGSTOP),
    "gil": lambda _: ctypes.PyDLL(None).sleep(1000),
    "deadlock": lambda _: dist.barrier(OTHER[0]),
    "kill launcher": lambda _: os.kill(LauncherInfo.current().pid, signal.SIGKILL),
    "wait": wait,
}
OTHER = []


def main(directory, options):
    faults, name = options.pop("faults"), options.pop("job", "training")
    batches, pause = itertools.count(1), options.pop("pause", 0)
    if name in ("training", "count") and int(os.environ["WORLD_SIZE"]) > 1:
        dist.init_process_group("gloo")
        OTHER.append(dist.new_group())

    def each(_):
        batch = next(batches)
        time.sleep(pause)
        if name == "count" and dist.is_initialized():
            dist.all_reduce(torch.zeros(1))
        for number, (what, rank, at) in enumerate(faults):
            done = Path(f"{directory}.fault-{number}")
            # Each set of workers has a port of its own, and meets at most one fault.
            if done.exists() and done.read_text() not in ("", os.environ["MASTER_PORT"]):
                continue
            if (
                rank == training.rank()
                and not done.exists()
                and (has_snapshot() if at == "snapshot" else at == batch)
            ):
                done.write_text(os.environ["MASTER_PORT"])
                FAULTS[what](directory)
            break

    train = training.count if name == "count" else importlib.import_module(name).train
    result = train(directory, each=each, **options)
    Path(f"{directory}.result-{training.rank()}").write_text(str(result))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
