"""What the parts of one attempt share, and the line that each event gets on the terminal."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs

from reprieve import journal
from reprieve.checkpoints.folder import RunFolder, await_visible
from reprieve.checkpoints.owner import Owner, read_claim
from reprieve.console import log
from reprieve.errors import ReprieveError, describe
from reprieve.hooks import Plugins
from reprieve.job import Job
from reprieve.peers import Peers
from reprieve.schedulers.base import Scheduler
from reprieve.settings import Settings


@attrs.define(kw_only=True)
class Attempt:
    settings: Settings
    job: Job
    scheduler: Scheduler
    plugins: Plugins
    peers: Peers
    folder: RunFolder
    journal: journal.Journal
    owner: Owner | None = None  # on rank 0
    stops_with_zero: bool = False  # another rank gives the job its exit status
    steps: int = 0
    saved_step: int | None = None  # of the newest checkpoint, once that is known

    def report(
        self, kind: str, line: str | None = None, *, warn: bool = False, **details: Any
    ) -> None:
        """Something that all ranks know. Rank 0 says it and writes it down."""
        if self.job.rank == 0:
            if line:
                (log.warning if warn else log.info)("%s", line)
            self.journal.record(kind, self.steps, **details)

    def open(self, on_loss: Callable[[str], None]) -> list[str]:
        """Take the run folder, on all ranks together. Returns the simulations already made."""
        self.journal.attempt, simulated = self.peers.share(lambda: self._take_folder(on_loss))
        self.peers.together(self._check_folder, lambda _: None)
        return list(simulated)

    def _take_folder(self, on_loss: Callable[[str], None]) -> tuple[int, list[str]]:
        path = self.folder.path
        try:
            path.mkdir(parents=True, exist_ok=True)
            self.owner = Owner(path, self.job, self.peers.session)
            self.owner.acquire(on_loss)
            self.folder.sweep()
            self.folder.work(self.peers.session).touch()
            events = journal.read(path)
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
        )
        if not events and self.job.restart_count and not self.folder.checkpoints():
            log.warning(
                "this is restart %d of job %s, but no earlier attempt has used %s. If the path "
                "depends on the time or the working directory, progress is being lost: give a "
                "fixed one",
                self.job.restart_count,
                self.job.job_id,
                path,
            )
        simulated = [str(e.details.get("what")) for e in events if e.kind == "simulate"]
        return self.journal.attempt, simulated

    def _check_folder(self) -> None:
        await_visible(self.folder.work(self.peers.session))
        probe = self.folder.work(f"{self.peers.session}-probe-{self.job.rank}")
        try:
            probe.write_bytes(b"\n")
            probe.unlink()
        except OSError as error:
            raise self._unwritable(error) from error

    def _unwritable(self, error: OSError) -> ReprieveError:
        return ReprieveError(
            f"the run folder {self.folder.path} cannot be written ({describe(error)}); "
            "choose one that can"
        )

    def take_last_word(self) -> bool:
        """True for one caller in the whole job, who then requeues and records the ending.

        It is settled by renaming a file, since the store's host may be the dead peer.
        """
        token, taken = self._tokens()
        try:
            token.rename(taken)
        except FileNotFoundError:
            # Somebody has removed it, or the whole folder: a cleaner, or a job that took over.
            replaced = read_claim(self.folder.path).get("token") not in (None, self.peers.session)
            return self.job.rank == 0 and not taken.exists() and not replaced
        except OSError:
            return self.job.rank == 0
        return True

    def _tokens(self) -> tuple[Path, Path]:
        return self.folder.work(self.peers.session), self.folder.work(f"{self.peers.session}-taken")

    def close(self) -> None:
        if self.owner is not None:
            try:
                self._tokens()[1].unlink(missing_ok=True)
            finally:
                self.owner.release()
