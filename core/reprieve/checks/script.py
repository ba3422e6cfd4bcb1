"""What can be told from a Slurm batch script, without running it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping

import attrs

from reprieve.findings import Finding
from reprieve.schedulers import sbatch
from reprieve.schedulers.sbatch import Place, Script
from reprieve.settings import Settings

_TORCHRUN = re.compile(r"\btorchrun\b|\btorch\.distributed\.(run|launch)\b")
_ACCELERATE = re.compile(r"\baccelerate[\s-]+launch\b")
_TRAINS = re.compile(r"(?<![\w.-])(python[\d.]*|torchrun|accelerate|deepspeed)(?![\w/.=-])|\.py\b")
_ASIDE = re.compile(
    r"^(echo|printf|module|ml|conda activate|source|\.|which|cp|cat|export|pip)\s"
    r"|python[\d.]*\s+(-c|-V|--version|-m\s+(pip|venv))\b"
)
_ASSIGNMENT = re.compile(
    r"""(?:export\s+)?(\w+)=((?:"[^"]*"|'[^']*'|\$\(.*\)|`[^`]*`|[^\s"'])*)\s*"""
)
_CHANGING = re.compile(
    r"(\$\(|`)\s*(date|mktemp|uuidgen)\b|\$\{?(RANDOM|SLURM_RESTART_COUNT)\b|\$\$"
)
_SCRATCH = re.compile(r"\$\{?(SLURM_TMPDIR|TMPDIR|LOCAL_SCRATCH)\b|(?<![\w./}])/(tmp|dev/shm)/")
_OUTPUT = re.compile(
    r"""(?<![a-z])(?:run|out|save|ckpt|checkpoint|work|exp|root)[\w.-]{0,40}[= ]+["']?(\S+)"""
    r"|(?<!\S)\S*/(?:runs?|checkpoints?|ckpts?)\b"
)
_FORWARDS_TERM = re.compile(r"""\btrap\s+['"]\s*kill (-(s )?(SIG)?(TERM|15) )?"?\$""")
_LONGEST_COMMAND = 20_000


def check(text: str) -> list[Finding]:
    found = list(_check_bytes(text))
    script = sbatch.read(text.removeprefix("\ufeff"))
    found += (
        Finding("script", f"line {number} {why}", "write it as #SBATCH --option=value, at the top")
        for number, why in script.unread
    )
    limit: float | None = math.inf  # the partition's
    asked = None
    for name, value in script.options.items():
        try:
            if name == "time":
                limit = sbatch.duration(value or "")
            elif name == "signal":
                asked = sbatch.warning(value or "")
        except ValueError as error:
            found.append(Finding("script", f"sbatch cannot read --{name}={value}", str(error)))
    found += _check_requeue(script)

    command, variables = _training_command(script)
    if command is None:
        problem = "no line starts Python or srun, so the way to it is unchecked"
        return [*found, Finding("script", problem, "give the script that does")]
    place = Place.SHELL if command.startswith("exec ") else Place.CHILD
    place = Place.STEP if re.search(r"(?<![\w.-])srun\s", command) else place
    settings = _settings(variables)
    launcher = _TORCHRUN.search(command) or _ACCELERATE.search(command)
    if asked or "signal" not in script.options:
        found += sbatch.check_warning(
            asked,
            place,
            limit=limit,
            signals=settings.signals,
            torchrun=command if launcher else None,
            traps=script.traps,
        )
    if place is Place.STEP and any(map(_FORWARDS_TERM.search, script.body)):
        problem = "the script's trap passes SIGTERM to srun, which answers by killing its tasks"
        found.append(Finding("signal", problem, "drop the trap, and any B: in --signal"))
    if launcher and settings.grace > (timer := _kill_timer(command, variables)):
        problem = f"grace is {settings.grace:g} s, but torchrun kills its workers after {timer} s"
        found.append(Finding("timer", problem, "export TORCH_ELASTIC_SHUTDOWN_TIMEOUT to match"))
    return [*found, *_check_ranks(script, command, place), *_check_paths(command)]


def _check_bytes(text: str) -> Iterator[Finding]:
    if text.startswith("\ufeff"):
        problem = "the file starts with a byte order mark, so sbatch refuses it"
        yield Finding("script", problem, "save it as UTF-8 without one")
    elif not text.startswith("#!"):
        problem = "the first line names no interpreter, so sbatch refuses the file"
        yield Finding("script", problem, "make it #!/bin/bash")
    if "\r" in text:
        problem = "the file has DOS or Mac line ends, so sbatch refuses it"
        yield Finding("script", problem, "save it with Unix ones")


def _check_requeue(script: Script) -> Iterator[Finding]:
    if "no-requeue" in script.options:
        yield Finding("requeue", "--no-requeue forbids another attempt", "make it --requeue")
    elif "requeue" not in script.options:
        problem = "without --requeue, it is up to the cluster whether the job may come back"
        yield Finding("requeue", problem, "add #SBATCH --requeue")
    if not (script.options.get("open-mode") or "").lower().startswith("a"):
        yield Finding("log", "a requeue will empty the job's log", "add #SBATCH --open-mode=append")


def _training_command(script: Script) -> tuple[str | None, dict[str, str]]:
    """With the script's own variables filled in."""
    variables: dict[str, str] = {}
    commands = []
    for line in script.body:
        line = re.sub(r"""\s+#[^"']*$""", "", line[:_LONGEST_COMMAND])
        line = re.sub(r"\$\{?(\w+)\}?", lambda m: variables.get(m[1], m[0]), line)[
            :_LONGEST_COMMAND
        ]
        while match := _ASSIGNMENT.match(line):
            value = match[2].strip("\"'")
            default = re.fullmatch(r"\$\{?\w+:-(.*)\}", value)
            variables[match[1]], line = default[1] if default else value, line[match.end() :]
        if line and not _ASIDE.search(line):
            commands.append(line)
    in_steps = [line for line in commands if re.search(r"(?<![\w.-])srun\s", line)]
    training = [line for line in commands if _TRAINS.search(line)]
    launched = [line for line in training if line in in_steps or _TORCHRUN.search(line)]
    named = [line for line in launched or training if "train" in line]
    return next(reversed(named or launched or training or in_steps), None), variables


def _settings(variables: Mapping[str, str]) -> Settings:
    settings = Settings(directory=".")
    for name in ("grace", "signals"):
        try:
            settings = attrs.evolve(settings, **{name: variables[f"REPRIEVE_{name.upper()}"]})  # type: ignore[arg-type]
        except (KeyError, ValueError):
            continue  # it is not set, or only the shell can work it out
    return settings


def _flag(command: str, name: str) -> int | None:
    match = re.search(rf"--{name.replace('-', '[-_]')}[= ]+[\"']?(\d{{1,9}})\b(?!:)", command)
    return int(match[1]) if match else None


def _kill_timer(command: str, variables: Mapping[str, str]) -> int:
    given = variables.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "")
    return _flag(command, "shutdown-timeout") or (int(given) if given.isdecimal() else 30)


def _check_ranks(script: Script, command: str, place: Place) -> Iterator[Finding]:
    nodes = sbatch.count(script.options, "nodes")
    gpus = sbatch.count(script.options, "gpus-per-node") or sbatch.count(script.options, "gres")
    tasks = _flag(command, "ntasks-per-node") or sbatch.count(script.options, "ntasks-per-node")
    if (
        nodes
        and nodes > 1
        and place is not Place.STEP
        and not re.search(r"\bmpi(run|exec)\b", command)
    ):
        problem = f"the job has {nodes} nodes, and the command runs on the first alone"
        yield Finding("ranks", problem, "start it with srun")
    if not _TORCHRUN.search(command):
        return
    told = 1 if "--standalone" in command else _flag(command, "nnodes")
    if nodes and told and told != nodes:
        problem = f"the job has --nodes={nodes}, and torchrun is told of {told}"
        yield Finding("ranks", problem, "give it --nnodes=$SLURM_NNODES and a rendezvous")
    if place is Place.STEP and tasks and tasks > 1:
        problem = f"srun starts {tasks} torchruns on each node"
        yield Finding("ranks", problem, "use --ntasks-per-node=1")
    ranks = _flag(command, "nproc-per-node")
    if gpus and ranks and ranks != gpus:
        problem = f"each node has {gpus} GPUs, and torchrun starts {ranks} ranks on it"
        yield Finding("ranks", problem, f"use --nproc-per-node={gpus}")


def _check_paths(command: str) -> Iterator[Finding]:
    # A port or a rendezvous id may well be new in each attempt.
    rest = re.sub(r"--\S*(port|rdzv)[\w-]*[= ]\S+|\d?>>?\s*\S+|\|.*", "", command)
    if match := _CHANGING.search(rest):
        what = match[2] or match[0].strip("${") or "$$"
        problem = f"an argument depends on {what}, so a requeued job may not find its run folder"
        yield Finding("path", problem, "name the folder by $SLURM_JOB_ID, or give a fixed one")
    # Data is often copied to scratch on purpose.
    for match in _OUTPUT.finditer(rest):
        if _SCRATCH.match((match[1] or match[0]).rpartition("=")[2].lstrip("\"'")):
            problem = f"{match[0][:80]} is on scratch space, which is one node's alone"
            yield Finding("storage", problem, "use a filesystem that all nodes share")
            return
