"""`reprieve report`, which shows a run's history as an HTML page or as JSON."""

from __future__ import annotations

import enum
import json
import math
import re
from pathlib import Path
from typing import Any

import attrs
import click

from reprieve.checkpoint.history import History
from reprieve.cli.common import examples, explained, json_option, line, not_a_run, open_run
from reprieve.diagnostics.report import page
from reprieve.diagnostics.report.advice import advise
from reprieve.diagnostics.report.curves import Point
from reprieve.diagnostics.report.landmarks import Best
from reprieve.diagnostics.report.stored import Stored
from reprieve.diagnostics.report.summary import summarize
from reprieve.errors import ReprieveError, describe
from reprieve.util.garbage import gc_paused

# These fields of an `AttemptBreakdown` and a `RunSummary` are not part of the JSON.
_INTERNAL_FIELDS = ("record", "assumptions", "origin", "ended", "kept_step", "folder_problem")


@click.command(
    epilog=examples(
        "reprieve report runs/gpt",
        "reprieve report runs/gpt -o week.html",
        "reprieve report runs/gpt --json",
    )
)
@click.argument("directory")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The HTML file to write, which is replaced if it exists. "
    "[default: the run's name and -report.html, in the working directory]",
)
@json_option
def report(directory: str, output: Path | None, as_json: bool) -> None:
    """Write one HTML page on the run in DIRECTORY.

    It shows the metrics, where the time went, what went wrong, and what to change. With --json the
    figures are printed, and a page is written only if --output is given.
    """
    is_url = ":/" in str(output)
    if output and (output.suffix.lower() not in (".html", ".htm") or is_url):
        raise click.BadParameter(
            f"{output} must be a local file that ends in .html", param_hint="--output"
        )
    with explained(), gc_paused():
        folder = open_run(directory)
        storage = folder.storage
        history = History.read_live(storage)
        if not history.events:
            raise not_a_run(directory, "no journal", storage)
        run = summarize(history, Stored.read(folder))
        advice = advise(run)
        if output or not as_json:
            output = output or _default_output(storage.location)
            _write_page(output, page.render(line(directory), run, advice))
            click.echo(line(f"wrote {output}"), err=as_json)
    if as_json:
        result = {"directory": str(storage.location), **_as_json(run), "advice": _as_json(advice)}
        click.echo(json.dumps(result, indent=2))


def _default_output(place: Path | str) -> Path:
    """Return a file in the working directory that is named after the run."""
    if isinstance(place, Path):
        place = place.resolve()
        if Path.cwd().is_relative_to(place):
            raise click.UsageError(
                f"the page would go into the run's own folder, {line(str(place))}; choose a file "
                "with --output"
            )
    name = re.sub(r"[^\w.-]", "_", Path(place).name)[:60]
    return Path(f"{name}-report.html")


def _write_page(output: Path, text: str) -> None:
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text, "utf-8")
    except OSError as error:
        raise ReprieveError(
            f"{output} cannot be written ({describe(error)}); give another --output"
        ) from None


def _as_json(value: Any) -> Any:
    """Convert the report's figures to JSON values."""
    if isinstance(value, Point):
        return [value.step, _metric_as_json(value.value)]
    if isinstance(value, Best):
        return attrs.asdict(value) | {"value": _metric_as_json(value.value)}
    if attrs.has(type(value)):
        fields = attrs.asdict(value, recurse=False, filter=attrs.filters.exclude(*_INTERNAL_FIELDS))
        return _as_json(fields)
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_as_json(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, float):
        # This is finer than the journal's milliseconds, so that the parts still add up.
        return round(value, 6)
    return value


def _metric_as_json(value: float) -> float | str:
    """A metric is never rounded. As in the journal, NaN and the infinities become text."""
    return value if math.isfinite(value) else str(value)
