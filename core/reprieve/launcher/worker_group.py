"""This node's workers in one round: from their start until the last of them has gone."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

from reprieve.cluster import worker_status
from reprieve.cluster.worker_status import Phase
from reprieve.launcher import hang_detection
from reprieve.launcher.event_loop import Inbox
from reprieve.launcher.logs import Logs
from reprieve.launcher.node_sync import Link
from reprieve.launcher.restart_policy import stop_message
from reprieve.launcher.worker import Worker
from reprieve.notice import TIME_LIMIT, Notice
from reprieve.util import processes
from reprieve.util.log import log

# A guard keeps its own deadline. This much later, it is taken to be frozen.
_AFTER_GRACE_S = 5.0
_AFTER_SECOND_CTRL_C_S = 5.0
_FOR_A_TRACEBACK_S, _FOR_STACKS_S, _FOR_THE_KERNEL_S = 10.0, 2.0, 30.0
_FOR_OTHER_NODES_S = 10.0


def _has_raised(worker: Worker) -> bool:
    """Of itself, and not for the loss of a peer."""
    return worker.facts.get("outcome") == "failed" and not worker.facts["secondary"]


class Crew:
    """`told` is what all workers were told of the launcher. `grace` is for those with no guard."""

    def __init__(
        self,
        workers: Sequence[Worker],
        *,
        inbox: Inbox,
        link: Link,
        logs: Logs,
        limits: hang_detection.Limits,
        told: worker_status.LauncherInfo,
        grace: float,
    ) -> None:
        self.workers = workers
        self._inbox, self._clock, self._link, self._logs = inbox, inbox.clock, link, logs
        self._limits, self._told, self._grace = limits, told, grace
        self._watches = [hang_detection.Watch(limits, self._clock.now) for _ in workers]
        self._passed: set[object] = set()
        self._kill_at = math.inf
        self._stopping = False
        self._in_grace = False  # a notice has its own deadline, and a save may use all of it
        self._notified: dict[int, int] = {}  # each rank's count of guards, when it was told
        self._diagnoses: dict[int, dict[str, Any]] = {}

    @property
    def _running(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.running]

    def _tick(self, seconds: float = 0.2) -> None:
        self._inbox.wait((w.standby.link for w in self.workers if not w.standby.gone), seconds)
        self._inbox.reap_orphans()
        for worker in self.workers:
            worker.poll()

    def _wait(self, seconds: float, until: Callable[[], bool]) -> None:
        give_up = self._clock.now + seconds
        while not until() and self._clock.now < give_up and not self._inbox.impatient:
            self._tick(0.05)

    def watch(self, each_tick: Callable[[], None]) -> None:
        link = self._link
        while self._running and self._clock.now < self._kill_at and not link.lost:
            self._tick()
            each_tick()
            self._pass_notices()
            if not self._stopping and any(worker.status for worker in self.workers):
                link.post("alarm", {"crash": True})
            self._look_for_hangs()
            alarm = link.heard("alarm") or {}
            if link.heard("regroup"):
                self._regroup()
            if "phase" in alarm:
                self._diagnose()
                break
            if alarm and not self._stopping:
                self._let_the_first_speak()
                self._let_plugins_write()
                break
        self._let_wrappers_write()
        for worker in self._running:
            worker.dismiss()
        give_up = self._clock.now + (2 if self._inbox.impatient else _FOR_THE_KERNEL_S)
        while self._running and self._clock.now < give_up:
            self._tick()
        for worker in self._running:
            log.warning("rank %d has outlived SIGKILL; a driver or a disk holds it", worker.rank)
            worker.standby.gone = True
        # A slow console is waited for, as any program would, unless a kill is on its way.
        self._wait(2, self._logs.is_drained)
        self._wait(
            math.inf, lambda: self._logs.is_drained() or bool(self._inbox.signals or self._running)
        )

    def _stop_within(self, seconds: float) -> None:
        self._stopping = True
        self._kill_at = min(self._kill_at, self._clock.now + seconds)

    def _is_new(self, what: object) -> bool:
        new = what not in self._passed
        self._passed.add(what)
        return new

    def _pass_notices(self) -> None:
        link, told = self._link, self._told
        for number in filter(self._is_new, list(self._inbox.signals)):
            link.post("notice", stop_message(number))
            self._pass_on(number)
        if self._inbox.impatient and self._is_new("impatient"):
            self._pass_on(signal.SIGINT)
            self._stop_within(_AFTER_SECOND_CTRL_C_S)
        if told.deadline is not None:
            left = told.deadline - time.monotonic()
            early = min(self._grace, (told.deadline - told.began) / 4)
            # A guard stops in time by itself.
            unguarded = not all(worker.in_guard for worker in self._running)
            if left <= (early if unguarded else 0) and self._is_new("limit"):
                link.post("notice", stop_message(signal.SIGTERM, TIME_LIMIT))
                self._stop_within(max(0.0, left))
        for worker in self.workers:
            if "stop" in worker.facts and self._is_new((worker.rank, worker.facts["stop_grace"])):
                grace = worker.facts["stop_grace"]
                self._stop_within(math.inf if grace is None else grace + _AFTER_GRACE_S)
                self._in_grace |= grace is not None and worker.facts["stop"]["requeue"]
            elif worker.status == 75 and not worker.facts:
                link.post("notice", stop_message(signal.SIGTERM, Notice("exit status 75")))
        if (notice := link.heard("notice")) and not self._inbox.signals and self._is_new("notice"):
            self._pass_on(notice["signal"])
        for worker in self._running if notice else ():
            # The guard that had it may have finished, and the script gone on to another.
            if worker.in_guard and self._notified.get(worker.rank, math.inf) < worker.guards:
                self._notified[worker.rank] = worker.guards
                worker.notify(notice["signal"])

    def _pass_on(self, number: int) -> None:
        for worker in self._running:
            self._notified[worker.rank] = worker.guards
            # A guard that is already stopping has heard from its peers, or will from the system.
            if number == signal.SIGINT or not (worker.in_guard and "stop" in worker.facts):
                worker.notify(number)
        graces = [worker.facts["grace"] + _AFTER_GRACE_S for worker in self.workers if worker.facts]
        grace = self._told.kill_after or max(graces, default=self._grace)
        self._stop_within(math.inf if number == signal.SIGINT else grace)

    def _regroup(self) -> None:
        if self._is_new("regroup"):
            for worker in self._running:
                if worker.in_guard:
                    worker.cells[worker_status.NEW_NODES] = 1
                else:
                    worker.send(signal.SIGTERM)
            guarded = all(worker.in_guard for worker in self._running)
            self._stop_within(math.inf if guarded else self._grace)

    def _look_for_hangs(self) -> None:
        running = self._running
        own = {worker.phase for worker in running}
        busy = {
            w.rank: (w.cells[worker_status.BEATS], w.cells[worker_status.BUSY])
            for w in running
            if w.facts
        }
        self._link.report({"phases": sorted(own), "busy": busy})
        # The digest is old news where this node is alone, or has only just restarted.
        others = (self._link.digest or {}).get("phases", ()) if self._link.nodes > 1 else ()
        phases = (own | set(map(Phase, others))) - {Phase.OUTSIDE}
        for worker, watch in zip(self.workers, self._watches, strict=True):
            if worker.phase is Phase.OUTSIDE:
                watch.rest()
            elif worker.running:
                steps = worker.cells[worker_status.STEPS]
                found = watch.overdue(
                    self._clock.now, (steps, worker.cells[worker_status.POINT]), steps, phases
                )
                # With no guard, nothing says when start-up is over.
                if found and worker.guarded and not self._in_grace:
                    flag = hang_detection.FLAGS.get(
                        found[0], hang_detection.FLAGS[Phase.EVALUATION]
                    )
                    self._link.post("alarm", {"phase": flag, "limit": found[1]})

    def _diagnose(self) -> None:
        running = self._running
        pulses = [worker.cells[worker_status.BEATS] for worker in running]

        def silent() -> list[Worker]:
            pairs = zip(running, pulses, strict=True)
            return [w for w, pulse in pairs if w.in_guard and w.cells[worker_status.BEATS] == pulse]

        self._wait(_FOR_STACKS_S, lambda: not silent())
        for worker in running:
            self._diagnoses[worker.rank] = {
                "raised": _has_raised(worker),
                "stopped": processes.is_stopped(worker.innermost),
                "silent": worker in silent(),
                "collectives": worker.cells[worker_status.COLLECTIVES],
            }
        asked = [worker for worker in running if worker.ask_for_stacks()]
        self._wait(_FOR_STACKS_S, lambda: all(worker.stacks() for worker in asked))
        self._wait(0.1, lambda: False)  # for the last lines
        for worker in running:
            self._logs.append(worker.rank, f"\nreprieve: stacks at the hang\n{worker.stacks()}")
            self._diagnoses[worker.rank]["stack"] = hang_detection.main_thread(worker.stacks())
        # Killing these would wake the ranks that wait for them, before their launchers have looked.
        self._wait(_FOR_OTHER_NODES_S, self._link.gather("diagnosed").is_set)

    def _let_the_first_speak(self) -> None:
        """The rank that failed first may not be the first to exit, and has yet to say why."""
        if not any((worker.status or 0) < 0 for worker in self.workers):
            spoken = any(_has_raised(worker) and not worker.running for worker in self.workers)
            self._wait(
                _FOR_A_TRACEBACK_S * (not spoken), lambda: not any(map(_has_raised, self._running))
            )
        # To a guard, SIGTERM would be a notice. Other scripts may want to clean up.
        plain = [worker for worker in self._running if not worker.guarded]
        for worker in plain:
            worker.dismiss(signal.SIGTERM)
        self._wait(self._told.kill_after or self._grace, lambda: not any(w.running for w in plain))

    def _wait_in_grace(self, until: Callable[[], bool]) -> None:
        graces = [worker.facts["grace"] for worker in self.workers if worker.facts]
        grace = self._told.kill_after or max(graces, default=self._grace)
        self._wait(min(grace, self._kill_at - self._clock.now), until)

    def _let_plugins_write(self) -> None:
        """A rank that is being profiled learns of the failure by itself, and then has a trace."""
        busy = [worker for worker in self._running if worker.phase is Phase.PLUGIN]
        self._wait_in_grace(lambda: not any(w.running and w.in_guard for w in busy))

    def _let_wrappers_write(self) -> None:
        for worker in self._running:
            worker.dismiss_inside_wrapper()
        self._wait_in_grace(lambda: not any(worker.wrapped for worker in self._running))

    def account(self) -> list[dict[str, Any]]:
        found = []
        for worker in self.workers:
            entry = {
                "rank": worker.rank,
                "status": worker.status,
                "dismissed": worker.dismissed,
                "ended_at": worker.ended_at,
                "guarded": worker.guarded,
                "steps": worker.cells[worker_status.STEPS],
                "facts": {k: v for k, v in worker.facts.items() if k not in ("run", "signals")},
                "log": str(self._logs.path(worker.rank)),
            }
            if worker.status and not (worker.dismissed and "outcome" not in worker.facts):
                entry["tail"] = self._logs.tail(worker.rank)
            found.append(entry | self._diagnoses.get(worker.rank, {}))
        return found
