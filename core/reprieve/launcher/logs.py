"""A log file for each rank in each round, and the part of the output that goes to the console.

A rank that is not shown on the console writes straight to its file. For any other rank, a thread of
the launcher copies each of the two streams to the file, and to the console if that stream is shown.
"""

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

import attrs

from reprieve.errors import SettingError, describe
from reprieve.job import Job
from reprieve.launcher import rendezvous
from reprieve.util import threads
from reprieve.util.log import log
from reprieve.util.redact import masked_environment

# These are the file descriptors of standard output and standard error.
_STREAMS = (1, 2)
_DEFAULT_PREFIX = "[${role_name}${local_rank}]:"
_BUFFER_BYTES = 1 << 16
_TAIL_BYTES = 1 << 16
_TAIL_LINES = 20
_LONGEST_TRACEBACK_LINES = 100
_LONGEST_LINE = 500


def job_folder_name(job: Job) -> str:
    """Return the name of the folder with a job's logs. A requeued job gets the same name."""
    name = f"job-{job.job_id}" if job.job_id else time.strftime(f"%Y%m%d-%H%M%S-{os.getpid()}")
    return re.sub(r"[^\w.-]", "_", name)


@attrs.frozen(kw_only=True)
class _Console:
    """Which of a rank's streams are shown, and whether each line is prefixed with the rank."""

    streams: frozenset[int]
    prefixed: bool = False

    @classmethod
    def of(cls, arguments: argparse.Namespace, rank: int, local_rank: int) -> _Console:
        chosen = [int(each) for each in arguments.local_ranks_filter.split(",") if each.strip()]
        teed = rendezvous.named_streams(arguments.tee, local_rank)
        redirected = rendezvous.named_streams(arguments.redirects, local_rank)
        if chosen and local_rank not in chosen:
            return cls(streams=frozenset())
        if chosen or arguments.tee != "0" or arguments.redirects != "0":
            return cls(streams=(frozenset(_STREAMS) - redirected) | teed, prefixed=bool(teed))
        return cls(streams=frozenset(_STREAMS if rank == 0 else ()))


class LogRoot:
    """The folder that --log-dir names. Making this object checks the flags for logs."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        try:
            _Console.of(arguments, rank=0, local_rank=0)
        except ValueError as error:
            raise SettingError(f"--tee, --redirects or --local-ranks-filter: {error}") from None
        self._root = _make_root(arguments.log_dir)

    def next_number(self, job_folder: str) -> int:
        """Return the number for the next `attempt-` folder. A requeued job goes on counting."""
        names = (path.name.removeprefix("attempt-") for path in (self._root / job_folder).glob("*"))
        return max((int(name) for name in names if name.isdecimal()), default=0) + 1

    def for_round(self, job_folder: str, number: int) -> RoundLogs:
        return RoundLogs(self._root / job_folder / f"attempt-{number}", self._arguments)


def _make_root(log_dir: str | None) -> Path:
    root = Path(log_dir or "reprieve-logs").absolute()
    if log_dir == os.devnull:
        return root
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        problem = f"the logs cannot go to {root} ({describe(error)})"
        if log_dir:
            raise SettingError(f"{problem}; give another --log-dir") from None
        root = Path(tempfile.gettempdir(), f"reprieve-logs-{os.getuid()}")
        log.warning("%s, so they go to %s; give a --log-dir to keep them", problem, root)
    return root


class RoundLogs:
    """The logs of this node's workers in one round."""

    def __init__(self, folder: Path, arguments: argparse.Namespace) -> None:
        self.folder = folder
        self._arguments = arguments
        self._copiers: list[threading.Thread] = []

    @property
    def folder_for_plugins(self) -> Path:
        """Where a program that wraps a worker is to write, even if logs are turned off."""
        return Path.cwd() if self._arguments.log_dir == os.devnull else self.folder

    def path(self, rank: int) -> Path:
        return self.folder / f"rank-{rank}.log"

    def open(self, rank: int, local_rank: int, environ: Mapping[str, str]) -> list[int]:
        """Return descriptors for a worker's standard output and error. The caller closes them."""
        console = _Console.of(self._arguments, rank, local_rank)
        prefix = self._prefix(rank, local_rank, environ) if console.prefixed else b""
        path, shown = self.path(rank), console.streams
        try:
            self._create_files(rank, environ)
        except OSError:
            # Logs are turned off, or the disk is full, which is no reason not to train.
            path, shown = Path(os.devnull), frozenset(_STREAMS)
        outputs = []
        for stream in _STREAMS:
            file = os.open(path, os.O_WRONLY | os.O_APPEND)
            if shown:
                outputs.append(
                    self._start_copying(file, stream if stream in shown else None, prefix)
                )
            else:
                outputs.append(file)
        return outputs

    def _prefix(self, rank: int, local_rank: int, environ: Mapping[str, str]) -> bytes:
        template = environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or _DEFAULT_PREFIX
        names = {"role_name": self._arguments.role, "rank": rank, "local_rank": local_rank}
        return string.Template(template).safe_substitute(names).encode()

    def _create_files(self, rank: int, environ: Mapping[str, str]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.path(rank).touch()
        listing = self.path(rank).with_suffix(".env")
        listing.touch(0o600)
        listing.write_text(masked_environment(environ), errors="replace")

    def _start_copying(self, file: int, console: int | None, prefix: bytes) -> int:
        """Return a descriptor whose data a new thread copies to `file` and to `console`."""
        reader, writer = os.pipe() if console is None or prefix else _channel_like(console)
        copy = functools.partial(_copy, reader, file, console, prefix)
        self._copiers.append(threads.start("log", copy))
        return writer

    def is_drained(self) -> bool:
        """Wait a moment, and return whether all of the workers' output has been copied."""
        while self._copiers:
            self._copiers[-1].join(0.05)
            if self._copiers[-1].is_alive():
                return False
            self._copiers.pop()
        return True

    def append(self, rank: int, text: str) -> None:
        with contextlib.suppress(OSError), self.path(rank).open("a") as file:
            file.write(text)

    def tail(self, rank: int) -> list[str]:
        """Return the last lines of a rank's log, and more if its last traceback starts earlier."""
        try:
            with self.path(rank).open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(0, size - _TAIL_BYTES))
                text = file.read().decode(errors="replace")
        except OSError:
            return []
        if not text:
            return []
        lines = [_as_displayed(line) for line in text.rstrip().split("\n")]
        lines = lines[-_LONGEST_TRACEBACK_LINES:]
        start = max(0, len(lines) - _TAIL_LINES)
        headings = [
            i for i, line in enumerate(lines) if "Traceback (most recent call last)" in line
        ]
        if headings:
            start = min(start, headings[-1])
        return lines[start:]


def _as_displayed(line: str) -> str:
    """Keep only the last state of a line that a progress bar has written over."""
    return line.rstrip("\r").rpartition("\r")[2][:_LONGEST_LINE]


def _channel_like(console: int) -> tuple[int, int]:
    """Return the ends of a pipe, or of a terminal if `console` is one.

    A worker that writes to a terminal keeps its colours and its progress bars.
    """
    with contextlib.suppress(OSError, termios.error):
        if os.isatty(console):
            size = fcntl.ioctl(console, termios.TIOCGWINSZ, bytes(8))
            reader, writer = os.openpty()
            fcntl.ioctl(writer, termios.TIOCSWINSZ, size)
            tty.setraw(writer)
            return reader, writer
    return os.pipe()


def _copy(reader: int, file: int, console: int | None, prefix: bytes) -> None:
    """Copy a stream until it ends.

    The file, and a console with prefixes, get whole lines, so that two streams never mix in a line.
    """
    pending = b""
    while True:
        data = _read(reader)
        pending += data
        if not data or len(pending) > _BUFFER_BYTES:
            end = len(pending)
        else:
            end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
        lines, pending = pending[:end], pending[end:]
        _write(file, lines)
        if console is not None:
            _write(console, _with_prefix(lines, prefix) if prefix else data)
        if not data:
            break
    os.close(reader)
    os.close(file)


def _with_prefix(lines: bytes, prefix: bytes) -> bytes:
    return re.sub(rb"(?m)^(?=.|\n)", lambda _: prefix, lines)


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, _BUFFER_BYTES)
    except OSError:  # A terminal signals its end with an error.
        return b""


def _write(descriptor: int, data: bytes) -> None:
    # The console may be a `| tee` that has died of the same notice as the job.
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]
