"""A guard's side of `reprieve doctor` and `reprieve drill`: a scratch folder, and no requeue."""

from __future__ import annotations

import contextlib
import json
import os
import signal
from collections.abc import Sequence
from pathlib import Path

import attrs

from reprieve.settings import Settings

VARIABLE = "_REPRIEVE_TRIAL"
RUN, FOLDERS, MADE, PLAN = "run", "folders", "made", "plan.json"

# When a fault strikes: late in its step, just after it, or between a save's write and its commit.
BEFORE, AFTER, IN_SAVE = "before", "after", "in a save"
EVERY_RANK, GROUP = -1, -2


@attrs.frozen(kw_only=True)
class Fault:
    name: str
    step: int
    moment: str
    rank: int  # or one of the two above
    kills: bool = False
    saves_at: int | None = None  # so that there is a periodic checkpoint to come back to


@attrs.frozen
class Plan:
    """Each attempt meets the first fault that has not struck. With no `steps`, the guard picks."""

    steps: int | None
    faults: Sequence[Fault] = ()

    def write(self, folder: Path) -> None:
        (folder / PLAN).write_text(json.dumps(attrs.asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> Plan | None:
        if not (folder / PLAN).exists():
            return None
        found = json.loads((folder / PLAN).read_text())
        return cls(found["steps"], [Fault(**fields) for fields in found["faults"]])


def scratch() -> Path | None:
    return Path(os.environ[VARIABLE]) if os.environ.get(VARIABLE) else None


def elsewhere(name: str) -> str | None:
    """In a trial, the place for a framework's own checkpoints, which might push real ones out."""
    return str(folder / name) if (folder := scratch()) else None


def divert(settings: Settings) -> Settings:
    """The settings to use. The folder that the script asked for is written down."""
    if (folder := scratch()) is None:
        return settings
    with (folder / FOLDERS).open("a") as file:
        file.write(f"{settings.directory}\0")
    if isinstance(asked := settings.directory, Path):
        # The script may count on the guard to have made it, for files of its own.
        missing = [f"{path}\0" for path in (asked, *asked.parents) if not os.path.lexists(path)]
        with contextlib.suppress(OSError), (folder / MADE).open("a") as file:
            file.writelines(missing)
            asked.mkdir(parents=True, exist_ok=True)
    return attrs.evolve(
        settings,
        directory=folder / RUN,
        requeue=False,
        keep=1,
        time_limit=None,
        signals=(*settings.signals, signal.SIGTERM),
    )
