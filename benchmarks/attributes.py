"""What it costs to follow attributes, variables, structure and changes to the script.

Usage: attributes.py [FOLDER]
The job is GPT-2 small with Adam, and a split of a dataset that has a million rows. It runs as it
is, and with those parts of Reprieve replaced by functions that do nothing.
"""

import contextlib
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import torch

from checkpoints import fresh
from gpt2 import DEVICE, build, change
from reprieve.pytorch.changes.record import BuildRecord
from reprieve.pytorch.data.identity import DataIdentity
from reprieve.pytorch.loop_events import LoopEvents
from reprieve.pytorch.script.inspector import ScriptInspector
from reprieve.pytorch.state.script_state import ScriptState
from reprieve_torch import guard

SAVES, STARTS = 21, 5


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = [{"text": str(index), "label": index % 7} for index in range(1_000_000)]
        self.noise = 0.1

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]["label"]


def switched_off(*, from_the_start):
    replacements = {
        ScriptState: {
            "check": None,
            "internal_values": {},
            "parts": lambda self: self._saved_parts(),
        },
        ScriptInspector: {"at_save": None, "at_step": None},
        DataIdentity: {"state_dict": {}},
        BuildRecord: {"state_dict": {}},
    }
    if from_the_start:
        replacements[DataIdentity] |= {"__init__": None}
        replacements[BuildRecord] |= dict.fromkeys(["note_built", "compare", "compare_environment"])
        replacements[LoopEvents] = dict.fromkeys(["on_loader", "end_set_up", "after_first_step"])
    stack = contextlib.ExitStack()
    for kind, methods in replacements.items():
        for name, result in methods.items():
            method = result if callable(result) else lambda *_, result=result, **__: result
            stack.enter_context(mock.patch.object(kind, name, method))
    return stack


def job():
    model, optimizer = build()
    change(optimizer)
    train, _ = torch.utils.data.random_split(Rows(), [0.9, 0.1])
    loader = torch.utils.data.DataLoader(train, batch_size=8)
    return {"model": model, "optimizer": optimizer}, loader


def start(folder, is_on):
    """The seconds from the guard to the end of the third step, in a process that has run none."""
    state, loader = job()
    with contextlib.nullcontext() if is_on else switched_off(from_the_start=True):
        began = time.perf_counter()
        with guard(folder, state) as run:
            for _ in run.loader(loader).cycle(steps=3):
                run.step()
            print(time.perf_counter() - began)
            sys.exit()  # A last checkpoint would only take time.


def await_save():
    """A save prunes after its commit, and the next save's hold would include the wait for that."""
    for thread in threading.enumerate():
        if thread.name == "reprieve-save":
            thread.join()


def hold(folder):
    state, loader = job()
    held = {True: [], False: []}
    turns = [True, *random.Random(0).sample([True, False] * SAVES, 2 * SAVES)]
    with guard(folder, state, keep=1) as run:
        for _ in run.loader(loader).cycle(steps=len(turns) + 3):
            change(state["optimizer"])
            if run.steps < 3:
                run.step()
                continue
            is_on = turns[run.steps - 3]
            with contextlib.nullcontext() if is_on else switched_off(from_the_start=False):
                began = time.perf_counter()
                run.step(save=True)
                held[is_on].append(time.perf_counter() - began)
            await_save()
    return statistics.median(held[False]), statistics.median(held[True][1:])


def main(root):
    starts = {True: [], False: []}
    for is_on in [True, False] * STARTS:
        command = [sys.executable, __file__, "--start", str(fresh(root / "start")), str(is_on)]
        starts[is_on].append(float(subprocess.run(command, check=True, capture_output=True).stdout))
    rows = {
        "A periodic save's hold": hold(fresh(root / "hold")),
        "A start, to the third step": tuple(statistics.median(starts[on]) for on in (False, True)),
    }
    print(f"\n| On {DEVICE} | Switched off | As it is | Added |\n|---|---|---|---|")
    for name, (off, on) in rows.items():
        added = f"{(on - off) * 1000:.1f} ms ({on / off - 1:.0%})"
        print(f"| {name} | {off * 1000:.1f} ms | {on * 1000:.1f} ms | {added} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--start"]:
        start(sys.argv[2], sys.argv[3] == "True")
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as top:
        main(Path(top))
