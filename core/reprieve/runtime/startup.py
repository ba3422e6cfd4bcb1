"""Builds the parts of an attempt in the order in which they can exist, and restores the state.

There are three stages. The first needs no other rank: `_set_up` finds the job and the plugins, and
`_install_signals` follows at once, since a notice may come at any later moment. In the second,
`_join` meets the other ranks and takes the run folder. The third loads the checkpoint and builds
the driver. Each part is given the other parts that it uses when it is constructed, and is closed by
the `Cleanup` that it is put on.
"""

from __future__ import annotations

import contextlib
import functools
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from reprieve.checkpoint.interfaces import TensorIO
from reprieve.checkpoint.journal import Journal
from reprieve.checkpoint.locate import run_folder
from reprieve.checkpoint.timing import PastTimings, Timings
from reprieve.cluster import requeue
from reprieve.cluster.detect import detect
from reprieve.cluster.preflight import signal_delivery
from reprieve.cluster.worker_status import StatusWriter
from reprieve.hooks import Agreement, CheckpointWriter, Plugins, hookimpl, require
from reprieve.job import Job
from reprieve.machine import UNWIND_S
from reprieve.plugins import registry
from reprieve.runtime import folder_access, recovery
from reprieve.runtime.agreement import StoreAgreement
from reprieve.runtime.attempt import Attempt, Setup
from reprieve.runtime.checkpointer import Checkpointer
from reprieve.runtime.cleanup import Cleanup
from reprieve.runtime.counter import StepCounter
from reprieve.runtime.divergence import Divergence
from reprieve.runtime.driver import Driver
from reprieve.runtime.environment import THIS_PROCESS, Environment
from reprieve.runtime.error_save import fall_back_if_repeated
from reprieve.runtime.folder_access import FolderAccess, Opened
from reprieve.runtime.heartbeat import Heartbeat
from reprieve.runtime.interfaces import Backend, TrainingLoop
from reprieve.runtime.kvstore import Store
from reprieve.runtime.metrics import Metrics
from reprieve.runtime.notices import Inbox, NoticeRouter
from reprieve.runtime.rank_sync import RankSync
from reprieve.runtime.save_schedule import SaveSchedule
from reprieve.runtime.shared_machine import SharedMachine
from reprieve.runtime.shutdown import Shutdown
from reprieve.runtime.signals import Signals
from reprieve.runtime.simulation import Simulator
from reprieve.runtime.sources import Sources
from reprieve.runtime.step_hooks import StepHooks
from reprieve.runtime.uneven_steps import Position
from reprieve.runtime.watchdog import Watchdog
from reprieve.settings import Settings
from reprieve.util import linux, threads
from reprieve.util.log import log


def start(
    settings: Settings,
    backend: Backend,
    loop: TrainingLoop,
    counter: StepCounter,
    environment: Environment = THIS_PROCESS,
) -> Driver:
    """Start an attempt on all ranks together. The caller must `close` the driver."""
    with Cleanup() as stack:
        setup = _set_up(settings, backend, counter, environment)
        stack.callback(_exit_if_off_main_thread, setup)
        inbox = Inbox(setup)
        signals = _install_signals(setup, inbox, stack)
        heartbeat = Heartbeat(setup, backend, loop, inbox)
        stack.enter_context(heartbeat)

        with Cleanup() as connections:
            early = Shutdown(setup=setup, inbox=inbox, signals=signals)
            with Watchdog(setup.machine, early.abort), _ending_on_error(early):
                joined = _join(setup, backend, loop, inbox, connections)
                attempt = joined.attempt
                metrics = Metrics(attempt, joined.opened.metric_names, loop.count_updates)
                divergence = Divergence(attempt, inbox.request_save)
                checkpointer = Checkpointer(
                    attempt,
                    loop,
                    joined.tensor_io,
                    metrics=metrics,
                    divergence=divergence,
                    retry=inbox.request_save,
                    snapshots=joined.snapshots,
                    on_gpu=backend.on_gpu(),
                )
            shutdown = Shutdown(
                setup=setup,
                inbox=inbox,
                signals=signals,
                attempt=attempt,
                checkpointer=checkpointer,
            )
            # This watchdog outlasts the connections, since closing them may block too.
            stack.enter_context(Watchdog(setup.machine, shutdown.abort))
            stack.callback(connections.close)
            connections.keep_open()
        stack.callback(checkpointer.close)

        with _ending_on_error(shutdown):
            folder_access.record_attempt(attempt, joined.opened)
            attempt.ranks.gather_decide(lambda: folder_access.check_shared(setup), lambda _: None)
            _report_run(attempt, joined.opened)
            simulator = Simulator(attempt, joined.opened.simulated)
            position = functools.partial(_position, attempt, backend)
            router = stack.enter_context(NoticeRouter(attempt, inbox, joined.agreement, position))
            _warn_of_problems(attempt)

            loop.before_load(attempt)
            storage = attempt.folder.storage
            readers = [backend.tensor_io(writer, storage) for writer in backend.built_in_writers]
            attempt.ranks.broadcast(lambda: fall_back_if_repeated(attempt))
            loaded = checkpointer.restore(readers)
            heartbeat.update()
            publisher = None
            if loop.last_safe_point and recovery.is_possible(attempt, joined.tensor_io):
                shutdown.recovery = recovery.Recovery(
                    attempt, loop.last_safe_point, checkpointer, joined.tensor_io, heartbeat
                )
                stack.callback(shutdown.recovery.close)
                publisher = shutdown.recovery.publisher
                inbox.on_error_save = shutdown.recovery.error_save.start

            step_hooks = StepHooks(attempt, heartbeat, any_rank_has_on_end=joined.has_on_end)
            # The error's traceback holds the script's loaders. If they were left to the garbage
            # collector, each of their live workers would stall it for seconds.
            stack.callback(setattr, shutdown, "error", None)
            stack.callback(lambda: step_hooks.end(shutdown.error))
            schedule = SaveSchedule(attempt, checkpointer)
            stack.enter_context(
                Sources(attempt, inbox, signals, schedule, metrics, checkpointer.folder_watch)
            )
            driver = Driver(
                attempt=attempt,
                loaded=loaded,
                checkpointer=checkpointer,
                metrics=metrics,
                divergence=divergence,
                signals=signals,
                loop=loop,
                inbox=inbox,
                router=router,
                agreement=joined.agreement,
                position=position,
                schedule=schedule,
                publisher=publisher,
                simulator=simulator,
                step_hooks=step_hooks,
                heartbeat=heartbeat,
                shutdown=shutdown,
                cleanup=stack,
            )
            driver.begin()
        stack.keep_open()
        return driver


@contextlib.contextmanager
def _ending_on_error(shutdown: Shutdown) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        shutdown.on_exception(error)
        raise


def _exit_if_off_main_thread(setup: Setup) -> None:
    """End the process after a stop. Off the main thread, `Preempted` ends only the thread."""
    ending = setup.machine.ending
    if ending and ending.notice and threading.current_thread() is not threading.main_thread():
        setup.environment.exit(ending.process_status)


def _set_up(
    settings: Settings, backend: Backend, counter: StepCounter, environment: Environment
) -> Setup:
    plugins = Plugins(settings.plugins, environment.installed_plugins())
    machine = SharedMachine(
        on_change=counter.request_attention,
        on_transition=lambda old, new: plugins.observe("reprieve_on_transition", old=old, new=new),
    )
    folder = run_folder(settings.directory, deadline=lambda: machine.current.deadline)
    launched, scheduler = detect(environment.variables, plugins, str(settings.directory))
    # The process group overrules the environment. Without one, each process is a run of its own.
    job = attrs.evolve(launched, rank=backend.rank, world_size=backend.world_size)
    # All connections are opened at start-up, since connecting after a notice could take seconds.
    store = backend.connect()
    ranks = RankSync(
        store,
        backend.connect(),
        rank=job.rank,
        world_size=job.world_size,
        failure=lambda: machine.current.failure,
        pause=environment.pause_between_polls,
    )
    plugins.add(_BuiltIn(backend, store, ranks))
    for plugin in registry.switched_on(settings):
        plugins.add(plugin)
    scheduler.register(plugins)
    return Setup(
        environment=environment,
        settings=attrs.evolve(settings, signals=(*settings.signals, *scheduler.signals)),
        job=job,
        launched=launched,
        scheduler=scheduler,
        plugins=plugins,
        folder=folder,
        ranks=ranks,
        counter=counter,
        machine=machine,
        status=StatusWriter(environment.variables),
    )


@attrs.frozen(eq=False)
class _BuiltIn:
    """The default agreement and writer, as an ordinary plugin that any other overrides."""

    backend: Backend
    store: Store
    ranks: RankSync

    @hookimpl(trylast=True)
    def reprieve_agreement(self, job: Job) -> Agreement:
        return StoreAgreement(
            self.store,
            self.backend.connect(),
            prefix=self.ranks.prefix,
            rank=job.rank,
            world_size=job.world_size,
        )

    @hookimpl(trylast=True)
    def reprieve_checkpoint_writer(self, settings: Settings) -> CheckpointWriter:
        return next(each for each in self.backend.built_in_writers if each.name == settings.writer)


def _install_signals(setup: Setup, inbox: Inbox, stack: Cleanup) -> Signals:
    timer, grace = setup.environment.kill_timer(), setup.settings.grace
    signals = Signals(
        setup.settings.signals,
        term_grace=timer.seconds if timer and timer.seconds < grace else None,
        notify=inbox.submit,
        abort=lambda: setup.machine.on_failure("a second Ctrl-C aborted it", UNWIND_S),
        request_attention=setup.counter.request_attention,
    )

    def give_back() -> None:
        ending = setup.machine.ending
        stopped = ending is not None and ending.notice is not None
        # A requeue sends SIGTERM at once, and a scheduler's own signal may still be on its way.
        late = list(setup.scheduler.signals) if stopped else []
        signals.close(ignore=[*late, signal.SIGTERM] if ending and ending.requeued else late)
        setup.environment.last_guard_closed = time.monotonic()

    stack.callback(give_back)
    if setup.environment.has_signal_handlers:
        signals.install()
    return signals


@attrs.frozen(kw_only=True)
class _Joined:
    attempt: Attempt
    opened: Opened
    agreement: Agreement
    tensor_io: TensorIO
    snapshots: bool  # Whether every rank can take snapshots.
    has_on_end: bool  # Whether any rank has a plugin with `reprieve_on_end`.


def _join(
    setup: Setup, backend: Backend, loop: TrainingLoop, inbox: Inbox, stack: Cleanup
) -> _Joined:
    ranks, plugins, launcher = setup.ranks, setup.plugins, setup.status.launcher
    chosen: dict[str, Any] = {}

    def choose_plugins() -> dict[str, Any]:
        """Make this rank's writer and agreement, and describe the rank to the others."""
        writer = plugins.hook.reprieve_checkpoint_writer(settings=setup.settings)
        require(writer, "reprieve_checkpoint_writer", "name", "write", "read")
        chosen["tensor_io"] = backend.tensor_io(writer, setup.folder.storage)
        agreement = chosen["agreement"] = plugins.hook.reprieve_agreement(job=setup.job)
        require(agreement, "reprieve_agreement", "request", "reach", "close")
        stack.callback(_close_within, setup, lambda _: agreement.close())
        return {
            "node": f"{socket.gethostname()}/{setup.job.node}",
            "started_others": loop.started_other_ranks,
            "has_on_end": plugins.implements("reprieve_on_end"),
            # With save_every=None, the script alone says which state is fit to be kept.
            "snapshots": bool(launcher and launcher.slots)
            and setup.settings.save_every is not None,
        }

    stack.callback(_close_within, setup, ranks.close, waits=2)
    ranks.meet()
    ranks.listen(inbox.on_message)
    group, is_first_on_node = ranks.gather_scatter(choose_plugins, _describe_group)

    access = FolderAccess(setup)
    if ranks.rank == 0:
        stack.callback(_close_within, setup, lambda _: access.close())
    opened = Opened(**ranks.broadcast(lambda: attrs.asdict(access.open())))
    settings = attrs.evolve(setup.settings, keep=opened.keep)
    attempt = Attempt(
        **attrs.asdict(attrs.evolve(setup, settings=settings), recurse=False),
        catalog=access.catalog,
        journal=Journal(
            setup.folder.storage,
            opened.attempt,
            lambda event: plugins.observe("reprieve_on_event", event=event),
        ),
        lock=access.lock if ranks.rank == 0 else None,
        timings=Timings(PastTimings(**opened.timings)),
        nodes=group["nodes"],
        is_first_on_node=is_first_on_node,
        stops_with_zero=group["started_others"] and not loop.started_other_ranks,
    )
    return _Joined(
        attempt=attempt,
        opened=opened,
        snapshots=group["snapshots"],
        has_on_end=group["has_on_end"],
        **chosen,
    )


def _describe_group(ranks: list[dict[str, Any]]) -> list[tuple[dict[str, Any], bool]]:
    """Return for each rank what holds for all, and whether it is the first on its node."""
    first_on_node: dict[str, int] = {}
    for number, rank in enumerate(ranks):
        first_on_node.setdefault(rank["node"], number)
    group = {
        "nodes": len(first_on_node),
        "started_others": any(rank["started_others"] for rank in ranks),
        "has_on_end": any(rank["has_on_end"] for rank in ranks),
        "snapshots": all(rank["snapshots"] for rank in ranks),
    }
    return [(group, first_on_node[rank["node"]] == number) for number, rank in enumerate(ranks)]


def _close_within(setup: Setup, close: Callable[[float], object], *, waits: int = 1) -> None:
    """Close what may wait for other ranks. `close` is given the longest time for each wait."""
    ending = setup.machine.ending
    # After a failure the other ranks may be stuck until this process is gone, so it must not
    # linger.
    patience = 10.0 if ending and ending.error is None else 0.5
    threads.within(waits * patience + 1, lambda: close(patience))


def _report_run(attempt: Attempt, opened: Opened) -> None:
    attempt.status.report_run(
        directory=str(attempt.settings.directory),
        attempt=opened.attempt,
        session=attempt.ranks.session,
        requeue_settings={name: getattr(attempt.settings, name) for name in requeue.SETTINGS},
        past=attempt.timings.past,
    )


def _warn_of_problems(attempt: Attempt) -> None:
    """Warn of what is already known to stand in the way of a clean preemption."""
    if attempt.job.rank != 0:
        return
    settings, scheduler = attempt.settings, attempt.scheduler
    for feature, effect in linux.missing_features().items():
        log.warning("this system has no %s, so %s", feature, effect)
    for finding in [
        *scheduler.findings(settings),
        *attempt.environment.check_machine(settings, scheduler),
        *registry.check(settings),
        *signal_delivery.check_allocation(attempt.launched, attempt.job.world_size, attempt.nodes),
    ]:
        attempt.warn(finding)


def _position(attempt: Attempt, backend: Backend) -> Position:
    return Position(
        rank=attempt.job.rank,
        point=attempt.counter.point,
        steps=attempt.counter.steps,
        kind=attempt.counter.kind,
        turn=attempt.ranks.turn,
        blocked=backend.may_be_in_collective(),
        collectives=backend.count_collectives(),
    )
