"""`reprieve report`: a run's history as one page, or as figures."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import attrs
import click

from reprieve.checkpoint.history import History
from reprieve.cli.common import examples, explained, json_option, line
from reprieve.cli.folders import no_run, open_run
from reprieve.diagnostics.report import page, summary
from reprieve.diagnostics.report.advice import advise
from reprieve.errors import ReprieveError, describe


def _default_output(place: Path | str) -> Path:
    if isinstance(place, Path) and Path.cwd().is_relative_to(place := place.resolve()):
        raise click.UsageError(
            f"the page would go into the run's own folder, {line(str(place))}; choose a file with "
            "--output"
        )
    return Path(re.sub(r"[^\w.-]", "_", Path(place).name)[:60] + "-report.html")


def _plain(value: Any) -> Any:
    """Finer than the journal's milliseconds, so that the parts still add up."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    return round(value, 6) if isinstance(value, float) else value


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

    It shows where the time went, what went wrong, and what to change. With --json the figures are
    printed, and a page is written only if --output is given.
    """
    if output and (output.suffix.lower() not in (".html", ".htm") or ":/" in str(output)):
        raise click.BadParameter(
            f"{output} must be a local file that ends in .html", param_hint="--output"
        )
    with explained():
        storage = open_run(directory).storage
        source = History.read_live(storage)
        if not source.events:
            raise no_run(directory, "no journal")
        run = summary.gather(source)
        advice = advise(run)
        if output or not as_json:
            output = output or _default_output(storage.location)
            text = page.render(line(directory), run, advice)
            try:
                output.parent.mkdir(parents=True, exist_ok=True)
                output.write_text(text, "utf-8")
            except OSError as error:
                problem = f"{output} cannot be written ({describe(error)})"
                raise ReprieveError(f"{problem}; give another --output") from None
            click.echo(line(f"wrote {output}"), err=as_json)
    if as_json:
        found = attrs.asdict(run, filter=attrs.filters.exclude("entries", "origin", "doubts"))
        found |= {"advice": [attrs.asdict(each) for each in advice]}
        click.echo(json.dumps({"directory": str(storage.location)} | _plain(found), indent=2))
