"""What is checkpointed, and what turns it into files, as the torch-free core sees them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import attrs

from reprieve.checkpoint.folder import Checkpoint
from reprieve.checkpoint.shards import Box, View
from reprieve.checkpoint.storage import Storage
from reprieve.errors import ReprieveError

# Name -> {"bytes", "xxh3_128"}, as in a manifest.
Files = dict[str, dict[str, Any]]
# Fills destinations, which are given by rank and stored name, from one checkpoint's files.
Fetch = Callable[[Mapping[int, Mapping[str, Any]]], None]


class Spoiled(ReprieveError):
    """The save is dropped, and one at the next safe point is to take its place."""


@attrs.frozen(kw_only=True)
class Inventory:
    """One rank's state at a safe point, but for the contents of its tensors."""

    trees: dict[str, Any]  # by key, encoded as JSON; they refer to tensors by name
    sizes: dict[str, int]  # the bytes of each tensor that this rank can write
    # Those believed to be the same on all ranks, with the rows that each can be split into.
    replicated: dict[str, int]
    idle: set[str]  # those not expected to change from one save to the next
    boxes: dict[str, Box | None]  # what this rank holds of each layout
    # For each device mesh: its size, a digest of the tensors on it, and the name of one.
    meshes: dict[str, tuple[int, str, str]]


class Snapshot(Protocol):
    @property
    def inventory(self) -> Inventory: ...

    def fingerprint(self) -> str:
        """Of the replicated tensors, to check that belief."""

    def take(self, parts: Mapping[str, tuple[str, Box]]) -> dict[str, Any]:
        """For each name to store, that box of that tensor. Called once; may raise `Spoiled`."""

    def release(self) -> None:
        """Nothing more will be taken."""

    def settle(self, *, for_certain: bool) -> None:
        """On the training thread: wait until it can go on, or even until nothing can spoil it."""


class Subject(Protocol):
    def capture(self, *, background: bool = False) -> Snapshot:
        """With `background`, training goes on while the snapshot is in use."""

    def waited(self) -> float:
        """For how long, in all, later steps have been held until a snapshot was copied."""

    def may_differ(self, path: str) -> bool:
        """Whether rank 0's value will do for all ranks of another world size."""

    def digests(self, nodes: list[Any], rank: int, fetch: Fetch) -> dict[str, str]:
        """Of the contents of these tensors, as `rank` wrote them."""

    def read(self, view: View, fetch: Fetch) -> Callable[[], None]:
        """Read the tensors, and return the function that restores the state.

        State that does not fit raises `ReprieveError` with nothing changed. After `Damaged`, live
        tensors may hold anything until another checkpoint is restored.
        """


@attrs.frozen(kw_only=True)
class Order:
    """What one rank is to write."""

    storage: Storage
    folder: str
    stem: str
    tensors: Mapping[str, Any]
    kinds: Mapping[str, object]  # tensors of one kind change together, and have the same readers
    previous: Checkpoint | None
    check: Callable[[], None]  # raises if the save has been given up


class Engine(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def background(self) -> bool:
        """Whether it can write while training goes on."""

    @property
    def streams(self) -> bool:
        """Whether it writes through the storage alone, with no folder of its own."""

    def write(self, order: Order) -> Files: ...

    def finish(self, storage: Storage, folder: str, files: list[Files], state: View) -> Files:
        """On rank 0, after all have written: any files that describe the whole."""

    def read(self, checkpoint: Checkpoint, wanted: Mapping[int, Mapping[str, Any]]) -> None:
        """A `Fetch`. Raises `Damaged` unless each file that it used matches its checksum."""
