"""With Accelerate, the state is what was prepared, and a step counts when gradients are synced."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from reprieve.errors import SettingError
from reprieve.pytorch import ddp
from reprieve.pytorch.guard import Guard, Run
from reprieve.pytorch.session import Arguments, Session
from reprieve_accelerate import _private_api


class _Counter:
    """Where the accelerator is in its window of accumulation."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, int]:
        return {"step": self._accelerator.step}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._accelerator.step = state["step"]


class _SyncedRun(Run):
    def __init__(self, session: Session, accelerator: Any) -> None:
        super().__init__(session)
        self._gradients = accelerator.gradient_state
        self._save = False

    def step(self, save: bool = False) -> None:
        # A save that is asked for inside a window is made at its end.
        save = self._save = save or self._save
        if self._gradients.sync_gradients:
            self._save = False
            super().step(save)


def guard(
    directory: str | os.PathLike[str],
    state: Mapping[str, object] | None = None,
    *,
    accelerator: Any,
    **settings: Any,
) -> AbstractContextManager[Run, None]:
    """Like `reprieve_torch.guard`, for everything that `accelerator` has prepared or registered.

    `state` adds what it has not. Call `run.step()` after every batch: it counts only when the
    gradients were synced.
    """
    ddp.check_accelerator(accelerator)
    found: dict[str, object] = {"accelerator": _Counter(accelerator), "scaler": accelerator.scaler}
    for role, objects in _private_api.prepared(accelerator).items():
        for index, item in enumerate(objects):
            found[f"{role} {index + 1}" if index else role] = item
    if "model" not in found and not state:
        raise SettingError("the accelerator has prepared no model; call prepare() before the guard")
    if state is not None and not isinstance(state, Mapping):
        raise SettingError(f"state is a {type(state).__name__}; give a dict, or leave it out")
    for key, value in (state or {}).items():
        if found.get(key) is not None and found[key] is not value:
            raise SettingError(
                f"state has the key {key!r}, under which a prepared object is saved; leave out "
                "what was prepared, and give anything else another key"
            )
    arguments = Arguments.check({**found, **(state or {})}, {"directory": directory, **settings})
    return Guard(arguments, lambda opened: _SyncedRun(opened, accelerator))
