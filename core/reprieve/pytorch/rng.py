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


def _devices() -> dict[str, Any]:
    """Only those in use: asking another for its state would set it up, which takes its memory."""
    modules = {"cuda": torch.cuda, "xpu": torch.xpu}
    return {name: module for name, module in modules.items() if module.is_initialized()}


def capture() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    state: dict[str, Any] = {
        "python": (version, torch.tensor(words, dtype=torch.int64, device="cpu"), gauss),
        "torch": torch.get_rng_state(),
    }
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state(legacy=False)
    for name, module in _devices().items():
        state[name] = {"all": module.get_rng_state_all(), "current": module.current_device()}
    if torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    return state


def restore(state: Mapping[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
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
        # The same rank may have another device's number this time.
        module.set_rng_state(states[state[name]["current"]])


def seed(number: int) -> None:
    seed_all(number)
    torch.manual_seed(number)  # the devices too


@contextlib.contextmanager
def kept() -> Iterator[dict[str, Any]]:
    """Whatever the block draws leaves no trace."""
    state = capture()
    try:
        yield state
    finally:
        restore(state)
