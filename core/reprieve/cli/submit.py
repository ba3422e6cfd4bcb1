"""`reprieve submit`: checks its command line, and submits a batch script or prints a manifest.

The text of both is written in `cluster/submit/`.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Sequence

import click

from reprieve.cli.common import Read, WithCommand, examples, explained, line, note, plugin_options
from reprieve.cli.submit_kubernetes import checked_manifest
from reprieve.cluster import sbatch
from reprieve.cluster.submit import counts, slurm
from reprieve.cluster.submit.request import (
    Request,
    find_run,
    launcher_of,
    lead_for,
    name_for,
)
from reprieve.diagnostics.doctor import script as script_checks
from reprieve.plugins import registry
from reprieve.util import units
from reprieve.util.location import location

_EXAMPLE = "reprieve submit --nodes 2 --time 4h -- python train.py"


class _SubmitCommand(WithCommand):
    """Reads options as sbatch does. Those that are not listed below reach `submit` as `passed`."""

    def own_arguments(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            options = sbatch.options(args)
        except ValueError as error:
            raise click.UsageError(f"{error}; put -- before the command: {_EXAMPLE}", ctx) from None
        params = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        params_by_flag = {flag: param for param in params for flag in param.opts}
        for_click, for_sbatch = [], []
        for name, value in options:
            param = params_by_flag.get(f"--{name}")
            if param is None:
                for_sbatch.append((name, value))
            elif value is None and not param.is_flag:
                raise click.UsageError(f"--{name} needs a value", ctx)
            else:
                for_click.append(_argument(name, value))
        ctx.params["passed"] = for_sbatch
        return for_click


def _argument(name: str, value: str | None) -> str:
    return f"--{name}" if value is None else f"--{name}={value}"


def _read_time_limit(text: str) -> float:
    """Return the seconds in a duration of sbatch's or of Reprieve's. No limit is 0."""
    text = units.tidy(text)
    if re.fullmatch(r"\d+:\d+", text):
        # sbatch would read minutes and seconds, where people mean hours and minutes. This raises
        # the error that says so.
        return units.seconds(text)
    if re.fullmatch(r"[\d:-]+|(?i:unlimited|infinite)", text):
        return sbatch.duration(text) or 0.0
    if re.fullmatch(r"[\d.]+", text):
        raise ValueError("give a unit, as in 1.5h")
    return units.seconds(text)


def _read_lead(text: str) -> int:
    return units.whole(round(units.seconds(text)), 1, sbatch.MOST_LEAD_S)


def _read_volume(text: str) -> tuple[str, str]:
    """Return the path in the container, and the name of the claim that is mounted there."""
    match = re.fullmatch(r"([a-z0-9][a-z0-9.-]*):(/[^:]*)", text.strip())
    if match is None:
        raise ValueError("write a claim's name and a path, as in checkpoints:/runs")
    return match[2], match[1]


@click.command(
    cls=_SubmitCommand,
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
    "--spares",
    type=click.IntRange(0, 10**4),
    default=0,
    metavar="N",
    help="Ask Slurm for this many more nodes, which wait to take a lost node's place. [default: 0]",
)
@click.option(
    "--gpus-per-node",
    "gpus",
    metavar="N",
    help="The GPUs on each node. Each gets a rank. [default: none, and one rank on each node]",
)
@click.option(
    "--time",
    "limit",
    type=Read("duration", _read_time_limit),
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
    type=Read("duration", _read_lead),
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
    type=Read("claim:path", _read_volume),
    multiple=True,
    help="For Kubernetes, a persistent volume claim and where to mount it. Repeatable.",
)
@click.option(
    "--jobset",
    is_flag=True,
    help="For Kubernetes, print a JobSet, which starts again after a stop with no back-off. "
    "The cluster needs JobSet 0.10 or later.",
)
@plugin_options
def submit(
    *,
    command: tuple[str, ...],
    passed: list[sbatch.Option],
    nodes: str | None,
    spares: int,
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
    jobset: bool,
    **plugins: object,
) -> None:
    """Submit COMMAND as a job that comes back until it has finished.

    The job is warned before its time limit, saves, and is requeued. A python or torchrun command
    runs under `reprieve run`. COMMAND's arguments arrive as they are: no shell reads them.

    Any option that is not listed here goes to sbatch. Of those, Kubernetes takes --mem and -c.
    """
    _check_counts(nodes, gpus, passed)
    _check_command(command, nodes)
    if re.match(r"\w+=", command[0]):
        command = ("env", *command)  # No shell will be there to read the assignment.
    warning = _warning_in(passed)
    if warning and lead:
        raise click.UsageError("give --lead or --signal, and not both")
    try:
        run_folder = find_run(command) if run is None else location(run)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--run") from None
    with explained():
        chosen_lead = warning.lead if warning else lead or lead_for(run_folder)
        variables = registry.variables(plugins)
    _check_wandb_key(passed, [*setup, *command], is_needed=bool(plugins["wandb"]) and not image)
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
        spares=spares,
    )
    if spares:
        _check_spares(request, passed, scheduler.lower())

    if scheduler.lower() == "kubernetes":
        text = checked_manifest(request, passed, image, dict(volumes), jobset=jobset)
        click.echo(text, nl=False)
        return
    if image or volumes or jobset:
        raise click.UsageError("--image, --volume and --jobset need --scheduler kubernetes")
    if limit == 0:
        passed = [("time", "UNLIMITED"), *passed]
    # A warning that the user has not asked for is left out if it would take much of the limit.
    warn = bool(warning or lead) or not limit or sbatch.is_worthwhile(request.lead, limit)
    script = _batch_script(request, passed, warn=warn).encode(errors="surrogateescape")
    if only_print:
        click.echo(script, nl=False)
    else:
        raise SystemExit(_run_sbatch(script, slurm.options(request, passed, warn=warn)))


def _check_counts(nodes: str | None, gpus: str | None, passed: Sequence[sbatch.Option]) -> None:
    listed = [("nodes", nodes), ("gpus-per-node", gpus)]
    given = [*((name, value) for name, value in listed if value is not None), *passed]
    for name, value in given:
        try:
            counts.check(name, value)
        except ValueError as error:
            raise click.BadParameter(f"{value or ''!r}: {error}", param_hint=f"--{name}") from None
    options = dict(given)
    has_gpus_for_each = options.keys() & {"gpus-per-node", "gpus-per-task", "gres"}
    if nodes and "gpus" in options and not (has_gpus_for_each or sbatch.count(options, "nodes")):
        raise click.UsageError(
            f"with --nodes {nodes.strip()}, --gpus does not say how many ranks a node has; give "
            "--gpus-per-node, or one number of nodes"
        )


def _check_command(command: Sequence[str], nodes: str | None) -> None:
    """Refuse a command that cannot work in a submitted job."""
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
    has_slurm_variable = any("$SLURM_" in word or "${SLURM_" in word for word in command)
    # A command with -c probably starts a shell of its own, which does expand variables.
    if has_slurm_variable and "-c" not in command:
        note("warning: no shell reads the arguments, so $SLURM_ stays as it is; use reprieve.Job")


def _check_spares(request: Request, passed: Sequence[sbatch.Option], scheduler: str) -> None:
    if scheduler != "slurm":
        raise click.UsageError("--spares is for Slurm; leave it out")
    if not re.fullmatch(r"[1-9]\d{0,5}", request.nodes or "1", re.ASCII):
        raise click.BadParameter(
            f"{request.nodes!r}: with --spares, give one number", param_hint="--nodes"
        )
    if not request.under_reprieve_run():
        raise click.UsageError(
            "spares need `reprieve run`; start the command with python or torchrun, and put what "
            "comes before in --setup"
        )
    for name, _ in passed:
        # Each of these counts for the whole job, and would be spread over the spares too.
        if name.startswith("ntasks") or name == "gpus":
            raise click.UsageError(
                line(f"--{name} does not go with --spares; give --nodes and --gpus-per-node")
            )


def _check_wandb_key(
    passed: Sequence[sbatch.Option], words: Sequence[str], *, is_needed: bool
) -> None:
    """Refuse to write the key into the job, and warn if a job that needs it will not inherit it."""
    export = dict(passed).get("export") or os.environ.get("SBATCH_EXPORT") or "ALL"
    if any(re.search(r"\bWANDB_API_KEY=[\"']?\w", word) for word in (export, *words)):
        raise click.UsageError(
            "WANDB_API_KEY would be written into the job's script; export it in this shell, "
            "which the job inherits, or run `wandb login`"
        )
    if is_needed:
        from reprieve.plugins.wandb import api_key

        for finding in api_key.check_export(export):
            note(f"warning: {finding}")


def _warning_in(passed: Sequence[sbatch.Option]) -> sbatch.Warning | None:
    """Return the warning signal that the user has asked for with --signal, if any."""
    value = dict(passed).get("signal")
    try:
        return None if value is None else sbatch.warning(value)
    except ValueError as error:
        raise click.BadParameter(f"{value!r}: {error}", param_hint="--signal") from None


def _batch_script(request: Request, passed: Sequence[sbatch.Option], *, warn: bool) -> str:
    """Return the batch script, and show what `reprieve doctor` would find in it."""
    listed = [("job-name", request.name), ("nodes", request.nodes), ("gpus-per-node", request.gpus)]
    for name, value in [*listed, *passed]:
        if name == "wrap":
            raise click.UsageError(f"give the command after -- and not in --wrap: {_EXAMPLE}")
        # A line break in a directive would turn the rest of it into a command.
        if not re.fullmatch(r"[\w-]+", name, re.ASCII) or not (value or "").isprintable():
            raise click.UsageError(line(f"--{name} must be an option with one line of text"))
    # sbatch itself reports a directive that it cannot read.
    skipped_checks = {"script"}
    if not warn:
        note("the limit is too short for a warning signal, so the guard will watch the clock")
        skipped_checks.add("signal")
    with explained():
        script = slurm.script(request, passed, warn=warn)
    for finding in script_checks.check(script):
        if finding.check not in skipped_checks:
            note(f"warning: {finding}")
    return script


def _run_sbatch(script: bytes, options: Sequence[sbatch.Option]) -> int:
    """Submit the script, and return the exit status of sbatch."""
    if shutil.which("sbatch") is None:
        raise click.ClickException("sbatch is not on PATH; use a login node, or --print")
    # The options are repeated on the command line, since SBATCH_ variables win over directives.
    arguments = [_argument(name, value) for name, value in options]
    return subprocess.run(["sbatch", *arguments], input=script, check=False).returncode
