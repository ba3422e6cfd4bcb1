"""Keeps what a run has told its Optuna trial, since a resume skips the epochs that told it.

A study that is started again knows nothing of the values that the run has reported, or that the run
was pruned. Its pruner would judge later trials by too few values, and count a pruned trial as
complete. Optuna is never imported here: a script that uses it has done so.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from reprieve.pytorch import inexact
from reprieve.pytorch.script.scope import Scope
from reprieve.pytorch.script.survey import script_frames


class OptunaTrial:
    """The trial in which a guard was entered. Its state is stored."""

    def __init__(self, trial: Any) -> None:
        self._trial = trial
        # The script reports these itself in every attempt, before it comes to the guard.
        self._earlier_steps = set(self._reported())
        self._saved_reports: Mapping[int, float] = {}
        self._saved_parameters: Mapping[str, str] = {}
        self.is_pruned = False

    @classmethod
    def find(cls) -> OptunaTrial | None:
        """Return the innermost trial that is in a variable of the calling script."""
        kind = getattr(sys.modules.get("optuna"), "Trial", None)
        for frame in reversed(script_frames("__main__") if kind else []):
            for value in Scope(frame, "__main__").own_values():
                if type(value) is kind:
                    return cls(value)
        return None

    def _reported(self) -> Mapping[int, float]:
        # The public way asks the study's database, for which an emergency save has no time.
        cached = getattr(self._trial, "_cached_frozen_trial", None)
        return getattr(cached, "intermediate_values", {})

    def _parameters(self) -> dict[str, str]:
        return {name: repr(value) for name, value in self._trial.params.items()}

    def state_dict(self) -> dict[str, Any]:
        reports = {k: v for k, v in self._reported().items() if k not in self._earlier_steps}
        # Checkpoints store these keys, so they must never change.
        return {"reports": reports, "parameters": self._parameters(), "pruned": self.is_pruned}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved_reports, self._saved_parameters = state["reports"], state["parameters"]
        self.is_pruned = state["pruned"]

    def report_again(self) -> None:
        for step, value in self._saved_reports.items():
            if step not in self._reported():
                self._trial.report(value, step)

    def compare_parameters(self) -> None:
        """A script may ask for parameters inside the block, so this is called more than once."""
        outcome = (
            "this folder holds another trial, whose training would be credited to this one. Seed "
            "the study's sampler, or name each trial's folder after its parameters"
        )
        for name, new in self._parameters().items():
            if (old := self._saved_parameters.get(name, new)) != new:
                inexact.warn_changed(f"the trial's parameter {name!r}", old, new, outcome)
                return

    @staticmethod
    def pruned_error() -> type[Exception]:
        kind: type[Exception] = sys.modules["optuna"].TrialPruned
        return kind
