"""One node's launcher. It meets the other nodes, and runs rounds until there is a reason not to."""

from __future__ import annotations

import argparse
import functools
import math
import os
import time

import attrs

from reprieve.cluster import requeue
from reprieve.cluster.scheduler import BaseScheduler
from reprieve.cluster.worker_status import LauncherInfo
from reprieve.errors import ReprieveError, SettingError, describe
from reprieve.hooks import Plugins
from reprieve.job import Job
from reprieve.launcher.event_loop import EventLoop
from reprieve.launcher.failure_display import show_failure
from reprieve.launcher.hang_detection import Limits
from reprieve.launcher.job_requeue import JobRequeue
from reprieve.launcher.logs import LogRoot
from reprieve.launcher.meeting import TooFewNodes
from reprieve.launcher.messages import NodeReport, Stop
from reprieve.launcher.node import Node
from reprieve.launcher.node_sync import NodeSync, Unreachable
from reprieve.launcher.outcome import Action, RoundOutcome, classify_alone
from reprieve.launcher.peers import Dismissed, Peers
from reprieve.launcher.rendezvous import Rendezvous
from reprieve.launcher.rounds import RoundRunner
from reprieve.launcher.run_tracker import RunTracker
from reprieve.launcher.waiting import Waiter
from reprieve.notice import TIME_LIMIT
from reprieve.settings import Settings
from reprieve.util import processes, threads
from reprieve.util.log import log

_CLOSE_RENDEZVOUS_S = 2.0
_EXCLUDE_S = 30.0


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
            self._rendezvous = Rendezvous(arguments, job)
        except (ValueError, AssertionError, RuntimeError) as error:
            raise SettingError(str(error)) from None
        limits = Limits(arguments.timeouts)
        self._tracker = RunTracker(loop=loop, limits=limits, plugins=plugins)
        self._waiter = Waiter(loop, lambda: self._local_stop() is not None)
        self._peers: Peers | None = None
        if self._rendezvous.endpoint_place is not None:
            self._peers = Peers(
                job=job,
                rendezvous=self._rendezvous,
                node=self._node,
                tracker=self._tracker,
                waiter=self._waiter,
            )
        self._rounds = RoundRunner(
            loop=loop,
            job=job,
            settings=settings,
            launcher=self._info,
            rendezvous=self._rendezvous,
            peers=self._peers,
            node=self._node,
            log_root=log_root,
            limits=limits,
            tracker=self._tracker,
            max_restarts=arguments.max_restarts,
        )

    def run(self) -> int:
        """Run the job on this node, and return the launcher's exit status."""
        try:
            outcome, sync, is_leader = self._run_until_final()
            self._conclude(outcome, sync, is_leader=is_leader)
            return outcome.exit_code
        finally:
            self._node.close()

    def _run_until_final(self) -> tuple[RoundOutcome, NodeSync | None, bool]:
        """Return the last outcome, with the connection to the other nodes if they could meet.

        The third value is whether this launcher is the one that acts for the whole job.
        """
        outcome = None
        while True:
            try:
                sync = self._meet(outcome)
            except Dismissed as error:
                left = RoundOutcome(
                    action=Action.LEAVE, exit_code=error.exit_code, reason=str(error)
                )
                return left, None, False
            except Exception as error:
                self._rounds.after_failed_meeting()
                return self._after_failed_meeting(outcome, error), None, self._leads_despite(error)
            outcome = self._rounds.run(sync)
            while not outcome.is_final and not outcome.nodes_changed:
                outcome = self._rounds.run(sync)
            if outcome.is_final:
                return outcome, sync, sync.node == 0
            sync.close()

    def _meet(self, last: RoundOutcome | None) -> NodeSync:
        peers, rendezvous = self._peers, self._rendezvous
        if rendezvous.max_nodes > 1 and (last is None or peers is None):
            log.info("meeting the other nodes at %s", rendezvous.endpoint)
        if peers is None:
            membership = self._waiter.call(rendezvous.meet)
            rendezvous.use(membership)
        else:
            membership = peers.join() if last is None else peers.regroup(last)
        return NodeSync(
            membership,
            self._loop,
            timeout=rendezvous.node_timeout,
            local_stop=self._local_stop,
            on_statuses=self._tracker.look_for_stragglers,
            is_listening=peers.prober() if peers else None,
        )

    def _after_failed_meeting(self, last: RoundOutcome | None, error: Exception) -> RoundOutcome:
        cause = str(error) if isinstance(error, Unreachable) else describe(error)
        reason = f"the nodes could not meet: {cause}"
        own_report = NodeReport(ranks=[], stop=self._local_stop())
        outcome = classify_alone(
            own_report, f"{last.reason}; {reason}" if last else reason, self._settings.exit_code
        )
        return attrs.evolve(outcome, step=last.step if last else 0)

    def _leads_despite(self, error: Exception) -> bool:
        """Return whether this launcher acts for the job after a meeting that has failed."""
        if self._peers is None or not self._peers.has_met:
            return self._job.rank == 0 and not self._rendezvous.is_spare
        return isinstance(error, TooFewNodes) or self._peers.leads_nodes

    def _local_stop(self) -> Stop | None:
        """Return this launcher's own reason to stop: its first signal, or its time limit."""
        if self._loop.signals:
            return Stop.of_signal(self._loop.signals[0])
        if self._info.deadline is not None and time.monotonic() >= self._info.deadline:
            return Stop.of_notice(TIME_LIMIT)
        return None

    def _conclude(self, outcome: RoundOutcome, sync: NodeSync | None, *, is_leader: bool) -> None:
        """Say why the job ends, ask for a requeue if one is due, and leave with the other nodes."""
        should_requeue = is_leader and outcome.wants_requeue
        if outcome.action in (Action.STOP, Action.LEAVE):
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
        if is_leader:
            requeue.tell_exit_code(os.environ, outcome.exit_code)
            if outcome.action is not Action.FINISH:
                threads.within(_EXCLUDE_S, lambda: self._exclude_bad_nodes(outcome))
        if self._peers is not None:
            self._peers.end(outcome)
        if sync is not None and not sync.broken:
            self._leave(outcome, sync)

    def _exclude_bad_nodes(self, outcome: RoundOutcome) -> None:
        """Keep the job's next attempt off the bad nodes, whoever has asked for that attempt."""
        bad = list(outcome.dropped.values())
        if self._peers is not None and self._peers.has_met:
            bad += self._peers.roster.dropped.values()
        hosts = sorted({each.host for each in bad})
        try:
            if hosts and self._scheduler.exclude(hosts):
                log.info("the job's next attempt will not run on %s", ", ".join(hosts))
        except ReprieveError as error:
            log.warning("the job's next attempt may run on %s again: %s", ", ".join(hosts), error)

    def _job_requeue(self) -> JobRequeue:
        journal = self._tracker.journal
        if journal.run is None and self._peers is not None and self._peers.has_met:
            journal = journal.of(self._peers.roster.run)
        return JobRequeue(
            job=self._job,
            scheduler=self._scheduler,
            plugins=self._plugins,
            settings=self._settings,
            journal=journal,
            signals_seen=list(self._loop.signals),
            max_retries=self._max_retries,
        )

    def _leave(self, outcome: RoundOutcome, sync: NodeSync) -> None:
        # No node may exit before the requeue has been asked for, or srun would kill the rest.
        sync.wait_until_all_leave()
        # After a stop the rendezvous stays open, since the job's next attempt may use it again.
        is_in_use = self._rendezvous.is_elastic and self._peers is None
        if is_in_use and outcome.action is not Action.STOP and not sync.broken:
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
