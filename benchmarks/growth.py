"""How time and memory grow with plain Python state, and with the journal.

Usage: growth.py [numbers] [replay] [journal]
Each row is measured in a process of its own, so that the peaks of memory are its own.
"""

import collections
import contextlib
import json
import multiprocessing
import pickle
import random
import signal
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from click.testing import CliRunner

import reprieve
from gpt2 import fsync
from reprieve.cli import main
from reprieve_torch import guard
from scale import cell, measured

EVENTS_IN_AN_ATTEMPT = 1000


@contextlib.contextmanager
def unfinished(folder, state):
    """A guard that is left with no last save."""
    with contextlib.suppress(InterruptedError), guard(folder, state, save_every=None) as run:
        yield run
        for thread in threading.enumerate():
            if thread.name == "reprieve-save":
                thread.join()
        raise InterruptedError


def time_a_start(results, name, folder, state):
    with contextlib.ExitStack() as stack, measured(results, name):
        stack.enter_context(unfinished(folder, state))


def numbers(folder, kind, count):
    results, live = {}, kind()
    values = [random.random() for _ in range(count)]
    values = values if kind is list else dict(enumerate(values))
    with measured(results, "dumps"):
        data = pickle.dumps(values)
    with measured(results, "loads"):
        pickle.loads(data)
    with unfinished(folder, {"values": live}) as run:
        run.step(save=True)
    with unfinished(folder, {"values": live}) as run:
        run.step()
        live.extend(values) if kind is list else live.update(values)
        with measured(results, "hold"):
            run.step(save=True)
    live.clear()
    time_a_start(results, "resume", folder, {"values": live})
    assert live == values
    ratios = (results["hold"][0] / results["dumps"][0], results["resume"][0] / results["loads"][0])
    return [
        f"A {kind.__name__} of {count:,} floats",
        *(cell(results["hold"]), f"{ratios[0]:.1f}"),
        *(cell(results["resume"]), f"{ratios[1]:.1f}"),
    ]


Transition = collections.namedtuple("Transition", "before action reward after done")


class Memory:
    def __init__(self):
        self.transitions = collections.deque()


def replay(folder, kind, place, count):
    """Each observation has 8 floats, and is in two transitions."""
    results, memory = {}, Memory()
    live = memory.transitions
    state = {"memory": memory if place == "an attribute" else live}
    make = torch.randn if kind == "tensors" else lambda size: np.random.rand(size).astype("f")
    with contextlib.suppress(reprieve.Preempted), guard(folder, state, save_every=None) as run:
        run.step()
        after = make(8)
        for index in range(count):
            before, after = after, make(8)
            live.append(Transition(before, index % 4, random.random(), after, index % 200 == 0))
        with measured(results, "save"):
            signal.raise_signal(signal.SIGTERM)
            run.step()
    with measured(results, "theirs"):
        torch.save(live, f"{folder}.pt")
        fsync(f"{folder}.pt")
    last = live[-1]
    live.clear()
    time_a_start(results, "resume", folder, state)
    assert (len(live), live[-1].after.tolist()) == (count, last.after.tolist())
    [manifest] = Path(folder).glob("step-*/manifest.json")
    return [
        f"{count:,} of {kind}, in {place}",
        *(cell(results["save"]), cell(results["theirs"])),
        f"{results['save'][0] / results['theirs'][0]:.2f}",
        *(cell(results["resume"]), f"{manifest.stat().st_size / 1e6:.2g} MB"),
    ]


def write_journal(folder, count):
    """Each attempt has the events of a real one, with saves and metrics in between."""
    with unfinished(folder, {}) as run:
        run.report(loss=1.0)
        run.step(save=True)
    path = Path(folder, "journal.jsonl")
    real = {event["kind"]: event for event in map(json.loads, path.read_text().splitlines())}
    kinds = ["attempt", "start", *["metrics", "save"] * (EVENTS_IN_AN_ATTEMPT // 2 - 2), "save"]
    began, step = real["attempt"]["time"] - 10 * count, 0
    with path.open("w") as file:
        for number in range(count):
            attempt, index = divmod(number, EVENTS_IN_AN_ATTEMPT)
            kind = kinds[index] if index < len(kinds) else "end"
            step += 10 * (kind == "metrics")
            changes = {"time": began + 10 * number, "attempt": attempt + 1, "step": step}
            if kind == "metrics":
                changes["values"] = {"loss": [[step, random.random()]]}
            print(json.dumps(real[kind] | changes), file=file)


def journal(folder, count):
    results = {}
    write_journal(folder, count)
    time_a_start(results, "start", folder, {})
    for words in (["status", folder], ["report", folder, "--output", f"{folder}.html"]):
        with measured(results, words[0]):
            result = CliRunner().invoke(main, words)
        assert result.exit_code == 0, result.output
    return [f"{count:,}", *map(cell, results.values())]


def table(headings, work, cases):
    print(f"\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    for case in cases:
        context = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as place, ProcessPoolExecutor(1, context) as pool:
            row = pool.submit(work, f"{place}/run", *case).result()
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    chosen = sys.argv[1:] or ["numbers", "replay", "journal"]
    if "numbers" in chosen:
        headings = ["State", "A save's hold", "Ratio to pickle", "A resume", "Ratio to pickle"]
        table(headings, numbers, [(kind, n) for kind in (list, dict) for n in (10**6, 10**7)])
    if "replay" in chosen:
        headings = ["Transitions", "Emergency save", "`torch.save`", "Ratio", "Resume", "Manifest"]
        kinds = [("arrays", "the state"), ("tensors", "an attribute")]
        table(headings, replay, [(*kind, count) for kind in kinds for count in (10**5, 10**6)])
    if "journal" in chosen:
        headings = ["Events", "A guard's start", "`status`", "`report`"]
        table(headings, journal, [(1000,), (10**5,), (10**6,)])
