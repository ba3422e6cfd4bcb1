"""What a checkpoint says of how training has changed the structure of the state."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import attrs

from reprieve.pytorch.state.objects import Keys, path_of


@attrs.frozen(kw_only=True, slots=False)
class StructureRecord:
    """Each part is by path, and compares the time of the save with the entry into the guard.

    Checkpoints store the names of the fields, so they must never change.
    """

    # The objects that the script has put into the state. True says that the line which did so
    # makes a new object each time it runs, and False that it runs again to rebuild this one.
    late: Mapping[str, bool] = attrs.field(factory=dict)
    # The objects that were there, and have given way to data or to nothing.
    gone: Sequence[str] = ()
    # The keys at the top that hold other data than they did. True says that they held none.
    added: Mapping[str, bool] = attrs.field(factory=dict)
    # The keys that each dict has lost.
    removed: Mapping[str, Collection[Any]] = attrs.field(factory=dict)
    # The entries with another tensor or array. True says that the first one is still in use.
    rebound: Mapping[str, bool] = attrs.field(factory=dict)
    # The containers whose tensors were not followed.
    long: Sequence[str] = ()
    # The modules that have other parameters.
    rebuilt: Sequence[str] = ()
    # For each module, the shape and dtype of each buffer that has another shape, or is new or gone.
    buffers: Mapping[str, Mapping[str, Any]] = attrs.field(factory=dict)
    # For an optimizer that has other parameters, the path of each, group by group.
    groups: Mapping[str, Sequence[Sequence[str | None]]] = attrs.field(factory=dict)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> StructureRecord:
        known = attrs.fields_dict(cls)
        record = cls(**{name: value for name, value in state.items() if name in known})
        return attrs.evolve(record, removed={k: set(v) for k, v in record.removed.items()})

    def to_state(self) -> dict[str, Any]:
        return {name: value for name, value in attrs.asdict(self, recurse=False).items() if value}

    def with_held(self, earlier: StructureRecord, held_paths: Iterable[str]) -> StructureRecord:
        """Return this record with the earlier groups of each optimizer whose state is held."""
        held = {path: earlier.groups[path] for path in held_paths if path in earlier.groups}
        return attrs.evolve(self, groups={**self.groups, **held})

    @functools.cached_property
    def _held_paths(self) -> frozenset[str]:
        paths = {*self.rebuilt, *self.groups}
        for path in self.late:
            parts = path.split("/")
            paths.update("/".join(parts[:length]) for length in range(1, len(parts) + 1))
        return frozenset(paths)

    def may_be_held(self, keys: Keys) -> bool:
        """Whether the script may have yet to make what is saved here, or something inside it."""
        return bool(self._held_paths) and path_of(keys) in self._held_paths

    def was_replaced(self, keys: Keys) -> bool:
        return path_of(keys) in self.gone

    def was_rebound(self, keys: Keys) -> bool:
        path = path_of(keys)
        return path in self.rebound or any(path.startswith(f"{each}/") for each in self.long)
