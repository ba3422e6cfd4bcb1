"""The base class of the profilers. It decides which steps they record, and stores their files.

Steps are numbered from 1. So when `reprieve_on_step` is told that `step` steps are complete, the
step that begins is `step + 1`.
"""

from __future__ import annotations

import abc
import re
import secrets
from collections.abc import Callable
from pathlib import Path

from reprieve.checkpoint.locate import storage_at
from reprieve.checkpoint.storage import Storage
from reprieve.errors import describe
from reprieve.hooks import hookimpl
from reprieve.job import Job
from reprieve.plugins import artifacts
from reprieve.settings import Settings
from reprieve.util.files import TEMPORARY
from reprieve.util.log import log

FOLDER = "profiles"


def is_profiled(settings: Settings, rank: int) -> bool:
    return settings.profile_ranks is None or rank in settings.profile_ranks


class Tool(abc.ABC):
    """On each profiled rank, records the part of the window that falls into this attempt."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._is_profiled = False
        self._rank = 0
        self._attempt = 0
        self._recording_since: int | None = None  # The first step that is being recorded.

    @abc.abstractmethod
    def start(self, step: int) -> bool:
        """Start to record, just before `step`. Return False if that cannot be done."""

    @abc.abstractmethod
    def mark_step(self, step: int | None) -> None:
        """Note that the previous step is over and that `step` begins. With None, none begins."""

    @abc.abstractmethod
    def stop(self, steps: range) -> None:
        """Stop recording, and write the profile of `steps`, unless that range is empty."""

    @hookimpl
    def reprieve_on_start(self, job: Job, attempt: int) -> None:
        self._is_profiled = is_profiled(self._settings, job.rank)
        self._rank = job.rank
        self._attempt = attempt

    @hookimpl
    def reprieve_on_step(self, step: int, save: Callable[[], None]) -> int | None:
        if not self._is_profiled or self._settings.profile_steps is None:
            return None
        first, last = self._settings.profile_steps
        if step >= last:
            if self._recording_since is not None:
                self.mark_step(None)
                save()  # An export can take longer than the grace period of a notice.
                self._stop_after(step)
            return None
        next_step = step + 1
        if next_step < first:
            return first - 1
        if self._recording_since is None:
            if not self.start(next_step):
                return None
            self._recording_since = next_step
        self.mark_step(next_step)
        return next_step

    @hookimpl
    def reprieve_on_end(self, outcome: str, error: BaseException | None, step: int) -> None:
        # A step that has failed does not count as complete, but it is the one to look at.
        has_failed = outcome == "failed" or is_out_of_memory(error)
        self._stop_after(step + 1 if has_failed else step)

    def _stop_after(self, last_step: int) -> None:
        first_step, self._recording_since = self._recording_since, None
        if first_step is not None:
            self.mark_step(None)
            self.stop(range(first_step, last_step + 1))

    def write(self, steps: range, suffix: str, export: Callable[[Path], object]) -> None:
        """Have `export` write a file, and store that in the run folder. A failure only warns."""
        name = (
            f"{FOLDER}/rank-{self._rank:05d}.steps-{steps.start}-{steps.stop - 1}"
            f".attempt-{self._attempt}.{suffix}"
        )
        storage = storage_at(self._settings.directory)
        try:
            _export_to(storage, name, export)
        except Exception as error:
            log.warning("%s is not written: %s", storage.show(name), describe(error))
        else:
            log.info("wrote %s", storage.show(name))


def _export_to(storage: Storage, name: str, export: Callable[[Path], object]) -> None:
    with storage.working_folder("") as folder:
        # If this process is killed, the next attempt removes a draft that has this prefix.
        draft = folder / f"{TEMPORARY}profile-{secrets.token_hex(6)}"
        try:
            export(draft)
            # This also catches a trace that a full disk has cut short, which torch does not report.
            artifacts.require_space(storage)
            storage.upload(draft, name)
        finally:
            draft.unlink(missing_ok=True)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether `error`, or any error that led to it, says that memory has run out."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if type(error).__name__ == "OutOfMemoryError" or isinstance(error, MemoryError):
            return True
        # The CPU's allocator and CUDA's libraries have no class of error for it.
        if re.search("out of memory|can't allocate memory|_ALLOC_FAILED", describe(error)):
            return True
        error = error.__cause__ or error.__context__
    return False
