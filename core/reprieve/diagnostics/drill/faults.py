"""The kinds of fault, and the steps and ranks at which a seed puts them."""

from __future__ import annotations

import random
from collections.abc import Collection

from reprieve.dry_run import (
    AFTER_SAFE_POINT,
    BEFORE_SAFE_POINT,
    EVERY_RANK,
    IN_SAVE,
    PROCESS_GROUP,
    Fault,
)

# The keys are public, in `--faults` and in the JSON output. Their order decides where a seed puts
# each fault.
KINDS = {
    "one": "notice to one rank",
    "all": "notice to all ranks",
    "group": "notice to the process group",
    "kill": "SIGKILL in a step",
    "save": "SIGKILL in a save",
    "twice": "two stops in a row",
    "last": "stop at an epoch's last step",
    "first": "stop at an epoch's first step",
}
FEWEST_STEPS = 3


def place(
    wanted: Collection[str], *, seed: int, steps: int, ranks: int, epoch_end: int | None
) -> list[Fault]:
    """Return the wanted faults that fit into a run of so many steps, in the order of their steps.

    `epoch_end` is the last step of the first epoch, if the run gets past it. The step and the rank
    of a kind do not depend on which other kinds are wanted.
    """
    generator = random.Random(seed)
    fixed_steps = {} if epoch_end is None else {"last": epoch_end, "first": epoch_end + 1}
    # Each of these leaves a step after the stop, in which a bad resume can show.
    free_steps = [step for step in range(2, steps - 1) if step not in fixed_steps.values()] or [1]
    generator.shuffle(free_steps)
    faults = []
    for index, kind in enumerate(KINDS):
        rank = generator.randrange(ranks)
        if kind in ("last", "first"):
            step = fixed_steps.get(kind)
        else:
            step = free_steps[index % len(free_steps)]
        if kind in wanted and step is not None and step < steps:
            faults += _faults_of(kind, step, rank)
    return sorted(faults, key=lambda fault: fault.step)


def _faults_of(kind: str, step: int, rank: int) -> list[Fault]:
    """Return the faults of one kind that end an attempt at `step`."""
    if kind == "kill":
        saves_at = max(1, step - 2)
        moment = BEFORE_SAFE_POINT
        return [
            Fault(name=kind, step=step, moment=moment, rank=rank, kills=True, saves_at=saves_at)
        ]
    if kind == "save":
        return [Fault(name=kind, step=step, moment=IN_SAVE, rank=rank, kills=True, saves_at=step)]
    if kind in ("one", "all", "group"):
        target = {"one": rank, "all": EVERY_RANK, "group": PROCESS_GROUP}[kind]
        # The notice comes just after the previous step, so that it has a whole step to wait for.
        return [Fault(name=kind, step=step - 1, moment=AFTER_SAFE_POINT, rank=target)]
    stop = Fault(name=kind, step=step, moment=BEFORE_SAFE_POINT, rank=EVERY_RANK)
    if kind == "twice":
        # The second stop comes as soon as the run has resumed from the first.
        return [stop, Fault(name=kind, step=step, moment=AFTER_SAFE_POINT, rank=EVERY_RANK)]
    return [stop]
