"""Runs a job in this process: once without a stop, and again with stops and resumes."""

import contextlib
import random

import numpy as np
import torch

import reprieve
from harness import events


def seed():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


def attempt(job, folder, stop=None, **options):
    """Return the job's result, or None if it was stopped."""
    seed()
    with contextlib.suppress(reprieve.Preempted):
        return job(folder, simulate=stop and f"TERM@{stop}", **options)
    return None


def resumed(job, folder, stops, **options):
    for stop in stops:
        assert attempt(job, folder, stop, **options) is None
    return attempt(job, folder, **options)


def said(folder):
    """Return each warning of the run's journal that is about exactness."""
    findings = [f"{e.details['problem']}; {e.details['remedy']}" for e in events(folder, "finding")]
    return findings + [event.details["reason"] for event in events(folder, "inexact")]


def assert_exact(job, tmp_path, *plans, **options):
    """Each plan lists the steps at which one run is stopped. No run may get a warning."""
    expected = attempt(job, tmp_path / "alone", **options)
    assert expected is not None
    assert said(tmp_path / "alone") == [], said(tmp_path / "alone")
    for number, stops in enumerate(plans):
        folder = tmp_path / f"stopped-{number}"
        result = resumed(job, folder, stops, **options)
        assert said(folder) == [], (stops, said(folder))
        assert result == expected, (stops, result, expected)
        assert attempt(job, folder, **options) == expected, "a finished run, started again"
    return expected


def network():
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))


def batches(count=4):
    rows = torch.arange(count * 6.0).view(-1, 3).sin()
    return torch.utils.data.DataLoader(rows, batch_size=2, shuffle=True)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.pow(2).mean().backward()
    optimizer.step()


def weights(*modules):
    return [tensor.tolist() for module in modules for tensor in module.state_dict().values()]
