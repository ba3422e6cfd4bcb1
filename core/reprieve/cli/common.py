"""What the subcommands share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import click

from reprieve.errors import ReprieveError, SettingError, describe
from reprieve.plugins import registry
from reprieve.util.log import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")


def examples(*lines: str) -> str:
    """The end of a command's help. The first line keeps click from wrapping the rest."""
    return "\n  ".join(["\b\nExamples:", *lines])


def plugin_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for name, (metavar, about) in reversed(registry.FLAGS.items()):
        spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        form: dict[str, Any] = {"metavar": metavar} if metavar else {"is_flag": True}
        command = click.option(*spellings, help=about, **form)(command)
    return command


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (OSError, ReprieveError) as error:
        kind = click.UsageError if isinstance(error, SettingError) else click.ClickException
        raise kind(printable(describe(error))) from None


def line(text: str) -> str:
    return printable(text).replace("\n", " ")


class Read(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """A value that `read` turns into another, or refuses with the remedy."""

    def __init__(self, name: str, read: Callable[[str], Any]) -> None:
        self.name, self._read = name, read

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        try:
            return self._read(value) if isinstance(value, str) else value
        except (ValueError, OverflowError) as error:
            self.fail(f"{value[:60]!r}: {error}", param, ctx)


class WithCommand(click.Command):
    """Gives all that follows `--` to the callback as `command`, untouched."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        ctx.params["command"] = tuple(args[at + 1 :])
        return super().parse_args(ctx, self.own_arguments(ctx, args[:at]))

    def own_arguments(self, ctx: click.Context, args: list[str]) -> list[str]:
        return args
