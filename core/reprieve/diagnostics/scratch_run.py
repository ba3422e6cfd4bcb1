"""Runs a user's command as a dry run, for `reprieve doctor` and `reprieve drill`.

The command's guard works in a scratch folder, asks for no requeue, and sends nothing to an
experiment tracker. `reprieve/dry_run.py` is the guard's side of this.
"""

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
from reprieve.checkpoint.disk import Disk
from reprieve.checkpoint.history import History
from reprieve.cluster.requeue import VERDICT_VARIABLE
from reprieve.errors import ReprieveError, describe
from reprieve.event import Event, Finding
from reprieve.util import processes

_TAIL_LINES = 15
_TAIL_BYTES = 4000
_POLL_INTERVAL_S = 0.02
# After a signal, the command gets this long to exit. It is a little more than the default grace.
_EXIT_TIMEOUT_S = 35.0


def _dry_run_variables(folder: Path) -> dict[str, str]:
    return {
        dry_run.VARIABLE: str(folder),
        "PET_LOG_DIR": str(folder / "logs"),
        "REPRIEVE_SIMULATE": "off",
        # A launcher asks for retries by itself, and takes its settings from the environment.
        "REPRIEVE_REQUEUE": "false",
        VERDICT_VARIABLE: "",
    }


def _offline_tracker_variables(folder: Path) -> dict[str, str]:
    return {
        "WANDB_MODE": "offline",
        "WANDB_DIR": str(folder),
        "NEPTUNE_MODE": "offline",
        "SWANLAB_MODE": "offline",
        "TENSORBOARD_LOGGING_DIR": str(folder / "tensorboard"),  # transformers reads this one.
        "COMET_START_ONLINE": "0",
        "COMET_OFFLINE_DIRECTORY": str(folder),
        "CLEARML_OFFLINE_MODE": "1",
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
    }


def start(
    command: Sequence[str], environ: Mapping[str, str], output: int
) -> subprocess.Popen[bytes]:
    """Start a command in a process group of its own, writing to the descriptor `output`."""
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
    """One run in the scratch folder `folder`, over any number of launches of `command`.

    `variables` are added to the command's environment.
    """

    def __init__(self, folder: Path, command: Sequence[str], variables: Mapping[str, str]) -> None:
        self.folder = folder
        self.asked: list[str] = []  # For each launch, the run folder that the script asked for.
        self._command = command
        self._environ = {
            **os.environ,
            **_offline_tracker_variables(folder),
            **_dry_run_variables(folder),
            **variables,
        }
        self._pid = 0

    def launch(
        self,
        timeout: float,
        moved: Callable[[], bool] = lambda: False,
        ranks: Callable[[], Collection[int]] = tuple,
    ) -> int | None:
        """Run the command once. Return its exit status, or None if it has timed out.

        `moved` is polled, and restarts the timeout whenever it reports progress. `ranks` returns
        the ids of processes that the command has started and that may outlive it. Those processes
        are waited for too, and all processes are ended before this method returns.
        """
        with (self.folder / "output").open("wb") as output:
            process = start(self._command, self._environ, output.fileno())
        self._pid = process.pid
        give_up = time.monotonic() + timeout
        try:
            while True:
                # The exit is checked first, so that `moved` sees all that the processes wrote.
                has_exited = _have_exited(process, ranks)
                if moved():
                    give_up = time.monotonic() + timeout
                elif has_exited:
                    return process.returncode
                elif time.monotonic() > give_up:
                    return None
                time.sleep(_POLL_INTERVAL_S)
        finally:
            self._end_processes(process, ranks, min(timeout, _EXIT_TIMEOUT_S))
            self.asked += self._take_paths(dry_run.FOLDERS)[:1]
            self._remove_made_folders()

    def _end_processes(
        self,
        process: subprocess.Popen[bytes],
        ranks: Callable[[], Collection[int]],
        timeout: float,
    ) -> None:
        # SIGTERM comes first, so that a launcher can end its workers. They have process groups of
        # their own, and would outlive a SIGKILL to the launcher's group.
        for number in (signal.SIGTERM, signal.SIGKILL):
            if process.poll() is None:
                self.signal_group(number)
            for pid in filter(processes.is_alive, ranks()):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
            give_up = time.monotonic() + timeout
            while not _have_exited(process, ranks) and time.monotonic() < give_up:
                time.sleep(_POLL_INTERVAL_S)
        # Other processes that the command has started would pile up from launch to launch.
        self.signal_group(signal.SIGKILL)

    def signal_group(self, number: int) -> None:
        """Send a signal to the process group of the latest launch."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._pid, number)

    def _take_paths(self, name: str) -> list[str]:
        """Return the paths that guards have listed in the file `name`, and remove that file."""
        file = self.folder / name
        paths = file.read_text().split("\0")[:-1] if file.exists() else []
        file.unlink(missing_ok=True)
        return paths

    def _remove_made_folders(self) -> None:
        """Remove the folders that the guard made outside the scratch folder, if they are empty."""
        for path in sorted(self._take_paths(dry_run.MADE), reverse=True):
            with contextlib.suppress(OSError):
                os.rmdir(path)

    def history(self) -> History:
        return History.read(Disk(self.folder / dry_run.RUN))

    def events(self) -> list[Event]:
        return list(self.history().events)

    def tail(self) -> list[str]:
        """Return the last lines of the latest launch's output."""
        with (self.folder / "output").open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _TAIL_BYTES))
            return file.read().decode(errors="replace").splitlines()[-_TAIL_LINES:]

    def check_path(self) -> Finding | None:
        """Check that a later launch of the script will ask for the same run folder."""
        first, last = self.asked[0], self.asked[-1]
        if first != last:
            problem = f"the run's folder was {first} and then {last}, so a resume finds nothing"
            return Finding("path", problem, "give a path that does not depend on the time")
        if re.search(time.strftime("%Y.?%m.?%d"), first) and not os.path.exists(first):
            problem = f"{first} has today's date in it, so a resume tomorrow may find nothing"
            return Finding("path", problem, "give a path that does not depend on the date")
        return None


def _have_exited(process: subprocess.Popen[bytes], ranks: Callable[[], Collection[int]]) -> bool:
    return process.poll() is not None and not any(map(processes.is_alive, ranks()))
