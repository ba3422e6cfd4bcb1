"""Lets a resumed job log a step for the second time.

wandb drops a row whose `step=` is lower than one that it has seen, which happens after every crash.
So the script's step is moved into the row, as the column `reprieve/step`, and that column becomes
the axis of the charts. wandb's own step then only counts rows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from reprieve.plugins.wandb import private_api

AXIS = "reprieve/step"


class StepAxisLog:
    """Takes the place of a run's `log`, and groups values into rows just as wandb would."""

    def __init__(self, run: Any, original: Callable[..., None]) -> None:
        self._run = run
        self._original = original
        # What wandb's own step would be. It is None until the script first gives a step.
        self._step: int | None = None
        self._has_open_row = False  # Whether the row of that step is yet to be committed.
        self._metrics_on_axis: set[str] = set()

    def __call__(self, data: Any, step: int | None = None, commit: bool | None = None) -> None:
        if (step is None and self._step is None) or not isinstance(data, Mapping):
            self._log(data, commit=commit)
            return
        if step is not None:
            self._put_on_axis(data)
            if self._has_open_row and step != self._step:
                self._log({}, commit=True)
            self._step = int(step)
        assert self._step is not None
        if commit is None:
            commit = step is None  # By default, wandb leaves a row open if it was given a step.
        self._has_open_row = not commit
        self._log({**data, AXIS: self._step}, commit=bool(commit))
        if commit:
            self._step += 1

    def _log(self, data: Any, *, commit: bool | None) -> None:
        self._original(data, None, commit)

    def _put_on_axis(self, data: Mapping[str, Any]) -> None:
        """Make `AXIS` the axis of the metrics in `data`."""
        # One wildcard covers all metrics, but it would override axes that the script or a framework
        # has defined. If there are any, each metric is defined by its name.
        if not self._metrics_on_axis and not private_api.has_defined_metrics(self._run):
            self._run.define_metric("*", step_metric=AXIS)
            self._metrics_on_axis.add("*")
        if "*" in self._metrics_on_axis:
            return
        for name in data.keys() - self._metrics_on_axis:
            self._metrics_on_axis.add(name)
            if isinstance(name, str) and name and "*" not in name:
                self._run.define_metric(name, step_metric=AXIS)
