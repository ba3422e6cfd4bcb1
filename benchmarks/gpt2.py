"""GPT-2 small with its Adam state, and what the checkpoint benchmarks share."""

import contextlib
import logging
import mmap
import os
import statistics
import time
import warnings
from pathlib import Path

import torch

logging.getLogger("reprieve").setLevel(logging.ERROR)
warnings.simplefilter("ignore")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build(trainable=1.0, **sizes):
    """With `trainable` below 1, that share of the weights is trained, spread over the layers."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(**sizes))
    model.loss_type = "ForCausalLM"
    if trainable < 1:
        total = sum(p.numel() for p in model.parameters())
        model.requires_grad_(False)
        for block in model.transformer.h:
            size = int(total * trainable / len(model.transformer.h))
            block.adapter = torch.nn.Parameter(torch.randn(size))
    model.to(DEVICE)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], fused=True)
    return model, optimizer


def change(optimizer):
    """A step that changes all that is trained, without the time of a forward pass."""
    for parameter in optimizer.param_groups[0]["params"]:
        if parameter.grad is None:
            parameter.grad = torch.rand_like(parameter)
    optimizer.step()
    settle()


def settle():
    if DEVICE == "cuda":
        torch.cuda.current_stream().synchronize()


def state_of(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def tensors_of(model, optimizer):
    found = dict(model.named_parameters())
    for index, entry in enumerate(optimizer.state.values()):
        found |= {f"{index}.{key}": value for key, value in entry.items()}
    return {name: tensor.detach() for name, tensor in found.items()}


def files(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def fsync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def evict(folder):
    """From the page cache."""
    for path in files(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def prime(size=2500 << 20):
    """Touch and free memory. A virtual machine hands idle pages back to its host within seconds,
    and whoever needs them next would be charged for getting them again."""
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE):
        pass


@contextlib.contextmanager
def timed(results, name):
    began = time.perf_counter()
    yield
    results.setdefault(name, []).append(time.perf_counter() - began)


def table(title, results, ours="Reprieve", unit="s"):
    scale = {"s": 1, "ms": 1000}[unit]
    print(f"\n| {title} | Median | Range | Over {ours} |\n|---|---|---|---|")
    for name, times in results.items():
        middle, low, high = (f(times) * scale for f in (statistics.median, min, max))
        ratio = statistics.median(times) / statistics.median(results[ours])
        print(
            f"| {name} | {middle:.3g} {unit} | {low:.3g} to {high:.3g} | {ratio:.3g} |", flush=True
        )
