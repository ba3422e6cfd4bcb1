"""The order of a library's sampler, whose weights, indices or batch size training may change."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from reprieve.pytorch.data.sampler import LazyRecord, SamplerOrder
from reprieve.pytorch.data.sampler_state import SamplerState, Snapshot


class LibraryOrder(SamplerOrder):
    """Such a sampler reads its attributes as a pass begins, and carries nothing to the next."""

    def __init__(self, sampler: Any, seed: int, label: str, state: SamplerState) -> None:
        super().__init__(sampler, seed, label)
        self._state = state
        self._pass, self._start = -1, state.as_built  # The latest pass, and the state before it.
        self._saved: Snapshot | None = None  # The state at the save, until the first draw.
        self._has_loaded = False

    def reset(
        self,
        partial_passes: Mapping[int, int],
        earlier_sizes: Mapping[int, int],
        record: Mapping[str, Any] | None = None,
    ) -> None:
        super().reset(partial_passes, earlier_sizes)
        self._pass, self._saved = -1, None
        if record is not None:
            self._pass = record.get("library pass", record["pass"])
            self._start, self._saved = record["states"]["start"], record["states"]["now"]
            self._has_loaded = True
        if self._has_loaded:
            self._state.restore(self._saved or self._state.as_built)

    def lazy_record(self) -> LazyRecord:
        return functools.partial(self._record, self._pass, self._start)

    def _record(self, pass_number: int, start: Snapshot) -> dict[str, Any] | None:
        self._state.attributes.check_unsaved()
        now = self._state.capture()
        if not any(now.values()):
            return None
        # Checkpoints store these keys, so they must never change. A framework may wrap the sampler
        # on another world size, so a `StatefulOrder` can read this as a record from between passes.
        return {
            "states": {"first": self._state.as_built, "start": start, "now": now},
            "library pass": pass_number,
            "pass": -1,
            "drawn": 0,
            "ended": True,
            "digest": None,
            "recent": [],
        }

    def keys(self, pass_number: int) -> Iterator[Any]:
        state = self._state
        saved, self._saved = self._saved, None
        state.attributes.unmark()
        present = state.capture()
        is_resumed = saved is not None and pass_number == self._pass
        if saved is not None:
            state.warn_if_lost(self._start if is_resumed else saved)
        if is_resumed:
            state.restore(self._start)
        else:
            self._pass, self._start = pass_number, present
        batch_keys = super().keys(pass_number)
        first = list(itertools.islice(batch_keys, 1))
        if saved is not None and is_resumed:
            state.restore(present if state.hosted else saved)
        state.attributes.mark()
        return itertools.chain(first, batch_keys)
