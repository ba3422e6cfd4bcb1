"""From the DIRECTORY argument to a run's folder."""

from __future__ import annotations

from pathlib import Path

import click

from reprieve.checkpoint.folder import RunFolder
from reprieve.checkpoint.locate import run_folder
from reprieve.util.location import location


def open_run(text: str) -> RunFolder:
    try:
        place = location(text)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="DIRECTORY") from None
    if isinstance(place, Path) and not place.is_dir():
        why = "is a file" if place.exists() else "does not exist"
        raise click.BadParameter(f"{text} {why}; give a run's folder", param_hint="DIRECTORY")
    return run_folder(place)


def no_run(text: str, lack: str) -> click.BadParameter:
    message = f"{text} has {lack}; give the folder that guard was given"
    return click.BadParameter(message, param_hint="DIRECTORY")
