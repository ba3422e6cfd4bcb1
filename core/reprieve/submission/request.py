"""A job to be submitted, whatever the scheduler."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath

import attrs

from reprieve import journal
from reprieve.pace import History, Pace
from reprieve.schedulers.sbatch import DEFAULT_LEAD_S, MOST_LEAD_S
from reprieve.storage.places import storage_at

_TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch")


@attrs.frozen(kw_only=True)
class Request:
    command: Sequence[str]
    name: str
    nodes: str | None
    gpus: str | None  # on each node, as in "4" or "a100:4"
    limit: float | None  # in seconds
    lead: int
    setup: Sequence[str]  # lines of shell
    retries: int

    @property
    def launcher(self) -> str | None:
        """The program in the command that starts several ranks on a node."""
        words = [PurePath(word).name for word in self.command[:4]]
        if any(word in _TORCHRUN for word in words):
            return "torchrun"
        return "accelerate" if "accelerate" in words and "launch" in words else None


def name_for(command: Sequence[str]) -> str:
    script = next((word for word in command if word.endswith(".py")), command[0])
    return re.sub(r"[^a-z0-9]+", "-", PurePath(script).stem.lower())[:40].strip("-") or "train"


def find_run(command: Iterable[str]) -> Path | None:
    """A run's folder among the arguments."""
    for word in command:
        path = Path(word.rpartition("=")[2] or "/")
        try:
            if (path / journal.FILE).is_file():
                return path
        except OSError:
            continue
    return None


def lead_for(run: Path | str | None) -> int:
    events = journal.read(storage_at(run)) if run else []
    return min(MOST_LEAD_S, max(DEFAULT_LEAD_S, math.ceil(Pace(History.of(events)).margin)))


def quoted(word: str) -> str:
    """For bash, on one line: sbatch refuses a carriage return, wherever it stands."""
    if word.isprintable():
        return shlex.quote(word)
    raw = word.encode(errors="surrogateescape")
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in "'\\" else f"\\x{b:02x}" for b in raw)
    return f"$'{''.join(plain)}'"
