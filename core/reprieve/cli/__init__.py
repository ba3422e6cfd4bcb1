"""The `reprieve` command. Only `export` and `run` import torch, so the rest start at once."""

from __future__ import annotations

import importlib
import json
from pathlib import Path

import click

from reprieve import console
from reprieve.checkpoints import manifest
from reprieve.checkpoints.folder import RunFolder, newest_first
from reprieve.checkpoints.publishing import run_folder
from reprieve.cli import status as _status
from reprieve.cli import verify as _verify
from reprieve.cli.common import explained, json_option, line
from reprieve.errors import ReprieveError
from reprieve.storage import places

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


def _open(text: str) -> RunFolder:
    try:
        place = places.location(text)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="DIRECTORY") from None
    if isinstance(place, Path) and not place.is_dir():
        why = "is a file" if place.exists() else "does not exist"
        raise click.BadParameter(f"{text} {why}; give a run's folder", param_hint="DIRECTORY")
    return run_folder(place)


def _checkpoints(text: str) -> tuple[RunFolder, list[str]]:
    """Of a run's folder, newest first; or the one checkpoint that `text` names."""
    folder = _open(text)
    place = folder.storage.location
    parent, _, name = str(place).rpartition("/")
    if newest_first([name]) or manifest.FILE in folder.storage.names():
        return run_folder(place.parent if isinstance(place, Path) else parent), [name]
    if not (names := folder.checkpoints()):
        raise click.BadParameter(
            f"{text} has no checkpoint; give the folder that guard was given",
            param_hint="DIRECTORY",
        )
    return folder, names


class _Commands(click.Group):
    """The large ones have a module each, which is imported only when it is wanted."""

    _APART = ("doctor", "drill", "run", "submit")

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*super().list_commands(ctx), *self._APART])

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in self._APART:
            return super().get_command(ctx, name)
        command: click.Command = getattr(importlib.import_module(f"reprieve.cli.{name}"), name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="reprieve")
def main() -> None:
    """Look after training runs that Reprieve guards."""
    console.attach()


@main.command()
@click.argument("directory")
@json_option
def status(directory: str, as_json: bool) -> None:
    """Show the state, checkpoints and history of the run in DIRECTORY."""
    with explained():
        found = _status.gather(_open(directory))
    if not found["attempts"] and not found["checkpoints"]:
        raise click.BadParameter(
            f"{directory} has no journal and no checkpoint; give the folder that guard was given",
            param_hint="DIRECTORY",
        )
    lines = [json.dumps(found, indent=2)] if as_json else _status.render(found)
    click.echo("\n".join(lines if as_json else map(line, lines)))


@main.command()
@click.argument("directory")
@json_option
def verify(directory: str, as_json: bool) -> None:
    """Read every checkpoint in DIRECTORY, and compare it with its checksums.

    DIRECTORY is a run's folder or one checkpoint. Nothing is changed. The exit status is 1 if any
    is damaged.
    """
    results = []
    with explained():
        folder, names = _checkpoints(directory)
        for result in filter(None, (_verify.check(folder, name) for name in names)):
            results.append(result)
            if not as_json:
                click.echo(line(_verify.render(result)))
    if as_json:
        click.echo(json.dumps(results, indent=2))
    if not results or any(result["fault"] for result in results):
        raise SystemExit(1)


@main.command()
@click.argument("directory")
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--key", help="The key of the state to export. [default: the model]")
@click.option("--force", is_flag=True, help="Replace OUTPUT if it exists.")
def export(directory: str, output: Path, key: str | None, force: bool) -> None:
    """Write the model in DIRECTORY to the one file OUTPUT.

    DIRECTORY is a run's folder, for its newest checkpoint, or one checkpoint. The suffix picks the
    format: .safetensors; .pt, .pth or .bin for torch.save; .ckpt for a whole Lightning checkpoint.
    """
    if output.suffix.lower() not in _SUFFIXES or ":/" in str(output):
        raise click.BadParameter(
            f"{output} must be a local file that ends in {', '.join(_SUFFIXES)}",
            param_hint="OUTPUT",
        )
    if output.exists() and not force:
        raise click.BadParameter(f"{output} exists; add --force to replace it", param_hint="OUTPUT")
    with explained():
        folder, names = _checkpoints(directory)
        from reprieve.backend.export import export

        try:
            export(folder.complete(names[0]), output, key)
        except manifest.Damaged as fault:
            other = f"; try {folder.storage.show(names[1])}" if len(names) > 1 else ""
            raise ReprieveError(f"{names[0]} is damaged ({fault}){other}") from None
    click.echo(f"exported {names[0]} to {output}")
