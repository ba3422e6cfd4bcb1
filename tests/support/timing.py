"""Jobs that last until something stops them, and journals of runs that were slow.

As a script: timing.py DIRECTORY ["for ever"]
"""

import json
import sys
import threading
import time
from pathlib import Path

import torch.distributed as dist

import reprieve
import training
from reprieve.runtime.sources import Sources

# At 0.3 s for each of five batches, more than two minutes hold.
EPOCHS = 80


def unhurried(run):
    time.sleep(0.01)


def remember(folder, **details):
    """Write the journal of an earlier attempt, whose one save had these details."""
    head = {"time": 0, "attempt": 1, "step": 0}
    kinds = [
        {"kind": "start"},
        {"kind": "save", **details},
        {"kind": "end", "outcome": "preempted"},
    ]
    folder.mkdir(exist_ok=True)
    (folder / "journal.jsonl").write_text("".join(json.dumps(head | k) + "\n" for k in kinds))


def after_a_look(run):
    """In the second step, wait until rank 0 has compared its pace with the grace."""
    if run.steps == 1:
        looked, plain = threading.Event(), Sources._check_time_budget
        Sources._check_time_budget = lambda self: (plain(self), looked.set())
        assert looked.wait(60)


def join():
    job = reprieve.Job.current().export()
    dist.init_process_group("gloo")
    return job


def main(directory):
    job = join()
    pause = 0.3 if job.restart_count < 2 else 0
    result = training.train(directory, epochs=EPOCHS, each=lambda _: time.sleep(pause))
    Path(f"{directory}.result-{job.rank}").write_text(result)
    dist.destroy_process_group()


def for_ever(directory):
    join()
    training.count(directory, 10**9, each=unhurried)


if __name__ == "__main__":
    (for_ever if sys.argv[2:] else main)(sys.argv[1])
