"""Which of the optional plugins the settings switch on, and the flags that do the same."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from reprieve.findings import Finding
from reprieve.settings import Settings, resolve

# Each is a flag of `reprieve run` and `reprieve submit`: the form of its value, and its help.
FLAGS = {
    "wandb": (None, "Keep one Weights & Biases run over all attempts."),
    "tensorboard": (None, "Keep one TensorBoard curve over all attempts."),
    "profile_steps": ("FIRST-LAST", "Profile these steps, counted over all attempts."),
    "profile_ranks": ("RANKS", "As in 0,4-7, or all. [0]"),
    "profile_with": ("TOOLS", "Some of torch, nsys, memory and shapes. [torch]"),
    "nsys_traces": ("APIS", "For nsys profile --trace. [nvtx,cuda]"),
    "tune": ("FACTS", "Tune NCCL and CUDA: on, or as in tp=8,pp=4,chunk=2MiB."),
    "compile_cache": (None, "Keep what torch.compile makes with the run."),
}


def variables(flags: Mapping[str, Any]) -> dict[str, str]:
    """For the flags that were given. Raises `SettingError`."""
    given = {name: flags[name] for name in FLAGS if flags.get(name) not in (None, False)}
    resolve({"directory": ".", **given}, {})
    return {f"REPRIEVE_{name.upper()}": " ".join(str(v).split()) for name, v in given.items()}


def _modules(settings: Settings) -> list[ModuleType]:
    tools = settings.profile_with if settings.profile_steps else ()
    switches = {
        "wandb": settings.wandb,
        "tensorboard": settings.tensorboard,
        "window": settings.profile_steps,
        "profiler": "torch" in tools,
        "nsys": "nsys" in tools,
        "memory": "memory" in tools,
        "tune": settings.tune,
        "compile_cache": settings.compile_cache,
    }
    return [importlib.import_module(f"{__package__}.{name}") for name, on in switches.items() if on]


def switched_on(settings: Settings) -> list[object]:
    """For a guard or a launcher. Making one has no effect, and imports no library."""
    return [module.Plugin(settings) for module in _modules(settings)]


def check(settings: Settings) -> list[Finding]:
    """For a starting guard, and for `reprieve doctor`."""
    return [finding for module in _modules(settings) for finding in module.check(settings)]
