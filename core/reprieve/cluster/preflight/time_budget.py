"""Checks that a step and a save fit between a notice and the kill."""

from __future__ import annotations

import math
from collections.abc import Iterable

from reprieve.checkpoint.timing import Timings
from reprieve.cluster.parent_launcher import KillTimer
from reprieve.event import Finding
from reprieve.machine import exit_reserve
from reprieve.util.units import show_seconds


def check(
    timings: Timings, grace: float, timers: Iterable[KillTimer | None] = ()
) -> Finding | None:
    """Compare the longest step and save with the shortest of `grace` and the kill timers."""
    # A save's time that is only a guess is no ground for a warning.
    save_s = timings.save_s if timings.has_timed_a_save else 0.0
    shorter = [timer for timer in timers if timer is not None and timer.seconds < grace]
    if shorter:
        timer = min(shorter, key=lambda timer: timer.seconds)
        allowed_s, remedy = timer.seconds, timer.remedy
        limit = f"{timer.launcher} kills the job {show_seconds(allowed_s)} after SIGTERM"
    else:
        allowed_s = grace
        limit = f"grace is {show_seconds(grace)}"
        needed_s = math.ceil(timings.stop_lead_s)
        remedy = f"get {needed_s} s of notice from the platform and set grace to that"
    if timings.step_s + save_s <= allowed_s - exit_reserve(allowed_s):
        return None

    if timings.step_s > save_s:
        remedy += ", or call run.step(save=True) before a long evaluation"
    problem = (
        f"a step takes up to {show_seconds(timings.step_s)} and a save {show_seconds(save_s)}, but "
        f"{limit}, so a notice may cost the steps since the last checkpoint"
    )
    return Finding("fit", problem, remedy)
