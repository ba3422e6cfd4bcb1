"""The process's global random state: Python's, NumPy's, torch's, and the devices'."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from reprieve.pytorch.data.seeding import seed_all
from reprieve.pytorch.inexact import warn_inexact


def _initialized_backends() -> dict[str, Any]:
    """Return the modules of the types of device that are in use.

    Asking any other for its random state would initialise it, which takes memory on the device.
    """
    modules = {"cuda": torch.cuda, "xpu": torch.xpu}
    return {name: module for name, module in modules.items() if module.is_initialized()}


def capture() -> dict[str, Any]:
    """Return the state of every global generator. Checkpoints store it under these keys."""
    version, words, spare_gaussian = random.getstate()
    state: dict[str, Any] = {
        "python": (version, torch.tensor(words, dtype=torch.int64, device="cpu"), spare_gaussian),
        "torch": torch.get_rng_state(),
    }
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state(legacy=False)
    for name, module in _initialized_backends().items():
        state[name] = {"all": module.get_rng_state_all(), "current": module.current_device()}
    if torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    return state


def restore(state: Mapping[str, Any]) -> None:
    version, words, spare_gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), spare_gaussian))
    torch.set_rng_state(state["torch"])
    if "numpy" in state:
        sys.modules["numpy"].random.set_state(state["numpy"])
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])
    for name in ("cuda", "xpu"):
        if name not in state:
            continue
        module, states = getattr(torch, name), state[name]["all"]
        if not module.is_available():
            warn_inexact("the run used %s, which this job lacks, so this resume is not exact", name)
            continue
        for index, device_state in enumerate(states[: module.device_count()]):
            module.set_rng_state(device_state, index)
        # In this attempt, the rank may be using a device with another index than before.
        module.set_rng_state(states[state[name]["current"]])


def seed(number: int) -> None:
    """Seed every global generator."""
    seed_all(number)
    torch.manual_seed(number)  # This also seeds the devices.


@contextlib.contextmanager
def kept() -> Iterator[dict[str, Any]]:
    """Yield the random state, and put it back after the block, whatever the block has drawn."""
    state = capture()
    try:
        yield state
    finally:
        restore(state)
