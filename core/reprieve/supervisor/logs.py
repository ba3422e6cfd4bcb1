"""A file for each rank and attempt, and the part of them that goes to the console."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from reprieve import threads
from reprieve.errors import SettingError, describe
from reprieve.job import Job
from reprieve.supervisor import elastic

_TAIL_BYTES, _TAIL_LINES, _TRACEBACK_LINES = 1 << 16, 20, 100
# A secret can have any name, so only values that are known to be harmless are written.
_HARMLESS = re.compile(
    r"(N|R)CCL_|CUDA_|CUBLAS_|NVTE_|GLOO_|UCX_|FI_|OMP_|MKL_|(PY)?TORCH|PYTHON|PET_|SLURM|REPRIEVE_"
    r"|MASTER_|ROLE_|LC_|(\w+_)?(RANK|WORLD_SIZE|PATH)$"
    r"|(HOME|HOSTNAME|LANG|PWD|SHELL|TMPDIR|USER|VIRTUAL_ENV|CONDA_PREFIX|HF_HOME)$"
)
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASS|CRED|AUTH|COOKIE|JWT|CONF$|EXPORT|COMMENT")
_SECRET_VALUE = re.compile(r"://|(key|token|secret|passw\w*)\s*[=:]", re.IGNORECASE)


def masked(environ: Mapping[str, str]) -> str:
    def shown(name: str, value: str) -> str:
        secret = _SECRET_NAME.search(name) and "ALLOC_CONF" not in name
        if secret or not _HARMLESS.match(name) or _SECRET_VALUE.search(value):
            return "***"
        return value if value.isprintable() else ascii(value)

    return "".join(f"{name}={shown(name, value)}\n" for name, value in sorted(environ.items()))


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
            self._home.mkdir(parents=True, exist_ok=True)
        except ValueError as error:
            raise SettingError(f"--tee, --redirects or --local-ranks-filter: {error}") from None
        except OSError as error:
            raise SettingError(
                f"the logs cannot go to {self._home} ({describe(error)}); give another --log-dir"
            ) from None

    def next_attempt(self, job: str) -> int:
        names = (path.name.removeprefix("attempt-") for path in (self._home / job).glob("*"))
        return max((int(name) for name in names if name.isdecimal()), default=0) + 1

    def begin(self, job: str, attempt: int) -> None:
        self.folder = self._home / job / f"attempt-{attempt}"

    def path(self, rank: int) -> Path:
        return self.folder / f"rank-{rank}.log"

    def _console(self, rank: int, local_rank: int) -> tuple[set[int], bool]:
        """Which of a rank's streams are shown, and whether its lines say whose they are."""
        given = self._arguments
        chosen = [int(each) for each in given.local_ranks_filter.split(",") if each.strip()]
        teed = elastic.streams(given.tee, local_rank)
        hidden = elastic.streams(given.redirects, local_rank)
        if chosen and local_rank not in chosen:
            return set(), False
        if given.tee != "0" or given.redirects != "0" or chosen:
            return {1, 2} - hidden | teed, bool(teed)
        return {1, 2} if rank == 0 else set(), False

    def open(self, rank: int, local_rank: int, environ: Mapping[str, str]) -> list[int]:
        """The worker's standard output and error. The caller closes them once it has its own."""
        shown, labelled = self._console(rank, local_rank)
        label = f"[{self._arguments.role}{local_rank}]:".encode() if labelled else b""
        path: Path | str = self.path(rank)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.path(rank).touch()
            self.path(rank).with_suffix(".env").write_text(masked(environ), errors="replace")
        except OSError:  # a full disk is no reason not to train
            path, shown = os.devnull, {1, 2}
        outputs = []
        for stream in (1, 2):
            output = file = os.open(path, os.O_WRONLY | os.O_APPEND)
            if shown:
                source, output = os.pipe()
                ends = (source, file, stream if stream in shown else None, label)
                self._pumps.append(threads.start("log", lambda ends=ends: _pump(*ends)))  # type: ignore[misc]
            outputs.append(output)
        return outputs

    def drain(self) -> None:
        give_up = time.monotonic() + 2
        while self._pumps:
            self._pumps.pop().join(max(0.0, give_up - time.monotonic()))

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


def _write(descriptor: int | None, data: bytes) -> None:
    with contextlib.suppress(OSError):  # `| tee` may have died of the same notice
        while data and descriptor is not None:
            data = data[os.write(descriptor, data) :]


def _pump(source: int, file: int, console: int | None, label: bytes) -> None:
    """Where streams meet, they do so between lines."""
    rest, data = b"", b"."
    while data:
        data = os.read(source, _TAIL_BYTES)
        rest += data
        whole = not data or len(rest) > _TAIL_BYTES
        end = len(rest) if whole else max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
        lines, rest = rest[:end], rest[end:]
        _write(file, lines)
        _write(console, re.sub(rb"(?m)^(?=.|\n)", lambda _: label, lines) if label else data)
    os.close(source)
    os.close(file)
