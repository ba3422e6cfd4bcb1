"""Runs `reprieve drill` with forked commands, which need not import torch for each launch."""

import json
import multiprocessing
import os
import random
import runpy
import sys

import numpy as np
import torch

from reprieve.diagnostics import scratch_run

MODULES = {"torchrun": "torch.distributed.run", "accelerate": "accelerate.commands.accelerate_cli"}


def _interpret(command, environ, output):
    """Do in this forked process what `command` would do in a new one."""
    os.setsid()
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.clear()
    os.environ.update(environ)
    # A new process would not inherit its parent's random state.
    for seed in (torch.seed, random.seed, np.random.seed):
        seed()
    if command[0] == "python":
        sys.argv = list(command[1:])
        sys.path.insert(0, os.path.dirname(os.path.abspath(command[1])))
        runpy.run_path(command[1], run_name="__main__")
    else:
        sys.argv = list(command)
        runpy.run_module(MODULES.get(command[0], command[0]), run_name="__main__")


class Forked:
    """Stands in for the `subprocess.Popen` of a scratch run."""

    def __init__(self, *arguments):
        self._process = multiprocessing.Process(target=_interpret, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)


def drill(directory, *arguments, forked=True):
    """Run `reprieve drill` in `directory`. This is a job for the `launch` fixture."""
    from reprieve.cli import main

    os.chdir(directory)
    if forked:
        scratch_run.start = Forked
    main(["drill", *map(str, arguments)])


def json_output(job, code):
    """Check the exit status of a drill, and return the JSON that follows its progress lines."""
    output = job.expect(code).output
    return json.loads(output[output.index("{\n") :])
