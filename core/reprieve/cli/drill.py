"""`reprieve drill`: its options, and its verdict as a table or as JSON."""

from __future__ import annotations

import json
import re
import shlex
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

import attrs
import click

from reprieve.cli.common import Read, WithCommand, examples, explained, json_option, line
from reprieve.diagnostics.drill.faults import FEWEST_STEPS, KINDS
from reprieve.diagnostics.drill.runner import Drill, Failed
from reprieve.diagnostics.drill.traces import Comparison
from reprieve.settings import suggest
from reprieve.util import units
from reprieve.util.units import show_seconds

_EXAMPLE = "reprieve drill -- python train.py"
_MOST_STEPS, _CHANGES_SHOWN, _CHANGES_IN_JSON = 100_000, 4, 100


def _kinds(text: str) -> list[str]:
    names = [name for name in re.split(r"[\s,;]+", units.tidy(text).lower()) if name]
    for name in names or [""]:
        if name not in KINDS:
            raise ValueError(f"{name!r} is no fault; {suggest(name, KINDS)}")
    return [name for name in KINDS if name in names]


def _tolerance(text: str) -> float:
    number = units.tidy(text).removesuffix("%")
    known = re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE]-?\d+)? ?", number)
    value = float(number) / (1 if number == units.tidy(text) else 100) if known else 1
    if value >= 1:
        raise ValueError("give a relative difference below 1, such as 1e-3 or 0.1%")
    return value


class _Drill(WithCommand):
    def own_arguments(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not any(ctx.params["command"][:1]) and not {"-h", "--help"} & {*args}:
            raise click.UsageError(f"give the command after --, as in: {_EXAMPLE}", ctx)
        return args


@click.command(
    cls=_Drill,
    options_metavar="[OPTIONS] -- COMMAND...",
    epilog=examples(
        _EXAMPLE,
        "reprieve drill --tolerance 1e-3 -- torchrun --nproc-per-node 2 train.py",
        "reprieve drill --faults kill,last --steps 500 -- accelerate launch train.py",
    ),
)
@click.option(
    "--steps",
    type=Read("number", lambda text: units.whole(text, FEWEST_STEPS, _MOST_STEPS)),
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
    type=Read("list", _kinds),
    help="The faults to try, separated by commas: "
    + ", ".join(f"{name} ({about})" for name, about in KINDS.items())
    + ". [default: every one]",
)
@click.option(
    "--tolerance",
    type=Read("number", _tolerance),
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
    default="10m",
    help="How long COMMAND may take no step before it counts as hung. [default: 10m]",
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
    # So that the command is ended and the scratch folder removed, as after Ctrl-C.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    patterns = [pattern.strip().strip("/") for pattern in ignore]
    # In the working directory: /tmp may be too small, and the ranks may be on other nodes.
    with (
        explained(),
        tempfile.TemporaryDirectory(
            prefix=".reprieve-drill-", dir=Path.cwd(), ignore_cleanup_errors=True
        ) as name,
    ):
        exercise = Drill(
            command=command,
            folder=Path(name),
            variables={} if grace is None else {"REPRIEVE_GRACE": f"{grace:f}"},
            steps=steps,
            seed=seed,
            wanted=faults or list(KINDS),
            comparison=Comparison(tolerance=tolerance, patterns=patterns),
            timeout=timeout,
            say=lambda text: click.echo(line(text), err=True),
        )
        failure = None
        try:
            exercise.carry_out()
        except Failed as error:
            failure = error
    given: dict[str, object] = {
        "seed": seed,
        "steps": exercise.steps,
        "faults": faults and ",".join(faults),
    }
    given |= {"tolerance": tolerance or None, "grace": grace and f"{grace:g}s"}
    given |= {"timeout": None if timeout == 600 else f"{timeout:g}s"}
    if (exercise.steps or 0) < FEWEST_STEPS:
        given["steps"] = None
    flags = [f"--{name}={value}" for name, value in given.items() if value is not None]
    flags += [f"--ignore={pattern}" for pattern in patterns]
    verdict = _verdict(exercise, failure, shlex.join(["reprieve", "drill", *flags, "--", *command]))
    click.echo(json.dumps(verdict, indent=2) if as_json else "\n".join(map(line, _show(verdict))))
    raise SystemExit(0 if failure is None else 1)


def _verdict(exercise: Drill, failure: Failed | None, repeat: str) -> dict[str, Any]:
    found: dict[str, Any] = {
        "passed": failure is None,
        "steps": exercise.compared,
        "ranks": exercise.ranks,
        "grace": exercise.grace,
        "faults": [attrs.asdict(row) for row in exercise.rows],
        "notes": exercise.notes,
        "failure": None,
    }
    if failure is not None:
        record = failure.difference.record if failure.difference else {}
        changes = failure.difference.changes if failure.difference else []
        found["failure"] = {
            "cause": failure.cause.name,
            "problem": failure.cause.problem,
            "remedy": failure.cause.remedy,
            "step": record.get("step"),
            "rank": record.get("rank"),
            "count": len(changes),
            "differences": [
                {"path": change.path, "size": change.size, "text": str(change)}
                for change in changes[:_CHANGES_IN_JSON]
            ],
            "output": list(failure.output),
            "repeat": repeat,
        }
    return found


def _table(verdict: dict[str, Any]) -> list[str]:
    rows = [["Fault", "Step", "Resumed from", "Notice to exit", "Result"]]
    for row in verdict["faults"]:
        where = f" (rank {row['rank']})" if row["rank"] is not None and verdict["ranks"] > 1 else ""
        took = (
            row["seconds"] and f"{show_seconds(row['seconds'])} of {show_seconds(verdict['grace'])}"
        )
        cells = [KINDS[row["fault"]] + where, row["step"], row["resumed_from"], took, row["result"]]
        rows.append(["-" if cell is None else str(cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _show(verdict: dict[str, Any]) -> list[str]:
    lines = ["", *_table(verdict), ""] if verdict["faults"] else [""]
    lines += (f"note: {note}" for note in verdict["notes"])
    if (failure := verdict["failure"]) is None:
        ranks = f"{verdict['ranks']} rank" + "s" * (verdict["ranks"] > 1)
        return [*lines, f"passed: the runs agree at each of {verdict['steps']} steps, on {ranks}"]
    lines += (f"  | {text}" for text in failure["output"])
    if failure["step"] is None:
        lines.append(f"failed: {failure['problem']}")
    else:
        where = f", on rank {failure['rank']}" if verdict["ranks"] > 1 else ""
        lines.append(f"failed: the runs first differ at step {failure['step']}{where}")
        lines += (f"  {each['text']}" for each in failure["differences"][:_CHANGES_SHOWN])
        if failure["count"] > _CHANGES_SHOWN:
            lines.append(f"  and {failure['count'] - _CHANGES_SHOWN} more")
        lines.append(f"likely cause: {failure['problem']}")
    return [*lines, f"remedy: {failure['remedy']}", f"to repeat: {failure['repeat']}"]
