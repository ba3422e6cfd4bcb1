"""The kinds of fault, and where a seed puts them."""

from __future__ import annotations

import random
from collections.abc import Collection

from reprieve.dry_run import AFTER, BEFORE, EVERY_RANK, GROUP, IN_SAVE, Fault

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
    """In the order of their steps. A kind's place does not depend on which others are wanted."""
    chance = random.Random(seed)
    edges = {} if epoch_end is None else {"last": epoch_end, "first": epoch_end + 1}
    # Each leaves a step after its stop, in which a bad resume can show.
    free = [step for step in range(2, steps - 1) if step not in edges.values()] or [1]
    chance.shuffle(free)
    found = []
    for number, name in enumerate(KINDS):
        step, rank = edges.get(name, free[number % len(free)]), chance.randrange(ranks)
        if name not in wanted or (name in ("last", "first") and not edges) or step >= steps:
            continue
        if name in ("kill", "save"):
            moment, saves_at = (BEFORE, max(1, step - 2)) if name == "kill" else (IN_SAVE, step)
            more = {"kills": True, "saves_at": saves_at, "moment": moment, "rank": rank}
        else:
            # A notice just after a step has the whole of the next one ahead of it.
            early = name in ("one", "all", "group")
            step, target = step - early, {"one": rank, "group": GROUP}.get(name, EVERY_RANK)
            more = {"moment": AFTER if early else BEFORE, "rank": target}
        found.append(Fault(name=name, step=step, **more))  # type: ignore[arg-type]
        if name == "twice":
            found.append(Fault(name=name, step=step, moment=AFTER, rank=EVERY_RANK))
    return sorted(found, key=lambda fault: fault.step)
