"""One node's launcher: meet the others, then start workers until there is a reason not to."""

from __future__ import annotations

import argparse
import contextlib
import functools
import math
import os
import signal
import time
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from reprieve.cluster import requeue, worker_status
from reprieve.cluster.scheduler import BaseScheduler
from reprieve.errors import ReprieveError, SettingError, describe
from reprieve.hooks import Plugins
from reprieve.job import Job
from reprieve.launcher import hang_detection, logs, rendezvous, restart_policy
from reprieve.launcher.event_loop import Inbox
from reprieve.launcher.job_requeue import JobRequeue
from reprieve.launcher.journal_writer import JournalWriter, show_failure
from reprieve.launcher.node_sync import Exchange, Link
from reprieve.launcher.restart_policy import (
    FAILED,
    FINISHED,
    REGROUPED,
    RESTARTED,
    STOPPED,
    Verdict,
)
from reprieve.launcher.snapshot_commit import SnapshotCommitter
from reprieve.launcher.worker import Seat, Worker
from reprieve.launcher.worker_group import Crew
from reprieve.notice import TIME_LIMIT, Notice, Origin, decode_notice, with_origin
from reprieve.settings import Settings
from reprieve.util import processes, threads
from reprieve.util.log import log

T = TypeVar("T")

_LOOK_FOR_NODES_S = 2.0


class _GivenUp(Exception):
    """What was being waited for will not come, or is no longer wanted."""


class Launcher:
    """`settings` are the environment's. A guard's own are known only once it has reported."""

    def __init__(
        self,
        arguments: argparse.Namespace,
        inbox: Inbox,
        settings: Settings,
        job: Job,
        scheduler: BaseScheduler,
        plugins: Plugins,
    ) -> None:
        self._arguments, self._inbox, self._settings, self._job = arguments, inbox, settings, job
        self._plugins, workers = plugins, int(arguments.nproc_per_node)
        if workers > 1:
            os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
        self._environ = dict(os.environ)
        self._logs, self._limits = logs.Logs(arguments), hang_detection.Limits(arguments.timeouts)
        try:
            self._agent = rendezvous.Agent(arguments)
        except (ValueError, AssertionError, RuntimeError) as error:
            raise SettingError(str(error)) from None
        self._chronicle, self._stragglers = JournalWriter(plugins), hang_detection.Stragglers()
        if hasattr(scheduler, "reprieve_requeue"):
            plugins.add(scheduler)
        self._requeue = JobRequeue(
            job=job,
            scheduler=scheduler,
            plugins=plugins,
            journal=self._chronicle,
            settings=settings,
            max_retries=arguments.retries,
        )
        self._seats = [
            Seat(warm=not arguments.no_standby, snapshots=arguments.snapshot_share > 0)
            for _ in range(workers)
        ]
        began = time.monotonic() - processes.process_age()
        timer = getattr(arguments, "shutdown_timeout", None)
        timer = timer or os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "").strip()
        self._told = worker_status.LauncherInfo(
            pid=os.getpid(),
            share=arguments.snapshot_share,
            began=began,
            deadline=None if arguments.time_limit == math.inf else began + arguments.time_limit,
            kill_after=float(timer) if str(timer).isdecimal() else None,
        )
        self._link: Link | None = None
        self._log_name = logs.name_for(job)
        self._restarts = self._rounds = self._step = 0
        self._last_failure: tuple[object, int] = (None, 0)  # its kind, and its step
        self._looked = 0.0

    @property
    def link(self) -> Link:
        assert self._link is not None
        return self._link

    def run(self) -> int:
        try:
            verdict = Verdict(action=REGROUPED, meet_again=True)
            while verdict.action in (REGROUPED, RESTARTED):
                verdict = self._meet() if verdict.meet_again else self._round()
            self._conclude(verdict)
            return verdict.code
        finally:
            for seat in self._seats:
                seat.close_standby()

    def _await(self, work: Callable[[], T], give_up: Callable[[], object]) -> T:
        """Run what may block on a thread, and stay awake meanwhile."""
        outcome: list[Any] = []

        def call() -> None:
            try:
                outcome.append(work())
            except Exception as error:
                outcome.append(error)
            self._inbox.wake()

        threads.start("blocking", call)
        while not outcome:
            self._inbox.wait()
            if self._link is not None and (notice := self._notice()):
                self._link.post("notice", notice)
            if not outcome and (give_up() or self._inbox.impatient):
                raise _GivenUp("node 0 or the rendezvous is out of reach, or its launcher has died")
        if isinstance(outcome[0], (RuntimeError, OSError)):  # what torch's stores raise
            raise _GivenUp(f"the other nodes are out of reach ({describe(outcome[0])})")
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        result: T = outcome[0]
        return result

    def _notice(self) -> dict[str, Any] | None:
        for number in self._inbox.signals[:1]:
            return restart_policy.stop_message(number)
        if self._told.deadline is not None and time.monotonic() >= self._told.deadline:
            return restart_policy.stop_message(signal.SIGTERM, TIME_LIMIT)
        return self._link.heard("notice") if self._link else None

    def _alone(self, why: str, ranks: list[Any] | None = None) -> Verdict:
        """The verdict of a node that cannot ask the others."""
        own = {"ranks": ranks or [], "notice": self._notice(), "alarm": None, "regroup": None}
        verdict = restart_policy.ending(
            [own], [] if own["notice"] else [0], self._settings.exit_code
        )
        if verdict.action == FINISHED and not ranks:
            return self._stopped_early(own["notice"])
        return (
            attrs.evolve(verdict, why=why, wants_requeue=True)
            if verdict.action == FAILED
            else verdict
        )

    def _stopped_early(self, notice: Any) -> Verdict:
        interrupted = notice["signal"] == signal.SIGINT
        code = 130 if interrupted else self._settings.exit_code
        return Verdict(
            action=STOPPED,
            code=code,
            why=notice["notice"]["reason"],
            notice=notice["notice"],
            wants_requeue=not interrupted,
        )

    def _meet(self) -> Verdict:
        if self._link is not None:
            self._link.close()
        self._link = None
        if self._agent.most_nodes > 1:
            log.info("meeting the other nodes at %s", self._agent.endpoint)
        try:
            group = self._await(self._agent.meet, self._notice)
        except Exception as error:
            said = str(error) if isinstance(error, _GivenUp) else describe(error)
            return self._alone(f"the nodes could not meet: {said}")
        self._link = Link(
            group,
            self._inbox.clock,
            self._agent.patience,
            summarise=self._sum_up,
            wake=self._inbox.wake,
        )
        return Verdict(action=REGROUPED)

    def _set_up(self) -> dict[str, Any] | None:
        """Returns the failure, if there is one."""
        while self._arguments.setup and not self._notice():
            line, seat = self._arguments.setup.pop(0), Seat(warm=False, snapshots=False)
            worker = seat.start(["sh", "-c", line], self._environ, [1, 2], self._told)
            while worker.running:
                self._inbox.wait([worker.standby.link])
                worker.poll()
                if self._notice():
                    worker.dismiss()
            worker.close()
            seat.close_standby()
            if worker.status and not worker.dismissed:
                code = restart_policy.exit_code(worker.status)
                why = f"--setup failed with status {code} on node {self.link.node}"
                return attrs.asdict(Verdict(action=FAILED, code=code, why=why))
        return None

    def _open_round(self, nodes: list[Any]) -> dict[str, Any]:
        if notice := next(filter(None, (node["notice"] for node in nodes)), None):
            return {"verdict": attrs.asdict(self._stopped_early(notice))}
        if failure := next(filter(None, (node["failure"] for node in nodes)), None):
            return {"verdict": failure}
        return {
            # A node that has just joined has seen no restart.
            "restarts": max(node["restarts"] for node in nodes),
            "port": self._agent.host_workers(first=not self._rounds),
            "logs": [self._log_name, self._logs.next_attempt(self._log_name)],
        }

    def _round(self) -> Verdict:
        link, ranks = self.link, None
        exchange = link.next_round()

        def settle(name: str, value: Any, decide: Callable[[list[Any]], Any]) -> Any:
            return self._await(lambda: exchange(name, value, decide), lambda: link.broken)

        try:
            own = {"failure": self._set_up(), "notice": self._notice(), "restarts": self._restarts}
            plan = settle("open", own, self._open_round)
            if "verdict" in plan:
                return Verdict(**plan["verdict"])
            crew = self._start(plan)
            crew.watch(lambda: self._attend(crew))
            self._attend(crew)
            ranks = crew.account()
            for worker in crew.workers:
                worker.close()
            seen = {"ranks": ranks, "notice": self._notice(), "alarm": link.heard("alarm")}
            verdict = Verdict(
                **settle("close", seen | {"regroup": link.heard("regroup")}, self._decide)
            )
            if verdict.action == RESTARTED:
                self._show(verdict, f"restart {verdict.restarts} of {self._arguments.max_restarts}")
            if verdict.rescue and not self._inbox.impatient:
                self._rescue(exchange, verdict.step)
        except _GivenUp as error:
            verdict = self._alone(str(error), ranks)
            if verdict.action == FAILED and self._agent.dynamic:
                verdict = attrs.evolve(verdict, action=REGROUPED, restarts=self._restarts)
        self._restarts = max(self._restarts, verdict.restarts)
        if verdict.action == REGROUPED:
            log.info("%s; the nodes meet again", verdict.why)
            requeue.tell_batch_script(os.environ, again=None)
        return verdict

    def _rescue(self, exchange: Exchange, step: int) -> None:
        """The storage may be what the workers hung on."""
        clock, slots = self._inbox.clock, [s.fileno() for seat in self._seats for s in seat.slots]
        rescue, began = SnapshotCommitter(slots, self._job, self._chronicle), clock.now

        def is_late() -> bool:
            limit = self._limits.of(worker_status.Phase.SAVE, step)
            return clock.now - began > (
                min(limit, self._settings.grace) if self._notice() else limit
            )

        try:
            self._await(lambda: rescue.carry_out(exchange), lambda: self.link.broken or is_late())
        except _GivenUp:
            rescue.given_up = True
            log.warning("the newest snapshot is given up, as it is taking too long to keep")

    def _start(self, plan: dict[str, Any]) -> Crew:
        self._restarts, self._rounds = plan["restarts"], self._rounds + 1
        self._log_name = plan["logs"][0]
        self._logs.begin(*plan["logs"])
        if self.link.node == 0 and self._rounds == 1:
            log.info("each rank's log is in %s", self._logs.folder.parent)
        workers: list[Worker] = []
        planned = self._agent.plan(self._restarts, plan["port"])
        for local, (seat, (command, variables)) in enumerate(
            zip(self._seats, planned, strict=True)
        ):
            rank = int(variables["RANK"])
            errors = {"TORCHELASTIC_ERROR_FILE": str(self._logs.path(rank).with_suffix(".json"))}
            environ = self._environ | variables | errors
            job = attrs.evolve(self._job, rank=rank, local_rank=local, node=self.link.node)
            job = attrs.evolve(job, world_size=int(variables["WORLD_SIZE"]))
            plain, given = list(command), {"job": job, "logs": self._logs.for_plugins}
            self._plugins.observe(
                "reprieve_prepare_worker", command=command, environ=environ, **given
            )
            outputs = self._logs.open(rank, local, environ)
            workers.append(seat.start(command, environ, outputs, self._told, plain))
            for descriptor in outputs:
                os.close(descriptor)
        return Crew(
            workers,
            inbox=self._inbox,
            link=self.link,
            logs=self._logs,
            limits=self._limits,
            told=self._told,
            grace=self._settings.grace,
        )

    def _attend(self, crew: Crew) -> None:
        """On every tick: take in what the guards have reported."""
        first = crew.workers[0]
        if (run := first.facts.get("run")) and not run.get("seen"):
            run["seen"] = True
            self._inbox.take(first.facts["signals"])
            self._limits.remember(run["longest"], run["hung_at"])
            self._chronicle.run = run if first.rank == 0 else {}
        if "saved_in" in first.facts:
            self._limits.remember({"save": first.facts["saved_in"]}, -1)
        if self.link.node == 0:
            self._step = first.cells[worker_status.STEPS]
            self._chronicle.note_limits(self._limits.longest, self._step)
            self._look_for_nodes()

    def _look_for_nodes(self) -> None:
        link, now = self.link, self._inbox.clock.now
        if link.nodes < self._agent.most_nodes and now > self._looked + _LOOK_FOR_NODES_S:
            self._looked = math.inf

            def look() -> None:
                with contextlib.suppress(Exception):
                    if self._agent.nodes_are_waiting() and link is self._link:
                        link.post("regroup", True)
                self._looked = self._inbox.clock.now

            threads.start("nodes", look)

    def _sum_up(self, statuses: list[Any]) -> dict[str, Any]:
        counts = {int(rank): pair for status in statuses for rank, pair in status["busy"].items()}
        for rank, share, usual in self._stragglers.look(counts):
            why = f"it works for {share:.0%} of the time, and its peers for {usual:.0%}"
            log.warning("rank %d is steadily slower than the others: %s", rank, why)
            self._chronicle.report("straggler", self._step, rank=rank, reason=why)
        return {"phases": sorted({phase for status in statuses for phase in status["phases"]})}

    def _decide(self, nodes: list[Any]) -> dict[str, Any]:
        verdict = restart_policy.ending(nodes, sorted(self.link.lost), self._settings.exit_code)
        # A lost node has taken its part of every snapshot along.
        rescue = verdict.action != FINISHED and not self.link.lost
        verdict = attrs.evolve(verdict, restarts=self._restarts, rescue=rescue)
        if verdict.action == FAILED:
            self._chronicle.note_failure(verdict)
            verdict = self._after_failure(
                verdict, guarded=any(r["guarded"] for r in nodes[0]["ranks"])
            )
        return attrs.asdict(verdict)

    def _after_failure(self, verdict: Verdict, *, guarded: bool) -> Verdict:
        kind = (self._chronicle.run.get("directory"), verdict.code, verdict.kind)
        (earlier, got_to), self._last_failure = self._last_failure, (kind, verdict.step)
        if self.link.lost:
            return attrs.evolve(
                verdict, action=REGROUPED if self._agent.dynamic else FAILED, wants_requeue=True
            )
        # With no guard, nothing shows whether there was progress.
        if guarded and kind == earlier and verdict.step <= got_to:
            why = f"{verdict.why}; that is twice with no progress between"
            return attrs.evolve(verdict, why=why, rescue=False)
        if self._restarts >= self._arguments.max_restarts:
            return attrs.evolve(verdict, wants_requeue=True)
        self._chronicle.report("restart", verdict.step, number=self._restarts + 1)
        return attrs.evolve(verdict, action=RESTARTED, restarts=self._restarts + 1)

    def _show(self, verdict: Verdict, outlook: str) -> None:
        if verdict.hang:
            self._limits.remember({}, verdict.step)
        # Under srun all nodes share one screen.
        if self._link is None or self.link.node == 0 or self.link.broken or not self._job.scheduler:
            show_failure(verdict, outlook)

    def _conclude(self, verdict: Verdict) -> None:
        link = self._link
        speaks = link.node == 0 if link else self._job.rank == 0
        signals = [signal.Signals(number).name for number in self._inbox.signals]
        if verdict.action == STOPPED:
            log.info("%s: leaving with status %d", verdict.why, verdict.code)
            if speaks and verdict.wants_requeue and (stop := decode_notice(verdict.notice)):

                def after_stop() -> None:
                    decision = self._requeue.decide(stop, signals)
                    self._requeue.after_stop(decision, stop, verdict.step, verdict.code)

                threads.within(30, after_stop)
        elif verdict.action == FAILED:
            failure, decision = with_origin(Notice(verdict.why), Origin.FAILURE), None
            if speaks and verdict.wants_requeue:
                decision = threads.within(30, lambda: self._requeue.decide(failure, signals))
            retry, most = decision and decision.retry, self._arguments.retries
            self._show(verdict, f"asking for retry {retry} of {most}" if retry else "giving up")
            if decision is not None:
                after_failure = functools.partial(self._requeue.after_failure, decision, failure)
                threads.within(30, lambda: after_failure(verdict.step))
            elif speaks:
                requeue.tell_batch_script(os.environ, again=False)
        if link is not None and not link.broken:
            # No node may exit before the requeue: srun would kill the rest.
            with contextlib.suppress(_GivenUp, ReprieveError):
                self._await(link.take_leave, lambda: link.broken)
        if verdict.action != STOPPED and self._agent.dynamic and link and not link.broken:
            threads.within(2, self._agent.close)
