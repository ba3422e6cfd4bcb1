"""Two jobs for tests to interrupt: a noisy model, and a bare counter."""

import contextlib
import hashlib
import json
import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    get_worker_info,
)

from harness import rank
from reprieve_torch import guard

EPOCHS, STEPS_PER_EPOCH = 3, 3
STEPS = EPOCHS * STEPS_PER_EPOCH


class Noisy(Dataset):
    """Augments with all three global generators."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        noise = torch.randn(6) + random.gauss(0, 1) + np.random.normal()
        return index, (torch.arange(6) * index / 50 + noise / 10).float(), index % 3


class Flow(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        info = get_worker_info()
        indices = list(range(self.size))[info.id :: info.num_workers] if info else range(self.size)
        return (Noisy(0)[index] for index in random.sample(indices, len(indices)))


def digest(*values):
    found = hashlib.sha256()
    for value in values:
        if isinstance(value, dict):
            found.update(digest(*value, *value.values()).encode())
        elif isinstance(value, (list, tuple)):
            found.update(digest(*value).encode())
        elif isinstance(value, torch.Tensor):
            value = value.full_tensor() if hasattr(value, "full_tensor") else value
            found.update(value.detach().cpu().to_dense().numpy().tobytes())
        else:
            found.update(repr(value).encode())
    return found.hexdigest()


def note(directory, *facts):
    """Append to this rank's trace, which lies beside the run folder."""
    with open(f"{directory}.trace-{rank()}", "a") as file:
        file.write(json.dumps(facts) + "\n")


def trace(directory, rank=0):
    path = Path(f"{directory}.trace-{rank}")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def trap(stop_in, to_group=None):
    """A function of (place, count) that raises SIGTERM, or signals the group, at `stop_in`."""

    def passing(place, count):
        if stop_in == (place, count):
            if to_group:
                os.killpg(0, to_group)
            else:
                signal.raise_signal(signal.SIGTERM)

    return passing


def seed_apart():
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(7 + rank())


def network():
    return nn.Sequential(
        nn.Linear(6, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 3)
    )


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def train(
    directory,
    *,
    loop="epochs",
    workers=0,
    persistent=False,
    context=None,
    stop_in=None,
    to_group=None,
    ddp=None,
    device="cpu",
    epochs=EPOCHS,
    each=lambda run: None,
    **settings,
):
    """Five batches an epoch, in windows of two with a short last one."""
    ranks = world_size()
    seed_apart()
    model = network().to(device)
    if ranks > 1:
        model = DistributedDataParallel(model, **{"bucket_cap_mb": 0.0002, **(ddp or {})})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    per_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    per_epoch = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    data = Noisy(20 * ranks)
    order = {"sampler": DistributedSampler(data)} if ranks > 1 else {"shuffle": True}
    plain = DataLoader(
        data,
        batch_size=4,
        num_workers=workers,
        persistent_workers=persistent,
        multiprocessing_context=context,
        **order,
    )
    history = {"losses": [], "micro": 0}
    state = {"model": model, "optimizer": optimizer, "history": history}
    state |= {"per_step": per_step, "per_epoch": per_epoch}

    passing = trap(stop_in, to_group)

    def learn(run, batch, last):
        indices, x, y = batch
        each(run)
        history["micro"] += 1
        passing("batch", history["micro"])
        note(directory, indices.tolist(), digest(x), optimizer.param_groups[0]["lr"])
        unsynced = ranks > 1 and not last and not (ddp or {}).get("static_graph")
        with model.no_sync() if unsynced else contextlib.nullcontext():
            loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
            (loss * (1 + random.random() / 10 + np.random.normal() / 100)).backward()
        if last:
            optimizer.step()
            per_step.step()
            optimizer.zero_grad()
            history["losses"].append(loss.item())
            run.step()

    with guard(directory, state, **settings) as run:
        loader = run.loader(plain)
        if loop == "cycle":
            for batch in loader.cycle(steps=epochs * STEPS_PER_EPOCH):
                learn(run, batch, history["micro"] % 2 == 1)
        for epoch in run.epochs(epochs) if loop == "epochs" else ():
            if not run.mid_epoch:
                note(directory, "epoch", epoch, torch.rand(1).item())
            for index, batch in loader.enumerate():
                learn(run, batch, index % 2 == 1 or index == len(loader) - 1)
            passing("epoch end", epoch)
            model.eval()
            with torch.no_grad():
                note(directory, "validation", model(torch.randn(4, 6).to(device)).sum().item())
            model.train()
            per_epoch.step()
    return digest(model.state_dict(), optimizer.state_dict(), history, torch.rand(1), run.steps)


def count(directory, steps=6, *, each=None, state=None, **settings):
    """Counts to `steps` in a tensor, and calls `each(run)` in every step."""
    total = torch.zeros(4)
    with guard(directory, {"total": total, **(state or {})}, **settings) as run:
        first = run.steps
        while run.steps < steps:
            total += 1
            if each is not None:
                each(run)
            run.step()
    assert total.tolist() == [run.steps] * 4
    return first
