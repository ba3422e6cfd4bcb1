"""Saving and loading GPT-2 small's weights and Adam state, beside the usual ways.

Usage: checkpoints.py [FOLDER] [save] [load] [hold] [frozen]
The contenders take turns, in a new order in each round. The model is on the GPU, if there is one.
"""

import contextlib
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import reprieve
from gpt2 import (
    DEVICE,
    build,
    change,
    evict,
    fsync,
    prime,
    settle,
    state_of,
    table,
    tensors_of,
    timed,
)
from reprieve_torch import guard

ROUNDS = 9 if DEVICE == "cpu" else 5


class Clock:
    """The time of each commit."""

    def __init__(self):
        self.commits = []

    @reprieve.hookimpl
    def reprieve_on_event(self, event):
        if event.kind == "save":
            self.commits.append(time.perf_counter())

    def await_commits(self, count):
        while len(self.commits) < count:
            time.sleep(0.01)


def in_turns(contenders, rounds=ROUNDS):
    order = random.Random(0)
    for _ in range(rounds):
        yield from order.sample(list(contenders.items()), len(contenders))


def preempted(folder, model, optimizer):
    """The seconds from SIGTERM to the commit."""
    clock, state = Clock(), {"model": model, "optimizer": optimizer}
    with contextlib.suppress(reprieve.Preempted), guard(folder, state, plugins=[clock]) as run:
        run.step()
        change(optimizer)
        prime()
        began = time.perf_counter()
        signal.raise_signal(signal.SIGTERM)
        run.step()
    return clock.commits[0] - began


def writers(model, optimizer):
    def raw(folder, streams):
        tensors = sorted(tensors_of(model, optimizer).values(), key=lambda t: -t.numel())

        def write(index):
            with (folder / str(index)).open("wb") as file:
                for tensor in tensors[index::streams]:
                    file.write(tensor.view(-1).view(torch.uint8).data.cpu().numpy())
                file.flush()
                os.fsync(file.fileno())

        with ThreadPoolExecutor(streams) as pool:
            list(pool.map(write, range(streams)))

    def with_torch(folder):
        torch.save(state_of(model, optimizer), folder / "state")
        fsync(folder / "state")

    def with_safetensors(folder):
        safetensors.torch.save_file(tensors_of(model, optimizer), folder / "state")
        fsync(folder / "state")

    def with_dcp(folder, threads):
        writer = dcp.FileSystemWriter(folder, thread_count=threads)
        dcp.save(state_of(model, optimizer), storage_writer=writer)

    return {
        "Raw writes, 2 streams": lambda folder: raw(folder, 2),
        "Raw writes, 4 streams": lambda folder: raw(folder, 4),
        "safetensors": with_safetensors,
        "`torch.save`": with_torch,
        "DCP": lambda folder: with_dcp(folder, 1),
        "DCP, 2 threads": lambda folder: with_dcp(folder, 2),
        "DCP, 4 threads": lambda folder: with_dcp(folder, 4),
    }


def fresh(folder):
    shutil.rmtree(folder, ignore_errors=True)
    os.sync()
    folder.mkdir()
    return folder


def save(root):
    model, optimizer = build()
    contenders = {"Reprieve": None, **writers(model, optimizer)}
    results = {name: [] for name in contenders}
    for name, write in in_turns(contenders):
        folder = fresh(root / "save")
        if write is None:
            results[name].append(preempted(folder, model, optimizer))
        else:
            change(optimizer)
            prime()
            with timed(results, name):
                write(folder)
    table("Notice to commit", results)


def load(root):
    model, optimizer = build()
    preempted(fresh(root / "Reprieve"), model, optimizer)
    for name in ("safetensors", "`torch.save`", "DCP, 2 threads"):
        writers(model, optimizer)[name](fresh(root / name))

    def ours():
        state = {"model": model, "optimizer": optimizer}
        with contextlib.suppress(InterruptedError), guard(root / "Reprieve", state):
            results[name].append(time.perf_counter() - began)
            raise InterruptedError  # so that nothing is saved

    def with_torch(**options):
        state = torch.load(root / "`torch.save`/state", **options)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        if options:  # or else the moments would still be in the file
            for entry in optimizer.state.values():
                entry.update({key: value.clone() for key, value in entry.items()})

    def with_safetensors():
        found = safetensors.torch.load_file(root / "safetensors/state")
        for key, tensor in tensors_of(model, optimizer).items():
            tensor.copy_(found[key])

    def with_dcp():
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=root / "DCP, 2 threads")

    # Those that need a template get one free, in memory that has been touched.
    contenders = {
        "Reprieve": ours,
        "Reprieve, into existing optimizer state": ours,
        "DCP, into existing optimizer state": with_dcp,
        "safetensors, into existing optimizer state": with_safetensors,
        "`torch.load`": with_torch,
        "`torch.load(mmap=True)`": lambda: with_torch(mmap=True),
    }
    for cache in ("warm", "cold"):
        results = {name: [] for name in contenders}
        for name, read in in_turns(contenders):
            if "existing" not in name:
                optimizer.state.clear()
            if cache == "cold":
                evict(root)
            prime()
            began = time.perf_counter()
            read()
            settle()
            if read is not ours:
                results[name].append(time.perf_counter() - began)
        table(f"Load, {cache} cache", results)


def hold(root):
    """What the training thread spends in the call that saves, and in the optimizer's hooks."""
    model, optimizer = build()
    on_gpu, clock = DEVICE == "cuda", Clock()
    tokens = torch.randint(50_000, (8, 1024) if on_gpu else (1, 64), device=DEVICE)
    stager = DefaultStager(StagingOptions(on_gpu, False, False, on_gpu))
    entered = []
    optimizer.register_step_pre_hook(lambda *_: entered.append(time.perf_counter()))

    def step():
        optimizer.zero_grad(set_to_none=False)
        model(tokens, labels=tokens).loss.backward()
        began = time.perf_counter()
        optimizer.step()
        return entered[-1] - began

    def ours():
        count = len(clock.commits) + 1
        run.step(save=True)
        return lambda: clock.await_commits(count)

    def with_dcp(**options):
        return dcp.async_save(state_of(model, optimizer), checkpoint_id=folder, **options).result

    contenders = {
        "Reprieve": ours,
        "`async_save`": with_dcp,
        "`async_save`, reused stager": lambda: with_dcp(async_stager=stager),
        "No save": lambda: lambda: None,
    }
    held, whole = ({name: [] for name in contenders} for _ in range(2))
    state = {"model": model, "optimizer": optimizer}
    with guard(fresh(root / "hold"), state, plugins=[clock], keep=1) as run:
        step()
        run.step()
        for name, begin in in_turns(contenders, ROUNDS + 1):
            folder = fresh(root / "async")
            prime()
            with timed(whole, name):
                with timed(held, name):
                    wait = begin()
                held[name][-1] += step()
                step()
                settle()
            wait()
    print(f"\nThe first save, which makes the buffers: {held['Reprieve'][0] * 1000:.3g} ms")
    del held["No save"]
    table("Training thread held", {name: times[1:] for name, times in held.items()}, unit="ms")
    table("A save and the next two steps", {name: times[1:] for name, times in whole.items()})


def frozen(root):
    everything, tuning = build(), build(trainable=0.01)
    preempted(fresh(root / "tuning"), *tuning)
    results = {
        "1% trainable": [],
        "1% trainable, with no earlier checkpoint": [],
        "All trainable": [],
    }
    for name, times in in_turns(results):
        folder = root / "tuning" if name == "1% trainable" else fresh(root / "other")
        times.append(preempted(folder, *(everything if name == "All trainable" else tuning)))
    table("Notice to commit", results, ours="1% trainable")


def main():
    parts = {part.__name__: part for part in (save, load, hold, frozen)}
    chosen = [parts[word] for word in sys.argv[1:] if word in parts] or parts.values()
    place = next((word for word in sys.argv[1:] if word not in parts), None)
    for part in chosen:
        with tempfile.TemporaryDirectory(dir=place) as root:
            part(Path(root))


if __name__ == "__main__":
    main()
