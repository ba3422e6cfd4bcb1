"""`reprieve drill`: its options, and its results as text or as JSON."""

from __future__ import annotations

import json
import re
import shlex
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import click

from reprieve.cli.common import Read, WithCommand, examples, explained, json_option, line, table
from reprieve.diagnostics.drill.comparison import Comparison
from reprieve.diagnostics.drill.faults import FEWEST_STEPS, KINDS
from reprieve.diagnostics.drill.results import DrillFailure, FaultResult, Results
from reprieve.diagnostics.drill.runner import run_drill
from reprieve.diagnostics.drill.traced_run import Command
from reprieve.settings import suggest
from reprieve.util import units
from reprieve.util.units import show_seconds

_EXAMPLE = "reprieve drill -- python train.py"
_MAX_STEPS = 100_000
_DEFAULT_TIMEOUT = "10m"
_MAX_CHANGES_IN_TEXT = 4
_MAX_CHANGES_IN_JSON = 100


def _parse_faults(text: str) -> list[str]:
    """Return the kinds of fault that `text` names, in the order of `KINDS`."""
    names = [name for name in re.split(r"[\s,;]+", units.tidy(text).lower()) if name]
    if not names:
        raise ValueError(f"there is no fault in this list; {suggest('', KINDS)}")
    for name in names:
        if name not in KINDS:
            raise ValueError(f"{name!r} is no fault; {suggest(name, KINDS)}")
    return [name for name in KINDS if name in names]


def _parse_tolerance(text: str) -> float:
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:[eE]-?\d+)?) ?(%?)", units.tidy(text))
    if match:
        number, percent_sign = match.groups()
        tolerance = float(number) / 100 if percent_sign else float(number)
        if tolerance < 1:
            return tolerance
    raise ValueError("give a relative difference below 1, such as 1e-3 or 0.1%")


class _DrillCommand(WithCommand):
    def own_arguments(self, ctx: click.Context, args: list[str]) -> list[str]:
        command = ctx.params["command"]
        wants_help = "-h" in args or "--help" in args
        if not (command and command[0]) and not wants_help:
            raise click.UsageError(f"give the command after --, as in: {_EXAMPLE}", ctx)
        return args


@click.command(
    cls=_DrillCommand,
    options_metavar="[OPTIONS] -- COMMAND...",
    epilog=examples(
        _EXAMPLE,
        "reprieve drill --tolerance 1e-3 -- torchrun --nproc-per-node 2 train.py",
        "reprieve drill --faults kill,last --steps 500 -- accelerate launch train.py",
    ),
)
@click.option(
    "--steps",
    type=Read("number", lambda text: units.whole(text, FEWEST_STEPS, _MAX_STEPS)),
    help="How many steps each run takes. [default: 30, or up to 200 to pass an epoch's end]",
)
@click.option(
    "--seed",
    type=Read("number", lambda text: units.whole(text, 0)),
    default="0",
    help="Picks each fault's step and rank. [default: 0]",
)
@click.option(
    "--faults",
    type=Read("list", _parse_faults),
    help="The faults to try, separated by commas: "
    + ", ".join(f"{name} ({description})" for name, description in KINDS.items())
    + ". [default: every one]",
)
@click.option(
    "--tolerance",
    type=Read("number", _parse_tolerance),
    default="0",
    help="A relative difference that passes, for non-deterministic kernels. [default: 0]",
)
@click.option(
    "--ignore",
    multiple=True,
    metavar="PATH",
    help="A part of the state that may differ, in which * is any text. Repeatable.",
)
@click.option(
    "--grace",
    type=Read("duration", units.seconds),
    help="The time from a notice to the kill. [default: the guard's own grace]",
)
@click.option(
    "--timeout",
    type=Read("duration", units.seconds),
    default=_DEFAULT_TIMEOUT,
    help="How long COMMAND may take no step before it counts as hung. "
    f"[default: {_DEFAULT_TIMEOUT}]",
)
@json_option
def drill(
    *,
    command: tuple[str, ...],
    steps: int | None,
    seed: int,
    faults: list[str] | None,
    tolerance: float,
    ignore: tuple[str, ...],
    grace: float | None,
    timeout: float,
    as_json: bool,
) -> None:
    """Show that a guarded COMMAND resumes exactly, or why it does not.

    It runs COMMAND in a scratch folder, undisturbed and then with notices and kills, and compares
    the two at every step. The exit status is 1 if it does not pass.
    """
    if len(command) == 1 and " " in command[0] and not Path(command[0]).exists():
        raise click.UsageError(f"give the command without quotes around it: {_EXAMPLE}")
    _exit_cleanly_on_signals()
    ignored = [pattern.strip().strip("/") for pattern in ignore]
    # The scratch folder is in the working directory, because /tmp may be too small and the ranks
    # may be on other nodes.
    with (
        explained(),
        tempfile.TemporaryDirectory(
            prefix=".reprieve-drill-", dir=Path.cwd(), ignore_cleanup_errors=True
        ) as folder,
    ):
        results = run_drill(
            Command(
                arguments=command,
                variables={} if grace is None else {"REPRIEVE_GRACE": f"{grace:f}"},
                folder=Path(folder),
                timeout_s=timeout,
                show_progress=lambda text: click.echo(line(text), err=True),
            ),
            steps=steps,
            seed=seed,
            kinds=faults or list(KINDS),
            comparison=Comparison(tolerance=tolerance, ignored=ignored),
        )
    is_usable_limit = results.step_limit is not None and results.step_limit >= FEWEST_STEPS
    options = {
        "seed": seed,
        "steps": results.step_limit if is_usable_limit else None,
        "faults": ",".join(faults) if faults else None,
        "tolerance": tolerance or None,
        "grace": None if grace is None else f"{grace:g}s",
        "timeout": None if timeout == units.seconds(_DEFAULT_TIMEOUT) else f"{timeout:g}s",
    }
    repeat = _command_line(options, ignored, command)
    if as_json:
        click.echo(json.dumps(_as_json(results, repeat), indent=2))
    else:
        click.echo("\n".join(map(line, _as_text(results, repeat))))
    raise SystemExit(0 if results.failure is None else 1)


def _exit_cleanly_on_signals() -> None:
    """Have SIGTERM and SIGHUP end the command and remove the scratch folder, as Ctrl-C does."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))


def _command_line(
    options: Mapping[str, object], ignored: Sequence[str], command: Sequence[str]
) -> str:
    """Return the command line of a drill. Options whose value is None are left out."""
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    flags += [f"--ignore={pattern}" for pattern in ignored]
    return shlex.join(["reprieve", "drill", *flags, "--", *command])


def _as_json(results: Results, repeat: str) -> dict[str, Any]:
    # These keys, and those of the failure, are public.
    return {
        "passed": results.failure is None,
        "steps": results.steps,
        "ranks": results.ranks,
        "grace": results.grace,
        "faults": [attrs.asdict(row) for row in results.faults],
        "notes": results.notes,
        "failure": None if results.failure is None else _failure_as_json(results.failure, repeat),
    }


def _failure_as_json(failure: DrillFailure, repeat: str) -> dict[str, Any]:
    record = failure.difference.record if failure.difference else {}
    changes = failure.difference.changes if failure.difference else []
    return {
        "cause": failure.cause.name,
        "problem": failure.cause.problem,
        "remedy": failure.cause.remedy,
        "step": record.get("step"),
        "rank": record.get("rank"),
        "count": len(changes),
        "differences": [
            {"path": change.path, "size": change.size, "text": str(change)}
            for change in changes[:_MAX_CHANGES_IN_JSON]
        ],
        "output": list(failure.output),
        "repeat": repeat,
    }


def _as_text(results: Results, repeat: str) -> list[str]:
    lines = [""]
    if results.faults:
        header = ["Fault", "Step", "Resumed from", "Notice to exit", "Result"]
        lines += table([header, *(_cells(row, results) for row in results.faults)])
        lines.append("")
    lines += [f"note: {note}" for note in results.notes]
    if results.failure is None:
        ranks = f"{results.ranks} ranks" if results.ranks > 1 else "1 rank"
        lines.append(f"passed: the runs agree at each of {results.steps} steps, on {ranks}")
    else:
        lines += _failure_as_text(results.failure, results.ranks)
        lines.append(f"to repeat: {repeat}")
    return lines


def _cells(row: FaultResult, results: Results) -> list[str]:
    fault = KINDS[row.fault]
    if row.rank is not None and results.ranks > 1:
        fault += f" (rank {row.rank})"
    time_to_exit = None
    if row.seconds is not None and results.grace is not None:
        time_to_exit = f"{show_seconds(row.seconds)} of {show_seconds(results.grace)}"
    cells = [fault, row.step, row.resumed_from, time_to_exit, row.result]
    return ["-" if cell is None else str(cell) for cell in cells]


def _failure_as_text(failure: DrillFailure, ranks: int) -> list[str]:
    lines = [f"  | {text}" for text in failure.output]
    if failure.difference is None:
        lines.append(f"failed: {failure.cause.problem}")
    else:
        record, changes = failure.difference.record, failure.difference.changes
        where = f", on rank {record['rank']}" if ranks > 1 else ""
        lines.append(f"failed: the runs first differ at step {record['step']}{where}")
        lines += [f"  {change}" for change in changes[:_MAX_CHANGES_IN_TEXT]]
        if len(changes) > _MAX_CHANGES_IN_TEXT:
            lines.append(f"  and {len(changes) - _MAX_CHANGES_IN_TEXT} more")
        lines.append(f"likely cause: {failure.cause.problem}")
    lines.append(f"remedy: {failure.cause.remedy}")
    return lines
