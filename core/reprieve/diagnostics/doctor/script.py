"""Checks a Slurm batch script without running it.

This module checks the file, its directives, the requeue and the paths. `script_signals` checks that
a notice gets through in time, and `script_ranks` that the ranks match the allocation.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import signal
from collections.abc import Iterator, Mapping, Sequence

from reprieve.cluster import sbatch
from reprieve.diagnostics.doctor import find_command, script_ranks, script_signals, shell
from reprieve.diagnostics.doctor.find_command import TrainingCommand
from reprieve.diagnostics.doctor.script_flags import Directives
from reprieve.diagnostics.doctor.shell import Command
from reprieve.event import Finding
from reprieve.settings import Settings, resolve, suggest

# sbatch refuses a variable as the value of these options.
_NUMERIC_OPTIONS = (
    "nodes",
    "ntasks",
    "ntasks-per-node",
    "cpus-per-task",
    "gpus-per-node",
    "gres",
    "mem",
)
# A path with one of these in it differs from one attempt to the next.
_CHANGING = re.compile(
    r"(?:\$\(|`)\s*(?P<program>date|mktemp|uuidgen)\b"
    r"|\$\{?(?P<variable>RANDOM|SLURM_RESTART_COUNT)\b"
    r"|\$\$"
)
_NODE_LOCAL = re.compile(r"\$\{?(SLURM_TMPDIR|TMPDIR|LOCAL_SCRATCH)\b|/(tmp|dev/shm)(/|$)")
# An argument is taken for the run's folder by the name of its flag, or else by its own looks.
_OUTPUT_FLAG = re.compile(r"out|save|ckpt|checkpoint|(run|work|exp|root|model).?(dir|folder|path)")
_OUTPUT_PATH = re.compile(r"(^|/)(runs?|checkpoints?|ckpts?|out|outputs?)(/|$)")


def check(text: str, grace: float | None = None) -> list[Finding]:
    """Return what is wrong with a script. `grace` applies unless the script exports its own."""
    findings = list(_check_file_format(text))
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    header = sbatch.read(text)
    directives = header.options
    interpreter = shell.Interpreter()
    commands = interpreter.commands_in(text)
    variables = interpreter.variables
    settings = _guard_settings(variables, grace)

    for number, problem in header.unread:
        remedy = "write it as #SBATCH --option=value, at the top"
        findings.append(Finding("script", f"line {number} {problem}", remedy))
    findings += _check_directives(directives)
    findings += _check_requeue(directives, settings, commands)

    training = find_command.find(commands)
    if training is None:
        problem = "no line starts Python or srun, so the training command could not be checked"
        return [*findings, Finding("script", problem, "give the script that starts the training")]
    # A bad --signal or --time raises ValueError here, and `_check_directives` has reported it.
    with contextlib.suppress(ValueError):
        findings += script_signals.check_delivery(directives, training, commands, settings)
        findings += script_signals.check_timers(directives, training, variables, settings)
    if training.outer.overwrites_file:
        problem = "a requeue will empty the command's log"
        findings.append(Finding("log", problem, "redirect its output with >> in place of >"))
    findings += script_ranks.check(directives, training, variables)
    findings += _check_paths(training)
    return findings


def _check_file_format(text: str) -> Iterator[Finding]:
    if text.startswith("\ufeff"):
        problem = "the file starts with a byte order mark, so sbatch refuses it"
        yield Finding("script", problem, "save it as UTF-8 without one")
    elif not text.startswith("#!"):
        problem = "the first line names no interpreter, so sbatch refuses the file"
        yield Finding("script", problem, "make it #!/bin/bash")
    if "\r" in text:
        problem = "the file has DOS or Mac line ends, so sbatch refuses it"
        yield Finding("script", problem, "save it with Unix line ends")


def _check_directives(directives: Directives) -> Iterator[Finding]:
    for name, value in directives.items():
        value = value or ""
        problem = f"sbatch cannot read --{name[:40]}={value[:40]}"
        try:
            if name == "time":
                sbatch.duration(value)
            elif name == "signal":
                sbatch.warning(value)
        except ValueError as error:
            yield Finding("script", problem, str(error))
        if name in _NUMERIC_OPTIONS and "$" in value:
            remedy = "variables are not expanded in #SBATCH lines, so write the value out"
            yield Finding("script", problem, remedy)
        # sbatch has many options that are not known here. So a name counts as misspelt only if it
        # differs from a known name in its case, its underscores or the order of its letters.
        letters = sorted(name.replace("_", "-").lower())
        for known in sbatch.KNOWN:
            if name != known and letters == sorted(known):
                yield Finding("script", problem, suggest(name, [known]))


def _guard_settings(variables: Mapping[str, str], grace: float | None) -> Settings:
    """Return the settings that a guard would have under the script's variables."""
    arguments: dict[str, object] = {"directory": ".", "grace": grace or 30}
    environ: dict[str, str] = {}
    for name in ("REPRIEVE_GRACE", "REPRIEVE_SIGNALS", "REPRIEVE_REQUEUE"):
        if name in variables:
            # A value that cannot be read is left out, since the shell may yet expand it.
            with contextlib.suppress(ValueError):
                resolve(arguments, {name: variables[name]})
                environ[name] = variables[name]
    settings, _ = resolve(arguments, environ)
    return settings


def _check_requeue(
    directives: Directives, settings: Settings, commands: Sequence[Command]
) -> Iterator[Finding]:
    if "no-requeue" in directives:
        yield Finding("requeue", "--no-requeue forbids another attempt", "make it --requeue")
    elif "requeue" not in directives:
        problem = "without --requeue, it is up to the cluster whether the job may come back"
        yield Finding("requeue", problem, "add #SBATCH --requeue")
    if not settings.requeue:
        yield Finding("requeue", "REPRIEVE_REQUEUE turns the requeue off", "take it out")
    on_sigterm = script_signals.trap_for(signal.SIGTERM, commands) or []
    if any(map(_is_plain_requeue, on_sigterm)):
        problem = "the script requeues on SIGTERM, which undoes scancel"
        yield Finding("requeue", problem, "drop the trap, as the guard requeues")
    if not (directives.get("open-mode") or "").lower().startswith("a"):
        yield Finding("log", "a requeue will empty the job's log", "add #SBATCH --open-mode=append")


def _is_plain_requeue(command: Command) -> bool:
    """Return whether a command is `scontrol requeue`, followed by no more than a job id."""
    return command.words[:2] == ["scontrol", "requeue"] and len(command.words) <= 3


def _check_paths(training: TrainingCommand) -> Iterator[Finding]:
    """Check that a requeued job will find its output folders again, on any node."""
    for path in _output_paths(training):
        if match := _CHANGING.search(path):
            cause = match["program"] or match["variable"] or "$$"
            problem = f"{path[:80]} depends on {cause}, so a requeued job will not find it"
            yield Finding("path", problem, "name the folder by $SLURM_JOB_ID, or give a fixed one")
        if _NODE_LOCAL.match(path):
            problem = f"{path[:80]} is on scratch space, which other nodes cannot see"
            yield Finding("storage", problem, "use a filesystem that all nodes share")


def _output_paths(training: TrainingCommand) -> Iterator[str]:
    """Yield the script's arguments that look like the place for its checkpoints."""
    for previous, word in itertools.pairwise(["", *training.script_arguments]):
        flag, equals, value = word.partition("=")
        if not equals or "$" in flag:
            flag = previous if previous.startswith("-") else ""
            value = word
        if value.startswith("-"):
            continue
        if flag:
            is_output = bool(_OUTPUT_FLAG.search(flag.lower())) and "data" not in flag
        else:
            is_output = bool(_OUTPUT_PATH.search(value))
        if not is_output:
            continue
        if not value or value.startswith(("/", "$", "~")):
            yield value
        else:
            yield f"{training.outer.directory or '.'}/{value}"
