"""Whether a step and a save fit between a notice and the kill."""

from __future__ import annotations

import math
from collections.abc import Iterable

from reprieve.checkpoint.timing import Timings
from reprieve.cluster.parent_launcher import KillTimer
from reprieve.event import Finding
from reprieve.machine import exit_margin
from reprieve.util.units import show_seconds


def check(pace: Timings, grace: float, timers: Iterable[KillTimer | None] = ()) -> Finding | None:
    save = pace.save_s if pace.has_timed_a_save else 0.0
    given = KillTimer(launcher="", seconds=grace, remedy="")
    shortest = min([given, *filter(None, timers)], key=lambda timer: timer.seconds)
    if pace.step_s + save <= shortest.seconds - exit_margin(shortest.seconds):
        return None
    limit = f"{shortest.launcher} kills the job {show_seconds(shortest.seconds)} after SIGTERM"
    remedy = shortest.remedy
    if shortest is given:
        limit = f"grace is {show_seconds(grace)}"
        remedy = (
            f"get {math.ceil(pace.margin_s)} s of notice from the platform and set grace to that"
        )
    if pace.step_s > save:
        remedy += ", or call run.step(save=True) before a long evaluation"
    return Finding(
        "fit",
        f"a step takes up to {show_seconds(pace.step_s)} and a save {show_seconds(save)}, but "
        f"{limit}, so a notice may cost the steps since the last checkpoint",
        remedy,
    )
