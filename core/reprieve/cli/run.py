"""`reprieve run`. Its options are torchrun's, so they are read by torch's own parser."""

from __future__ import annotations

import gc
import os
import signal

import click

from reprieve.cli.common import explained
from reprieve.cluster.detect import detect
from reprieve.hooks import Plugins
from reprieve.launcher.event_loop import Inbox
from reprieve.plugins import registry
from reprieve.runtime.environment import THIS_PROCESS
from reprieve.settings import resolve
from reprieve.util import linux

_OF_RANKS = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
_ALWAYS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


class _Untouched(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["words"] = args
        return []


@click.command(cls=_Untouched)
def run(words: list[str]) -> None:
    """Launch a script's ranks in torchrun's place, and keep them going."""
    if lacking := linux.missing_features():
        raise click.ClickException(f"this system has no {next(iter(lacking))}; use torchrun there")
    # Before torch is imported: that takes seconds, and a notice may come in them.
    inbox = Inbox()
    inbox.take(signal.Signals[name] for name in _ALWAYS)
    with explained():
        settings, _ = resolve({"directory": "."}, os.environ)
        inbox.take(settings.signals)
        gc.disable()
        from reprieve.launcher import agent, options

        gc.freeze()
        gc.enable()
        plugins = Plugins(())
        # These would count ranks, and a launcher counts nodes.
        environ = {name: v for name, v in os.environ.items() if name not in _OF_RANKS}
        job, scheduler = detect(environ, plugins)
        arguments = options.parse(words, job)
        inbox.take(arguments.signals)
        os.environ.update(registry.variables(vars(arguments)))
        settings, _ = resolve({"directory": "."}, os.environ)
        for plugin in registry.switched_on(settings):
            plugins.add(plugin)
        code = agent.Launcher(arguments, inbox, settings, job, scheduler, plugins).run()
    # A thread may still be inside a call to a store that will never answer.
    THIS_PROCESS.exit(code)
