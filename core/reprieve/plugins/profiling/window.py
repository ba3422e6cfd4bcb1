"""What the profiling tools share: the steps that they record, and where their files go."""

from __future__ import annotations

import abc
import contextlib
import math
import re
import secrets
from collections.abc import Callable
from pathlib import Path

from reprieve.checkpoint.locate import storage_at
from reprieve.checkpoint.storage import Storage
from reprieve.errors import describe
from reprieve.event import Finding
from reprieve.hooks import hookimpl
from reprieve.job import Job
from reprieve.plugins import artifacts
from reprieve.settings import Settings
from reprieve.util.files import TEMPORARY
from reprieve.util.log import log

FOLDER = "profiles"
_BLOCK = 1 << 22


class Plugin:
    """Saves at the window's end. A notice then loses nothing, however long a tool takes."""

    def __init__(self, settings: Settings) -> None:
        assert settings.profile_steps is not None
        self._last = settings.profile_steps[1]

    @hookimpl(trylast=True)
    def reprieve_on_step(self, step: int, save: Callable[[], None]) -> int | None:
        if step == self._last:
            save()
        return self._last if step < self._last else None


def is_chosen(settings: Settings, rank: int) -> bool:
    return settings.profile_ranks is None or rank in settings.profile_ranks


class Tool(abc.ABC):
    """Records the part of the window that one attempt covers, if its rank is chosen."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        window: tuple[float, float] = settings.profile_steps or (math.inf, math.inf)
        self.first, self.last = window
        self.chosen = False
        self.rank = self._attempt = 0
        self._began: int | None = None  # the first step that is being recorded

    @abc.abstractmethod
    def begin(self, step: int) -> bool:
        """Start to record, just before `step`. Returns whether that can be done."""

    @abc.abstractmethod
    def mark(self, step: int | None) -> None:
        """The step before is over, and `step` begins, if there is one."""

    @abc.abstractmethod
    def end(self, steps: range) -> None:
        """Stop, and write what was recorded of `steps`. There may be none."""

    @hookimpl
    def reprieve_on_start(self, job: Job, attempt: int) -> None:
        self.chosen, self.rank, self._attempt = (
            is_chosen(self.settings, job.rank),
            job.rank,
            attempt,
        )

    @hookimpl
    def reprieve_on_step(self, step: int, save: Callable[[], None]) -> int | None:
        if step >= self.last and self._began is not None:
            self.mark(None)
            save()
            self._close(step)
        if not self.chosen or self.first == math.inf or step >= self.last:
            return None
        if step + 1 < self.first:
            return int(self.first) - 1
        if self._began is None:
            if not self.begin(step + 1):
                return None
            self._began = step + 1
        self.mark(step + 1)
        return step + 1

    @hookimpl
    def reprieve_on_end(self, outcome: str, error: BaseException | None, step: int) -> None:
        self._close(step + 1 if outcome == "failed" or is_out_of_memory(error) else step)

    def _close(self, step: int) -> None:
        began, self._began = self._began, None
        if began is not None:
            self.mark(None)
            self.end(range(began, step + 1))

    def write(self, steps: range, kind: str, export: Callable[[Path], object]) -> None:
        """Have `export` make a file, and put that with the run under a name of this attempt's."""
        name = f"{FOLDER}/rank-{self.rank:05d}.steps-{steps.start}-{steps.stop - 1}"
        name += f".attempt-{self._attempt}.{kind}"
        storage = storage_at(self.settings.directory)
        try:
            _store(storage, name, export)
        except Exception as error:
            log.warning("%s is not written: %s", storage.show(name), describe(error))
        else:
            log.info("wrote %s", storage.show(name))


def _store(storage: Storage, name: str, export: Callable[[Path], object]) -> None:
    with storage.working_folder("") as folder:
        # If this process is killed, the next attempt removes a draft that has this prefix.
        draft = folder / f"{TEMPORARY}profile-{secrets.token_hex(6)}"
        try:
            export(draft)
            # torch says nothing if a full disk cuts its trace short, so this also catches that.
            artifacts.require(storage)
            storage.upload(draft, name)
        finally:
            draft.unlink(missing_ok=True)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also if the error was wrapped. The CPU's allocator has no class for it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if type(error).__name__ == "OutOfMemoryError" or isinstance(error, MemoryError):
            return True
        if re.search("out of memory|can't allocate memory|_ALLOC_FAILED", describe(error)):
            return True
        error = error.__cause__ or error.__context__
    return False


def _shown(settings: Settings) -> str:
    return "profile_steps={}-{}".format(*settings.profile_steps or ())


def check(settings: Settings) -> list[Finding]:
    if "shapes" in settings.profile_with and not {"torch", "nsys"} & {*settings.profile_with}:
        problem = "profile_with has shapes, which only torch and nsys record"
        return [Finding("profile", problem, "add one of them, or leave shapes out")]
    return []


def check_ranks(settings: Settings, world_size: int) -> list[Finding]:
    absent = [rank for rank in settings.profile_ranks or () if rank >= world_size]
    if not absent:
        return []
    problem = f"profile_ranks has rank {min(absent)}, and the job's last is {world_size - 1}"
    return [Finding("profile", problem, "choose ranks that it has, or all")]


def check_passed(settings: Settings, step: int) -> list[Finding]:
    """The run resumes at `step`. A window that has left a file behind has done its work."""
    if settings.profile_steps is None or step < settings.profile_steps[1]:
        return []
    (first, last), names = settings.profile_steps, []
    with contextlib.suppress(OSError):
        names = storage_at(settings.directory).names(FOLDER)
    spans = filter(None, (re.search(r"\.steps-(\d+)-(\d+)\.", name) for name in names))
    if any(int(span[1]) <= last and first <= int(span[2]) for span in spans):
        return []
    problem = f"{_shown(settings)} is behind the run, which is at step {step}, and left no profile"
    remedy = f"steps count over all attempts, so choose some from {step + 1} on"
    return [Finding("profile", problem, remedy)]


def check_total(settings: Settings, total: float, *, exact: bool) -> list[Finding]:
    """The run ends with step `total`."""
    if settings.profile_steps is None or settings.profile_steps[1] <= total:
        return []
    how = "begins" if settings.profile_steps[0] > total else "ends"
    problem = f"{_shown(settings)} {how} after the run's last step, which is "
    problem += f"{int(total)}" if exact else f"about {int(total)}"
    return [Finding("profile", problem, "choose earlier steps")]
