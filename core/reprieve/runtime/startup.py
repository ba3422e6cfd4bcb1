"""Builds an attempt from its parts, with the built-ins as ordinary plugins."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs

from reprieve.checkpoint.commit import run_folder
from reprieve.checkpoint.interfaces import Engine
from reprieve.checkpoint.journal import Journal
from reprieve.cluster.detect import detect
from reprieve.cluster.preflight import signal_delivery, startup
from reprieve.hooks import Agreement, CheckpointWriter, Plugins, hookimpl
from reprieve.job import Job
from reprieve.plugins import registry
from reprieve.runtime.agreement import StoreAgreement
from reprieve.runtime.attempt import Attempt
from reprieve.runtime.kvstore import Store
from reprieve.runtime.rank_sync import Peers
from reprieve.settings import Settings
from reprieve.util import linux
from reprieve.util.log import log


@attrs.frozen(kw_only=True)
class Backend:
    """What the core needs from torch."""

    rank: int
    world_size: int
    connect: Callable[[], Store]  # a new connection to the ranks' store
    count_collectives: Callable[[], int]
    may_be_in_collective: Callable[[], bool]  # the training thread, right now
    waits_for_peers: Callable[[], bool]  # the same, as far as it shows for certain
    on_gpu: Callable[[], bool]
    writers: Sequence[CheckpointWriter]  # the built-in ones
    engine_of: Callable[[CheckpointWriter], Engine]


@attrs.frozen(eq=False)
class _Defaults:
    backend: Backend
    store: Store
    peers: Peers

    @hookimpl(trylast=True)
    def reprieve_agreement(self, job: Job) -> Agreement:
        return StoreAgreement(
            self.store,
            self.backend.connect(),
            prefix=self.peers.prefix,
            rank=job.rank,
            world_size=job.world_size,
        )

    @hookimpl(trylast=True)
    def reprieve_checkpoint_writer(self, settings: Settings) -> CheckpointWriter:
        return next(writer for writer in self.backend.writers if writer.name == settings.writer)


def assemble(settings: Settings, backend: Backend) -> Attempt:
    folder = run_folder(settings.directory)
    plugins = Plugins(settings.plugins)
    launched, scheduler = detect(plugins=plugins, directory=str(settings.directory))
    # The process group has the last word: without one, each process is a run of its own.
    job = attrs.evolve(launched, rank=backend.rank, world_size=backend.world_size)
    # All connections are opened at start-up. On a notice, a connect could take five seconds.
    store = backend.connect()
    peers = Peers(store, backend.connect(), rank=job.rank, world_size=job.world_size)
    plugins.add(_Defaults(backend, store, peers))
    for plugin in registry.switched_on(settings):
        plugins.add(plugin)
    if hasattr(scheduler, "reprieve_requeue"):
        plugins.add(scheduler)

    return Attempt(
        settings=attrs.evolve(settings, signals=(*settings.signals, *scheduler.signals)),
        job=job,
        launched=launched,
        scheduler=scheduler,
        plugins=plugins,
        peers=peers,
        folder=folder,
        journal=Journal(
            folder.storage, lambda event: plugins.observe("reprieve_on_event", event=event)
        ),
    )


def warn_of_the_set_up(attempt: Attempt) -> None:
    """What is known at start-up to stand in the way of a clean preemption."""
    if attempt.job.rank == 0:
        for lack, effect in linux.what_is_lacking().items():
            log.warning("this system has no %s, so %s", lack, effect)
        found = startup.check(attempt.settings, attempt.scheduler) + registry.check(
            attempt.settings
        )
        found += signal_delivery.check_allocation(
            attempt.launched, attempt.job.world_size, attempt.nodes
        )
        for finding in found:
            attempt.warn(finding)
