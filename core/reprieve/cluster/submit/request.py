"""A job to be submitted, whatever the scheduler."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath

import attrs

from reprieve.checkpoint import journal
from reprieve.checkpoint.history import History
from reprieve.checkpoint.locate import storage_at
from reprieve.checkpoint.timing import PastTimings, Timings
from reprieve.cluster.parent_launcher import launcher_in
from reprieve.cluster.sbatch import DEFAULT_LEAD_S, MOST_LEAD_S


@attrs.frozen(kw_only=True)
class Request:
    command: Sequence[str]
    name: str
    nodes: str | None
    gpus: str | None  # on each node, as in "4" or "a100:4"
    limit: float | None  # in seconds
    lead: int
    setup: Sequence[str]  # pieces of shell
    retries: int
    variables: Mapping[str, str]  # settings

    @property
    def launcher(self) -> str | None:
        """The program in the command that starts several ranks on a node."""
        return launcher_of(self.command)

    def supervised(self) -> list[str] | None:
        """The command under `reprieve run`, if it is one that can be put there."""
        program, *rest = self.command
        name, retries = PurePath(program).name, f"--retries={self.retries}"
        beside = program.removesuffix(name) + "reprieve"
        if name == "torchrun" or (name == "reprieve" and rest[:1] == ["run"]):
            return [beside, "run", retries, *rest[name == "reprieve" :]]
        rest = rest[rest[:1] == ["-u"] :]
        if not re.fullmatch(r"python[\d.]*", name) or not rest:
            return None
        if rest[:2] == ["-m", "torch.distributed.run"]:
            rest = rest[2:]
        elif rest[:3] == ["-m", "reprieve", "run"]:
            rest = rest[3:]
        elif self.launcher:
            return None
        elif rest[0].startswith("-") and rest[0] != "-m":  # an option of Python's own
            rest = ["--no-python", *self.command]
        return [program, "-m", "reprieve", "run", retries, *rest]


def launcher_of(command: Sequence[str]) -> str | None:
    """What follows a script is the script's own."""
    end = next((i + 1 for i, word in enumerate(command) if word.endswith(".py")), len(command))
    return launcher_in(" ".join(command[:end]))


def name_for(command: Sequence[str]) -> str:
    script = next((word for word in command if word.endswith(".py")), command[0])
    name = re.sub(r"[^a-z0-9]+", "-", PurePath(script).stem.lower())[:40].strip("-")
    return name if name[:1].isalpha() else f"job-{name}".strip("-")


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
    return min(
        MOST_LEAD_S,
        max(DEFAULT_LEAD_S, math.ceil(Timings(PastTimings.of(History(events=events))).margin_s)),
    )


def setting_up(request: Request) -> list[str]:
    """`set -e` alone would let the first part of `a && b` fail."""
    checked = [line for code in request.setup for line in (code, "(exit $?)")]
    return ["set -e", *checked, "set +e"] if checked else []


def quoted(word: str) -> str:
    """For bash, on one line: sbatch refuses a carriage return, wherever it stands."""
    if word.isprintable():
        return shlex.quote(word)
    raw = word.encode(errors="surrogateescape")
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in "'\\" else f"\\x{b:02x}" for b in raw)
    return f"$'{''.join(plain)}'"
