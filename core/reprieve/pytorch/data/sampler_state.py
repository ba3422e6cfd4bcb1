"""Captures and restores the state of a loader's samplers. `stateful_order.py` decides when."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from reprieve.errors import describe
from reprieve.event import Finding
from reprieve.pytorch.data.sampler import nested_samplers
from reprieve.pytorch.data.seeding import call_seeded
from reprieve.pytorch.inexact import warn, warn_inexact
from reprieve.pytorch.state.encode import is_saveable
from reprieve.pytorch.state.objects import is_array, is_stateful

# The state of each part, by the part's name. It is a copy, which nothing changes afterwards.
Snapshot = Mapping[str, Any]


def _parts(sampler: Any) -> Iterator[tuple[str, Any]]:
    """Yield each object whose `state_dict` holds some of the state, under a name that is stored."""
    # They are counted from the inside, since frameworks add wrappers on some world sizes only.
    stateful = [each for each in nested_samplers(sampler) if is_stateful(each)]
    for depth, each in enumerate(reversed(stateful)):
        yield f"own {depth}", each


class SamplerState:
    """The state of a batch sampler and of the samplers inside it. No failure ends the training.

    The samplers' methods run under a fixed seed, since they may use the global generators.
    """

    def __init__(self, sampler: Any, label: str) -> None:
        self._parts = dict(_parts(sampler))
        self._label = label

    def __bool__(self) -> bool:
        return bool(self._parts)

    def capture(self) -> Snapshot:
        snapshot = {}
        for name, part in list(self._parts.items()):
            try:
                state = copy.deepcopy(call_seeded(0, part.state_dict))
            except Exception as error:
                self._give_up(name, describe(error))
                continue
            if is_saveable(state):
                snapshot[name] = state
            else:
                self._give_up(name, "it holds an object that would need pickle")
        return snapshot

    def _give_up(self, name: str, reason: str) -> None:
        del self._parts[name]
        problem = f"the state of the sampler of {self._label} cannot be saved ({reason})"
        remedy = "have its state_dict() return tensors, arrays and plain data"
        warn(Finding("state", problem, remedy))

    def restore(self, snapshot: Snapshot) -> None:
        for name, part in self._parts.items():
            if name not in snapshot:
                continue
            try:
                call_seeded(0, part.load_state_dict, copy.deepcopy(snapshot[name]))
            except Exception as error:
                warn_inexact(
                    "the sampler of %s did not take its saved state (%s), so this resume is not "
                    "exact. Has the sampler changed?",
                    self._label,
                    describe(error),
                )

    def equals(self, snapshot: Snapshot) -> bool:
        return _is_equal(self.capture(), snapshot)


def _is_equal(left: Any, right: Any) -> bool:
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return left.keys() == right.keys() and all(_is_equal(left[key], right[key]) for key in left)
    if isinstance(left, (list, tuple)) and isinstance(right, (list, tuple)):
        return len(left) == len(right) and all(map(_is_equal, left, right))
    try:
        if isinstance(left, torch.Tensor):
            same = (left == right) | (left.isnan() & right.isnan())
            return bool(left.shape == right.shape and same.all())
        if is_array(left):
            return bool(left.shape == right.shape and left.tobytes() == right.tobytes())
        return bool(left == right or (left != left and right != right))  # NaN differs from itself.
    except Exception:  # The two are of different kinds.
        return False
