"""Feeds the machine from the training thread, and carries out what it answers.

This is what an adapter drives: `start`, then `step` and `pause` at its framework's safe points,
then `finish` or `fail`, and always `close`.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import attrs

from reprieve.checkpoint.interfaces import Subject
from reprieve.cluster import parent_launcher
from reprieve.cluster.worker_status import STEPS
from reprieve.errors import Preempted, ReprieveError, describe, exit_status
from reprieve.hooks import Agreement, require
from reprieve.machine import Input, Outcome, State
from reprieve.notice import Notice, strongest
from reprieve.runtime import startup, uneven_steps
from reprieve.runtime.checkpointer import Saves
from reprieve.runtime.heartbeat import Pulse
from reprieve.runtime.kvstore import StoreLost
from reprieve.runtime.load import Loaded, Loader
from reprieve.runtime.notices import Switchboard
from reprieve.runtime.rank_sync import PeerLost
from reprieve.runtime.shutdown import exit_now
from reprieve.runtime.signals import Signals
from reprieve.runtime.simulation import Simulator
from reprieve.runtime.sources import Sources
from reprieve.runtime.step_hooks import Appointments
from reprieve.runtime.watchdog import Lifecycle
from reprieve.settings import Settings
from reprieve.util import threads
from reprieve.util.log import log
from reprieve.util.units import show_seconds

_ASKED = Notice("save=True", stop=False)
_PERIODIC = Notice("periodic", stop=False)


def _strongest(stops: Iterable[Any]) -> dict[str, Any] | None:
    stop = strongest(*(Notice(**fields) for fields in stops if fields))
    return attrs.asdict(stop) if stop else None


class Driver:
    def __init__(self, settings: Settings, backend: startup.Backend, subject: Subject) -> None:
        attempt = self.attempt = startup.assemble(settings, backend)
        timer = parent_launcher.kill_timer()
        self.signals = Signals(
            attempt.settings.signals,
            term_grace=timer.seconds if timer and timer.seconds < settings.grace else None,
            notify=lambda notice: self._board.notify(notice),
            abort=lambda: self._life.break_off("a second Ctrl-C aborted it", at_once=True),
            attend=self._attend,
        )
        attempt.plugins.add(self.signals)
        self.loaded: Loaded | None = None
        self.after_first_step: Callable[[], None] = lambda: None
        self.can_save: Callable[[str], bool] = lambda kind: True  # at a "step", or at a "pause"
        self._backend, self._subject = backend, subject
        self._life = Lifecycle(self.attempt, self._attend)
        self._board = Switchboard(self.attempt, self._life, self._position)
        self.notify = self._board.notify
        self._sources = Sources(attempt, self._board.notify, self._steady_point)
        self._cells = attempt.beacon.cells
        self.pulse = Pulse(attempt, backend, self._steady_point, self._board.notify)
        self._appointments = Appointments(attempt, self._save_now, self.pulse.serves_plugin)
        self._error: BaseException | None = None
        self._agreement: Agreement | None = None
        self._saves: Saves | None = None
        self._carried: Notice | None = None  # agreed on at a safe point that could not be used
        self._point, self._kind = 0, "step"
        self._attention = True  # the next safe point must take the long way
        self._due = 0  # the next step that must
        self._stepped = False
        self._pid = os.getpid()
        self.attempt.folder.storage.deadline = lambda: self._life.machine.deadline

    @property
    def saves(self) -> Saves:
        assert self._saves is not None
        return self._saves

    def _steady_point(self) -> int:
        """The count of safe points, or 0 until the first step is over."""
        return self._point * self._stepped

    def _attend(self) -> None:
        self._attention = True

    def start(self, prepare: Callable[[], Any]) -> None:
        """Arm, run `prepare`, and restore. Signals come first: a notice may come while loading."""
        attempt, peers = self.attempt, self.attempt.peers
        self.signals.install()
        self.pulse.start()
        peers.meet()
        peers.listen(self._board.hear)
        peers.together(self._choose_plugins, lambda _: None)
        self._appointments.meet()
        simulated = attempt.open(on_loss=self._life.break_off)
        self._simulator = Simulator(attempt.settings.simulate, simulated, attempt.job)
        assert self._agreement is not None
        self._board.connect(self._agreement)
        startup.warn_of_the_set_up(attempt)
        prepare()
        self._resume()
        self.saves.prepare(self.loaded)
        self.saves.offer_snapshots(on_gpu=self._backend.on_gpu())
        self._sources.start()

        self.signals.tend()
        stop = self._shared_stop()
        if stop is not None and not (self.loaded and self.loaded.finished):
            # Nothing has changed, so the checkpoint that was just loaded will do.
            self._life.hear_stop(stop)
            self._life.feed(Input.SAVE, Input.TARGET, Input.COMMIT)
            self._leave(stop)
        self._appointments.start()

    def _choose_plugins(self) -> None:
        attempt, hook = self.attempt, self.attempt.plugins.hook
        writer = hook.reprieve_checkpoint_writer(settings=attempt.settings)
        require(writer, "reprieve_checkpoint_writer", "name", "write", "read")
        engine = self._backend.engine_of(writer)
        self._saves = Saves(attempt, engine, self._subject, self._board.notify)
        self._life.wind_up = self._saves.wind_up
        agreement = hook.reprieve_agreement(job=attempt.job)
        require(agreement, "reprieve_agreement", "request", "reach", "close")
        self._agreement, self._reach = agreement, agreement.reach

    def _resume(self) -> None:
        attempt = self.attempt
        loaded = self.loaded = Loader(
            folder=attempt.folder,
            peers=attempt.peers,
            engines=(self.saves.engine, *map(self._backend.engine_of, self._backend.writers)),
            subject=self._subject,
            on_damage=lambda name, fault: attempt.report("damaged", checkpoint=name, reason=fault),
        ).load()
        if loaded is None:
            line = f"starting a new run in {attempt.settings.directory}"
            attempt.report("start", line, checkpoint=None, finished=False, seconds=0.0)
            return
        self._cells[STEPS] = attempt.steps = attempt.saved_step = loaded.step
        self.pulse.update()
        what = "the run has already finished; restored" if loaded.finished else "resumed from"
        attempt.report(
            "start",
            f"{what} {loaded.listing} in {show_seconds(loaded.seconds)}",
            checkpoint=loaded.name,
            finished=loaded.finished,
            seconds=loaded.seconds,
        )
        if loaded.world_size != attempt.job.world_size:
            why = f"the world size has changed from {loaded.world_size} to {attempt.job.world_size}"
            line = f"{why}; the run goes on correctly, but no longer bit for bit"
            attempt.report("inexact", line, warn=True, reason=why)

    def step(self, save: bool = False) -> None:
        """The safe point after an optimizer step. Every line here is paid on every step."""
        attempt = self.attempt
        self._cells[STEPS] = attempt.steps = steps = attempt.steps + 1
        if save or self._attention or steps == self._due:
            self._long_step(save)
            return
        self._point = point = self._point + 1
        notice = self._reach(point)
        if notice is not None:
            self._act(notice, "step")

    def _long_step(self, save: bool) -> None:
        appointed = self._appointments.arrive()
        self._check_alive()
        steps, every = self.attempt.steps, self.attempt.settings.save_every
        if not self._stepped:
            self._stepped = True
            self.after_first_step()
        self.signals.tend()  # a simulated signal must find our handler in place
        if self._simulator.kills_at(steps):
            self.saves.join()  # so that a rehearsal resumes from the same step every time
        self._simulator.raise_due(steps, self.attempt.journal)
        ahead = [step for step in self._simulator.steps if step > steps]
        wanted, self.pulse.saved_at = (_ASKED, steps) if save else (None, -1)
        if isinstance(every, int):
            ahead.append(steps + every - steps % every)
            wanted = wanted or (None if steps % every else _PERIODIC)
        self._pass("step", wanted)
        # After the safe point, so that a notice does not wait for a plugin.
        if appointed:
            self.attempt.pace.look(self._point)
            self._appointments.keep()
        self._due = min(filter(None, [*ahead, self._appointments.due]), default=0)

    def _save_now(self) -> None:
        self.saves.join()  # a periodic save of this step will do
        if self.attempt.saved_step != self.attempt.steps:
            self._pass("step", _ASKED)
            self.saves.join()

    def pause(self) -> None:
        """A safe point between steps. One that any rank cannot use is counted, and passed over."""
        self._check_alive()
        self._pass("pause", None)

    def _pass(self, kind: str, wanted: Notice | None) -> None:
        self._attention = not self._stepped
        self.signals.tend()
        self._check_alive()
        self._point += 1
        notice = strongest(self._reach(self._point), self._carried, wanted)
        self._carried = None
        if notice is not None:
            self._act(notice, kind)

    def _check_alive(self) -> None:
        if self._board.closing.is_set() or os.getpid() != self._pid:
            raise ReprieveError("this run's guard has ended; call run.step() inside its with block")
        if self._life.ending or self._life.trouble:
            self._give_in(PeerLost(self._life.trouble or "the run has ended"))

    def _act(self, notice: Notice, kind: str) -> None:
        self.attempt.pace.look(self._steady_point())  # the save is no part of the step
        self.pulse.saves(True)
        self._carry_out(notice, kind)
        self.pulse.saves(False)

    def _carry_out(self, notice: Notice, kind: str) -> None:
        life, saves = self._life, self.saves
        if notice.stop:
            life.hear_stop(notice)
            self._board.await_report()
        life.feed(Input.SAVE, Input.TARGET)
        try:
            usable, stop = self._gather(kind, usable=self.can_save(kind))
            if not usable:
                self._carried, self._attention = notice, True
                life.feed(Input.GIVE_UP)
                return
            if stop is not None and not notice.stop:  # it came while the ranks gathered
                life.hear_stop(notice := stop)
            if saves.engine.background and not notice.stop:
                saves.start(notice, for_certain=notice is _ASKED)
                life.feed(Input.HAND_OVER, Input.GO_ON)
                return
            saves.make(notice, lambda: life.feed(Input.COMMIT))
            # A stop that came during this save needs no other.
            stop = notice if notice.stop else self._shared_stop()
        except ReprieveError as error:
            if notice.stop or isinstance(error, (PeerLost, StoreLost)):
                self._give_in(error)
            if life.machine.state is State.AGREED:
                saves.report_failure(self.attempt.steps, error)
                life.feed(Input.GIVE_UP)
                return
            stop = None
        if stop is None:
            life.feed(Input.GO_ON)
        else:
            life.hear_stop(stop)
            self._leave(stop)

    def _position(self) -> uneven_steps.Position:
        return uneven_steps.Position(
            rank=self.attempt.job.rank,
            point=self._point,
            steps=self.attempt.steps,
            kind=self._kind,
            turn=self.attempt.peers.turn,
            blocked=self._backend.may_be_in_collective(),
            collectives=self._backend.count_collectives(),
        )

    def _gather(self, kind: str, *, usable: bool) -> tuple[bool, Notice | None]:
        """Wait for the save before, and for all ranks at this safe point.

        Returns whether all of them can save here, and any stop that one of them has heard of.
        """
        peers, self._kind = self.attempt.peers, kind

        def decide(reports: list[Any]) -> tuple[str | None, bool, Any]:
            positions, usable, stops = zip(*reports, strict=True)
            problem = uneven_steps.difference(
                [uneven_steps.Position(**fields) for fields in positions]
            )
            return problem, all(usable), _strongest(stops)

        def ask_after_them() -> None:
            news = {"kind": "waiting", "position": attrs.asdict(self._position())}
            peers.post(news, once=f"waiting/{peers.turn}")

        self.saves.join(self._life.save_by)
        self.pulse.saves(False)  # a rank that does not come has hung in its step
        problem, usable_by_all, stop = peers.together(
            lambda: (attrs.asdict(self._position()), usable, self._own_stop()),
            decide,
            if_slow=ask_after_them,
        )
        self.pulse.saves(True)
        if problem:
            raise PeerLost(problem)
        return usable_by_all, Notice(**stop) if stop else None

    def _own_stop(self) -> dict[str, Any] | None:
        self.signals.tend()
        return attrs.asdict(self._life.stop) if self._life.stop else None

    def _shared_stop(self) -> Notice | None:
        fields = self.attempt.peers.together(self._own_stop, _strongest)
        return Notice(**fields) if fields else None

    def _leave(self, stop: Notice) -> NoReturn:
        life = self._life
        if not life.machine.stopping:  # a peer failed first, so this is no preemption
            self._give_in(PeerLost(life.trouble or stop.reason))
        self._board.await_report()
        self._attention = True
        ending = life.end(Input.LEAVE, notice=strongest(stop, life.stop))
        self.signals.call_earlier_handlers(but=self.attempt.scheduler.handlers)
        raise Preempted(ending.status(self.attempt))

    def _give_in(self, error: Exception) -> NoReturn:
        self._attention = True
        ending = self._life.end(Input.ERROR, describe(error))
        if ending.stopped:
            raise Preempted(ending.status(self.attempt)) from error
        raise error

    def finish(self) -> None:
        """The end of the block. It beats any notice, so the agreement is not asked."""
        self._check_alive()
        self._point += 1
        self._life.feed(Input.END)
        self.pulse.saves(True)
        self._gather("end", usable=True)
        if self.loaded and self.loaded.finished and self._point == 1:
            self._life.feed(Input.COMMIT)
        else:
            self.saves.make_last(lambda: self._life.feed(Input.COMMIT))
        # Nobody goes before rank 0 has pruned: a launcher may not wait for it.
        self.attempt.peers.share(lambda: None)
        self._life.end(Input.FINISH)
        self.signals.call_earlier_handlers(but=self.attempt.scheduler.handlers)

    def fail(self, error: BaseException) -> None:
        """`error` is leaving the block. After a notice, `Preempted` is raised in its place."""
        if os.getpid() != self._pid:
            return
        life, self._error = self._life, error
        if life.ending is None:
            threads.within(1, self.signals.pass_on)
            # A collective raises when a peer has left. The peer's own reason says more.
            life.end(Input.ERROR, life.trouble or describe(error), status=exit_status(error))
            if life.machine.stopping and isinstance(error, Exception):
                expected = isinstance(error, ReprieveError) or life.trouble
                log.warning(
                    "after the notice: %s", describe(error), exc_info=not expected and error
                )
        if life.ending and life.ending.stopped and not isinstance(error, Preempted):
            raise Preempted(life.ending.status(self.attempt)) from error

    def close(self) -> None:
        """Join every thread and give back all that was borrowed."""
        if os.getpid() != self._pid:
            return
        attempt, ending = self.attempt, self._life.ending
        self._attention = True
        self._board.closing.set()
        # After a failure the peers may be stuck until this process is gone, so do not linger.
        linger_s = 10.0 if ending and ending.why is None else 0.5
        try:
            self._sources.close()
            if ending is not None:
                self._appointments.end(ending, self._error, self._life.save_by)
            if self._saves is not None:
                self._saves.close(all_saved=ending is not None and ending.why is None)
            if self._agreement is not None:
                threads.within(linger_s + 1, self._agreement.close)
            threads.within(linger_s + 1, attempt.close)
            threads.within(2 * linger_s + 1, lambda: attempt.peers.close(linger_s))
        finally:
            self._life.close()
            self.pulse.close(finished=ending is not None and ending.outcome is Outcome.FINISHED)
            # A requeue sends SIGTERM at once, and a scheduler's own signal may be on its way.
            late = list(attempt.scheduler.signals) if ending and ending.stopped else []
            self.signals.close(ignore=late + [signal.SIGTERM] * self._life.requeued)
        if ending and ending.stopped and threading.current_thread() is not threading.main_thread():
            exit_now(ending.status(self.attempt))  # here a SystemExit would only end the thread
