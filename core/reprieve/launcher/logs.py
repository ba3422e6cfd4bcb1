"""A file for each rank and attempt, and the part of them that goes to the console."""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import functools
import os
import re
import string
import tempfile
import termios
import threading
import time
import tty
from collections.abc import Mapping
from pathlib import Path

from reprieve.errors import SettingError, describe
from reprieve.job import Job
from reprieve.launcher import rendezvous
from reprieve.util import threads
from reprieve.util.log import log
from reprieve.util.redact import masked_environment

_LABEL = "[${role_name}${local_rank}]:"
_TAIL_BYTES, _TAIL_LINES, _TRACEBACK_LINES = 1 << 16, 20, 100


def name_for(job: Job) -> str:
    """Of a job's folder of logs. A requeued job finds the same."""
    name = f"job-{job.job_id}" if job.job_id else time.strftime(f"%Y%m%d-%H%M%S-{os.getpid()}")
    return re.sub(r"[^\w.-]", "_", name)


class Logs:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._home = Path(arguments.log_dir or "reprieve-logs").absolute()
        self.folder = self._home
        self._pumps: list[threading.Thread] = []
        try:
            self._console(0, 0)
        except ValueError as error:
            raise SettingError(f"--tee, --redirects or --local-ranks-filter: {error}") from None
        try:
            if arguments.log_dir != os.devnull:
                self._home.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            problem = f"the logs cannot go to {self._home} ({describe(error)})"
            if arguments.log_dir:
                raise SettingError(f"{problem}; give another --log-dir") from None
            self._home = Path(tempfile.gettempdir(), f"reprieve-logs-{os.getuid()}")
            log.warning("%s; give a --log-dir that lasts", problem)

    def next_attempt(self, job: str) -> int:
        names = (path.name.removeprefix("attempt-") for path in (self._home / job).glob("*"))
        return max((int(name) for name in names if name.isdecimal()), default=0) + 1

    def begin(self, job: str, attempt: int) -> None:
        self.folder = self._home / job / f"attempt-{attempt}"

    @property
    def for_plugins(self) -> Path:
        """Where a program that wraps a worker is to write, also if there are no logs."""
        return Path.cwd() if self._arguments.log_dir == os.devnull else self.folder

    def path(self, rank: int) -> Path:
        return self.folder / f"rank-{rank}.log"

    def _console(self, rank: int, local_rank: int) -> tuple[set[int], bool]:
        """Which of a rank's streams are shown, and whether its lines say whose they are."""
        given = self._arguments
        chosen = [int(each) for each in given.local_ranks_filter.split(",") if each.strip()]
        teed = rendezvous.streams(given.tee, local_rank)
        hidden = rendezvous.streams(given.redirects, local_rank)
        if chosen and local_rank not in chosen:
            return set(), False
        if given.tee != "0" or given.redirects != "0" or chosen:
            return {1, 2} - hidden | teed, bool(teed)
        return {1, 2} if rank == 0 else set(), False

    def open(self, rank: int, local_rank: int, environ: Mapping[str, str]) -> list[int]:
        """The worker's standard output and error. The caller closes them once it has its own."""
        shown, labelled = self._console(rank, local_rank)
        names = {"role_name": self._arguments.role, "rank": rank, "local_rank": local_rank}
        template = environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or _LABEL
        label = string.Template(template).safe_substitute(names).encode() if labelled else b""
        path: Path | str = self.path(rank)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.path(rank).touch()
            self.path(rank).with_suffix(".env").touch(0o600)
            self.path(rank).with_suffix(".env").write_text(
                masked_environment(environ), errors="replace"
            )
        except OSError:  # a full disk is no reason not to train
            path, shown = os.devnull, {1, 2}
        outputs = []
        for stream in (1, 2):
            output = file = os.open(path, os.O_WRONLY | os.O_APPEND)
            if shown:
                source, output = _channel(stream if stream in shown and not label else None)
                ends = (source, file, stream if stream in shown else None, label)
                self._pumps.append(threads.start("log", functools.partial(_pump, *ends)))
            outputs.append(output)
        return outputs

    def is_drained(self) -> bool:
        while self._pumps:
            self._pumps[-1].join(0.05)
            if self._pumps[-1].is_alive():
                return False
            self._pumps.pop()
        return True

    def append(self, rank: int, text: str) -> None:
        with contextlib.suppress(OSError), self.path(rank).open("a") as file:
            file.write(text)

    def tail(self, rank: int) -> list[str]:
        """Its last lines, from further back if its last traceback starts there."""
        try:
            with self.path(rank).open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
                text = file.read().decode(errors="replace")
        except OSError:
            return []
        # A progress bar writes over its line.
        lines = [line.rstrip("\r").rpartition("\r")[2][:500] for line in text.rstrip().split("\n")]
        lines = lines[-_TRACEBACK_LINES:]
        starts = [i for i, line in enumerate(lines) if "Traceback (most recent call last)" in line]
        return lines[max(0, min([len(lines) - _TAIL_LINES, *starts[-1:]])) :] if text else []


def _channel(console: int | None) -> tuple[int, int]:
    """A terminal where the console is one, for colours and progress bars."""
    with contextlib.suppress(OSError, termios.error):
        if console is not None and os.isatty(console):
            size = fcntl.ioctl(console, termios.TIOCGWINSZ, bytes(8))
            source, output = os.openpty()
            fcntl.ioctl(output, termios.TIOCSWINSZ, size)
            tty.setraw(output)
            return source, output
    return os.pipe()


def _write(descriptor: int | None, data: bytes) -> None:
    with contextlib.suppress(OSError):  # `| tee` may have died of the same notice
        while data and descriptor is not None:
            data = data[os.write(descriptor, data) :]


def _pump(source: int, file: int, console: int | None, label: bytes) -> None:
    """Where streams meet, they do so between lines."""
    rest, data = b"", b"."
    while data:
        try:
            data = os.read(source, _TAIL_BYTES)
        except OSError:  # how a terminal ends
            data = b""
        rest += data
        whole = not data or len(rest) > _TAIL_BYTES
        end = len(rest) if whole else max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
        lines, rest = rest[:end], rest[end:]
        _write(file, lines)
        _write(console, re.sub(rb"(?m)^(?=.|\n)", lambda _: label, lines) if label else data)
    os.close(source)
    os.close(file)
