"""What can be told from a Slurm batch script, without running it."""

from __future__ import annotations

import contextlib
import math
import re
import signal
from collections.abc import Iterator, Mapping, Sequence

from reprieve.cluster import sbatch
from reprieve.cluster.sbatch import Place
from reprieve.diagnostics.doctor import find_command, shell
from reprieve.diagnostics.doctor.find_command import Training
from reprieve.diagnostics.doctor.shell import Call
from reprieve.event import Finding
from reprieve.settings import Settings, resolve, suggest

Options = Mapping[str, str | None]

_COUNTS = ("nodes", "ntasks", "ntasks-per-node", "cpus-per-task", "gpus-per-node", "gres", "mem")
_CHANGING = re.compile(
    r"(?:\$\(|`)\s*(date|mktemp|uuidgen)\b|\$\{?(RANDOM|SLURM_RESTART_COUNT)\b|\$\$"
)
_SCRATCH = re.compile(r"\$\{?(SLURM_TMPDIR|TMPDIR|LOCAL_SCRATCH)\b|/(tmp|dev/shm)(/|$)")
_OUTPUT = re.compile(r"out|save|ckpt|checkpoint|(run|work|exp|root|model).?(dir|folder|path)")
_RUNS = re.compile(r"(^|/)(runs?|checkpoints?|ckpts?|out|outputs?)(/|$)")


def check(text: str, grace: float | None = None) -> list[Finding]:
    """`grace` is the guard's, if the script does not export one."""
    found = list(_check_bytes(text))
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    script, reader = sbatch.read(text), shell.Reader()
    calls, variables = reader.read(text), reader.variables
    found += (
        Finding("script", f"line {number} {why}", "write it as #SBATCH --option=value, at the top")
        for number, why in script.unread
    )
    found += _check_values(script.options)
    settings = _settings(variables, grace)
    found += _check_requeue(script.options, settings, calls)
    command = find_command.find(calls)
    if command is None:
        problem = "no line starts Python or srun, so the way to it is unchecked"
        return [*found, Finding("script", problem, "give the script that does")]
    with contextlib.suppress(ValueError):  # which has been reported
        found += _check_warning(script.options, command, calls, settings)
        found += _check_timers(script.options, command, variables, settings)
    if command.outer.overwrites:
        found.append(Finding("log", "a requeue will empty the command's log", "write >> for >"))
    return [*found, *_check_ranks(script.options, command, variables), *_check_paths(command)]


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


def _check_values(options: Options) -> Iterator[Finding]:
    for name, value in options.items():
        problem = f"sbatch cannot read --{name[:40]}={(value or '')[:40]}"
        try:
            {"time": sbatch.duration, "signal": sbatch.warning}.get(name, str)(value or "")
        except ValueError as error:
            yield Finding("script", problem, str(error))
        if name in _COUNTS and "$" in (value or ""):
            yield Finding("script", problem, "no shell reads a directive, so write the value out")
        for known in sbatch.KNOWN:
            if name != known and sorted(name.replace("_", "-").lower()) == sorted(known):
                yield Finding("script", problem, suggest(name, [known]))


def _settings(variables: Mapping[str, str], grace: float | None) -> Settings:
    given: dict[str, object] = {"directory": ".", "grace": grace or 30}
    environ: dict[str, str] = {}
    for name in ("REPRIEVE_GRACE", "REPRIEVE_SIGNALS", "REPRIEVE_REQUEUE"):
        with contextlib.suppress(KeyError, ValueError):  # only the shell can work it out
            resolve(given, {name: variables[name]})
            environ[name] = variables[name]
    return resolve(given, environ)[0]


def _check_requeue(
    options: Options, settings: Settings, calls: Sequence[Call]
) -> Iterator[Finding]:
    if "no-requeue" in options:
        yield Finding("requeue", "--no-requeue forbids another attempt", "make it --requeue")
    elif "requeue" not in options:
        problem = "without --requeue, it is up to the cluster whether the job may come back"
        yield Finding("requeue", problem, "add #SBATCH --requeue")
    if not settings.requeue:
        yield Finding("requeue", "REPRIEVE_REQUEUE turns the requeue off", "take it out")
    on_term = find_command.traps(calls, signal.SIGTERM) or []
    if any(c.words[:2] == ["scontrol", "requeue"] and len(c.words) < 4 for c in on_term):
        problem = "the script requeues on SIGTERM, which undoes scancel"
        yield Finding("requeue", problem, "drop the trap, as the guard requeues")
    if not (options.get("open-mode") or "").lower().startswith("a"):
        yield Finding("log", "a requeue will empty the job's log", "add #SBATCH --open-mode=append")


def _asked(options: Options) -> sbatch.Warning | None:
    return sbatch.warning(options["signal"] or "") if "signal" in options else None


def _check_warning(
    options: Options, command: Training, calls: Sequence[Call], settings: Settings
) -> Iterator[Finding]:
    asked, place = _asked(options), command.place
    handler = find_command.traps(calls, asked.signal) if asked and asked.to_shell else None
    # A shell runs a trap only between commands, or in `wait`.
    passed = find_command.passed_on(handler or []) if command.outer.background else None
    ignored = (
        asked is not None and find_command.traps(command.outer.inner, asked.signal) is not None
    )
    yield from sbatch.check_warning(
        asked,
        place,
        limit=sbatch.duration(options["time"] or "") if "time" in options else math.inf,
        signals=settings.signals,
        torchrun=" ".join(command.own)
        if command.launcher in ("torchrun", "accelerate") and not ignored
        else None,
        traps=passed is not None,
    )
    if (
        passed is signal.SIGTERM
        and place is Place.STEP
        and handler
        and handler[0].program != "scancel"
    ):
        problem = "the script's trap passes SIGTERM to srun, which answers by killing its tasks"
        yield Finding("signal", problem, "drop the trap, and the B: in --signal")
    elif passed and sum(call.program == "wait" for call in [*calls, *(handler or [])]) < 2:
        problem = "`wait` returns at the signal, so the script ends during the save"
        yield Finding("signal", problem, "wait once more in the trap")
    if asked and not asked.to_shell and place is Place.STEP and not (command.is_last or ignored):
        problem = f"the shell between srun and Python dies of {asked.signal.name}"
        yield Finding("shell", problem, "start Python with exec")


def _flag(words: Sequence[str], *names: str) -> int | None:
    flags = "|".join(name.replace("-", "[-_]") for name in names)
    match = re.search(rf"(?<!\S)(?:{flags})[= ]?(\d{{1,9}})(?!\S)", " ".join(words))
    return int(match[1]) if match else None


def _check_timers(
    options: Options, command: Training, variables: Mapping[str, str], settings: Settings
) -> Iterator[Finding]:
    said = f"grace is {settings.grace:g} s, but"
    if (asked := _asked(options)) and asked.lead < settings.grace:
        problem = f"{said} the warning may come only {asked.lead} s before the limit"
        yield Finding("timer", problem, "lengthen the lead in --signal, or shorten grace")
    if command.launcher == "accelerate" and _flag(command.own, "--num-processes") == 1:
        problem = f"{said} accelerate launch kills a lone worker 5 s after SIGTERM"
        yield Finding("timer", problem, "start it with python")
    elif command.launcher in ("torchrun", "accelerate"):
        exported = f"--shutdown-timeout={variables.get('TORCH_ELASTIC_SHUTDOWN_TIMEOUT', 30)}"
        timer = _flag([*command.own, exported], "--shutdown-timeout")
        if timer is not None and timer < settings.grace:
            problem = f"{said} torchrun kills its workers after {timer} s"
            yield Finding("timer", problem, "export TORCH_ELASTIC_SHUTDOWN_TIMEOUT to match")


def _check_ranks(
    options: Options, command: Training, variables: Mapping[str, str]
) -> Iterator[Finding]:
    own, launcher = command.own, command.launcher
    srun = command.outer.words[: len(command.outer.words) - len(own) or None]
    nodes = _flag(srun, "--nodes", "-N") or sbatch.count(options, "nodes") or 1
    spreads = command.outer.program in ("mpirun", "mpiexec") or launcher == "deepspeed"
    if nodes > 1 and command.place is not Place.STEP and not spreads:
        problem = f"the job has {nodes} nodes, and the command runs on the first alone"
        yield Finding("ranks", problem, "start it with srun")
        return
    tasks = (
        _flag(srun, "--ntasks-per-node")
        or (_flag(srun, "--ntasks", "-n") or 0) // nodes
        or sbatch.count(options, "ntasks-per-node")
        or (sbatch.count(options, "ntasks") or 0) // nodes
        or 1
    )
    if launcher and tasks > 1 and command.place is Place.STEP:
        problem = f"srun starts {launcher} {tasks} times on each node"
        yield Finding("ranks", problem, "use --ntasks-per-node=1")
    devices = _flag(own, "--devices", r"--trainer\.devices")
    if not launcher and command.place is Place.STEP and devices not in (None, tasks):
        problem = f"the script is given {devices} devices, and srun starts {tasks} on each node"
        yield Finding("ranks", problem, f"use --ntasks-per-node={devices}")
    told = _flag(own, "--nnodes", "--num-machines")
    unset = "PET_NNODES" not in variables and not any(w.startswith("--nnode") for w in own)
    if "--standalone" in own or (launcher == "torchrun" and unset):
        told = 1
    if told not in (None, nodes):
        problem = f"the job has --nodes={nodes}, and {launcher} is told of {told}"
        yield Finding("ranks", problem, "give it $SLURM_NNODES, and a rendezvous")
    gpus = sbatch.count(options, "gpus-per-node") or sbatch.count(options, "gres")
    if gpus and (ranks := _flag(own, "--nproc-per-node")) not in (None, gpus):
        problem = f"each node has {gpus} GPUs, and {launcher} starts {ranks} ranks on it"
        yield Finding("ranks", problem, f"use --nproc-per-node={gpus}")


def _check_paths(command: Training) -> Iterator[Finding]:
    words, outputs = command.arguments, []
    for before, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        if not equals or "$" in name:
            name, value = before if before.startswith("-") else "", word
        named = _OUTPUT.search(name.lower()) and "data" not in name
        if not value.startswith("-") and (named or (not name and _RUNS.search(value))):
            outputs.append(
                value if value[:1] in "/$~" else f"{command.outer.directory or '.'}/{value}"
            )
    for path in outputs:
        if match := _CHANGING.search(path):
            what = match[1] or match[2] or "$$"
            problem = f"{path[:80]} depends on {what}, so a requeued job will not find it"
            yield Finding("path", problem, "name the folder by $SLURM_JOB_ID, or give a fixed one")
        if _SCRATCH.match(path):
            problem = f"{path[:80]} is on scratch space, which is one node's alone"
            yield Finding("storage", problem, "use a filesystem that all nodes share")
