"""Checks how the job was launched: that a signal gets through in time, and no rank is missing."""

from __future__ import annotations

import os
from pathlib import PurePath

from reprieve.cluster import parent_launcher
from reprieve.cluster.parent_launcher import SHELLS
from reprieve.event import Finding
from reprieve.job import Job
from reprieve.util import processes
from reprieve.util.units import show_seconds


def check_timer(grace: float) -> list[Finding]:
    """Check that the launcher waits for the whole grace period before it kills its workers."""
    timer = parent_launcher.kill_timer()
    if timer is None or timer.seconds >= grace:
        return []
    allowed = show_seconds(timer.seconds)
    problem = (
        f"grace is {show_seconds(grace)}, but {timer.launcher} kills its workers {allowed} "
        f"after a signal, so SIGTERM is given {allowed}"
    )
    return [Finding("timer", problem, f"for more, {timer.remedy}")]


def check_init() -> list[Finding]:
    """Check that the container's first process is not a shell, which would swallow SIGTERM."""
    # Slurm signals every process itself.
    if 1 not in processes.ancestors() or "SLURM_JOB_ID" in os.environ:
        return []
    program, *arguments = processes.command_of(1).split("\0")
    name = PurePath(program).name
    # A shell with nothing to run is interactive, and its user can press Ctrl-C.
    runs_a_command = any(word and not word.startswith("-") for word in arguments)
    if name not in SHELLS or not runs_a_command:
        return []
    problem = f"{name} is the container's first process, and passes no SIGTERM on"
    return [Finding("shell", problem, "start the command with `exec`, or give it with no shell")]


def check_allocation(launched: Job, ranks: int, nodes: int) -> list[Finding]:
    """Check that the run uses all the processes and nodes that the job has.

    `launched` is the job as the environment describes it. `ranks` and `nodes` are counted in the
    process group.
    """
    if launched.world_size != ranks and launched.world_size > 1:
        problem = f"{launched.world_size} processes were launched, but this run has {ranks}"
        remedy = "call reprieve.Job.current().export() and init_process_group() before the guard"
        return [Finding("ranks", problem, remedy)]
    if len(launched.hosts) > nodes:
        problem = f"the job has {len(launched.hosts)} nodes, but this run's ranks are on {nodes}"
        return [Finding("ranks", problem, "launch ranks on every node, or ask for fewer")]
    return []
