"""Which of the optional plugins the settings switch on, and the flags that do the same."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from reprieve.event import Finding
from reprieve.settings import Settings, resolve

# Each is a flag of `reprieve run` and `reprieve submit`: the form of its value, and its help.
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
    """For the flags that were given. Raises `SettingError`."""
    given = {name: flags[name] for name in FLAGS if flags.get(name) not in (None, False)}
    resolve({"directory": ".", **given}, {})
    return {f"REPRIEVE_{name.upper()}": " ".join(str(v).split()) for name, v in given.items()}


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}")


def _modules(settings: Settings) -> list[ModuleType]:
    tools = settings.profile_with
    switches = {
        "wandb.plugin": settings.wandb,
        "tensorboard": settings.tensorboard,
        "profiling.window": settings.profile_steps,
        # Memory needs no window. Nor does a launcher for nsys, as the script may have one.
        "profiling.memory": "memory" in tools,
        "profiling.torch_profiler": "torch" in tools and settings.profile_steps,
        "profiling.nsys": "nsys" in tools,
        "nccl_tuning": settings.tune,
        "compile_cache": settings.compile_cache,
    }
    return [_module(name) for name, on in switches.items() if on]


def switched_on(settings: Settings) -> list[object]:
    """For a guard or a launcher. Making one has no effect, and imports no library."""
    return [module.Plugin(settings) for module in _modules(settings)]


def check(settings: Settings) -> list[Finding]:
    """For a starting guard, and for `reprieve doctor`."""
    return [finding for module in _modules(settings) for finding in module.check(settings)]


def check_start(settings: Settings, world_size: int, step: int) -> list[Finding]:
    """For a guard that has been restored to `step`."""
    found: list[Finding] = []
    if settings.profile_steps or "memory" in settings.profile_with:
        found += _module("profiling.window").check_ranks(settings, world_size)
    if "nsys" in settings.profile_with:
        found += _module("profiling.nsys").check_start(settings)
    return found + check_passed(settings, step)


def check_passed(settings: Settings, step: int) -> list[Finding]:
    """For a run that would resume at `step`."""
    return (
        _module("profiling.window").check_passed(settings, step) if settings.profile_steps else []
    )


def check_total(settings: Settings, total: float, *, exact: bool) -> list[Finding]:
    """For a run whose last step is `total`."""
    if settings.profile_steps is None:
        return []
    return list(_module("profiling.window").check_total(settings, total, exact=exact))
