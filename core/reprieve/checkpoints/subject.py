"""What is checkpointed, as the torch-free core sees it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

import attrs


@attrs.frozen(kw_only=True)
class Snapshot:
    """One rank's state at a safe point. The tensors are the live ones, not copies."""

    trees: dict[str, Any]  # by key, encoded as JSON; they refer to tensors by name
    tensors: dict[str, Any]
    replicated: dict[str, int]  # tensors believed to be the same on all ranks, with their bytes
    fingerprint: str  # of the replicated tensors, to check that belief


class Subject(Protocol):
    def capture(self) -> Snapshot: ...

    def restore(self, trees: Mapping[str, Any], tensors: Mapping[str, Any]) -> None:
        """Raises `ReprieveError`, with nothing changed, if the saved state does not fit."""
