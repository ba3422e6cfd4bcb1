"""Captures and restores the state of a loader's samplers. `stateful_order.py` decides when."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from reprieve.errors import describe
from reprieve.event import Finding
from reprieve.pytorch.data.attribute_state import Following
from reprieve.pytorch.data.attribute_values import is_bulk, is_equal
from reprieve.pytorch.data.sampler import is_from_library, is_library_class, nested_samplers
from reprieve.pytorch.data.seeding import call_seeded
from reprieve.pytorch.inexact import warn, warn_inexact
from reprieve.pytorch.state.encode import is_saveable
from reprieve.pytorch.state.objects import is_stateful

# The state of each part, by the part's name. It is a copy, which nothing changes afterwards. It
# also has the samplers' other "attributes", and the paths of the "unsaved" ones that have changed.
Snapshot = Mapping[str, Any]


def _parts(sampler: Any) -> Iterator[tuple[str, Any]]:
    """Yield each object whose `state_dict` holds some of the state, under a name that is stored."""
    # They are counted from the inside, since frameworks add wrappers on some world sizes only.
    stateful = [each for each in nested_samplers(sampler) if is_stateful(each)]
    for depth, each in enumerate(reversed(stateful)):
        yield f"own {depth}", each


def _skipped(sampler: Any) -> list[str]:
    """Return the attributes that are followed apart, or that Reprieve sets for each pass."""
    names = ["generator", "epoch", "yielded", "next_yielded"] if is_library_class(sampler) else []
    inner = [each for each in nested_samplers(sampler) if not is_bulk(each)][1:2]
    for name in "batch_sampler", "sampler":
        if inner and getattr(sampler, name, None) is inner[0]:
            names.append(name)
    return names


class SamplerState:
    """The state of a batch sampler and of the samplers inside it. No failure ends the training.

    The samplers' methods run under a fixed seed, since they may use the global generators.
    """

    def __init__(self, sampler: Any, label: str, following: Following) -> None:
        self._parts = {} if is_from_library(sampler) else dict(_parts(sampler))
        self._label = label
        self.hosted = following.hosted
        roots = [each for each in nested_samplers(sampler) if each is sampler or not is_bulk(each)]
        self.attributes = following.follow(reversed(roots), skipped=_skipped, is_sampler=True)
        self.attributes.changed_unsaved()  # This takes them as they were built.
        self.as_built: Snapshot = {"attributes": {}}  # The samplers' own states are not in it.

    def capture(self) -> Snapshot:
        unsaved = self.attributes.changed_unsaved()
        return {**self._own_states(), "attributes": self.attributes.capture(), "unsaved": unsaved}

    def _own_states(self) -> Snapshot:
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

    def restore(self, snapshot: Snapshot, *, continues: bool = False) -> None:
        """Some samplers take a load as a request to continue a pass. `continues` lets them."""
        if not continues:
            self._load(snapshot)
        if "attributes" in snapshot:
            self.attributes.restore(snapshot["attributes"])
            # A sampler that applies a load only in `__iter__` may have needed that request.
            continues = continues or not self._has_own_states(snapshot)
        if continues:
            self._load(snapshot)

    def _load(self, snapshot: Snapshot) -> None:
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
        if "attributes" in snapshot and not self.attributes.equals(snapshot["attributes"]):
            return False
        return self._has_own_states(snapshot)

    def _has_own_states(self, snapshot: Snapshot) -> bool:
        own = {name: state for name, state in snapshot.items() if name.startswith("own")}
        return is_equal(self._own_states(), own)

    def warn_if_lost(self, snapshot: Snapshot) -> None:
        """Name the unsaved attributes that had changed by this place, and have not now."""
        self.attributes.warn_if_lost(snapshot.get("unsaved", ()))


def without_attributes(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the record of an order, with only the samplers' own states left in it."""
    states = {
        moment: {name: state for name, state in snapshot.items() if name.startswith("own")}
        for moment, snapshot in record["states"].items()
    }
    return {**record, "states": states}
