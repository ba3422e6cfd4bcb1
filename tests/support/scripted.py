"""A test job as a script, for real launchers. The first attempt waits for a notice.

Usage: scripted.py DIRECTORY [SPAWNED_RANKS]
TRAINING_OPTIONS holds its options as JSON, with its module under "job".
"""

import importlib
import itertools
import json
import os
import sys
from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing

import reprieve
import training
from harness import checkpoints, wait_for


class Pause:
    """Holds the first attempt at step 4 until a notice has come, as a long job would be."""

    def __init__(self, directory):
        self.directory, self.signalled = directory, False
        self.batches = itertools.count(7 if checkpoints(directory) else 1)

    @reprieve.hookimpl
    def reprieve_on_transition(self, new):
        self.signalled = new is reprieve.State.SIGNALLED

    def __call__(self, _):
        if next(self.batches) == 6:
            Path(f"{self.directory}.waiting-{training.rank()}").write_text(str(os.getpid()))
            wait_for(lambda: self.signalled or Path(f"{self.directory}.go").exists())


def main(rank, world_size, directory):
    options = json.loads(os.environ.get("TRAINING_OPTIONS", "{}"))
    module = importlib.import_module(options.pop("job", "training"))
    if world_size > 1 and module is training:  # a framework starts the group itself
        # torchrun keeps its store over a restart, and gloo would dial the old ranks' addresses.
        store, _, _ = next(dist.rendezvous("env://", rank, world_size))
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    pause = Pause(directory)
    result = module.train(directory, plugins=[pause], each=pause, **options)
    Path(f"{directory}.result-{training.rank()}").write_text(result)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        torch.multiprocessing.spawn(main, (int(sys.argv[2]), sys.argv[1]), int(sys.argv[2]))
    else:
        job = reprieve.Job.current()
        main(job.rank, job.world_size, sys.argv[1])
