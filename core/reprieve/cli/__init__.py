"""The `reprieve` command. Only `export` and `run` import torch, so the rest start at once."""

from __future__ import annotations

import importlib
import json
from pathlib import Path
from typing import Any

import click

from reprieve.checkpoint import manifest
from reprieve.checkpoint.folder import RunFolder, newest_first
from reprieve.checkpoint.locate import run_folder
from reprieve.cli import status as _status
from reprieve.cli import verify as _verify
from reprieve.cli.common import Read, examples, explained, json_option, line
from reprieve.cli.folders import no_run, open_run
from reprieve.cli.stop_save import Request
from reprieve.errors import ReprieveError
from reprieve.util import log, threads, units
from reprieve.util.redact import masked

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


def _checkpoints(text: str) -> tuple[RunFolder, list[str]]:
    """Of a run's folder, newest first; or the one checkpoint that `text` names."""
    folder = open_run(text)
    place = folder.storage.location
    parent, _, name = str(place).rpartition("/")
    if newest_first([name]) or manifest.FILE in folder.storage.names():
        return run_folder(place.parent if isinstance(place, Path) else parent), [name]
    if not (names := folder.checkpoints()):
        raise no_run(text, "no checkpoint")
    return folder, names


class _Commands(click.Group):
    """The large ones have a module each, which is imported only when it is wanted."""

    _APART = ("doctor", "drill", "report", "run", "submit")

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*super().list_commands(ctx), *self._APART])

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in self._APART:
            return super().get_command(ctx, name)
        command: click.Command = getattr(importlib.import_module(f"reprieve.cli.{name}"), name)
        return command


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=examples(
        "reprieve drill -- python train.py               # prove that it resumes",
        "reprieve submit --time 4h -- python train.py    # run it on Slurm",
        "reprieve status runs/gpt                        # see how it is doing",
    ),
)
@click.version_option(package_name="reprieve")
def main() -> None:
    """Test, start and look after PyTorch jobs that can be stopped at any moment.

    A run's DIRECTORY is the folder that its script gives to Reprieve, or a URL such as
    s3://bucket/runs/gpt. A DURATION is written as 90s, 10m, 1h30m or 01:30:00. Each command has a
    --help of its own.
    """
    log.show_on_terminal()


def _status_of(directory: str) -> dict[str, Any]:
    with explained():
        found = _status.gather(open_run(directory))
    if not found["attempts"] and not found["checkpoints"]:
        raise no_run(directory, "no journal and no checkpoint")
    return found


def _status_or_error(directory: str) -> dict[str, Any]:
    try:
        return _status_of(directory)
    except click.ClickException as error:
        return {"directory": masked(directory), "error": error.message}


@main.command(
    epilog=examples(
        "reprieve status runs/gpt",
        "reprieve status runs/*",
        "reprieve status s3://bucket/runs/gpt --json",
    )
)
@click.argument("directories", metavar="DIRECTORY...", nargs=-1, required=True)
@json_option
def status(directories: tuple[str, ...], as_json: bool) -> None:
    """Show the state, checkpoints and history of the run in DIRECTORY.

    For each attempt it says how that ended, and why it was not requeued if it was not. Several
    folders get a line each, and the exit status is then 1 if any of them cannot be read.
    """
    several = len(directories) > 1
    # At once, since each may have to wait for a heartbeat.
    runs = threads.each(_status_or_error if several else _status_of, directories, 32)
    if as_json:
        click.echo(json.dumps(runs if several else runs[0], indent=2))
    else:
        lines = _status.overview(directories, runs) if several else _status.render(runs[0])
        click.echo("\n".join(map(line, lines)))
    if any("error" in run for run in runs):
        raise SystemExit(1)


_no_wait = click.option("--no-wait", is_flag=True, help="Leave the request, and return at once.")
_timeout = click.option(
    "--timeout",
    type=Read("duration", units.seconds),
    default="10m",
    show_default=True,
    help="How long to wait for the outcome. After that the request still stands.",
)


def _ask(directory: str, name: str, timeout: float | None) -> None:
    with explained():
        request = Request(open_run(directory).storage, name)
        click.echo(f"asked the run to {name.lower()}", err=timeout is not None)
        if timeout is not None:
            click.echo(line(request.outcome(timeout)))


@main.command(
    epilog=examples("reprieve stop runs/gpt", "reprieve stop s3://bucket/runs/gpt --no-wait")
)
@click.argument("directory")
@_timeout
@_no_wait
def stop(directory: str, timeout: float, no_wait: bool) -> None:
    """Have the live run in DIRECTORY save and stop, with no requeue.

    It works from any machine that can write to DIRECTORY. To resume, start the job again. The exit
    status is 1 if no run is alive, or if it has not saved and stopped in time.
    """
    _ask(directory, "STOP", None if no_wait else timeout)


@main.command(epilog=examples("reprieve save runs/gpt", "reprieve save runs/gpt --timeout 1h"))
@click.argument("directory")
@_timeout
@_no_wait
def save(directory: str, timeout: float, no_wait: bool) -> None:
    """Have the live run in DIRECTORY save a checkpoint, and go on.

    It works from any machine that can write to DIRECTORY, and prints the checkpoint's name. The
    exit status is 1 if no run is alive, or if it has not saved in time.
    """
    _ask(directory, "SAVE", None if no_wait else timeout)


@main.command(
    epilog=examples("reprieve verify runs/gpt", "reprieve verify runs/gpt/step-00004200 --json")
)
@click.argument("directory")
@json_option
def verify(directory: str, as_json: bool) -> None:
    """Check every checkpoint in DIRECTORY against its checksums.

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


@main.command(
    epilog=examples(
        "reprieve export runs/gpt gpt.safetensors",
        "reprieve export runs/gpt/step-00004200 ema.pt --key ema",
    )
)
@click.argument("directory")
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--key",
    metavar="KEY",
    help="The state's key, or KEY/SUBMODULE. [default: model, or the only module]",
)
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
        from reprieve.pytorch.export import export

        try:
            export(folder.complete(names[0]), output, key)
        except manifest.Damaged as fault:
            other = f"; try {folder.storage.show(names[1])}" if len(names) > 1 else ""
            raise ReprieveError(f"{names[0]} is damaged ({fault}){other}") from None
    click.echo(f"exported {names[0]} to {output}")
