"""Builds an attempt from its parts, with the built-ins as ordinary plugins."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta

import attrs

from reprieve.agreement import StoreAgreement
from reprieve.attempt import Attempt
from reprieve.checkpoints.publishing import run_folder
from reprieve.checkpoints.subject import Engine
from reprieve.errors import SettingError
from reprieve.hooks import Agreement, CheckpointWriter, Plugins, hookimpl
from reprieve.job import Job
from reprieve.journal import Journal
from reprieve.launchers import KillTimer, kill_timer
from reprieve.notices.files import RequestFiles
from reprieve.notices.timer import SaveTimer
from reprieve.peers import Peers
from reprieve.schedulers.detect import detect
from reprieve.settings import Settings
from reprieve.store import Store


@attrs.frozen(kw_only=True)
class Backend:
    """What the core needs from torch."""

    rank: int
    world_size: int
    connect: Callable[[], Store]  # a new connection to the ranks' store
    count_collectives: Callable[[], int]
    may_be_in_collective: Callable[[], bool]  # the training thread, right now
    writers: Sequence[CheckpointWriter]  # the built-in ones
    engine_of: Callable[[CheckpointWriter], Engine]


@attrs.frozen(eq=False)
class _Defaults:
    backend: Backend
    store: Store
    peers: Peers

    @hookimpl
    def reprieve_agreement(self, job: Job) -> Agreement:
        return StoreAgreement(
            self.store,
            self.backend.connect(),
            prefix=self.peers.prefix,
            rank=job.rank,
            world_size=job.world_size,
        )

    @hookimpl
    def reprieve_checkpoint_writer(self, settings: Settings) -> CheckpointWriter:
        return next(writer for writer in self.backend.writers if writer.name == settings.writer)


def assemble(settings: Settings, backend: Backend, signals: object) -> Attempt:
    folder = run_folder(settings.directory)
    job, scheduler = detect()
    # The process group has the last word: without one, each process is a run of its own.
    job = attrs.evolve(job, rank=backend.rank, world_size=backend.world_size)
    # All connections are opened at start-up. On a notice, a connect could take five seconds.
    store = backend.connect()
    peers = Peers(store, backend.connect(), rank=job.rank, world_size=job.world_size)

    built_in = [_Defaults(backend, store, peers), signals]
    if job.scheduler is not None:
        built_in.append(scheduler)
    if job.rank == 0:
        built_in.append(RequestFiles(folder.storage))
        if isinstance(settings.save_every, timedelta):
            built_in.append(SaveTimer(settings.save_every.total_seconds()))
    plugins = Plugins(built_in, settings.plugins)

    return Attempt(
        settings=settings,
        job=job,
        scheduler=scheduler,
        plugins=plugins,
        peers=peers,
        folder=folder,
        journal=Journal(
            folder.storage, lambda event: plugins.observe("reprieve_on_event", event=event)
        ),
    )


def require(found: object, hook: str, *members: str) -> None:
    missing = [member for member in members if not hasattr(found, member)]
    if missing:
        raise SettingError(
            f"{hook} returned a {type(found).__name__}, which has no {' or '.join(missing)}; "
            f"it needs {', '.join(members)}"
        )


def warnings(attempt: Attempt) -> list[str]:
    """What is known at start-up to stand in the way of a clean preemption."""
    found = attempt.scheduler.check() if attempt.settings.requeue else []
    if timer := short_timer(attempt.settings):
        found.append(
            f"grace is {attempt.settings.grace:g} s, but {timer.launcher} kills its workers "
            f"{timer.seconds:g} s after a signal, so SIGTERM is given {timer.seconds:g} s; for "
            f"more, {timer.remedy}"
        )
    return found


def short_timer(settings: Settings) -> KillTimer | None:
    timer = kill_timer()
    return timer if timer and timer.seconds < settings.grace else None
