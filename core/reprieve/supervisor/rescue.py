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

from reprieve import threads
from reprieve.checkpoints import manifest, shelf
from reprieve.checkpoints.manifest import Damaged, Manifest
from reprieve.checkpoints.owner import Owner
from reprieve.checkpoints.publishing import run_folder
from reprieve.console import log
from reprieve.errors import ReprieveError, describe
from reprieve.job import Job
from reprieve.storage.places import location
from reprieve.supervisor.link import Link
from reprieve.units import show_bytes, show_seconds


class Rescue:
    """`run` is what rank 0's guard has said of the run. Only node 0 needs it."""

    def __init__(
        self, slots: Sequence[int], run: Mapping[str, Any], job: Job, record: Callable[..., None]
    ) -> None:
        self._held, self._run, self._job, self._record = shelf.contents(slots), run, job, record
        self._owner: Owner | None = None

    def carry_out(self, link: Link) -> None:
        began = time.monotonic()
        try:
            plan = link.exchange(sorted(self._held), self._guarded(self._begin))
            if plan:
                copied = self._guarded(self._copy)(plan) or {}
                link.exchange(copied, self._guarded(lambda all: self._commit(plan, all, began)))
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
        newest = self._newest(set(labels[0]).intersection(*labels))
        if newest is None or "directory" not in self._run:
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
            name = folder.commit(plan["staging"], contents).name
        except (OSError, ReprieveError):
            folder.abandon(plan["staging"])
            raise
        seconds, size = round(time.monotonic() - began, 3), contents.size
        log.info("saved %s: %s in %s (snapshot)", name, show_bytes(size), show_seconds(seconds))
        sizes = {"bytes": size, "written": size, "seconds": seconds, "held": None}
        self._record("save", contents.step, checkpoint=name, reason="snapshot", **sizes)
        folder.prune(self._run["keep"])
