"""What the subcommands share: options, the DIRECTORY argument, errors and text output."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from reprieve.checkpoint import journal, selection
from reprieve.checkpoint.folder import RunFolder
from reprieve.checkpoint.locate import run_folder
from reprieve.checkpoint.storage import Storage
from reprieve.errors import ReprieveError, SettingError, describe
from reprieve.plugins import registry
from reprieve.util.location import location
from reprieve.util.log import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
at_option = click.option(
    "--at", metavar="WHICH", help="The checkpoint: a step, latest, best, or the name of a pin."
)


def examples(*lines: str) -> str:
    """Return the examples that end a command's help."""
    # A line with only `\b` keeps click from rewrapping the paragraph that follows.
    return "\n  ".join(["\b\nExamples:", *lines])


def plugin_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command the flags of the built-in plugins, spelt with hyphens or underscores."""
    for name, (metavar, help_text) in reversed(registry.FLAGS.items()):
        spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        form: dict[str, Any] = {"metavar": metavar} if metavar else {"is_flag": True}
        command = click.option(*spellings, help=help_text, **form)(command)
    return command


class Read(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """An option's type. `read` parses the text, or raises ValueError with the remedy."""

    def __init__(self, name: str, read: Callable[[str], Any]) -> None:
        self.name = name
        self._read = read

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        try:
            return self._read(value) if isinstance(value, str) else value
        except (ValueError, OverflowError) as error:
            self.fail(f"{value[:60]!r}: {error}", param, ctx)


class WithCommand(click.Command):
    """A subcommand whose callback gets all words after `--` as `command`, unparsed."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        separator = args.index("--") if "--" in args else len(args)
        ctx.params["command"] = tuple(args[separator + 1 :])
        return super().parse_args(ctx, self.own_arguments(ctx, args[:separator]))

    def own_arguments(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Return what click is to parse of the words before `--`. A subclass may change them."""
        return args


def open_run(directory: str) -> RunFolder:
    """Return the run folder that a DIRECTORY argument names. A local folder must exist."""
    try:
        place = location(directory)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="DIRECTORY") from None
    if isinstance(place, Path) and not place.is_dir():
        problem = "is a file" if place.exists() else "does not exist"
        raise click.BadParameter(
            f"{directory} {problem}; give a run's folder", param_hint="DIRECTORY"
        )
    return run_folder(place)


def open_checkpoints(directory: str, at: str | None = None) -> tuple[RunFolder, list[str]]:
    """Return a run folder and the names of its checkpoints, newest first.

    If `directory` is itself a checkpoint, or `at` picks one, only that one is named.
    """
    folder = open_run(directory)
    place = folder.storage.location
    if at is not None or selection.as_checkpoint(place):
        folder, name = selection.select(place, at)
        return folder, [name]
    if not (names := folder.checkpoints()):
        raise not_a_run(directory, "no checkpoint")
    return folder, names


def open_checkpoint(directory: str, at: str | None) -> tuple[RunFolder, str]:
    """Return the one checkpoint that DIRECTORY and --at mean, which by default is the latest."""
    folder, names = open_checkpoints(directory, at)
    return folder, names[0]


def not_a_run(directory: str, missing: str, storage: Storage | None = None) -> click.BadParameter:
    """Return the error for a folder that has `missing`, as in "no journal".

    With `storage`, a journal that is there but has no events is named as the cause.
    """
    if storage is not None and journal.has_text(storage):
        message = (
            f"the journal of {directory} is damaged, as none of its lines is an event; restore it "
            "from a backup. The checkpoints do not depend on it"
        )
        return click.BadParameter(message, param_hint="DIRECTORY")
    message = f"{directory} has {missing}; give the folder that the script passes to its guard"
    return click.BadParameter(message, param_hint="DIRECTORY")


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Show an expected error as a message, with exit status 2 for a bad setting and 1 otherwise."""
    try:
        yield
    except SettingError as error:
        raise click.UsageError(printable(describe(error))) from None
    except (OSError, ReprieveError) as error:
        raise click.ClickException(printable(describe(error))) from None


def line(text: str) -> str:
    """Return `text` as one line with no control characters, since it may come from a job."""
    return printable(text).replace("\n", " ")


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a line for each row, with the columns aligned. All rows must be equally long."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def note(text: str) -> None:
    click.echo(f"reprieve: {line(text)}", err=True)
