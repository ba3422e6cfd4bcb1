"""The same interrupted job with each stock tool and with Reprieve.

48 samples with random noise, a model with dropout, batches of 4 in windows of 2, three epochs.
SIGTERM comes during batch 18, and the same command is run again.
"""

import collections
import multiprocessing
import signal
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import loops

ROWS = [
    ("Plain loop, no handler", loops.plain, "bare"),
    ("Plain loop, **Reprieve**", loops.plain, "reprieve"),
    ("Lightning as it comes", loops.with_lightning, "bare"),
    ("Lightning, `OnExceptionCheckpoint`", loops.with_lightning, "on exception"),
    ("The same, with `StatefulDataLoader`", loops.with_lightning, "stateful"),
    ("Lightning, **Reprieve**", loops.with_lightning, "reprieve"),
    ("Accelerate, own handler, `save_state`, `skip_first_batches`", loops.with_accelerate, "bare"),
    ("Accelerate, **Reprieve**", loops.with_accelerate, "reprieve"),
    ("Trainer, `enable_jit_checkpoint`", loops.with_transformers, "jit"),
    ("Trainer, **Reprieve**", loops.with_transformers, "reprieve"),
]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return {"index": index, "x": index / 48 + torch.randn(4)}


class Model(nn.Module):
    def __init__(self, home, interrupt):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Dropout(), nn.Linear(16, 1))
        self.home, self.interrupt, self.batches = home, interrupt, 0

    def forward(self, index, x):
        with (self.home / "samples").open("a") as file:
            print(*index.tolist(), file=file)
        self.batches += 1
        if self.interrupt and self.batches == 18:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(3.5)  # the Trainer takes three seconds to notice
        return {"loss": self.net(x).pow(2).mean()}


def attempt(home, loop, way, interrupt):
    loops.quiet()
    torch.manual_seed(0)
    model = Model(home, interrupt)
    loop(model, Noisy(), home / "run", way=way, epochs=3, window=2)
    (home / "weights").write_text(repr([p.tolist() for p in model.parameters()]))


def run(*arguments):
    process = multiprocessing.get_context("fork").Process(target=attempt, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def main():
    print("| Tool | Saved | Exit status | Samples repeated | Samples skipped | Exact |")
    print("|---|---|---|---|---|---|")
    for name, loop, way in ROWS:
        with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
            alone, stopped = Path(one), Path(other)
            assert run(alone, loop, way, False) == 0
            status = run(stopped, loop, way, True)
            saved = any(path.is_file() for path in (stopped / "run").rglob("*"))
            assert run(stopped, loop, way, False) == 0
            wanted, seen = (
                collections.Counter((home / "samples").read_text().split())
                for home in (alone, stopped)
            )
            exact = (alone / "weights").read_text() == (stopped / "weights").read_text()
        words = {True: "yes", False: "no"}
        cells = (
            name,
            words[saved],
            "killed" if status < 0 else status,
            (seen - wanted).total(),
            (wanted - seen).total(),
            "only by starting over" if exact and not saved else words[exact],
        )
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
