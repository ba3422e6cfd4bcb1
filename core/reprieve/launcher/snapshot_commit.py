"""Turns the newest snapshot into a checkpoint, once the workers that took it are gone.

Each launcher copies its own ranks' files to the run's folder, and node 0 commits them as any save
is committed. So the next workers need nothing but that folder, wherever they run.
"""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from reprieve.checkpoint import manifest, shared_memory
from reprieve.checkpoint.commit import Committer
from reprieve.checkpoint.locate import run_folder
from reprieve.checkpoint.lock import FolderLock
from reprieve.checkpoint.manifest import Damaged, Manifest
from reprieve.errors import ReprieveError, describe
from reprieve.job import Job
from reprieve.launcher.journal_writer import JournalWriter
from reprieve.launcher.node_sync import Exchange
from reprieve.util import threads
from reprieve.util.location import location
from reprieve.util.log import log


class SnapshotCommitter:
    def __init__(self, slots: Sequence[int], job: Job, chronicle: JournalWriter) -> None:
        self._held, self._job = shared_memory.contents(slots), job
        self._chronicle, self._run = chronicle, chronicle.run
        self._lock: FolderLock | None = None
        self.given_up = False

    def carry_out(self, exchange: Exchange) -> None:
        began = time.monotonic()
        try:
            plan = exchange("held", sorted(self._held), self._guarded(self._begin))
            if plan:
                copied = self._guarded(self._copy)(plan) or {}
                exchange(
                    "copied", copied, self._guarded(lambda all: self._commit(plan, all, began))
                )
        finally:
            if self._lock is not None:
                self._lock.release()

    @staticmethod
    def _guarded(work: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def call(argument: Any) -> Any:
            try:
                return work(argument)
            except (OSError, ReprieveError) as error:
                log.warning("the newest snapshot cannot be kept: %s", describe(error))
                return None

        return call

    def _newest(self, labels: set[str]) -> tuple[str, Manifest] | None:
        found = []
        for label in labels:
            with contextlib.suppress(KeyError, Damaged):  # it was torn
                data = b"".join(self._held[label][manifest.FILE].chunks())
                found.append((label, manifest.decode(data, "a snapshot")))
        return max(found, key=lambda each: (each[1].step, each[1].time), default=None)

    def _begin(self, labels: list[list[str]]) -> dict[str, str] | None:
        # An earlier guard of the same script may have left some.
        ours = {label for label in labels[0] if label.partition("-")[0] == self._run.get("session")}
        newest = self._newest(ours.intersection(*labels))
        if newest is None:
            return None
        label, self._contents = newest
        folder = run_folder(location(self._run["directory"]))
        for name in folder.checkpoints():
            with contextlib.suppress(Damaged):
                if folder.complete(name).manifest.step >= self._contents.step:
                    return None
                break
        token = secrets.token_hex(6)
        lock = self._lock = FolderLock(folder.storage, self._job, token)
        lock.acquire()
        # Only the script knows its `keep`, so the launcher removes nothing but older snapshots.
        self._committer = Committer(
            folder=folder, lock=lock, journal=self._chronicle.open(), keep=None
        )
        staging = self._committer.begin(f"{token}-0", self._contents.step)
        return {"label": label, "staging": staging, "directory": self._run["directory"]}

    def _copy(self, plan: Mapping[str, str]) -> dict[str, Any]:
        storage, files = run_folder(location(plan["directory"])).storage, self._held[plan["label"]]
        storage.await_visible(plan["staging"])

        def copy(name: str) -> dict[str, Any]:
            file = files[name]
            digest = storage.write_chunks(f"{plan['staging']}/{name}", file.size, file.chunks())
            return {"bytes": file.size, "xxh3_128": digest}

        names = [name for name in files if manifest.is_plain_name(name)]
        entries = threads.each(lambda n: storage.retry(lambda: copy(n)), names, storage.streams)
        return dict(zip(names, entries, strict=True))

    def _commit(self, plan: Mapping[str, str], copied: list[dict[str, Any]], began: float) -> None:
        contents, committer = self._contents, self._committer
        try:
            found = {name: entry for own in copied for name, entry in own.items()}
            if bad := [name for name, entry in contents.entries() if found.get(name) != entry]:
                raise ReprieveError(f"{bad[0]} is missing from it, or damaged")
            if self.given_up:
                raise ReprieveError("it took too long")
            committed = committer.commit(plan["staging"], contents)
        except (OSError, ReprieveError):
            committer.abandon(plan["staging"])
            raise
        seconds = round(time.monotonic() - began, 3)
        committer.record_and_prune(committed, reason="snapshot", seconds=seconds, held=None)
