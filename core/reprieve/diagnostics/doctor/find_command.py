"""Which command of a batch script trains, and how a signal would get to it."""

from __future__ import annotations

import contextlib
import re
import signal
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import attrs

from reprieve.cluster.parent_launcher import launcher_in
from reprieve.cluster.sbatch import Place
from reprieve.diagnostics.doctor.shell import Call
from reprieve.util import units

_PROGRAM = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed|reprieve|\$\{?PYTHON\w*\}?")
_WRAPPER = re.compile(
    r"srun|mpirun|mpiexec|exec|env|nohup|stdbuf|numactl|timeout|nsys|singularity|apptainer|shifter"
    r"|conda|mamba|micromamba|uv|pixi|poetry"
)


@attrs.frozen(kw_only=True)
class Training:
    outer: Call  # in the batch shell
    own: list[str]  # from the program on
    is_last: bool  # in the shell that `outer` starts, if it starts one

    @property
    def place(self) -> Place:
        if "srun" in (PurePath(word).name for word in self.outer.words[:4]):
            return Place.STEP
        return Place.SHELL if self.outer.program == "exec" else Place.CHILD

    @property
    def launcher(self) -> str | None:
        return launcher_in(" ".join(self.own))

    @property
    def arguments(self) -> list[str]:
        """The script's own."""
        ends = (i for i, word in enumerate(self.own) if word.endswith(".py"))
        return self.own[next(ends, 0) + 1 :]


def _own_words(call: Call) -> list[str]:
    if call.program.endswith(".py"):
        return call.words
    for at, word in enumerate(call.words if _WRAPPER.fullmatch(call.program) else call.words[:1]):
        if _PROGRAM.fullmatch(PurePath(word).name) and "install" not in call.words[:at]:
            own = call.words[at:]
            aside = re.match(
                r"-[cV] |--version|-m (pip|venv)|doctor|status", " ".join([*own[1:3], ""])
            )
            return [] if aside else own
    return []


def _candidates(calls: Sequence[Call]) -> Iterator[Training]:
    for call in calls:
        found = [
            Training(outer=call, own=own, is_last=each is call or _replaces_shell(each, call))
            for each in call.walk()
            if call.program != "trap" and (own := _own_words(each))
        ]
        yield from found
        if not found and call.program == "srun":
            yield Training(outer=call, own=[], is_last=True)


def _replaces_shell(call: Call, outer: Call) -> bool:
    return call.program == "exec" or call is outer.inner[-1]


def find(calls: Sequence[Call]) -> Training | None:
    """The last that is named for training, or else that is launched, or else the last of all."""

    def likelihood(each: Training) -> tuple[bool, bool, bool]:
        script = next((word for word in each.own if word.endswith(".py")), "")
        named = re.search(r"train|tune", PurePath(script).name) is not None
        return named, each.place is Place.STEP or each.launcher is not None, bool(each.own)

    return max(reversed(list(_candidates(calls))), key=likelihood, default=None)


def traps(calls: Sequence[Call], number: signal.Signals) -> list[Call] | None:
    """What is run for this signal, or None if nothing traps it."""
    for call in reversed(calls):
        if call.program == "trap" and number in map(_signal, call.words[2:]):
            return call.inner
    return None


def _signal(word: str) -> signal.Signals | None:
    with contextlib.suppress(ValueError):
        return units.one_signal(word)
    return None


def passed_on(handler: Sequence[Call]) -> signal.Signals | None:
    for call in handler:
        if call.program in ("kill", "pkill", "scancel"):
            named = (_signal(word.rpartition("=")[2].lstrip("-")) for word in call.words[1:3])
            return next(filter(None, named), signal.SIGTERM)
    return None
