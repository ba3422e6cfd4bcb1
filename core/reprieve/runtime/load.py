"""A load, as all ranks make it together.

Rank 0 picks a checkpoint, and gives each rank its excerpt of the manifest. All ranks read their
tensors, and only then does any rank restore its state. If one rank finds damage, all fall back to
the next older checkpoint.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from reprieve.checkpoint import excerpt, manifest, reshard
from reprieve.checkpoint.excerpt import Excerpt
from reprieve.checkpoint.folder import Checkpoint, RunFolder
from reprieve.checkpoint.interfaces import StateProvider, TensorIO
from reprieve.checkpoint.manifest import Damaged
from reprieve.errors import ReprieveError
from reprieve.runtime.rank_sync import RankSync
from reprieve.util.garbage import gc_paused
from reprieve.util.log import log


@attrs.frozen(kw_only=True)
class Loaded:
    name: str
    step: int
    finished: bool
    world_size: int
    seconds: float
    listing: Checkpoint  # Its manifest has no state, and may list only this rank's files.
    # These two are set if a rewind or a fork goes on from this very checkpoint.
    skip: tuple[int, dict[str, int]] | None = None  # As in `marks.Branch`.
    begins_fork: bool = False


def reader_for(checkpoint: Checkpoint, readers: Sequence[TensorIO]) -> TensorIO:
    for reader in readers:
        if reader.name == checkpoint.manifest.writer:
            return reader
    raise ReprieveError(
        f"{checkpoint} was written by the writer {checkpoint.manifest.writer!r}; pass the plugin "
        "that provides it"
    )


@attrs.frozen(kw_only=True)
class LoadProtocol:
    folder: RunFolder
    ranks: RankSync
    readers: Sequence[TensorIO]
    state: StateProvider
    on_damage: Callable[[str, str], None]  # Rank 0 gives it the new name and the fault.
    on_inexact: Callable[[str], None]  # Rank 0 gives it the reason.

    def load(self) -> Loaded | None:
        """Restore the newest good checkpoint. Returns None if the run has never had one."""
        began = time.monotonic()
        faults: dict[str, str] = {}
        picked: dict[str, Excerpt] = {}

        @gc_paused()
        def pick(_: list[Any]) -> list[list[Any]]:
            name = self.folder.storage.retry(lambda: self._pick(faults, picked))
            parts: list[list[Any]] = [[]] * self.ranks.world_size
            # On another world size, every rank needs the whole manifest.
            if name and 1 < len(parts) == picked[name].checkpoint.manifest.world_size:
                parts[1:] = excerpt.split(picked[name].checkpoint.manifest)[1:]
            return [[name, *each] if name else [] for each in parts]

        while given := self.ranks.gather_scatter(lambda: None, pick):
            name, *parts = given
            if faults:
                # An error's traceback keeps the tensors of a failed load, in a reference cycle.
                gc.collect()
            try:
                self._on_all_ranks(functools.partial(self._open, name, parts, picked))
                self._restore(picked[name], faults)
            except Damaged as fault:
                faults[name] = str(fault)
                continue
            found = picked[name].checkpoint
            contents = attrs.evolve(found.manifest, state={}, shared={}, layouts={})
            branch = self.ranks.broadcast(functools.partial(self._branch_at, found))
            return Loaded(
                **branch,
                name=name,
                step=contents.step,
                finished=contents.finished,
                world_size=contents.world_size,
                seconds=round(time.monotonic() - began, 3),
                listing=attrs.evolve(found, manifest=contents),
            )
        return None

    def _branch_at(self, found: Checkpoint) -> dict[str, Any]:
        marks, identity = self.folder.marks, found.info.identity
        branch, last, fork = marks.branch_at(identity), marks.last_branch(), marks.fork()
        if last and last.skip and last.step > found.manifest.step:
            self.on_inexact(
                f"the run was to skip {last.skip} batches at {last.checkpoint}, which cannot be "
                "loaded, so it goes on from an older checkpoint and skips none"
            )
        return {
            "skip": (branch.skip, branch.skip_by_loader) if branch and branch.skip else None,
            "begins_fork": fork is not None and fork.identity == identity,
        }

    def _pick(self, faults: dict[str, str], picked: dict[str, Excerpt]) -> str | None:
        for name in self.folder.checkpoints():
            if name in faults:
                continue
            try:
                found = self.folder.complete(name)
                manifest.check_trees(found.manifest)
                picked[name] = Excerpt.of_whole(found)
                return name
            except Damaged as fault:
                faults[name] = str(fault)
        faults |= dict.fromkeys(self.folder.damaged(), "set aside earlier")
        if faults:
            listed = "; ".join(f"{name}: {fault}" for name, fault in faults.items())
            raise ReprieveError(
                f"{self.folder.storage.location} has checkpoints, but none can be loaded "
                f"({listed}). Restore one from a backup, or move them away to start from the "
                "beginning"
            )
        return None

    @gc_paused()
    def _open(self, name: str, parts: list[Any], picked: dict[str, Excerpt]) -> None:
        if name not in picked:
            picked[name] = Excerpt.join(self.folder, name, self.ranks.rank, parts)

    def _on_all_ranks(
        self, work: Callable[[], Any], decide: Callable[[list[Any]], Any] = lambda _: None
    ) -> Any:
        """Run `work`. If one rank finds damage, all raise it. An I/O error fails the start."""
        return self.ranks.gather_decide(work, decide, passing=Damaged)

    def _restore(self, known: Excerpt, faults: dict[str, str]) -> None:
        found = known.checkpoint
        reader = reader_for(found, self.readers)
        contents, rank, world_size = found.manifest, self.ranks.rank, self.ranks.world_size
        restorations: list[Callable[[], None]] = []

        def fetch(wanted: Mapping[int, Mapping[str, Any]]) -> None:
            reader.read(known.with_files_of(wanted), wanted)

        def compare(reports: list[Any]) -> list[str]:
            paths = reshard.differences(contents, self.state, reports)
            if path := reshard.refused(contents, paths):
                raise ReprieveError(f"in {found}, {reshard.refusal(contents, path, world_size)}")
            return paths

        def read() -> None:
            with _fitting(found):
                restorations.append(self.state.read(view, fetch))

        def restore() -> None:
            with _fitting(found):
                restorations[0]()

        if contents.world_size == world_size:
            view = known.view(rank)
        else:
            differing = self._on_all_ranks(
                lambda: reshard.digests(contents, self.state, fetch, rank, world_size), compare
            )
            view = reshard.view_of(contents, rank, differing)
        self._on_all_ranks(read)
        # Damaged checkpoints are set aside only now, so that a start which fails moves nothing.
        self.ranks.gather_decide(restore, lambda _: self._set_aside(faults))

    def _set_aside(self, faults: dict[str, str]) -> None:
        for name, fault in faults.items():
            moved = self.folder.set_aside(name)
            log.warning("%s is damaged (%s); set aside as %s", name, fault, moved)
            self.on_damage(moved, fault)


@contextlib.contextmanager
def _fitting(found: Checkpoint) -> Iterator[None]:
    """Add the checkpoint and a remedy to an error about state that does not fit."""
    try:
        yield
    except Damaged:
        raise
    except ReprieveError as error:
        raise ReprieveError(
            f"{found} does not fit this job: {error}. Undo that change, or use a new run folder"
        ) from error
