"""The window of steps to profile: the save at its end, and the checks that a run will meet it."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from reprieve.checkpoint.locate import storage_at
from reprieve.event import Finding
from reprieve.hooks import hookimpl
from reprieve.plugins.profiling.tool import FOLDER
from reprieve.settings import Settings

Window = tuple[int, int]  # The first step and the last, counted from 1 over all attempts.


class Plugin:
    """Saves at the end of the window, so that a notice during a slow export loses no steps.

    A save needs all ranks, so this plugin also runs on the ranks that are not profiled.
    """

    def __init__(self, settings: Settings) -> None:
        assert settings.profile_steps is not None
        _, self._last_step = settings.profile_steps

    # It comes last so that the tools can close the range of their last step before the save.
    @hookimpl(trylast=True)
    def reprieve_on_step(self, step: int, save: Callable[[], None]) -> int | None:
        if step == self._last_step:
            save()
        return self._last_step if step < self._last_step else None


def check(settings: Settings) -> list[Finding]:
    tools = settings.profile_with
    if "shapes" in tools and "torch" not in tools and "nsys" not in tools:
        problem = "profile_with has shapes, which only torch and nsys record"
        return [Finding("profile", problem, "add one of them, or leave shapes out")]
    return []


def check_ranks(settings: Settings, world_size: int) -> list[Finding]:
    """Check that the job has every rank that is to be profiled."""
    if settings.profile_ranks is None:
        return []
    absent = [rank for rank in settings.profile_ranks if rank >= world_size]
    if not absent:
        return []
    problem = f"profile_ranks has rank {min(absent)}, and the job's last is {world_size - 1}"
    return [Finding("profile", problem, f"choose ranks below {world_size}, or all")]


def check_passed(window: Window, directory: Path | str, step: int) -> list[Finding]:
    """Check that a run that resumes at `step` has the window still ahead, or has profiled it."""
    first, last = window
    if step < last or _has_profile_of(window, directory):
        return []
    problem = (
        f"profile_steps={first}-{last} is behind the run, which is at step {step}, and left no "
        "profile"
    )
    remedy = f"steps count over all attempts, so choose some from {step + 1} on"
    return [Finding("profile", problem, remedy)]


def _has_profile_of(window: Window, directory: Path | str) -> bool:
    """Whether the run folder has a profile of at least one step of the window."""
    try:
        names = storage_at(directory).names(FOLDER)
    except OSError:
        return False
    first, last = window
    for name in names:
        steps = re.search(r"\.steps-(\d+)-(\d+)\.", name)
        if steps and int(steps[1]) <= last and first <= int(steps[2]):
            return True
    return False


def check_total(window: Window, total: float, *, exact: bool) -> list[Finding]:
    """Check that the window ends no later than the run's last step, which is `total`."""
    first, last = window
    if last <= total:
        return []
    verb = "begins" if first > total else "ends"
    shown = f"{int(total)}" if exact else f"about {int(total)}"
    problem = f"profile_steps={first}-{last} {verb} after the run's last step, which is {shown}"
    return [Finding("profile", problem, "choose earlier steps")]
