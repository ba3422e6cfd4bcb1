"""Runs a user's command so that its guard works in a scratch folder, and reports to nobody."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from reprieve import dry_run
from reprieve.checkpoint import journal
from reprieve.checkpoint.disk import Disk
from reprieve.cluster.requeue import VERDICT_VARIABLE
from reprieve.errors import ReprieveError, describe
from reprieve.event import Event, Finding
from reprieve.util import processes

_TAIL_LINES, _TAIL_BYTES = 15, 4000
_TICK_S, _TO_LEAVE_S = 0.02, 35.0


def _offline(folder: Path) -> dict[str, str]:
    modes = dict.fromkeys(["WANDB_MODE", "NEPTUNE_MODE", "SWANLAB_MODE"], "offline")
    return modes | {
        "WANDB_DIR": str(folder),
        "TENSORBOARD_LOGGING_DIR": str(folder / "tensorboard"),  # for transformers
        "COMET_START_ONLINE": "0",
        "COMET_OFFLINE_DIRECTORY": str(folder),
        "CLEARML_OFFLINE_MODE": "1",
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
    }


def start(
    command: Sequence[str], environ: Mapping[str, str], output: int
) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            command,
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    except OSError as error:
        raise ReprieveError(f"{command[0]} cannot be started: {describe(error)}") from None


class Scratch:
    """One run, over as many launches as it takes. `variables` are added to the environment."""

    def __init__(self, folder: Path, command: Sequence[str], variables: Mapping[str, str]) -> None:
        self.folder, self._command = folder, command
        self.asked: list[str] = []  # the folder that each launch meant to use
        own = {dry_run.VARIABLE: str(folder), "PET_LOG_DIR": str(folder / "logs")}
        # A launcher asks for retries by itself, and goes by the environment.
        own |= {"REPRIEVE_REQUEUE": "false", "REPRIEVE_SIMULATE": "off", VERDICT_VARIABLE: ""}
        self._environ = os.environ | _offline(folder) | own | dict(variables)
        self._pid = 0

    def launch(
        self,
        timeout: float,
        moved: Callable[[], bool] = lambda: False,
        ranks: Callable[[], Collection[int]] = tuple,
    ) -> int | None:
        """The exit status, or None if `timeout` goes by in which nothing has `moved`.

        `ranks` are processes that the command has started, and that may outlive it.
        """
        with (self.folder / "output").open("wb") as output:
            process = start(self._command, self._environ, output.fileno())
        self._pid, give_up = process.pid, time.monotonic() + timeout

        def is_over() -> bool:
            return process.poll() is not None and not any(map(processes.is_alive, ranks()))

        try:
            while True:
                over = is_over()
                if moved():
                    give_up = time.monotonic() + timeout
                elif over or time.monotonic() > give_up:
                    return process.returncode if over else None
                time.sleep(_TICK_S)
        finally:
            # SIGTERM first: a launcher's workers have process groups of their own.
            for number in (signal.SIGTERM, signal.SIGKILL):
                if process.poll() is None:
                    self.signal_group(number)
                for pid in filter(processes.is_alive, ranks()):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, number)
                give_up = time.monotonic() + min(timeout, _TO_LEAVE_S)
                while not is_over() and time.monotonic() < give_up:
                    time.sleep(_TICK_S)
            # What the command has started beside the ranks would pile up from launch to launch.
            self.signal_group(signal.SIGKILL)
            self._tidy()

    def signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._pid, number)

    def _take(self, name: str) -> list[str]:
        path = self.folder / name
        found = path.read_text().split("\0")[:-1] if path.exists() else []
        path.unlink(missing_ok=True)
        return found

    def _tidy(self) -> None:
        self.asked += self._take(dry_run.FOLDERS)[:1]
        for path in sorted(self._take(dry_run.MADE), reverse=True):
            with contextlib.suppress(OSError):
                os.rmdir(path)

    def events(self) -> list[Event]:
        return journal.read(Disk(self.folder / dry_run.RUN))

    def tail(self) -> list[str]:
        """Of the last launch's output."""
        with (self.folder / "output").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return file.read().decode(errors="replace").splitlines()[-_TAIL_LINES:]

    def check_path(self) -> Finding | None:
        first, last = self.asked[0], self.asked[-1]
        if first != last:
            problem = f"the run's folder was {first} and then {last}, so a resume finds nothing"
            return Finding("path", problem, "give a path that does not depend on the time")
        if re.search(time.strftime("%Y.?%m.?%d"), first) and not os.path.exists(first):
            problem = f"{first} has today's date in it, so a resume tomorrow may find nothing"
            return Finding("path", problem, "give a path that does not depend on the date")
        return None
