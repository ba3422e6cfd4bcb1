"""One round on one node, from the agreement to start workers to the commit of their snapshot.

All nodes go through `RoundRunner.run` together. They meet at its start and after the workers are
gone, and each time node 0 decides for all of them.
"""

from __future__ import annotations

import os
from concurrent.futures import Future

import attrs

from reprieve.cluster import requeue
from reprieve.cluster.worker_status import LauncherInfo
from reprieve.errors import describe
from reprieve.job import Job
from reprieve.launcher import logs
from reprieve.launcher.event_loop import EventLoop
from reprieve.launcher.failure_display import show_failure
from reprieve.launcher.hang_detection import Limits
from reprieve.launcher.logs import LogRoot
from reprieve.launcher.messages import BadNode, NodeReport, RankReport, Stop
from reprieve.launcher.node import CheckFailure, Node
from reprieve.launcher.node_sync import ALARM, REGROUP, GatherDecide, NodeSync, Unreachable
from reprieve.launcher.outcome import Action, RoundOutcome, stopped_before_start
from reprieve.launcher.peers import Peers
from reprieve.launcher.rendezvous import Rendezvous
from reprieve.launcher.restart_policy import RestartPolicy
from reprieve.launcher.run_tracker import RunTracker
from reprieve.launcher.state_keeper import StateKeeper
from reprieve.launcher.worker_group import WorkerGroup
from reprieve.settings import Settings
from reprieve.util.log import log

_LOOK_FOR_NODES_S = 2.0


@attrs.frozen(kw_only=True)
class _Readiness:
    """What a node tells node 0 before a round."""

    node: int
    host: str
    setup_exit_code: int
    failed_check: CheckFailure | None
    stop: Stop | None
    restarts: int
    log_folder: str | None  # This is None until the node has had workers.


@attrs.frozen(kw_only=True)
class _RoundPlan:
    restarts: int
    port: int  # The port of the workers' store.
    log_folder: str
    log_number: int


@attrs.frozen(kw_only=True)
class _Opening:
    """Node 0's answer before a round. It has either a plan, or an outcome with no workers."""

    plan: _RoundPlan | None = None
    outcome: RoundOutcome | None = None


class RoundRunner:
    """Runs one round after another, and keeps the counts that go from one to the next."""

    def __init__(
        self,
        *,
        loop: EventLoop,
        job: Job,
        settings: Settings,
        launcher: LauncherInfo,
        rendezvous: Rendezvous,
        peers: Peers | None,
        node: Node,
        log_root: LogRoot,
        limits: Limits,
        tracker: RunTracker,
        max_restarts: int,
    ) -> None:
        self._loop, self._job, self._settings, self._launcher = loop, job, settings, launcher
        self._rendezvous, self._node, self._log_root = rendezvous, node, log_root
        self._limits, self._tracker, self._max_restarts = limits, tracker, max_restarts
        self._peers = peers
        self._policy = RestartPolicy(max_restarts=max_restarts, stop_code=settings.exit_code)
        self._keeper = StateKeeper(
            loop=loop,
            job=job,
            grace=settings.grace,
            node=node,
            limits=limits,
            tracker=tracker,
            master_host=lambda: rendezvous.master_host,
        )
        self._log_folder = logs.job_folder_name(job)
        self._restarts = 0
        self._is_first_round = True

    def run(self, sync: NodeSync) -> RoundOutcome:
        """Run one round, and return what follows it."""
        gather_decide = sync.next_round()
        ranks: list[RankReport] = []
        try:
            self._keeper.before_round(sync, gather_decide)
            opening = self._open(sync, gather_decide)
            if opening.plan is None:
                assert opening.outcome is not None
                if opening.outcome.action is Action.REGROUP:
                    show_failure(opening.outcome, "the nodes meet again", self._job, sync)
                return opening.outcome
            ranks = self._run_workers(sync, opening.plan)
            outcome = self._close(sync, gather_decide, ranks)
        except Unreachable as error:
            own_report = NodeReport(ranks=ranks, stop=sync.stop())
            outcome = self._policy.decide_alone(
                own_report, str(error), can_regroup=self._can_regroup
            )
        self._restarts = max(self._restarts, outcome.restarts)
        if outcome.nodes_changed:
            self._policy.forget_blame()

        if outcome.action is Action.RESTART:
            if outcome.failure is not None and outcome.failure.hang_limit is not None:
                self._limits.note_hang(outcome.step)
            next_step = f"restart {outcome.restarts} of {self._max_restarts}"
            show_failure(outcome, next_step, self._job, sync)
        elif outcome.action is Action.REGROUP and outcome.dropped:
            [(node, bad)] = outcome.dropped.items()
            next_step = f"node {node} on {bad.host} {bad.reason}, and a spare takes its place"
            show_failure(outcome, next_step, self._job, sync)
        self._keeper.after_round(sync, gather_decide, outcome)
        if outcome.action in (Action.REGROUP, Action.REWIND):
            sequel = "the nodes meet" if outcome.action is Action.REGROUP else "the workers start"
            log.info("%s; %s again", outcome.reason, sequel)
            # The guards have told the batch script that they want no requeue, but the job goes on.
            requeue.tell_batch_script(os.environ, again=None)
        return outcome

    def after_failed_meeting(self) -> None:
        self._keeper.settle_alone()

    @property
    def _can_regroup(self) -> bool:
        return self._rendezvous.is_elastic or bool(self._peers and self._peers.roster.spares)

    def _open(self, sync: NodeSync, gather_decide: GatherDecide) -> _Opening:
        setup_exit_code = self._node.run_setup(should_stop=lambda: sync.stop() is not None)
        failed_check = self._node.check_health(lambda: bool(setup_exit_code or sync.stop()))
        readiness = _Readiness(
            node=sync.node,
            host=self._node.host,
            setup_exit_code=setup_exit_code,
            failed_check=failed_check,
            stop=sync.stop(),
            restarts=self._restarts,
            log_folder=None if self._is_first_round else self._log_folder,
        )
        return sync.call(lambda: gather_decide("open", readiness, self._decide_opening, _Opening))

    def _decide_opening(self, nodes: list[_Readiness]) -> _Opening:
        for node in nodes:
            if node.stop is not None:
                return _Opening(outcome=stopped_before_start(node.stop, self._settings.exit_code))
        for node in nodes:
            if code := node.setup_exit_code:
                reason = f"--setup failed with status {code} on node {node.node}"
                failed = RoundOutcome(action=Action.FAIL, exit_code=code, reason=reason)
                return _Opening(outcome=failed)
        if any(node.failed_check for node in nodes):
            return _Opening(outcome=self._after_failed_checks(nodes))
        log_folder = next((node.log_folder for node in nodes if node.log_folder), self._log_folder)
        plan = _RoundPlan(
            # A node that has just joined has seen no restart.
            restarts=max(node.restarts for node in nodes),
            port=self._rendezvous.host_workers_store(is_first_round=self._is_first_round),
            log_folder=log_folder,
            log_number=self._log_root.next_number(log_folder),
        )
        return _Opening(plan=plan)

    def _after_failed_checks(self, nodes: list[_Readiness]) -> RoundOutcome:
        failures = [(node, node.failed_check) for node in nodes if node.failed_check]
        first, check = failures[0]
        reason = f"node {first.node} on {first.host} {check.reason}"
        outcome = RoundOutcome(action=Action.FAIL, exit_code=1, reason=reason)
        if len(failures) == len(nodes) and all(each.cannot_run for _, each in failures):
            return attrs.evolve(outcome, reason=f"{reason}; correct the command of --health-check")
        return attrs.evolve(
            outcome,
            # Spares that were started with the nodes may not have reported yet.
            action=Action.REGROUP if self._peers else Action.FAIL,
            nodes_changed=True,
            wants_requeue=True,
            dropped={n.node: BadNode(host=n.host, reason=each.reason) for n, each in failures},
        )

    def _run_workers(self, sync: NodeSync, plan: _RoundPlan) -> list[RankReport]:
        self._restarts, self._log_folder = plan.restarts, plan.log_folder
        round_logs = self._log_root.for_round(plan.log_folder, plan.log_number)
        if sync.node == 0 and self._is_first_round:
            log.info("each rank's log is in %s", round_logs.folder.parent)
        self._is_first_round = False

        worker_plans = self._rendezvous.plan_workers(restarts=plan.restarts, port=plan.port)
        workers = self._node.start_workers(worker_plans, sync.node, round_logs)
        group = WorkerGroup(
            workers,
            loop=self._loop,
            sync=sync,
            logs=round_logs,
            limits=self._limits,
            launcher=self._launcher,
            default_grace=self._settings.grace,
        )
        new_nodes = _NewNodeWatcher(self._loop, self._rendezvous, self._peers, sync)

        def on_tick() -> None:
            self._tracker.follow(workers[0])
            self._keeper.while_running()
            new_nodes.poll()

        return group.run(on_tick)

    def _close(
        self, sync: NodeSync, gather_decide: GatherDecide, ranks: list[RankReport]
    ) -> RoundOutcome:
        report = NodeReport(
            ranks=ranks,
            stop=sync.stop(),
            alarm=sync.heard(ALARM),
            regroup=sync.heard(REGROUP) is not None,
            host=self._node.host,
        )

        def decide(nodes: list[NodeReport]) -> RoundOutcome:
            return self._policy.decide(
                nodes,
                lost=set(sync.lost),
                restarts=self._restarts,
                journal=self._tracker.journal,
                can_regroup=self._can_regroup,
                has_spare=bool(self._peers and self._peers.roster.ready_spares),
            )

        return sync.call(lambda: gather_decide("close", report, decide, RoundOutcome))


class _NewNodeWatcher:
    """On node 0, asks now and then whether nodes are waiting to join, and then posts REGROUP."""

    def __init__(
        self, loop: EventLoop, rendezvous: Rendezvous, peers: Peers | None, sync: NodeSync
    ) -> None:
        self._loop, self._rendezvous, self._peers, self._sync = loop, rendezvous, peers, sync
        self._answer: Future[bool] | None = None
        self._ask_at = 0.0

    def poll(self) -> None:
        sync, now = self._sync, self._loop.clock.now
        if sync.node != 0 or sync.nodes >= self._rendezvous.max_nodes:
            return
        if self._peers is not None:
            if self._peers.roster.ready_spares:
                sync.post(REGROUP, True)
        elif self._answer is None and now >= self._ask_at:
            self._answer = self._loop.submit("new-nodes", self._rendezvous.nodes_are_waiting)
        elif self._answer is not None and self._answer.done():
            answer, self._answer, self._ask_at = self._answer, None, now + _LOOK_FOR_NODES_S
            if error := answer.exception():
                log.warning("cannot tell whether more nodes are waiting: %s", describe(error))
            elif answer.result():
                sync.post(REGROUP, True)
