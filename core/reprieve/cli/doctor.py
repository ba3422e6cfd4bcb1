"""`reprieve doctor`: what would cost a checkpoint or an attempt, found beforehand."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

import attrs
import click

from reprieve.cli.common import Read, WithCommand, explained, json_option, line, plugin_options
from reprieve.cluster.detect import detect
from reprieve.cluster.preflight import signal_delivery
from reprieve.diagnostics.doctor import command as trying
from reprieve.diagnostics.doctor import folder, script
from reprieve.event import Finding
from reprieve.plugins import registry
from reprieve.settings import resolve
from reprieve.util import units

_MOST_SCRIPT_BYTES = 1 << 17
_SCRIPTS = (".sbatch", ".sh", ".slurm", ".sl", ".job", ".batch", ".bash", ".py", ".yaml", ".yml")


@click.command(
    cls=WithCommand,
    options_metavar="[OPTIONS]",
    epilog="""\b
Examples:
  reprieve doctor job.sbatch
  reprieve doctor runs/gpt --size 20GB --grace 30s
  reprieve doctor -- python train.py""",
)
@click.argument("targets", nargs=-1, metavar="[SCRIPT | FOLDER]... [-- COMMAND...]")
@click.option(
    "--grace",
    type=Read("duration", units.seconds),
    help="The time from a notice to the kill. [default: 30s]",
)
@click.option(
    "--size",
    type=Read("size", units.size),
    help="The size of a checkpoint. [default: that of the run's last]",
)
@click.option(
    "--timeout",
    type=Read("duration", units.seconds),
    default="10m",
    help="The longest that each run of COMMAND may take. [default: 10m]",
)
@json_option
@plugin_options
def doctor(
    targets: tuple[str, ...],
    command: tuple[str, ...],
    grace: float | None,
    size: int | None,
    timeout: float,
    as_json: bool,
    **flags: object,
) -> None:
    """Find what would keep a job from being saved, or from coming back.

    It reads a Slurm batch SCRIPT, tries a run's FOLDER, or runs a guarded COMMAND twice for two
    steps in a scratch folder. With none of these, it checks the job that it is run in. The exit
    status is 1 if there is anything to change.
    """
    notes: list[str] = []

    def say(note: str) -> None:
        notes.append(note)
        if not as_json:
            click.echo(line(note))

    found: list[Finding] = []
    with explained():
        os.environ.update(registry.variables(flags))
        settings, _ = resolve({"directory": "."}, os.environ)
        found += registry.check(settings)
        settings = attrs.evolve(settings, grace=grace or settings.grace)
        for target in targets:
            if _is_script(target):
                found += script.check(_read(Path(target)), settings.grace)
                say(f"read {target}")
            else:
                found += folder.check(attrs.evolve(settings, directory=target), size, say)
        if command:
            found += trying.check(command, settings, timeout, say)
        if not targets and not command:
            job, scheduler = detect()
            found += scheduler.findings(settings) + signal_delivery.check_timer(settings.grace)
            found += signal_delivery.check_init()
            say(f"checked this process, under {job.scheduler or 'no scheduler'}")

    found = list(dict.fromkeys(found))
    if as_json:
        click.echo(json.dumps({"findings": [*map(attrs.asdict, found)], "notes": notes}, indent=2))
    else:
        for finding in found:
            click.echo(
                f"\n{line(finding.check)}: {line(finding.problem)}\n  {line(finding.remedy)}"
            )
        click.echo(f"\n{len(found)} to change" if found else "nothing to change")
    raise SystemExit(bool(found) * 1)


def _is_script(target: str) -> bool:
    if os.path.exists(target):
        return not os.path.isdir(target)
    if target.lower().endswith(_SCRIPTS):
        raise click.BadParameter(f"{target} does not exist", param_hint="SCRIPT")
    return False


def _read(path: Path) -> str:
    with path.open("rb") as file:
        raw = file.read(_MOST_SCRIPT_BYTES + 1)
    text = raw.decode(errors="replace")
    why = None
    if len(raw) > _MOST_SCRIPT_BYTES:
        why = f"is longer than {_MOST_SCRIPT_BYTES} bytes; give a batch script"
    elif b"\0" in raw:
        why = "is not plain text, as sbatch needs; if it is UTF-16, save it as UTF-8"
    elif "#SBATCH" not in text.upper():
        if path.suffix == ".py":
            why = f"is no batch script; to try it, use: reprieve doctor -- python {path}"
        elif re.search(r"^\W?(#PBS|#BSUB|apiVersion:)", text, re.MULTILINE):
            why = "is not for Slurm; run `reprieve doctor` inside the job instead"
    if why:
        raise click.BadParameter(f"{path} {why}", param_hint="SCRIPT")
    return text
