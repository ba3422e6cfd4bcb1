"""One live owner per run folder.

On one machine a file lock settles it, and the kernel drops the lock when its holder dies. Between
machines, locks may be local to each (Lustre, some NFS mounts), and an object store has none. So the
owner also keeps touching a claim, and a claim that has stopped changing is dead. If a frozen owner
wakes after it has been replaced, it finds that the claim is no longer its own, commits nothing and
leaves.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from reprieve.checkpoint.disk import Disk
from reprieve.checkpoint.storage import Storage
from reprieve.errors import ReprieveError
from reprieve.job import Job
from reprieve.util import linux, threads
from reprieve.util.log import log

BEAT_S = 2.0
LEASE_S = 15.0
# Beyond any likely difference between the clocks of two machines.
_LONG_DEAD_S = 600.0
# A killed process keeps its lock until the kernel has torn its memory down.
_DYING_S = 2.0

_CLAIM, _LOCK, _PROGRESS = ".owner", ".lock", ".progress"
_ADDRESS = b"for the owner "
_open_locks: set[int] = set()


def _machine() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def read_claim(storage: Storage) -> dict[str, Any]:
    """The claim, with the time of its last beat, or {} if there is none."""
    try:
        if not isinstance(storage, Disk):
            return {"beat": 0.0, **json.loads(storage.read(_CLAIM))}
        # Opened, not just looked up: that is what makes NFS ask the server.
        with (storage.path / _CLAIM).open("rb") as file:
            return {**json.load(file), "beat": os.fstat(file.fileno()).st_mtime}
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def read_progress(storage: Storage) -> dict[str, Any] | None:
    """The `attempt`, `step` and `time` of the last heartbeat, which outlast their owner."""
    found = None
    with contextlib.suppress(OSError, ValueError):
        on_disk = isinstance(storage, Disk)
        found = (
            json.loads(storage.read(_PROGRESS)) if on_disk else read_claim(storage).get("progress")
        )
    return found if isinstance(found, dict) else None


def _is_locked(storage: Storage, claim: dict[str, Any]) -> bool | None:
    """None: from here, the lock says nothing."""
    if claim.get("machine") == _machine() and isinstance(storage, Disk):
        with contextlib.suppress(OSError), (storage.path / _LOCK).open("rb") as file:
            try:
                linux.try_lock(file.fileno(), shared=True)
            except BlockingIOError:
                return True
            return False
    return None


def is_alive(storage: Storage, *, for_certain: bool = False) -> bool:
    """Whether a run holds the folder. A claim in doubt is watched, as clocks may differ.

    A beat of the last moments is taken as proof, unless `for_certain`.
    """
    first = claim = read_claim(storage)
    if not claim or claim.get("released"):
        return False
    if (locked := _is_locked(storage, claim)) is not None:
        return locked
    age = time.time() - claim["beat"]
    if age > _LONG_DEAD_S:
        return False
    if abs(age) < 2 * BEAT_S and not for_certain:
        return True
    give_up = time.monotonic() + max(3 * BEAT_S, LEASE_S - max(age, 0))
    while claim == first and time.monotonic() < give_up:
        time.sleep(BEAT_S / 8)
        claim = read_claim(storage)
    return claim != first and bool(claim) and not claim.get("released")


def address(token: object) -> bytes:
    """What a STOP or SAVE file holds if it is meant for one owner, and not for the next."""
    return _ADDRESS + f"{token}\n".encode()


class Owner:
    def __init__(self, storage: Storage, job: Job, token: str) -> None:
        self._storage, self._directory, self._token = storage, storage.location, token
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
        self.position: Callable[[], dict[str, int]] | None = None  # for each beat to leave behind

    def acquire(self, on_loss: Callable[[str], None]) -> None:
        on_disk = isinstance(self._storage, Disk)
        if on_disk:
            self._lock = os.open(self._storage.show(_LOCK), os.O_RDWR | os.O_CREAT, 0o666)
            _open_locks.add(self._lock)
        claim, waiting = self._read(), False
        began = changed = time.monotonic()
        while True:
            before, claim, now = claim, self._read(), time.monotonic()
            changed = changed if claim == before else now
            locked = None if self._lock is None else self._try_lock(self._lock)
            if locked is not False and self._is_dead(claim, now - changed, trust_lock=bool(locked)):
                break
            # An owner that has had a notice is about to go. Its replacement can start early.
            patience = _DYING_S + claim.get("leaving_within", 0)
            if now - began > patience and (locked is False or changed == now):
                raise self._refusal(claim)
            if now - began > _DYING_S and not waiting:
                log.info("waiting for the claim of %s on the run folder to end", _name(claim))
                waiting = True
            time.sleep(0.05 if on_disk else 0.25)
        self._claim["progress"] = claim.get("progress")
        self._storage.retry(self._write)
        self._heart = threads.start("owner", lambda: self._beat(on_loss))

    @staticmethod
    def _try_lock(descriptor: int) -> bool | None:
        """None: this filesystem has no locks."""
        try:
            linux.try_lock(descriptor)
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

    def _read(self) -> dict[str, Any]:
        return self._storage.retry(lambda: read_claim(self._storage))

    def _write(self) -> None:
        self._storage.put(_CLAIM, json.dumps(self._claim | {"beat": time.time()}).encode())

    def _beat(self, on_loss: Callable[[str], None]) -> None:
        while not self._released.wait(BEAT_S):
            try:
                self._confirm(read_claim(self._storage))
                progress = self.position and self.position() | {"time": round(time.time(), 3)}
                if isinstance(self._storage, Disk):
                    os.utime(self._storage.path / _CLAIM)
                    if progress:
                        _overwrite(self._storage.path / _PROGRESS, json.dumps(progress))
                else:
                    self._claim["progress"] = progress or self._claim["progress"]
                    self._write()
            except OSError:
                continue
            except ReprieveError as error:
                on_loss(str(error))
                return

    def _is_mine(self) -> bool:
        return read_claim(self._storage).get("token") == self._token

    def confirm(self) -> None:
        self._confirm(self._read())

    def _confirm(self, claim: dict[str, Any]) -> None:
        if claim and claim.get("token") != self._token:
            raise ReprieveError(f"{self._directory} has been taken over by {_name(claim)}")

    def drop_old_requests(self) -> None:
        """Remove those that an earlier owner did not live to see."""
        for name in {"STOP", "SAVE"}.intersection(self._storage.names()):
            with contextlib.suppress(OSError):
                text = self._storage.read(name, 200)
                if text.startswith(_ADDRESS) and text != address(self._token):
                    self._storage.remove(name)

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


def _overwrite(path: Path, text: str) -> None:
    """In place, so that a kill leaves no draft. The claim must not tear, so this is apart."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.write(text.ljust(100).encode())


def _name(claim: dict[str, Any]) -> str:
    if not claim:
        return "another process"
    job = f", job {claim['job']}" if claim.get("job") else ""
    return f"process {claim.get('pid')} on {claim.get('host')}{job}"


def _drop_locks_in_child() -> None:
    # A loader worker that outlives its parent would otherwise keep the folder locked.
    while _open_locks:
        os.close(_open_locks.pop())


linux.at_fork(after_in_child=_drop_locks_in_child)
