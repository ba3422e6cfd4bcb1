"""How `reprieve doctor` tries a script: in a scratch folder, for a few steps, with no requeue."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Mapping
from pathlib import Path

import attrs

from reprieve.settings import Settings, Simulation

VARIABLE = "_REPRIEVE_TRIAL"
RUN, FOLDERS, MADE = "run", "folders", "made"


def divert(settings: Settings, environ: Mapping[str, str]) -> Settings:
    """The settings to use. The folder that the script asked for is written down."""
    if not environ.get(VARIABLE):
        return settings
    scratch = Path(environ[VARIABLE])
    with (scratch / FOLDERS).open("a") as file:
        file.write(f"{settings.directory}\0")
    if isinstance(asked := settings.directory, Path):
        # The script may count on the guard to have made it, for files of its own.
        missing = [f"{path}\0" for path in (asked, *asked.parents) if not os.path.lexists(path)]
        with contextlib.suppress(OSError), (scratch / MADE).open("a") as file:
            file.writelines(missing)
            asked.mkdir(parents=True, exist_ok=True)
    return attrs.evolve(
        settings,
        directory=scratch / RUN,
        requeue=False,
        signals=(*settings.signals, signal.SIGTERM),
        simulate=(Simulation(signal.SIGTERM, 2), Simulation(signal.SIGTERM, 4)),
    )
