"""`reprieve doctor`, which finds what would cost a checkpoint or an attempt before it does."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs
import click

from reprieve.cli.common import (
    Read,
    WithCommand,
    examples,
    explained,
    json_option,
    line,
    plugin_options,
)
from reprieve.cluster.detect import detect
from reprieve.cluster.preflight import signal_delivery
from reprieve.diagnostics.doctor import command as command_checks
from reprieve.diagnostics.doctor import folder as folder_checks
from reprieve.diagnostics.doctor import script as script_checks
from reprieve.event import Finding
from reprieve.plugins import registry
from reprieve.settings import Settings, resolve
from reprieve.util import units

_MOST_SCRIPT_BYTES = 1 << 17
# A target that does not exist is a folder yet to be made, unless it has one of these suffixes.
_FILE_SUFFIXES = (
    ".sbatch",
    ".sh",
    ".slurm",
    ".sl",
    ".job",
    ".batch",
    ".bash",
    ".py",
    ".yaml",
    ".yml",
)


@click.command(
    cls=WithCommand,
    options_metavar="[OPTIONS]",
    epilog=examples(
        "reprieve doctor job.sbatch",
        "reprieve doctor runs/gpt --size 20GB --grace 30s",
        "reprieve doctor -- python train.py",
    ),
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
    **plugin_flags: object,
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

    findings: list[Finding] = []
    with explained():
        os.environ.update(registry.variables(plugin_flags))
        settings, _ = resolve({"directory": "."}, os.environ)
        findings += registry.check(settings)
        settings = attrs.evolve(settings, grace=grace or settings.grace)
        for target in targets:
            if _is_script(target):
                findings += script_checks.check(_read_script(Path(target)), settings.grace)
                say(f"read {target}")
            else:
                findings += folder_checks.check(attrs.evolve(settings, directory=target), size, say)
        if command:
            findings += command_checks.check(command, settings, timeout, say)
        if not targets and not command:
            findings += _check_this_process(settings, say)

    # Several checks, or both launches of a command, may come to the same finding.
    findings = list(dict.fromkeys(findings))
    if as_json:
        result = {"findings": [attrs.asdict(finding) for finding in findings], "notes": notes}
        click.echo(json.dumps(result, indent=2))
    else:
        _show(findings)
    raise SystemExit(1 if findings else 0)


def _check_this_process(settings: Settings, say: Callable[[str], None]) -> list[Finding]:
    job, scheduler = detect()
    findings = [
        *scheduler.findings(settings),
        *signal_delivery.check_timer(settings.grace),
        *signal_delivery.check_init(),
    ]
    say(f"checked this process, under {job.scheduler or 'no scheduler'}")
    return findings


def _show(findings: Sequence[Finding]) -> None:
    for finding in findings:
        click.echo(f"\n{line(finding.check)}: {line(finding.problem)}\n  {line(finding.remedy)}")
    click.echo(f"\n{len(findings)} to change" if findings else "nothing to change")


def _is_script(target: str) -> bool:
    """Return whether a target is a script rather than a folder. A missing script is an error."""
    if os.path.exists(target):
        return not os.path.isdir(target)
    if target.lower().endswith(_FILE_SUFFIXES):
        raise click.BadParameter(f"{target} does not exist", param_hint="SCRIPT")
    return False


def _read_script(path: Path) -> str:
    """Return the text of a batch script. A file that is clearly something else is an error."""

    def refusal(problem: str) -> click.BadParameter:
        return click.BadParameter(f"{path} {problem}", param_hint="SCRIPT")

    with path.open("rb") as file:
        data = file.read(_MOST_SCRIPT_BYTES + 1)
    if len(data) > _MOST_SCRIPT_BYTES:
        raise refusal(f"is longer than {_MOST_SCRIPT_BYTES} bytes; give a batch script")
    if b"\0" in data:
        raise refusal("is not plain text, as sbatch needs; if it is UTF-16, save it as UTF-8")
    text = data.decode(errors="replace")
    if "#SBATCH" not in text.upper():
        if path.suffix == ".py":
            raise refusal(
                f"is not a batch script; to try it, use: reprieve doctor -- python {path}"
            )
        if re.search(r"^\W?(#PBS|#BSUB|apiVersion:)", text, re.MULTILINE):
            raise refusal("is not for Slurm; run `reprieve doctor` inside the job instead")
    return text
