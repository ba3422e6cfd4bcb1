"""Finds the optional plugins that the settings switch on, and runs their checks.

Each plugin is a module with a class `Plugin(settings)` and a function `check(settings)`. A module
is imported only when its plugin is on, so that a plugin that is off costs nothing.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from reprieve.event import Finding
from reprieve.settings import Settings, resolve

# The settings that are also flags of `reprieve run`, `submit` and `doctor`. Each has the metavar of
# its value (None for a switch) and its help text.
FLAGS = {
    "wandb": (None, "Keep one Weights & Biases run over all attempts."),
    "tensorboard": (None, "Keep one TensorBoard curve over all attempts."),
    "profile_steps": ("FIRST-LAST", "Profile these steps, counted over all attempts."),
    "profile_ranks": ("RANKS", "The ranks to profile, as in 0,4-7, or all. [default: 0]"),
    "profile_with": ("TOOLS", "Some of torch, nsys, memory and shapes. [default: torch]"),
    "nsys_traces": ("APIS", "What nsys is to trace. [default: nvtx,cuda]"),
    "tune": ("FACTS", "Tune NCCL and CUDA: on, or as in tp=8,pp=4,chunk=2MiB."),
    "compile_cache": (None, "Keep what torch.compile makes with the run."),
}


def variables(flags: Mapping[str, Any]) -> dict[str, str]:
    """Return a REPRIEVE_ variable for each flag that was given. A bad one raises `SettingError`."""
    given = {name: flags[name] for name in FLAGS if flags.get(name) not in (None, False)}
    resolve({"directory": ".", **given}, {})  # This only validates the values.
    # A value may go into a batch script, so it is put on one line.
    return {
        f"REPRIEVE_{name.upper()}": " ".join(str(value).split()) for name, value in given.items()
    }


def _enabled_modules(settings: Settings) -> list[ModuleType]:
    tools = settings.profile_with
    is_on = {
        "wandb.plugin": settings.wandb,
        "tensorboard": settings.tensorboard,
        "profiling.window": settings.profile_steps,
        # The memory profiler also works without a window of steps.
        "profiling.memory": "memory" in tools,
        "profiling.torch_profiler": "torch" in tools and settings.profile_steps,
        # The launcher has to start nsys even if it knows of no window, as the script may set one.
        "profiling.nsys": "nsys" in tools,
        "nccl_tuning": settings.tune,
        "compile_cache": settings.compile_cache,
    }
    return [importlib.import_module(f"{__package__}.{name}") for name in is_on if is_on[name]]


def switched_on(settings: Settings) -> list[object]:
    """Return an instance of each plugin that is on, for a guard or for the launcher.

    Making an instance has no side effect, and imports no library such as torch or wandb.
    """
    return [module.Plugin(settings) for module in _enabled_modules(settings)]


def check(settings: Settings) -> list[Finding]:
    """Run the checks that need only the settings. A guard does so, and `reprieve doctor` too."""
    return [finding for module in _enabled_modules(settings) for finding in module.check(settings)]


def check_start(settings: Settings, world_size: int, step: int) -> list[Finding]:
    """Run the checks that need a guard whose state has been restored to `step`."""
    findings = []
    if settings.profile_steps or "memory" in settings.profile_with:
        from reprieve.plugins.profiling import window

        findings += window.check_ranks(settings, world_size)
    if "nsys" in settings.profile_with:
        from reprieve.plugins.profiling import nsys

        findings += nsys.check_start(settings)
    return findings + check_passed(settings, step)


def check_passed(settings: Settings, step: int) -> list[Finding]:
    """Check that a run that resumes at `step` has not missed its profiling window."""
    if settings.profile_steps is None:
        return []
    from reprieve.plugins.profiling import window

    return window.check_passed(settings.profile_steps, settings.directory, step)


def check_total(settings: Settings, total: float, *, exact: bool) -> list[Finding]:
    """Check that the profiling window fits into a run whose last step is `total`."""
    if settings.profile_steps is None:
        return []
    from reprieve.plugins.profiling import window

    return window.check_total(settings.profile_steps, total, exact=exact)
