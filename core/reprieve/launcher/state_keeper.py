"""What a launcher does, in each round, with the training state that its node holds in memory."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from reprieve.checkpoint import shared_memory
from reprieve.cluster.worker_status import Phase, RunInfo
from reprieve.job import Job
from reprieve.launcher.copies.copier import Copier, Copies
from reprieve.launcher.copies.ring import Place
from reprieve.launcher.event_loop import EventLoop
from reprieve.launcher.handover import HandoverCollector
from reprieve.launcher.hang_detection import Limits
from reprieve.launcher.node import Node
from reprieve.launcher.node_sync import GatherDecide, NodeSync, Unreachable, wait_for_nodes
from reprieve.launcher.outcome import Action, RoundOutcome
from reprieve.launcher.run_tracker import RunTracker
from reprieve.launcher.snapshot_commit import SnapshotCommitter
from reprieve.util.log import log

T = TypeVar("T")
V = TypeVar("V")


@attrs.frozen(kw_only=True)
class _LastRun:
    """What a node tells node 0 of its last workers, once the nodes have met."""

    run: RunInfo | None
    is_unsettled: bool


class StateKeeper:
    """All nodes call `before_round` and `after_round` together.

    `master_host` returns the workers' MASTER_ADDR.
    """

    def __init__(
        self,
        *,
        loop: EventLoop,
        job: Job,
        grace: float,
        node: Node,
        limits: Limits,
        tracker: RunTracker,
        master_host: Callable[[], str] = lambda: "127.0.0.1",
    ) -> None:
        self._loop, self._job, self._grace = loop, job, grace
        self._node, self._limits, self._tracker = node, limits, tracker
        self._master_host = master_host
        self._copies = Copies()
        self._round: tuple[NodeSync, GatherDecide] | None = None
        self._copier: Copier | None = None
        self._has_warned_of_copies = False
        # Whether the nodes have yet to decide what becomes of the last workers' state.
        self._is_unsettled = False
        self._last_step = 0

    def before_round(self, sync: NodeSync, gather_decide: GatherDecide) -> None:
        """No worker has started yet. The nodes may be others than those of the last round.

        If node 0 was lost, this is the first time since then that the nodes can agree on anything.
        """
        have_just_met = self._round is None or self._round[0] is not sync
        self._round = sync, gather_decide
        if not have_just_met:
            return
        own = self._tracker.run
        # Anyone can read the store, and the settings may hold a command with a secret.
        last = _LastRun(
            run=own and attrs.evolve(own, requeue_settings={}), is_unsettled=self._is_unsettled
        )
        run = sync.call(lambda: gather_decide("last run", last, _unsettled_run, RunInfo | None))
        if run is not None:
            # A node that has files of the run writes them only where its own guard has said.
            is_own = own is not None and own.session == run.session
            self._commit(sync, _prefixed("inherited", gather_decide), own if is_own else run)

    def while_running(self) -> None:
        """This is called on every tick while there are workers."""
        assert self._round is not None
        sync, gather_decide = self._round
        self._is_unsettled = True
        if self._copier is not None or not self._tracker.is_training:
            return
        self._copies.clear()
        if sync.nodes > 1 and self._node.snapshot_slots:
            self._copier = Copier(
                place=Place(node=sync.node, nodes=sync.nodes, master_host=self._master_host()),
                gather_decide=gather_decide,
                current_run=self._current_run,
                snapshot_slots=self._node.snapshot_slots,
                publication_slots=self._publication_slots(),
                copies=self._copies,
                warn=self._warn_of_copies,
            )

    def after_round(
        self, sync: NodeSync, gather_decide: GatherDecide, outcome: RoundOutcome
    ) -> None:
        if self._copier is not None:
            self._copier.stop()
            self._copier = None
        self._last_step = outcome.step
        if not _may_have_unsaved_steps(outcome) or self._loop.second_ctrl_c:
            self._is_unsettled = False
        elif not sync.broken:
            self._commit(sync, gather_decide, self._tracker.run)
        elif outcome.is_final:
            self.settle_alone()

    def settle_alone(self) -> None:
        """The nodes will not meet again. Of two nodes, either has all files."""
        if self._round is None or not self._is_unsettled or self._loop.second_ctrl_c:
            return
        sync, _ = self._round
        if sync.nodes <= 2:
            self._commit(sync, None, self._tracker.run)
        elif shared_memory.contents(self._node.snapshot_slots):
            log.warning(
                "the newest snapshot cannot be kept, since the nodes that have its parts cannot "
                "meet; the next attempt starts from the last checkpoint. A spare node avoids this"
            )

    def _publication_slots(self) -> list[int]:
        return [slot for each in self._node.handover_files for slot in each.publication_slots]

    def _current_run(self) -> RunInfo:
        assert self._tracker.run is not None
        return self._tracker.run

    def _warn_of_copies(self, reason: str) -> None:
        if not self._has_warned_of_copies:
            self._has_warned_of_copies = True
            log.warning(
                "a snapshot could not be copied to another node, so the loss of a node may go back "
                "to the last checkpoint: %s",
                reason,
            )

    def _commit(
        self, sync: NodeSync, gather_decide: GatherDecide | None, run: RunInfo | None
    ) -> None:
        """Commit the newest state within the limit for a save, since the storage may hang.

        Without `gather_decide`, this node does so alone.
        """
        clock, cancelled = self._loop.clock, threading.Event()
        began, journal = clock.now, self._tracker.journal_of(run)
        committer = SnapshotCommitter(
            node=sync.node,
            slots=self._node.snapshot_slots,
            copies=self._copies.snapshots.slots,
            job=self._job,
            journal=journal,
            cancelled=cancelled,
        )

        def is_late() -> bool:
            limit = self._limits.of(Phase.SAVE, self._last_step)
            if sync.stop() is not None:
                limit = min(limit, self._grace)
            return clock.now - began > limit

        def commit() -> None:
            handovers = [each.handover for each in self._node.handover_files]
            slots = [*self._publication_slots(), *self._copies.publications.slots]
            collector = HandoverCollector(sync.node, slots, handovers, journal)
            together = gather_decide or _decide_alone
            committer.run(together, collector.as_snapshot(together))

        try:
            if gather_decide is None:
                wait_for_nodes(self._loop, self._loop.submit("commit", commit), is_late)
            else:
                sync.call(commit, give_up=is_late)
            self._is_unsettled = False
        except Unreachable as error:
            cancelled.set()
            cause = "copying it to the run folder took too long" if is_late() else error
            log.warning("the newest snapshot cannot be kept: %s", cause)


def _unsettled_run(nodes: list[_LastRun]) -> RunInfo | None:
    """Return the latest attempt that any node has seen, unless its state has been dealt with."""
    runs = [node.run for node in nodes if node.run is not None]
    latest = max(runs, key=lambda run: run.attempt, default=None)
    unsettled = {node.run.session for node in nodes if node.run and node.is_unsettled}
    return latest if latest is not None and latest.session in unsettled else None


def _may_have_unsaved_steps(outcome: RoundOutcome) -> bool:
    """After the loss of a node, `commit_snapshot` is not set, but the job stops or may retry."""
    return outcome.commit_snapshot or outcome.wants_requeue or outcome.action is Action.STOP


def _prefixed(prefix: str, gather_decide: GatherDecide) -> GatherDecide:
    """A round may have one commit before it and one after it, whose names must differ."""

    def call(name: str, value: V, decide: Callable[[list[V]], T], answer_type: Any) -> T:
        return gather_decide(f"{prefix}/{name}", value, decide, answer_type)

    return call


def _decide_alone(name: str, value: V, decide: Callable[[list[V]], T], answer_type: Any) -> T:
    return decide([value])
