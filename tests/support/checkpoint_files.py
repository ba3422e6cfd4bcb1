"""Jobs whose checkpoints have several large files, and ways to look at or damage those."""

import torch
from torch import nn

from harness import events, finish_saving
from reprieve.pytorch.io import safetensors_writer
from reprieve.runtime import deduplication
from reprieve_torch import guard
from training import digest, world_size


def flip(path, at=-1):
    """Flip one bit of a file."""
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def tuning(directory, steps=4, *, seed=0, each=lambda run, model: None, **settings):
    """Train small layers between those of a frozen backbone of 4 MiB, as LoRA does."""
    safetensors_writer.FILE_BYTES = 2 << 20
    torch.manual_seed(seed)
    layers = [(nn.Linear(512, 512).requires_grad_(False), nn.LayerNorm(512)) for _ in range(4)]
    model = nn.Sequential(*(layer for pair in layers for layer in pair))
    wrapped = nn.parallel.DistributedDataParallel(model) if world_size() > 1 else model
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(1)
    state = {"model": model, "optimizer": optimizer}
    with guard(directory, state, **{"save_every": 1, "keep": 2, **settings}) as run:
        while run.steps < steps:
            finish_saving()
            each(run, model)
            wrapped(torch.randn(2, 512)).pow(3).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            run.step()
    return digest(model.state_dict(), optimizer.state_dict())


def written(folder):
    """Return how much each save has written, in whole MiB."""
    return [event.details["written"] >> 20 for event in events(folder, "save")]


def large_files(checkpoint):
    return sorted(checkpoint.glob("rank-*-*.safetensors"))


def wide(directory, steps, **settings):
    """Train a model that consists almost entirely of one tensor."""
    deduplication.SMALLEST_PART, safetensors_writer.FILE_BYTES = 1 << 16, 1 << 20
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(3001, 512), nn.Linear(512, 8))
    wrapped = nn.parallel.DistributedDataParallel(model) if world_size() > 1 else model
    optimizer = torch.optim.Adam(model.parameters())
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    with guard(directory, {"model": model, "optimizer": optimizer}, **settings) as run:
        assert addresses == [parameter.data_ptr() for parameter in model.parameters()]
        while run.steps < steps:
            wrapped(torch.randint(3001, (900,))).sum().backward()
            optimizer.step()
            run.step()
            optimizer.zero_grad()
    return digest(model.state_dict(), optimizer.state_dict())
