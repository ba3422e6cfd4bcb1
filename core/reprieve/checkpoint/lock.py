"""The lock that allows one live attempt in a run folder.

On one machine a flock settles it, and the kernel drops the flock when its holder dies. Between
machines that is not enough: flocks may be local to each machine (Lustre, some NFS mounts), and an
object store has none. So the holder also keeps refreshing a claim, and a claim that has stopped
changing is dead. If a frozen holder wakes up after it has been replaced, it finds that the claim is
no longer its own, commits nothing and leaves.

A flock can also outlive its holder. An NFSv3 server keeps it until that machine has booted again,
which a deleted one never does. So another machine's flock only earns its claim a longer lease.

The launchers of a job may know sooner that a holder's node is lost. See `generation.py`.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from reprieve.checkpoint.claim import Claim, claim_file
from reprieve.checkpoint.generation import Generation
from reprieve.checkpoint.storage import Storage
from reprieve.errors import ReprieveError
from reprieve.job import Job
from reprieve.util import threads
from reprieve.util.log import log

BEAT_S = 2.0
# A claim that has not changed for this long is dead.
LEASE_S = 15.0
# With a flock, the claim lasts longer than an NFSv4 server's own lease, which is 90 s by default.
FLOCKED_LEASE_S = 120.0
# A claim that is this old is dead at first sight. No two machines' clocks should differ by more.
_LONG_DEAD_S = 600.0
# A killed process keeps its flock until the kernel has freed its memory.
_DYING_S = 2.0
# Of two jobs that take over at the same moment, each sees the other's claim within this time.
_RIVALS_S = 1.0

_REQUEST_PREFIX = b"for the owner "


def read_claim(storage: Storage) -> Claim:
    return claim_file(storage).read()


def read_progress(storage: Storage) -> dict[str, Any] | None:
    return claim_file(storage).read_progress()


def is_alive(storage: Storage, *, for_certain: bool = False) -> bool:
    """Whether a live attempt holds the folder.

    From another machine, a heartbeat of the last few seconds counts as proof, unless `for_certain`.
    Otherwise the claim is watched for a change, since the two machines' clocks may differ.
    """
    file = claim_file(storage)
    first = claim = file.read()
    if not claim or claim.get("released"):
        return False
    if (flocked := file.is_flocked(claim)) is not None:
        return flocked
    age = time.time() - claim["beat"]
    if age > _LONG_DEAD_S:
        return False
    if abs(age) < 2 * BEAT_S and not for_certain:
        return True
    give_up = time.monotonic() + max(3 * BEAT_S, LEASE_S - max(age, 0))
    while claim == first and time.monotonic() < give_up:
        time.sleep(BEAT_S / 8)
        claim = file.read()
    return claim != first and bool(claim) and not claim.get("released")


def request_text(token: object) -> bytes:
    """Return the text of a STOP or SAVE file that is meant only for the holder with this token."""
    return _REQUEST_PREFIX + f"{token}\n".encode()


class FolderLock:
    """`token` identifies the holder. The heartbeat thread calls the other two arguments.

    `on_loss` is given the reason if another job takes the folder over. `progress` returns the
    attempt and the step for a heartbeat to leave behind, which is all that is known after a kill.
    """

    def __init__(
        self,
        storage: Storage,
        job: Job,
        token: str,
        *,
        on_loss: Callable[[str], None] = lambda reason: None,
        progress: Callable[[], dict[str, int] | None] = lambda: None,
    ) -> None:
        self._storage, self._file, self._token = storage, claim_file(storage), token
        self._on_loss, self._progress = on_loss, progress
        self._claim: Claim = {
            "token": token,
            "host": socket.gethostname(),
            "machine": self._file.machine_id(),
            "pid": os.getpid(),
            "job": job.job_id,
            "restart_count": job.restart_count,
        }
        self._generation = Generation.current()
        if self._generation is not None:
            self._claim["generation"] = str(self._generation)
        self.has_missed_claim = False  # Whether the last heartbeat found the claim gone.
        self._released = threading.Event()
        self._heartbeat: threading.Thread | None = None

    def acquire(self) -> None:
        """Wait until any earlier holder is gone, and take the folder. A live holder is an error."""
        claim, has_logged = self._read(), False
        began = changed = time.monotonic()
        while True:
            before, claim, now = claim, self._read(), time.monotonic()
            changed = changed if claim == before else now
            flock = self._file.try_flock()
            lead = self._generation.lead_over(claim) if self._generation else None
            if lead is not None and lead < 0:
                raise self._takeover(claim)
            if lead:
                # A file server may keep a lost node's flock for minutes.
                if flock is False:
                    self._file.break_flock()
                    self._file.try_flock()
                break
            if flock is not False and self._is_dead(claim, now - changed, has_flock=bool(flock)):
                break
            is_held_here = flock is False and self._is_from_here(claim)
            if flock is False and not is_held_here and self._has_left_flock(claim, now - changed):
                self._take_over_flock(claim)
                break
            # A holder that has had a notice is about to leave, so its replacement waits for it.
            patience = _DYING_S + claim.get("leaving_within", 0)
            if now - began > patience and (is_held_here or changed == now):
                raise self._refusal(claim)
            if now - began > _DYING_S and not has_logged:
                log.info("waiting for the claim of %s on the run folder to end", _holder(claim))
                has_logged = True
            if flock is False:
                self._file.release_flock()  # Another job may replace the file meanwhile.
            time.sleep(self._file.retry_interval_s)
        self._claim["progress"] = claim.get("progress")
        self._storage.retry(lambda: self._file.write(self._claim))
        self._heartbeat = threads.start("lock", self._keep_beating)

    def _is_from_here(self, claim: Claim) -> bool:
        return claim.get("machine") == self._claim["machine"] and not claim.get("released")

    def _has_left_flock(self, claim: Claim, unchanged_s: float) -> bool:
        """Whether the flock is a dead machine's. A job that is starting has it before its claim."""
        if unchanged_s < _DYING_S:
            return False
        age = time.time() - claim.get("beat", 0)
        has_run_out = unchanged_s > LEASE_S and max(age, unchanged_s) > FLOCKED_LEASE_S
        return has_run_out or self._is_dead(claim, 0, has_flock=False)

    def _take_over_flock(self, claim: Claim) -> None:
        """No flock keeps two successors apart here, so the one whose claim stays goes on."""
        self._storage.retry(lambda: self._file.write(self._claim))
        time.sleep(_RIVALS_S)
        if (last := self._read()).get("token") != self._token:
            raise self._refusal(last)
        log.info("%s is gone, and its lock on the run folder is broken", _holder(claim))
        self._file.break_flock()
        self._file.try_flock()

    def _is_dead(self, claim: Claim, unchanged_s: float, *, has_flock: bool) -> bool:
        own = self._claim
        return (
            not claim
            or claim.get("released", False)
            or (has_flock and claim.get("machine") == own["machine"])
            # A scheduler starts a job again only once the previous attempt is gone.
            or (
                claim.get("job") == own["job"]
                and claim.get("restart_count", 0) < own["restart_count"]
            )
            or time.time() - claim["beat"] > _LONG_DEAD_S
            or unchanged_s > LEASE_S
        )

    def _refusal(self, claim: Claim) -> ReprieveError:
        message = (
            f"{self._storage.location} is in use by {_holder(claim)}; stop that run, or give this "
            "one another folder"
        )
        if self._claim["job"] is not None and claim.get("job") == self._claim["job"]:
            message += ". If both are ranks of one run, call init_process_group before the guard"
        return ReprieveError(message)

    def _read(self) -> Claim:
        return self._storage.retry(self._file.read)

    def _keep_beating(self) -> None:
        while not self._released.wait(BEAT_S):
            try:
                self._check(claim := self._file.read())
                self.has_missed_claim = not claim
                if not claim:
                    continue
                progress = self._progress()
                self._file.beat(
                    self._claim, progress and progress | {"time": round(time.time(), 3)}
                )
            except OSError:
                continue
            except ReprieveError as error:
                self._on_loss(str(error))
                return

    def _is_held(self) -> bool:
        return self._heartbeat is not None and self._file.read().get("token") == self._token

    def confirm(self) -> None:
        """Raise if another job has taken the folder over."""
        self._check(self._read())

    def is_claim_missing(self) -> bool:
        return not self._read()

    def renew(self) -> None:
        """Take the lock again, after the claim has gone with the folder."""
        self._file.release_flock()
        if self._file.try_flock() is False:
            raise self._refusal(self._read())
        self.confirm()
        self._storage.retry(lambda: self._file.write(self._claim))
        self.has_missed_claim = False

    def _check(self, claim: Claim) -> None:
        if claim and claim.get("token") != self._token:
            raise self._takeover(claim)

    def _takeover(self, claim: Claim) -> ReprieveError:
        return ReprieveError(f"{self._storage.location} has been taken over by {_holder(claim)}")

    def drop_old_requests(self) -> None:
        """Remove STOP and SAVE files that were meant for an earlier holder."""
        for name in {"STOP", "SAVE"}.intersection(self._storage.names()):
            with contextlib.suppress(OSError):
                text = self._storage.read(name, 200)
                if text.startswith(_REQUEST_PREFIX) and text != request_text(self._token):
                    self._storage.remove(name)

    def announce_leaving(self, within_s: float) -> None:
        """Tell a replacement that starts early to wait, and not to take this holder for a rival."""
        with contextlib.suppress(OSError):
            if not self._released.is_set() and self._is_held():
                self._claim["leaving_within"] = min(within_s, _LONG_DEAD_S)
                self._file.write(self._claim)

    def release(self) -> None:
        self._released.set()
        with contextlib.suppress(OSError):
            if self._heartbeat is not None and self._is_held():
                self._heartbeat.join(1)
                # The claim stays, so that a frozen predecessor still finds that it was replaced.
                self._claim["released"] = True
                self._file.write(self._claim)
        self._file.release_flock()


@contextlib.contextmanager
def held_by_command(storage: Storage) -> Iterator[None]:
    """Hold the lock for a command that changes the folder. A live job is an error."""
    lock = FolderLock(storage, Job(), secrets.token_hex(6))
    try:
        try:
            lock.acquire()
        except ReprieveError:
            raise ReprieveError(
                f"{storage.location} is in use by {_holder(read_claim(storage))}; stop that run "
                "first, as with `reprieve stop`"
            ) from None
        yield
    finally:
        lock.release()


def _holder(claim: Claim) -> str:
    if not claim:
        return "another process"
    job = f", job {claim['job']}" if claim.get("job") else ""
    return f"process {claim.get('pid')} on {claim.get('host')}{job}"
