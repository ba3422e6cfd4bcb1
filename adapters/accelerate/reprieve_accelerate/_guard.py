"""The guard for Accelerate. It saves what was prepared, and counts steps that sync gradients."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from reprieve.pytorch.framework import SettingError, check_accelerator
from reprieve.pytorch.guard import Guard, Run
from reprieve_accelerate import _private_api


class _AccumulationCounter:
    """Saves where the accelerator is in its window of gradient accumulation."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, int]:
        return {"step": self._accelerator.step}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._accelerator.step = state["step"]


def guard(
    directory: str | os.PathLike[str],
    state: Mapping[str, object] | None = None,
    *,
    accelerator: Any,
    **settings: Any,
) -> AbstractContextManager[Run, None]:
    """Start, resume or skip the run that lives in `directory`, as `reprieve_torch.guard` does.

    Everything that `accelerator` has prepared or registered is saved, and `state` adds the rest.
    Call `run.step()` after every batch. It counts a step only when the gradients were synced.
    """
    check_accelerator(accelerator)
    prepared = _prepared_state(accelerator)
    if "model" not in prepared and not state:
        raise SettingError("the accelerator has prepared no model; call prepare() before the guard")
    if state is None:
        state = {}
    if not isinstance(state, Mapping):
        raise SettingError(f"state is a {type(state).__name__}; give a dict, or leave it out")
    for key, value in state.items():
        if prepared.get(key) is not None and prepared[key] is not value:
            raise SettingError(
                f"state has the key {key!r}, under which a prepared object is saved; leave out "
                "what was prepared, and give anything else another key"
            )
    gradient_state = accelerator.gradient_state
    return Guard(
        {**prepared, **state},
        {"directory": directory, **settings},
        optimizer_stepped=lambda: gradient_state.sync_gradients,
    )


def _prepared_state(accelerator: Any) -> dict[str, object]:
    """Return the accelerator's objects under their stored keys: "model", "model 2", and so on."""
    state: dict[str, object] = {
        "accelerator": _AccumulationCounter(accelerator),
        "scaler": accelerator.scaler,
    }
    for role, objects in _private_api.prepared_objects(accelerator).items():
        for number, item in enumerate(objects, start=1):
            state[role if number == 1 else f"{role} {number}"] = item
    return state
