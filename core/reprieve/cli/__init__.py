"""The `reprieve` command. It imports no torch, so it starts at once."""

from __future__ import annotations

import json
from pathlib import Path

import click

from reprieve.cli import status as _status
from reprieve.errors import ReprieveError, describe


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="reprieve")
def main() -> None:
    """Look after training runs that Reprieve guards."""


@main.command()
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
def status(directory: Path, as_json: bool) -> None:
    """Show the state, checkpoints and history of the run in DIRECTORY."""
    try:
        found = _status.gather(directory)
    except (OSError, ReprieveError) as error:
        raise click.ClickException(describe(error)) from None
    if not found["attempts"] and not found["checkpoints"]:
        raise click.BadParameter(
            f"{directory} has no journal and no checkpoint; give the folder that guard was given",
            param_hint="DIRECTORY",
        )
    click.echo(json.dumps(found, indent=2) if as_json else _status.render(found))
