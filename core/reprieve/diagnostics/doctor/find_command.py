"""Finds the command of a batch script that starts the training."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import attrs

from reprieve.cluster.parent_launcher import launcher_in
from reprieve.cluster.sbatch import Place
from reprieve.diagnostics.doctor.shell import Command

# These programs may start a training script.
_PROGRAM = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed|reprieve|\$\{?PYTHON\w*\}?")
# These programs run another program that is named among their arguments.
_WRAPPER = re.compile(
    r"srun|mpirun|mpiexec|exec|env|nohup|stdbuf|numactl|timeout|nsys|singularity|apptainer|shifter"
    r"|conda|mamba|micromamba|uv|pixi|poetry"
)
# With these as its first arguments, a program does something other than training.
_NOT_TRAINING = re.compile(r"-[cV] |--version|-m (pip|venv)|doctor|status")


@attrs.frozen(kw_only=True)
class TrainingCommand:
    """For `srun bash -c 'python train.py'`, `outer` is all of it, and `words` is what bash runs."""

    outer: Command  # The command as it stands in the batch shell.
    words: list[str]  # From Python or the launcher on. It is empty if neither was recognised.
    has_shell_parent: bool  # Whether a shell that `outer` starts stays alive as Python's parent.

    @property
    def place(self) -> Place:
        # A few words may stand before `srun`, as in `exec env A=1 srun`.
        if any(PurePath(word).name == "srun" for word in self.outer.words[:4]):
            return Place.STEP
        return Place.SHELL if self.outer.program == "exec" else Place.CHILD

    @property
    def launcher(self) -> str | None:
        return launcher_in(" ".join(self.words))

    @property
    def script(self) -> str | None:
        return next((word for word in self.words if word.endswith(".py")), None)

    @property
    def script_arguments(self) -> list[str]:
        """The words after the script, or after the program if no script is named."""
        index = self.words.index(self.script) if self.script else 0
        return self.words[index + 1 :]


def find(commands: Sequence[Command]) -> TrainingCommand | None:
    """Return the command that most likely trains. Of equally likely commands, the last wins."""
    return max(reversed(list(_candidates(commands))), key=_likelihood, default=None)


def _likelihood(candidate: TrainingCommand) -> tuple[bool, bool, bool]:
    """Return the signs that a command trains, with the strongest sign first."""
    script_name = PurePath(candidate.script or "").name
    is_named_for_training = re.search(r"train|tune", script_name) is not None
    is_launched = candidate.place is Place.STEP or candidate.launcher is not None
    return is_named_for_training, is_launched, bool(candidate.words)


def _candidates(commands: Sequence[Command]) -> Iterator[TrainingCommand]:
    for outer in commands:
        if outer.program == "trap":
            continue
        candidates = [
            TrainingCommand(
                outer=outer, words=words, has_shell_parent=_has_shell_parent(command, outer)
            )
            for command in outer.walk()
            if (words := _words_from_program(command))
        ]
        yield from candidates
        if not candidates and outer.program == "srun":
            # srun may start a wrapper script, whose contents the doctor does not read.
            yield TrainingCommand(outer=outer, words=[], has_shell_parent=False)


def _words_from_program(command: Command) -> list[str]:
    """Return the words from Python or its launcher on, or none if the command does not train."""
    if command.program.endswith(".py"):
        return command.words
    searched = command.words if _WRAPPER.fullmatch(command.program) else command.words[:1]
    for index, word in enumerate(searched):
        # In `conda install python`, the word is the name of a package.
        if _PROGRAM.fullmatch(PurePath(word).name) and "install" not in command.words[:index]:
            words = command.words[index:]
            first_arguments = "".join(f"{argument} " for argument in words[1:3])
            return [] if _NOT_TRAINING.match(first_arguments) else words
    return []


def _has_shell_parent(command: Command, outer: Command) -> bool:
    if command is outer:
        return False
    # A shell replaces itself with a command that has `exec`, and with its last command.
    return command.program != "exec" and command is not outer.nested[-1]
