"""`Ranks`: a job in memory, which a test moves forward by steps and by seconds."""

from __future__ import annotations

import contextlib
import functools
import signal
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from reprieve.errors import ReprieveError, SettingError
from reprieve.event import Event
from reprieve.hooks import hookimpl
from reprieve.machine import State
from reprieve.notice import Notice
from reprieve.settings import resolve
from reprieve.testing import fakes
from reprieve.testing.calls import require_count, require_seconds
from reprieve.testing.rank import Command, Rank
from reprieve.testing.simulation import Simulation

# After a failed start, the ranks wait for each other before they raise the error. This much fake
# time is enough for that.
_FAILED_START_S = 10.0
# The settings that make no sense in memory, each with its reason or its alternative.
_REFUSED_SETTINGS = {
    "directory": "the ranks have a temporary folder of their own",
    "simulate": "call notify() or kill()",
    "cloud": "pass a source in plugins",
    "metadata_url": "pass a source in plugins",
}


class _EventRecorder:
    """A plugin of every rank, which collects the journal's events over all attempts."""

    def __init__(self) -> None:
        self.events: list[Event] = []

    @hookimpl(tryfirst=True)
    def reprieve_on_event(self, event: Event) -> None:
        self.events.append(event)


class Ranks:
    """The ranks of a guarded job, in this process and under a fake clock. Use it in a `with`.

    `plugins` is a list that all ranks share, or a function that returns the list for a rank.
    `settings` are the same as a guard's. A call to a plugin that takes `patience_s` of real time
    fails the test. Each method returns once the ranks have done all that they can without another
    step or more time.
    """

    def __init__(
        self,
        world_size: int = 2,
        *,
        plugins: Sequence[object] | Callable[[int], Sequence[object]] = (),
        patience_s: float = 30.0,
        **settings: Any,
    ) -> None:
        require_count("world_size", world_size, 1)
        require_seconds("patience_s", patience_s)
        for name, remedy in _REFUSED_SETTINGS.items():
            if name in settings:
                raise SettingError(f"{name}={settings[name]!r} cannot be used: {remedy}")
        if isinstance(plugins, type) or not (callable(plugins) or isinstance(plugins, Sequence)):
            raise SettingError(
                f"plugins={plugins!r} cannot be used: give a list of plugins, or a function that "
                "returns one for a rank"
            )
        self._settings, _ = resolve({"directory": "unset", "cloud": None, **settings}, {})
        self._world_size = world_size
        self._plugins = plugins
        self._simulation = Simulation(patience_s)
        self._recorder = _EventRecorder()
        self._ranks: list[Rank] = []
        self._cleanup: contextlib.ExitStack | None = None
        self._is_open = False

    def __enter__(self) -> Ranks:
        if self._cleanup is not None:
            raise ReprieveError("these ranks have been used; call resume(), or make new ones")
        self._cleanup = contextlib.ExitStack()
        folder = tempfile.TemporaryDirectory(prefix="reprieve-", ignore_cleanup_errors=True)
        directory = self._cleanup.enter_context(folder)
        self._settings = attrs.evolve(self._settings, directory=directory)
        fakes.CORE_PATCH.acquire()
        self._is_open = True
        with self._then_run():
            self._launch()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._is_open or self._cleanup is None:
            return
        self._is_open = False
        with self._cleanup:
            self._end_processes()
            fakes.CORE_PATCH.release_after(self._simulation.join_killed_threads())

    @contextlib.contextmanager
    def _then_run(self) -> Iterator[None]:
        """After the block, run the ranks until they are idle. Any error shuts the job down."""
        if not self._is_open:
            raise ReprieveError("these ranks are not running; use them in `with Ranks() as ranks:`")
        try:
            yield
            self._simulation.run_until_idle()
        except BaseException:
            self.__exit__()
            raise

    def _launch(self) -> None:
        """Start an attempt, with a new process for each rank and a new store."""
        simulation, store = self._simulation, fakes.SimulatedStore()
        self._ranks = []
        for number in range(self._world_size):
            plugins = (*self._plugins_of(number), self._recorder)
            settings = attrs.evolve(self._settings, plugins=plugins)
            rank = Rank(simulation.new_process(), self._ranks, store, settings)
            self._ranks.append(rank)
            simulation.start_thread(rank.process, rank.main)
        simulation.run_until_idle()
        if any(rank.driver is None and rank.state is State.EXITED for rank in self._ranks):
            simulation.advance(_FAILED_START_S)

    def _plugins_of(self, rank: int) -> Sequence[object]:
        plugins = self._plugins(rank) if callable(self._plugins) else self._plugins
        if not isinstance(plugins, Sequence):
            raise SettingError(f"plugins({rank}) returned {plugins!r}; return a list of plugins")
        return plugins

    def _end_processes(self) -> None:
        """Kill the ranks, and do what the kernel would: end their threads and drop their lock."""
        for rank in self._ranks:
            rank.process.exit(-signal.SIGKILL)
        self._simulation.join_killed_threads()
        self._simulation.errors.clear()
        attempt = self._ranks[0].loop.attempt if self._ranks else None
        if attempt and attempt.lock:
            # The lock is built on simulated primitives, so only a simulated thread can release it.
            self._simulation.start_thread(self._simulation.new_process(), attempt.lock.release)
            self._simulation.run_until_idle()

    def _chosen(self, rank: int | None) -> list[Rank]:
        """Return the one rank with this number, or all ranks for None."""
        if rank is None:
            return self._ranks
        require_count("rank", rank, 0, self._world_size - 1)
        return self._ranks[rank : rank + 1]

    def step(self, count: int = 1, *, rank: int | None = None, save: bool = False) -> None:
        """Take `count` steps on every rank, or on one rank. Steps take no time.

        A rank that is waiting for the others takes its steps once it can. A rank that has exited
        takes no steps.
        """
        require_count("count", count, 0)
        chosen = self._chosen(rank)
        command = Command.STEP_AND_SAVE if save else Command.STEP
        for _ in range(count):
            with self._then_run():
                for each in chosen:
                    each.commands.append(command)

    def advance(self, seconds: float) -> None:
        """Let time pass without a step, so that sources are polled and deadlines expire."""
        require_seconds("seconds", seconds)
        with self._then_run():
            self._simulation.advance(seconds)

    def notify(self, notice: Notice, *, rank: int = 0) -> None:
        """Hand one rank a notice at once, as a signal does."""
        if not isinstance(notice, Notice):
            raise SettingError(f"notice={notice!r} cannot be used: give a reprieve.Notice")
        chosen = self._chosen(rank)
        with self._then_run():
            for each in chosen:
                self._simulation.start_thread(each.process, functools.partial(each.notify, notice))

    def finish(self) -> None:
        """Bring every rank to the end of its guarded block."""
        with self._then_run():
            for each in self._ranks:
                each.commands.append(Command.FINISH)

    def kill(self, rank: int | None = None) -> None:
        """End every rank, or one rank, as SIGKILL does."""
        chosen = self._chosen(rank)
        with self._then_run():
            for each in chosen:
                each.process.exit(-signal.SIGKILL)

    def resume(self) -> None:
        """Start the next attempt from the newest checkpoint, once every rank has exited."""
        if self._is_open and None in self.exit_codes:
            raise ReprieveError(
                f"rank {self.exit_codes.index(None)} is still running; let it stop, or call kill()"
            )
        with self._then_run():
            self._end_processes()
            self._launch()

    @property
    def now(self) -> float:
        """The fake clock: seconds since the first attempt began."""
        return self._simulation.now

    @property
    def steps(self) -> list[int]:
        """Each rank's `run.steps`."""
        return [rank.counter.steps for rank in self._ranks]

    @property
    def states(self) -> list[State]:
        """Each rank's state. A rank that was killed keeps the state that it had then."""
        return [rank.state for rank in self._ranks]

    @property
    def exit_codes(self) -> list[int | None]:
        """Each rank's exit status: None while it runs, and -9 if it was killed."""
        return [rank.process.exit_code for rank in self._ranks]

    @property
    def events(self) -> list[Event]:
        """The journal's events, over all attempts."""
        return list(self._recorder.events)

    @property
    def saves(self) -> list[int]:
        """The step of each checkpoint that was committed."""
        return [event.step for event in self.events if event.kind == "save"]

    @property
    def requeues(self) -> list[bool]:
        """For each stop, whether the job was requeued for another attempt."""
        return [event.details["done"] for event in self.events if event.kind == "requeue"]
