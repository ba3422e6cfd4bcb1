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

import xxhash

from reprieve.checkpoint import manifest, shared_memory
from reprieve.checkpoint.commit import run_folder
from reprieve.checkpoint.locate import location
from reprieve.checkpoint.lock import Owner
from reprieve.checkpoint.manifest import Damaged, Manifest
from reprieve.errors import ReprieveError, describe
from reprieve.job import Job
from reprieve.launcher.journal_writer import Chronicle
from reprieve.launcher.node_sync import Exchange
from reprieve.util import threads
from reprieve.util.log import log
from reprieve.util.units import show_bytes, show_seconds


class Rescue:
    def __init__(self, slots: Sequence[int], job: Job, chronicle: Chronicle) -> None:
        self._held, self._job = shared_memory.contents(slots), job
        self._chronicle, self._run = chronicle, chronicle.run
        self._owner: Owner | None = None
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
            if self._owner is not None:
                self._owner.release()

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
        folder = self._folder = run_folder(location(self._run["directory"]))
        for name in folder.checkpoints():
            with contextlib.suppress(Damaged):
                if folder.complete(name).manifest.step >= self._contents.step:
                    return None
                break
        token = secrets.token_hex(6)
        owner = Owner(folder.storage, self._job, token)
        owner.acquire(lambda why: None)
        self._owner = owner
        staging = folder.begin(f"{token}-0", self._contents.step)
        return {"label": label, "staging": staging, "directory": self._run["directory"]}

    def _copy(self, plan: Mapping[str, str]) -> dict[str, Any]:
        storage, files = run_folder(location(plan["directory"])).storage, self._held[plan["label"]]
        storage.await_visible(plan["staging"])

        def copy(name: str) -> dict[str, Any]:
            digest = xxhash.xxh3_128()
            with storage.writing(f"{plan['staging']}/{name}", files[name].size) as write:
                for chunk in files[name].chunks():
                    digest.update(chunk)
                    write(chunk)
            return {"bytes": files[name].size, "xxh3_128": digest.hexdigest()}

        names = [name for name in files if manifest.is_plain_name(name)]
        entries = threads.each(lambda n: storage.retry(lambda: copy(n)), names, storage.streams)
        return dict(zip(names, entries, strict=True))

    def _commit(self, plan: Mapping[str, str], copied: list[dict[str, Any]], began: float) -> None:
        contents, folder = self._contents, self._folder
        assert self._owner is not None
        try:
            found = {name: entry for own in copied for name, entry in own.items()}
            if bad := [name for name, entry in contents.entries() if found.get(name) != entry]:
                raise ReprieveError(f"{bad[0]} is missing from it, or damaged")
            self._owner.confirm()
            if self.given_up:
                raise ReprieveError("it took too long")
            name = folder.commit(plan["staging"], contents).name
        except (OSError, ReprieveError):
            folder.abandon(plan["staging"])
            raise
        seconds, size = round(time.monotonic() - began, 3), contents.size
        log.info("saved %s: %s in %s (snapshot)", name, show_bytes(size), show_seconds(seconds))
        sizes = {"bytes": size, "written": size, "seconds": seconds, "held": None}
        events = self._chronicle.events() or []
        self._chronicle.report("save", contents.step, checkpoint=name, reason="snapshot", **sizes)
        # It takes the place of the snapshot before, and of no checkpoint that the script has made.
        saves = {str(e.details.get("checkpoint")): e.details for e in events if e.kind == "save"}
        for old in folder.checkpoints():
            if old != name and saves.get(old, {}).get("reason") == "snapshot":
                folder.retire(folder.read(old))
