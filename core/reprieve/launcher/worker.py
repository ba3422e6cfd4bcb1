"""The launcher's hold on one local rank: its standby, its present worker, and their memory."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import attrs

from reprieve.checkpoint import shared_memory
from reprieve.cluster import worker_status
from reprieve.cluster.worker_status import LauncherInfo, Phase
from reprieve.launcher import wrapping
from reprieve.util import processes, threads
from reprieve.util.log import log

# Libraries read these as they are imported, so a standby serves only while they stay the same.
_IDENTITY = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")
_KEPT_FROM_WRAPPERS = [
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU),
]
_SIGN_OF_A_GUARD = b'"reprieve.pytorch.session"'


def _nameless(*, shared: bool = False) -> IO[bytes]:
    """A file that the system frees when this process ends, however it does."""
    if shared or not hasattr(os, "memfd_create"):
        return tempfile.TemporaryFile(buffering=0, dir=shared_memory.MOUNT if shared else None)
    return open(os.memfd_create("reprieve"), "r+b", buffering=0)


def _path(file: IO[bytes]) -> str:
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"


class Standby:
    """This end of `fork_server.py`."""

    def __init__(self, command: Sequence[str], environ: Mapping[str, str]) -> None:
        self.identity = [environ.get(name) for name in _IDENTITY]
        self.link, theirs = socket.socketpair()
        self.recipe = _nameless()
        fcntl.fcntl(self.recipe, fcntl.F_SETFL, os.O_APPEND)
        descriptors = (theirs.fileno(), self.recipe.fileno())
        script = str(Path(__file__).with_name("fork_server.py"))
        # A scheduler signals every process of the job.
        heeded = {
            signal.SIGCHLD,
            signal.SIGALRM,
            signal.SIGVTALRM,
            signal.SIGSEGV,
            signal.SIGBUS,
            signal.SIGCONT,
        }
        with theirs, threads.blocking(signal.valid_signals() - heeded):
            self._process = subprocess.Popen(
                [sys.executable, "-u", script, *map(str, descriptors), *command],
                env=environ,
                pass_fds=descriptors,
                # Not /dev/null: a worker's sys.stdout would go on believing that it can seek.
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        threads.start("standby", self._discard_output)
        self.link.setblocking(False)
        self._unread = b""
        self.gone = self.spoilt = False

    def _discard_output(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            while os.read(output.fileno(), 1 << 16):
                pass

    def sweep(self) -> None:
        """Have it kill its worker, and whatever that has started."""
        self._process.send_signal(signal.SIGVTALRM)

    def start(self, outputs: Sequence[int], **request: Any) -> None:
        with _nameless() as file:
            file.write(json.dumps(request).encode())
            file.seek(0)
            with contextlib.suppress(OSError):  # if it is dead, `news` will show that
                socket.send_fds(self.link, [b"."], [*outputs, file.fileno()])

    def news(self) -> dict[str, Any]:
        try:
            data = self.link.recv(1 << 16)
        except BlockingIOError:
            return {}
        except OSError:
            data = b""
        self.gone = not data
        *lines, self._unread = (self._unread + data).split(b"\n")
        found = {key: value for line in lines for key, value in json.loads(line).items()}
        self.spoilt = found.get("spoilt", self.spoilt)
        return found

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self.link.close()
        self.recipe.close()


class Worker:
    """One process. `facts` are what its guard has reported."""

    def __init__(self, rank: int, standby: Standby) -> None:
        self.rank, self.standby = rank, standby
        self.pid = 0
        self.status: int | None = None
        self.ended_at = 0.0  # on the wall clock, to be compared between nodes
        self.dismissed = False  # the launcher has ended it
        self.facts: dict[str, Any] = {}
        self.guards = 0  # how many it has entered
        self._beacon, self._stacks, self._read = _nameless(), _nameless(), worker_status.PAGE
        self._beacon.truncate(worker_status.PAGE)
        self.cells = worker_status.counters(self._beacon.fileno())
        self.cells[worker_status.TOKEN] = secrets.randbits(62)
        self._owed: list[int] = []  # signals that came before it had an id
        self._announced, self._searched = False, 0
        self._inner: IO[bytes] | None = None  # for the id of a command that is wrapped

    def wrap(self, command: Sequence[str], plain: Sequence[str]) -> list[str]:
        self._inner = _nameless()
        return wrapping.announced(command, plain, _path(self._inner))

    @property
    def wrapped(self) -> bool:
        return self._inner is not None

    @property
    def _own_pid(self) -> int:
        """Of the user's command, or 0 until that is known."""
        if self._inner is None:
            return self.pid
        return int(os.pread(self._inner.fileno(), 20, 0) or 0)

    def introduction(self, launcher: LauncherInfo, slots: Sequence[IO[bytes]]) -> LauncherInfo:
        paths = {"beacon": _path(self._beacon), "stacks": _path(self._stacks)}
        token = self.cells[worker_status.TOKEN]
        return attrs.evolve(launcher, token=token, slots=list(map(_path, slots)), **paths)  # type: ignore[arg-type]

    def poll(self) -> None:
        news = self.standby.news()
        self.pid = news.get("pid", self.pid)
        while self._owed and self.pid and self._own_pid:
            self.send(self._owed.pop(0))
        if self.status is None and ("status" in news or self.standby.gone):
            if "status" not in news and self.pid:
                self.send(signal.SIGKILL)  # for its children: it has died with the standby
            self.status, self.ended_at = news.get("status", -signal.SIGKILL), time.time()
        data = os.pread(self._beacon.fileno(), 1 << 20, self._read)
        for line in data.split(b"\n")[:-1]:
            self._read += len(line) + 1
            with contextlib.suppress(ValueError):
                facts = json.loads(line)
                self.guards += "armed" in facts
                self.facts = facts if "armed" in facts else self.facts | facts

    @property
    def running(self) -> bool:
        return self.status is None

    @property
    def in_guard(self) -> bool:
        return bool(self.facts) and "closed" not in self.facts

    @property
    def guarded(self) -> bool:
        """Whether its script has a guard, or has imported what makes one."""
        if not (self._announced or self.facts):
            start = max(0, self._searched - len(_SIGN_OF_A_GUARD))
            data = os.pread(self.standby.recipe.fileno(), 1 << 24, start)
            self._announced, self._searched = _SIGN_OF_A_GUARD in data, start + len(data)
        return self._announced or bool(self.facts)

    @property
    def phase(self) -> Phase:
        cells = self.cells
        if cells[worker_status.PHASE_AT] != cells[worker_status.STEPS]:
            return Phase.STEP
        return Phase(cells[worker_status.PHASE])

    @property
    def innermost(self) -> int:
        """The guard's process, which a wrapper script may have started."""
        return int(self.cells[worker_status.PID]) or self._own_pid or self.pid

    def send(self, number: int, *, spare_wrapper: bool = False) -> None:
        """To its whole group. Only SIGKILL is for a wrapper too."""
        pid = self.pid if number == signal.SIGKILL and not spare_wrapper else self._own_pid
        if not pid:
            self._owed.append(number)
        elif self.running:
            with contextlib.suppress(OSError):
                try:
                    os.killpg(pid, number)
                except ProcessLookupError:  # it has no group of its own, or none yet
                    os.kill(pid, number)

    def notify(self, number: int) -> None:
        """A guard gets a signal that it takes, and what it has started gets none."""
        if not (self.running and self.in_guard):
            self.send(number)
            return
        taken = self.facts["signals"]
        if number != signal.SIGINT and number not in taken and taken:
            number = signal.SIGTERM if signal.SIGTERM in taken else taken[0]
        with contextlib.suppress(OSError):
            os.kill(self.innermost, number)

    def dismiss(self, number: int = signal.SIGKILL) -> None:
        self.dismissed = self.dismissed or self.running
        self.send(number)
        if self.running and self.pid and number == signal.SIGKILL:
            self.standby.sweep()

    def dismiss_inside_wrapper(self) -> None:
        """A wrapper, if there is one, may then write what it has recorded."""
        if not (self.wrapped and self._own_pid):
            self.dismiss()
        elif processes.is_alive(self._own_pid):
            self.dismissed = True
            self.send(signal.SIGKILL, spare_wrapper=True)

    def ask_for_stacks(self) -> bool:
        if not (self.running and processes.catches(self.innermost, worker_status.DUMP)):
            return False
        with contextlib.suppress(OSError):
            os.kill(self.innermost, worker_status.DUMP)
            os.kill(self.innermost, signal.SIGCONT)  # or else a stopped one would write nothing
        return True

    def stacks(self) -> str:
        return os.pread(self._stacks.fileno(), 1 << 20, 0).decode(errors="replace")

    def close(self) -> None:
        self._beacon.close()
        self._stacks.close()
        if self._inner is not None:
            self._inner.close()


class Seat:
    """A local rank, over all its workers."""

    def __init__(self, *, warm: bool, snapshots: bool) -> None:
        self._warm = warm
        self._standby: Standby | None = None
        self.slots: list[IO[bytes]] = []
        try:
            self.slots = [_nameless(shared=True) for _ in range(2 * snapshots)]
        except OSError as error:
            log.warning(
                "snapshots are off, as %s cannot be used: %s", shared_memory.MOUNT, error.strerror
            )

    def start(
        self,
        command: Sequence[str],
        environ: Mapping[str, str],
        outputs: Sequence[int],
        launcher: LauncherInfo,
        plain: Sequence[str] = (),
    ) -> Worker:
        """`plain` is the command as it was before plugins changed it."""
        old = self._standby
        if old is not None and old.spoilt:
            log.info("an import rules the standby out, so workers will start from nothing")
            self._warm = False
        if old is None or old.gone or old.spoilt or old.identity != [*map(environ.get, _IDENTITY)]:
            self.close_standby()
            self._standby = Standby(command, environ)
        assert self._standby is not None
        for slot in self.slots:
            slot.truncate(0)
        worker = Worker(int(environ.get("RANK", 0)), self._standby)
        told = worker.introduction(launcher, self.slots)
        if wrapping.is_wrapped(command, plain):
            command = worker.wrap(command, plain)
        self._standby.start(
            outputs,
            command=command,
            environ={**environ, worker_status.VARIABLE: json.dumps(attrs.asdict(told))},
            interpret=_is_our_python(command) and not worker.wrapped,
            blocked=_KEPT_FROM_WRAPPERS if worker.wrapped else [],
            warm=self._warm,
            dump=worker_status.DUMP,
            stacks=told.stacks,
        )
        return worker

    def close_standby(self) -> None:
        if self._standby is not None:
            self._standby.close()
            self._standby = None


def _is_our_python(command: Sequence[str]) -> bool:
    if list(command[:2]) != [sys.executable, "-u"] or len(command) < 3:
        return False
    is_module = command[2] == "-m" and len(command) > 3
    return is_module or (command[2].endswith(".py") and os.path.isfile(command[2]))
