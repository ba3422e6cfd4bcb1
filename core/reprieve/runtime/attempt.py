"""What the parts of one attempt share, and the line that each event gets on the terminal."""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any

import attrs

from reprieve.checkpoint import journal
from reprieve.checkpoint.disk import Disk
from reprieve.checkpoint.folder import WORK, RunFolder
from reprieve.checkpoint.lock import Owner, read_claim, read_progress
from reprieve.checkpoint.timing import History, Pace
from reprieve.cluster import parent_launcher
from reprieve.cluster.caps import CAPS
from reprieve.cluster.scheduler import BaseScheduler
from reprieve.cluster.worker_status import Beacon
from reprieve.errors import ReprieveError, describe
from reprieve.event import Finding
from reprieve.hooks import Plugins
from reprieve.job import Job
from reprieve.runtime.rank_sync import Peers
from reprieve.settings import Settings
from reprieve.util.log import log

_last_closed: float | None = None  # when this process last left a guard


def _first_on_each_node(nodes: list[str]) -> list[int]:
    return sorted({node: rank for rank, node in reversed(list(enumerate(nodes)))}.values())


@attrs.define(kw_only=True)
class Attempt:
    settings: Settings
    job: Job
    launched: Job  # as the environment has it, whatever the process group says
    scheduler: BaseScheduler
    plugins: Plugins
    peers: Peers
    folder: RunFolder
    journal: journal.Journal
    owner: Owner | None = None  # on rank 0
    stops_with_zero: bool = False  # another rank gives the job its exit status
    steps: int = 0
    saved_step: int | None = None  # of the newest checkpoint, once that is known
    pace: Pace = attrs.field(factory=lambda: Pace(History()))
    heard: set[str] = attrs.field(factory=set)  # the reasons of all stop notices
    beacon: Beacon = attrs.field(factory=Beacon)
    nodes: int = 1
    first_on_node: bool = True

    def report(
        self,
        kind: str,
        line: str | None = None,
        *,
        warn: bool = False,
        step: int | None = None,
        **details: Any,
    ) -> None:
        """Something that all ranks know. Rank 0 says it and writes it down."""
        if self.job.rank == 0:
            if line:
                (log.warning if warn else log.info)("%s", line)
            self.journal.record(kind, self.steps if step is None else step, **details)

    def warn(self, finding: Finding) -> None:
        line = str(finding)
        self.report("finding", line, warn=True, **attrs.asdict(finding))

    def open(self, on_loss: Callable[[str], None]) -> list[str]:
        """Take the run folder, on all ranks together. Returns the simulations already made."""
        self.journal.attempt, simulated, past = self.peers.share(lambda: self._take_folder(on_loss))
        self.pace = Pace(History(**past))
        firsts = self.peers.together(self._check_folder, _first_on_each_node)
        self.nodes, self.first_on_node = len(firsts), self.job.rank in firsts
        caps = {name: getattr(self.settings, name) for name in CAPS}
        run: dict[str, Any] = {"caps": caps, "session": self.peers.session}
        run |= {"directory": str(self.settings.directory), "attempt": self.journal.attempt}
        self.beacon.tell(run=run | {"longest": past["longest"], "hung_at": past["hung_at"]})
        return list(simulated)

    def _take_folder(self, on_loss: Callable[[str], None]) -> tuple[int, list[str], dict[str, Any]]:
        storage = self.folder.storage
        try:
            if isinstance(storage, Disk):
                storage.path.mkdir(parents=True, exist_ok=True)
            self.owner = Owner(storage, self.job, self.peers.session)
            self.owner.acquire(on_loss)
            storage.retry(self.folder.sweep)
            storage.retry(self.owner.drop_old_requests)
            storage.retry(lambda: storage.put(self._token, b""))
            events = storage.retry(lambda: journal.read(storage))
        except OSError as error:
            raise self._unwritable(error) from error
        self.journal.attempt = max((event.attempt for event in events), default=0) + 1
        self.report(
            "attempt",
            host=socket.gethostname(),
            pid=os.getpid(),
            world_size=self.job.world_size,
            scheduler=self.job.scheduler,
            job_id=self.job.job_id,
            restart_count=self.job.restart_count,
            age=round(self._age(), 3),
            supervised=self.beacon.launcher is not None,
            previous=read_progress(storage) if events else None,
        )
        self.owner.position = lambda: {"attempt": self.journal.attempt, "step": self.steps}
        if not events and self.job.restart_count and not self.folder.checkpoints():
            problem = (
                f"this is restart {self.job.restart_count} of job {self.job.job_id}, but no "
                f"earlier attempt has used {storage.location}, so progress may have been lost"
            )
            remedy = "give a path that depends on neither the time nor the working directory"
            self.warn(Finding("path", problem, remedy))
        simulated = [str(e.details.get("what")) for e in events if e.kind == "simulate"]
        return self.journal.attempt, simulated, attrs.asdict(History.of(events))

    def _age(self) -> float:
        """How long it has taken to get to this guard."""
        launcher = self.beacon.launcher
        age = time.monotonic() - launcher.began if launcher else parent_launcher.process_age()
        return age if _last_closed is None else min(age, time.monotonic() - _last_closed)

    def _check_folder(self) -> str:
        """Returns the name of this rank's node."""
        storage, probe = self.folder.storage, f"{self._token}-probe-{self.job.rank}"
        storage.await_visible(self._token)
        try:
            storage.retry(lambda: storage.put(probe, b"\n"))
            storage.retry(lambda: storage.remove(probe))
        except OSError as error:
            raise self._unwritable(error) from error
        return f"{socket.gethostname()}/{self.job.node}"

    def _unwritable(self, error: OSError) -> ReprieveError:
        return ReprieveError(
            f"the run folder {self.settings.directory} cannot be written ({describe(error)}); "
            "choose one that can"
        )

    def take_last_word(self) -> bool | None:
        """True for one caller in the whole job, who then requeues and records the ending.

        It is settled in the folder, since the store's host may be the dead peer: by a rename,
        which a full disk allows too, or else by creating a key.
        """
        storage, taken = self.folder.storage, f"{self._token}-taken"
        try:
            if isinstance(storage, Disk):
                os.rename(storage.path / self._token, storage.path / taken)
            else:
                storage.read(self._token)
                storage.create(taken, secrets.token_bytes(8))
        except FileExistsError:
            return False
        except FileNotFoundError:
            # Somebody has removed it, or the whole folder: a cleaner, or a job that took over.
            replaced = read_claim(storage).get("token") not in (None, self.peers.session)
            return self.job.rank == 0 and taken not in storage.names() and not replaced
        except OSError:
            # If an object store is down, it is for all ranks, and the ranks' store can pick.
            return self.job.rank == 0 if isinstance(storage, Disk) else None
        return True

    @property
    def _token(self) -> str:
        return WORK + self.peers.session

    def close(self) -> None:
        global _last_closed
        _last_closed = time.monotonic()
        if self.owner is not None:
            with contextlib.suppress(OSError):
                self.folder.storage.remove(self._token)
                self.folder.storage.remove(f"{self._token}-taken")
            self.owner.release()
