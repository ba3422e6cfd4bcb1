"""`reprieve submit`: from a command line to a batch script or a manifest."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Sequence

import click

from reprieve.cli.common import Read, WithCommand, examples, explained, line, plugin_options
from reprieve.cluster import sbatch
from reprieve.cluster.submit import kubernetes, slurm
from reprieve.cluster.submit.request import Request, find_run, launcher_of, lead_for, name_for
from reprieve.diagnostics.doctor import script as script_checks
from reprieve.plugins import registry
from reprieve.util import units
from reprieve.util.location import location

_EXAMPLE = "reprieve submit --nodes 2 --time 4h -- python train.py"


class _Submit(WithCommand):
    """Options are read as sbatch reads them. Those that are not this command's pass through."""

    def own_arguments(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            options = sbatch.options(args)
        except ValueError as error:
            raise click.UsageError(f"{error}; put -- before the command: {_EXAMPLE}", ctx) from None
        params = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        known = {name for param in params for name in param.opts}
        ctx.params["passed"] = [each for each in options if f"--{each[0]}" not in known]
        own = [(f"--{name}", value) for name, value in options if f"--{name}" in known]
        switches = {name for param in params if param.is_flag for name in param.opts}
        for name, value in own:
            if value is None and name not in switches:
                raise click.UsageError(f"{name} needs a value", ctx)
        return [name if value is None else f"{name}={value}" for name, value in own]


def _limit(text: str) -> float:
    text = units.tidy(text)
    if re.fullmatch(r"\d+:\d+", text):
        return units.seconds(text)  # which says that it is ambiguous
    if re.fullmatch(r"[\d:-]+|(?i:unlimited|infinite)", text):
        return sbatch.duration(text) or 0.0
    if re.fullmatch(r"[\d.]+", text):
        raise ValueError("give a unit, as in 1.5h")
    return units.seconds(text)


def _lead(text: str) -> int:
    return units.whole(round(units.seconds(text)), 1, sbatch.MOST_LEAD_S)


def _volume(text: str) -> tuple[str, str]:
    match = re.fullmatch(r"([a-z0-9][a-z0-9.-]*):(/[^:]*)", text.strip())
    if match is None:
        raise ValueError("write a claim's name and a path, as in checkpoints:/runs")
    return match[2], match[1]


@click.command(
    cls=_Submit,
    options_metavar="[OPTIONS] -- COMMAND...",
    epilog=examples(
        _EXAMPLE,
        "reprieve submit --gpus-per-node 8 --partition gpu -- python train.py",
        "reprieve submit --setup 'module load cuda' --print -- python train.py",
        "reprieve submit --scheduler kubernetes --image example.com/train:1 \\",
        "  --volume checkpoints:/runs -- python train.py /runs/gpt",
    ),
)
@click.option("--nodes", metavar="N", help="The number of nodes, or of pods. [default: 1]")
@click.option(
    "--gpus-per-node",
    "gpus",
    metavar="N",
    help="The GPUs on each node. Each gets a rank. [default: none, and one rank on each node]",
)
@click.option(
    "--time",
    "limit",
    type=Read("duration", _limit),
    help="The time limit of each attempt: 4h, 04:00:00, or a number of minutes. "
    "[default: the partition's, or none for Kubernetes]",
)
@click.option("--job-name", "name", metavar="NAME", help="The job's name. [default: the script's]")
@click.option(
    "--setup",
    multiple=True,
    metavar="LINE",
    help="A line of shell to run before COMMAND. If it fails, the job ends. Repeatable.",
)
@click.option(
    "--retries",
    type=click.IntRange(0, 10**6),
    default=2,
    metavar="N",
    help="How often the job is requeued after a failure. A preemption is no failure. [default: 2]",
)
@click.option(
    "--lead",
    type=Read("duration", _lead),
    help="The time from the warning to the kill, which is also the run's grace. "
    "[default: 60s, or more if the run's steps and saves have needed it]",
)
@click.option(
    "--run",
    metavar="FOLDER",
    help="The run whose history gives the default of --lead. "
    "[default: a run's folder among COMMAND's arguments]",
)
@click.option(
    "--print", "only_print", is_flag=True, help="Print the batch script, and submit nothing."
)
@click.option(
    "--scheduler",
    type=click.Choice(["slurm", "kubernetes"], case_sensitive=False),
    default="slurm",
    help="For Kubernetes, a manifest is printed for kubectl apply. [default: slurm]",
)
@click.option("--image", metavar="IMAGE", help="The container's image, which Kubernetes requires.")
@click.option(
    "--volume",
    "volumes",
    type=Read("claim:path", _volume),
    multiple=True,
    help="For Kubernetes, a persistent volume claim and where to mount it. Repeatable.",
)
@plugin_options
def submit(
    *,
    command: tuple[str, ...],
    passed: list[sbatch.Option],
    nodes: str | None,
    gpus: str | None,
    limit: float | None,
    name: str | None,
    setup: tuple[str, ...],
    retries: int,
    lead: int | None,
    run: str | None,
    only_print: bool,
    scheduler: str,
    image: str | None,
    volumes: tuple[tuple[str, str], ...],
    **plugins: object,
) -> None:
    """Submit COMMAND as a job that comes back until it has finished.

    The job is warned before its time limit, saves, and is requeued. A python or torchrun command
    runs under `reprieve run`. COMMAND's arguments arrive as they are: no shell reads them.

    Any option that is not listed here goes to sbatch. Of those, Kubernetes takes --mem and -c.
    """
    command = _checked(command, nodes)
    asked = _warning_in(passed)
    if asked and lead:
        raise click.UsageError("give --lead or --signal, and not both")
    try:
        place = find_run(command) if run is None else location(run)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--run") from None
    with explained():
        chosen_lead = asked.lead if asked else lead or lead_for(place)
        variables = registry.variables(plugins)
    _check_key(passed, [*setup, *command], wanted=bool(plugins["wandb"]) and not image)
    request = Request(
        command=command,
        name=name or name_for(command),
        nodes=nodes and nodes.strip(),
        gpus=gpus and gpus.strip(),
        limit=limit or None,
        lead=max(1, chosen_lead),
        setup=[re.sub(r"\r\n?", "\n", code) for code in setup],
        retries=retries,
        variables=variables,
    )
    if scheduler.lower() == "kubernetes":
        click.echo(_manifest(request, passed, image, dict(volumes)), nl=False)
        return
    if image or volumes:
        raise click.UsageError("--image and --volume need --scheduler kubernetes")
    if limit == 0:
        passed = [("time", "UNLIMITED"), *passed]
    warn = bool(asked or lead) or not limit or sbatch.is_worthwhile(request.lead, limit)
    text = _script(request, passed, warn=warn)
    if only_print:
        click.echo(text.encode(errors="surrogateescape"), nl=False)
        return
    if shutil.which("sbatch") is None:
        raise click.ClickException("sbatch is not on PATH; use a login node, or --print")
    raw = text.encode(errors="surrogateescape")
    # Again on the command line, since SBATCH_ variables win over a script's directives.
    chosen = slurm.options(request, passed, warn=warn)
    flags = [f"--{name}" + ("" if value is None else f"={value}") for name, value in chosen]
    raise SystemExit(subprocess.run(["sbatch", *flags], input=raw, check=False).returncode)


def _checked(command: tuple[str, ...], nodes: str | None) -> tuple[str, ...]:
    if not command or not command[0] or command[0].startswith("-"):
        raise click.UsageError(f"give the command after --, as in: {_EXAMPLE}")
    if os.path.basename(command[0]) in ("srun", "sbatch", "mpirun", "mpiexec"):
        raise click.UsageError(
            f"leave {command[0]} out, as the script starts the ranks: {_EXAMPLE}"
        )
    if len(command) == 1 and " " in command[0] and not os.path.exists(command[0]):
        raise click.UsageError(f"give the command without quotes around it: {_EXAMPLE}")
    launcher = launcher_of(command)
    if launcher in ("accelerate", "deepspeed") and nodes not in (None, "1"):
        raise click.UsageError(
            f"{launcher}'s launcher cannot be told where its nodes are; start the script with "
            "python, which gives it the same variables"
        )
    if any("$SLURM_" in word or "${SLURM_" in word for word in command) and "-c" not in command:
        _note("warning: no shell reads the arguments, so $SLURM_ stays as it is; use reprieve.Job")
    return ("env", *command) if re.match(r"\w+=", command[0]) else command


def _check_key(passed: Sequence[sbatch.Option], words: Sequence[str], *, wanted: bool) -> None:
    export = dict(passed).get("export") or os.environ.get("SBATCH_EXPORT") or "ALL"
    if any(re.search(r"\bWANDB_API_KEY=[\"']?\w", word) for word in (export, *words)):
        raise click.UsageError(
            "WANDB_API_KEY would be written into the job's script; export it in this shell, "
            "which the job inherits, or run `wandb login`"
        )
    if wanted:
        from reprieve.plugins.wandb import api_key

        for finding in api_key.check_export(export):
            _note(f"warning: {finding}")


def _warning_in(passed: Sequence[sbatch.Option]) -> sbatch.Warning | None:
    given = dict(passed).get("signal")
    try:
        return None if given is None else sbatch.warning(given)
    except ValueError as error:
        raise click.BadParameter(f"{given!r}: {error}", param_hint="--signal") from None


def _note(text: str) -> None:
    click.echo(f"reprieve: {line(text)}", err=True)


def _script(request: Request, passed: Sequence[sbatch.Option], *, warn: bool) -> str:
    own = [("job-name", request.name), ("nodes", request.nodes), ("gpus-per-node", request.gpus)]
    for name, value in [*own, *passed]:
        if name == "wrap":
            raise click.UsageError(f"give the command after -- and not in --wrap: {_EXAMPLE}")
        if not re.fullmatch(r"[\w-]+", name, re.ASCII) or not (value or "").isprintable():
            raise click.UsageError(line(f"--{name} must be an option with one line of text"))
    if not warn:
        _note("the limit is too short for a warning signal, so the guard will watch the clock")
    text = slurm.script(request, passed, warn=warn)
    for finding in script_checks.check(text):
        if finding.check != "script" and (warn or finding.check != "signal"):
            _note(f"warning: {finding}")
    return text


def _manifest(
    request: Request, passed: Sequence[sbatch.Option], image: str | None, volumes: dict[str, str]
) -> str:
    requests: dict[str, str] = {}
    for name, value in passed:
        amount = re.fullmatch(r"([1-9]\d{0,8})([KMGT]?)B?", (value or "").strip().upper())
        if name not in ("mem", "cpus-per-task"):
            raise click.UsageError(line(f"--{name} is not an option for Kubernetes"))
        if amount is None or (name != "mem" and amount[2]):
            raise click.UsageError(f"give --{name} as sbatch takes it, such as --mem 32G -c 8")
        requests |= (
            {"memory": f"{amount[1]}{amount[2] or 'M'}i"} if name == "mem" else {"cpu": amount[1]}
        )
    if not request.supervised() and (request.launcher or request.gpus not in (None, "1")):
        raise click.UsageError(
            "a pod's ranks need `reprieve run`, which passes on their exit status; start the "
            "command with python or torchrun, and put what comes before in --setup"
        )
    if not image or len(image.split()) != 1:
        raise click.UsageError("give the container's image, as in --image example.com/train:1")
    for flag, value in (("--nodes", request.nodes), ("--gpus-per-node", request.gpus)):
        if value is not None and not re.fullmatch(r"[1-9]\d{0,4}", value, re.ASCII):
            raise click.BadParameter(f"{value!r}: give a number from 1 to 99999", param_hint=flag)
    # With its index, it is a pod's host name.
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,55}[a-z0-9])?", request.name):
        raise click.BadParameter(
            f"{request.name!r}: use up to 57 small letters, digits and dashes, and a letter first",
            param_hint="--job-name",
        )
    if not volumes:
        _note("there is no --volume, so the run's folder has to be in an object store")
    return kubernetes.manifest(request, image.strip(), volumes, requests)
