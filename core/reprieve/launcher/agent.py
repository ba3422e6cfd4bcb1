"""One node's launcher. It meets the other nodes, and runs rounds until there is a reason not to."""

from __future__ import annotations

import argparse
import functools
import math
import os
import time

from reprieve.cluster import requeue
from reprieve.cluster.scheduler import BaseScheduler
from reprieve.cluster.worker_status import LauncherInfo
from reprieve.errors import SettingError, describe
from reprieve.hooks import Plugins
from reprieve.job import Job
from reprieve.launcher.event_loop import EventLoop
from reprieve.launcher.failure_display import show_failure
from reprieve.launcher.hang_detection import Limits
from reprieve.launcher.job_requeue import JobRequeue
from reprieve.launcher.logs import LogRoot
from reprieve.launcher.messages import NodeReport, Stop
from reprieve.launcher.node import Node
from reprieve.launcher.node_sync import NodeSync, Unreachable, wait_for_nodes
from reprieve.launcher.outcome import Action, RoundOutcome, classify_alone
from reprieve.launcher.rendezvous import Rendezvous
from reprieve.launcher.rounds import RoundRunner
from reprieve.launcher.run_tracker import RunTracker
from reprieve.notice import TIME_LIMIT
from reprieve.settings import Settings
from reprieve.util import processes, threads
from reprieve.util.log import log

_CLOSE_RENDEZVOUS_S = 2.0


class Launcher:
    """`settings` are the environment's. A guard's own are known only once it has reported them."""

    def __init__(
        self,
        arguments: argparse.Namespace,
        loop: EventLoop,
        settings: Settings,
        job: Job,
        scheduler: BaseScheduler,
        plugins: Plugins,
    ) -> None:
        self._loop, self._settings, self._job = loop, settings, job
        self._scheduler, self._plugins, self._max_retries = scheduler, plugins, arguments.retries
        self._info = _launcher_info(arguments)
        if int(arguments.nproc_per_node) > 1:
            os.environ.setdefault("OMP_NUM_THREADS", "1")  # torchrun does the same.
        self._node = Node(arguments, loop=loop, launcher=self._info, job=job, plugins=plugins)
        log_root = LogRoot(arguments)
        try:
            self._rendezvous = Rendezvous(arguments)
        except (ValueError, AssertionError, RuntimeError) as error:
            raise SettingError(str(error)) from None
        limits = Limits(arguments.timeouts)
        self._tracker = RunTracker(loop=loop, limits=limits, plugins=plugins)
        self._rounds = RoundRunner(
            loop=loop,
            job=job,
            settings=settings,
            launcher=self._info,
            rendezvous=self._rendezvous,
            node=self._node,
            log_root=log_root,
            limits=limits,
            tracker=self._tracker,
            max_restarts=arguments.max_restarts,
        )

    def run(self) -> int:
        """Run the job on this node, and return the launcher's exit status."""
        try:
            outcome, sync = self._run_until_final()
            self._conclude(outcome, sync)
            return outcome.exit_code
        finally:
            self._node.close()

    def _run_until_final(self) -> tuple[RoundOutcome, NodeSync | None]:
        """Return the last outcome, with the connection to the other nodes if they could meet."""
        while True:
            try:
                sync = self._meet()
            except Exception as error:
                cause = str(error) if isinstance(error, Unreachable) else describe(error)
                own_report = NodeReport(ranks=[], stop=self._local_stop())
                reason = f"the nodes could not meet: {cause}"
                return classify_alone(own_report, reason, self._settings.exit_code), None
            outcome = self._rounds.run(sync)
            while not outcome.is_final and not outcome.nodes_changed:
                outcome = self._rounds.run(sync)
            if outcome.is_final:
                return outcome, sync
            sync.close()

    def _meet(self) -> NodeSync:
        if self._rendezvous.max_nodes > 1:
            log.info("meeting the other nodes at %s", self._rendezvous.endpoint)
        meeting = self._loop.submit("rendezvous", self._rendezvous.meet)
        membership = wait_for_nodes(self._loop, meeting, lambda: self._local_stop() is not None)
        return NodeSync(
            membership,
            self._loop,
            timeout=self._rendezvous.node_timeout,
            local_stop=self._local_stop,
            on_statuses=self._tracker.look_for_stragglers,
        )

    def _local_stop(self) -> Stop | None:
        """Return this launcher's own reason to stop: its first signal, or its time limit."""
        if self._loop.signals:
            return Stop.of_signal(self._loop.signals[0])
        if self._info.deadline is not None and time.monotonic() >= self._info.deadline:
            return Stop.of_notice(TIME_LIMIT)
        return None

    def _conclude(self, outcome: RoundOutcome, sync: NodeSync | None) -> None:
        """Say why the job ends, ask for a requeue if one is due, and leave with the other nodes."""
        # One launcher acts for the whole job. If the nodes never met, it is the scheduler's first.
        is_leader = sync.node == 0 if sync is not None else self._job.rank == 0
        should_requeue = is_leader and outcome.wants_requeue
        if outcome.action is Action.STOP:
            log.info("%s: leaving with status %d", outcome.reason, outcome.exit_code)
            if should_requeue:
                self._job_requeue().after_stop(outcome)
        elif outcome.action is Action.FAIL:
            announce = functools.partial(show_failure, outcome, job=self._job, sync=sync)
            if should_requeue:
                self._job_requeue().after_failure(outcome, announce)
            else:
                announce("giving up")
                if is_leader:
                    requeue.tell_batch_script(os.environ, again=False)
        if sync is not None and not sync.broken:
            self._leave(outcome, sync)

    def _job_requeue(self) -> JobRequeue:
        return JobRequeue(
            job=self._job,
            scheduler=self._scheduler,
            plugins=self._plugins,
            settings=self._settings,
            journal=self._tracker.journal,
            signals_seen=list(self._loop.signals),
            max_retries=self._max_retries,
        )

    def _leave(self, outcome: RoundOutcome, sync: NodeSync) -> None:
        # No node may exit before the requeue has been asked for, or srun would kill the rest.
        sync.wait_until_all_leave()
        # After a stop the rendezvous stays open, since the job's next attempt may use it again.
        if self._rendezvous.is_elastic and outcome.action is not Action.STOP and not sync.broken:
            threads.within(_CLOSE_RENDEZVOUS_S, self._rendezvous.close)


def _launcher_info(arguments: argparse.Namespace) -> LauncherInfo:
    began = time.monotonic() - processes.process_age()
    # Older versions of torchrun have no --shutdown-timeout.
    kill_after = getattr(arguments, "shutdown_timeout", None)
    kill_after = kill_after or os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "").strip()
    return LauncherInfo(
        pid=os.getpid(),
        share=arguments.snapshot_share,
        began=began,
        deadline=None if arguments.time_limit == math.inf else began + arguments.time_limit,
        kill_after=float(kill_after) if str(kill_after).isdecimal() else None,
    )
