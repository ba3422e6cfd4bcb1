"""One live owner per run folder.

On one machine a file lock settles it, and the kernel drops the lock when its holder dies. Between
machines, locks may be missing or local to each (Lustre, some NFS mounts). So the owner also keeps
touching a claim, and a claim that has stopped changing is dead. If a frozen owner wakes after it
has been replaced, it finds that the claim is no longer its own, commits nothing and leaves.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from reprieve import threads
from reprieve.console import log
from reprieve.errors import ReprieveError
from reprieve.job import Job

BEAT_S = 2.0
LEASE_S = 15.0
# Beyond any likely difference between the clocks of two machines.
_LONG_DEAD_S = 600.0
# A killed process keeps its lock until the kernel has torn its memory down.
_DYING_S = 2.0

_CLAIM, _LOCK = ".owner", ".lock"
_open_locks: set[int] = set()


def _machine() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def read_claim(directory: Path) -> dict[str, Any]:
    """The claim, with the time of its last beat, or {} if there is none."""
    try:
        # Opened, not just looked up: that is what makes NFS ask the server.
        with (directory / _CLAIM).open("rb") as file:
            return {**json.load(file), "beat": os.fstat(file.fileno()).st_mtime}
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def is_owned(directory: Path) -> bool:
    """Whether a run seems to be alive in `directory`, without waiting to make sure."""
    claim = read_claim(directory)
    if claim.get("machine") == _machine():
        with contextlib.suppress(OSError), (directory / _LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return False
    return bool(claim) and not claim.get("released") and time.time() - claim["beat"] < 4 * LEASE_S


class Owner:
    def __init__(self, directory: Path, job: Job, token: str) -> None:
        self._directory, self._token = directory, token
        self._claim: dict[str, Any] = {
            "token": token,
            "host": socket.gethostname(),
            "machine": _machine(),
            "pid": os.getpid(),
            "job": job.job_id,
            "restart_count": job.restart_count,
        }
        self._lock: int | None = None
        self._released = threading.Event()
        self._heart: threading.Thread | None = None

    def acquire(self, on_loss: Callable[[str], None]) -> None:
        self._lock = os.open(self._directory / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        _open_locks.add(self._lock)
        began = changed = time.monotonic()
        claim, waiting = read_claim(self._directory), False
        while True:
            before, claim, now = claim, read_claim(self._directory), time.monotonic()
            changed = changed if claim == before else now
            locked = self._try_lock(self._lock)
            if locked is not False and self._is_dead(claim, now - changed, trust_lock=bool(locked)):
                break
            # An owner that has had a notice is about to go. Its replacement can start early.
            patience = _DYING_S + claim.get("leaving_within", 0)
            if now - began > patience and (locked is False or changed == now):
                raise self._refusal(claim)
            if now - began > _DYING_S and not waiting:
                log.info("waiting for the claim of %s on the run folder to end", _name(claim))
                waiting = True
            time.sleep(0.05)
        self._write()
        self._heart = threads.start("owner", lambda: self._beat(on_loss))

    @staticmethod
    def _try_lock(descriptor: int) -> bool | None:
        """None: this filesystem has no locks."""
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return False if error.errno in (errno.EAGAIN, errno.EACCES) else None
        return True

    def _is_dead(self, claim: dict[str, Any], quiet_s: float, *, trust_lock: bool) -> bool:
        mine = self._claim
        return (
            not claim
            or claim.get("released", False)
            or (trust_lock and claim.get("machine") == mine["machine"])
            # A scheduler starts a job again only once the attempt before is gone.
            or (
                claim.get("job") == mine["job"]
                and claim.get("restart_count", 0) < mine["restart_count"]
            )
            or time.time() - claim["beat"] > _LONG_DEAD_S
            or quiet_s > LEASE_S
        )

    def _refusal(self, claim: dict[str, Any]) -> ReprieveError:
        message = (
            f"{self._directory} is in use by {_name(claim)}; stop that run, or give this one "
            "another folder"
        )
        if self._claim["job"] is not None and claim.get("job") == self._claim["job"]:
            message += ". If both are ranks of one run, call init_process_group before the guard"
        return ReprieveError(message)

    def _write(self) -> None:
        draft = self._directory / f".work-owner-{self._token}"
        draft.write_text(json.dumps(self._claim))
        os.replace(draft, self._directory / _CLAIM)

    def _beat(self, on_loss: Callable[[str], None]) -> None:
        while not self._released.wait(BEAT_S):
            try:
                self.confirm()
                os.utime(self._directory / _CLAIM)
            except OSError:
                continue
            except ReprieveError as error:
                on_loss(str(error))
                return

    def _is_mine(self) -> bool:
        return read_claim(self._directory).get("token") == self._token

    def confirm(self) -> None:
        claim = read_claim(self._directory)
        if claim and claim.get("token") != self._token:
            raise ReprieveError(f"{self._directory} has been taken over by {_name(claim)}")

    def announce_leaving(self, within_s: float) -> None:
        with contextlib.suppress(OSError):
            if self._heart is not None and not self._released.is_set() and self._is_mine():
                self._claim["leaving_within"] = min(within_s, _LONG_DEAD_S)
                self._write()

    def release(self) -> None:
        self._released.set()
        with contextlib.suppress(OSError):
            if self._heart is not None and self._is_mine():
                self._heart.join(1)
                # Not removed: an owner that this one replaced must still find that it was.
                self._claim["released"] = True
                self._write()
        lock, self._lock = self._lock, None
        if lock in _open_locks:
            _open_locks.discard(lock)
            os.close(lock)


def _name(claim: dict[str, Any]) -> str:
    if not claim:
        return "another process"
    job = f", job {claim['job']}" if claim.get("job") else ""
    return f"process {claim.get('pid')} on {claim.get('host')}{job}"


def _drop_locks_in_child() -> None:
    # A loader worker that outlives its parent would otherwise keep the folder locked.
    while _open_locks:
        os.close(_open_locks.pop())


os.register_at_fork(after_in_child=_drop_locks_in_child)
