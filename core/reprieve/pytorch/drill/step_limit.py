"""Decides at which step a run under `reprieve drill` is stopped."""

from __future__ import annotations

import math

from reprieve.pytorch.data.source import length_of

_DEFAULT_STEPS = 30
_MAX_STEPS = 200
_STEPS_INTO_NEXT_EPOCH = 4


class StepLimit:
    """The planned number of steps, or else a number that is picked as the run goes.

    Many mistakes show only around the end of an epoch. So the default grows to reach into the
    second epoch, if that looks possible within `_MAX_STEPS`.
    """

    def __init__(self, planned: int | None) -> None:
        self._planned = planned
        self._first_epoch: list[int] | None = None
        self._epoch_end: int | None = None  # The last step of the first epoch, once it is known.
        self._expected_epoch_end = math.inf

    def note_batch(self, steps: int, position: int, loader: object) -> None:
        """Estimate the end of the epoch, from the batches of the last step within the default."""
        if steps == _DEFAULT_STEPS - 1:
            length = length_of(loader)
            self._expected_epoch_end = _DEFAULT_STEPS / (position / length) if length else math.inf

    def last_step(self, step: int, epoch_and_passes: list[int]) -> int:
        """Return the step to stop at, as far as it is known at `step`. Call this at every step."""
        if self._planned is not None:
            return self._planned
        if self._first_epoch is None:
            self._first_epoch = epoch_and_passes
        if self._epoch_end is None and epoch_and_passes != self._first_epoch:
            self._epoch_end = step - 1
        if self._epoch_end is not None:
            return max(_DEFAULT_STEPS, self._epoch_end + _STEPS_INTO_NEXT_EPOCH)
        if self._expected_epoch_end + _STEPS_INTO_NEXT_EPOCH <= _MAX_STEPS:
            return _MAX_STEPS
        return _DEFAULT_STEPS
