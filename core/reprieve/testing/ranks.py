"""A job in memory, which a test moves on by steps and by seconds."""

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
from reprieve.testing.rank import Rank
from reprieve.testing.simulator import Process, World

_FAILED_START_S = 10.0
_REFUSED = {
    "directory": "the ranks have a temporary folder of their own",
    "simulate": "call notify() or kill()",
    "cloud": "pass a source in plugins",
    "metadata_url": "pass a source in plugins",
}


class _Journal:
    def __init__(self) -> None:
        self.events: list[Event] = []

    @hookimpl(tryfirst=True)
    def reprieve_on_event(self, event: Event) -> None:
        self.events.append(event)


class Ranks:
    """The ranks of a guarded job, in this process and under a fake clock. Use it in a `with`.

    `plugins` is a list that all ranks share, or a function from a rank to its own list. `settings`
    are those of a guard. A plugin that takes `patience_s` of real time fails the test. Each method
    returns once the ranks have done all that they can without another step or more time.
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
        for name in _REFUSED.keys() & settings.keys():
            raise SettingError(f"{name}={settings[name]!r} cannot be used: {_REFUSED[name]}")
        if isinstance(plugins, type) or not (callable(plugins) or isinstance(plugins, Sequence)):
            raise SettingError(
                f"plugins={plugins!r} cannot be used: give a list of plugins, or a function that "
                "returns one for a rank"
            )
        self._settings, _ = resolve({"directory": "unset", "cloud": None, **settings}, {})
        self._size, self._plugins = world_size, plugins
        self._world, self._journal = World(patience_s), _Journal()
        self._ranks: list[Rank] = []
        self._borrowed: contextlib.ExitStack | None = None
        self._open = False

    def __enter__(self) -> Ranks:
        if self._borrowed is not None:
            raise ReprieveError("these ranks have been used; call resume(), or make new ones")
        self._borrowed = contextlib.ExitStack()
        folder = tempfile.TemporaryDirectory(prefix="reprieve-", ignore_cleanup_errors=True)
        self._settings = attrs.evolve(
            self._settings, directory=self._borrowed.enter_context(folder)
        )
        fakes.install()
        self._open = True
        with self._acting():
            self._launch()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._open or self._borrowed is None:
            return
        self._open = False
        with self._borrowed:
            self._clear()
            fakes.remove(after=self._world.bury())

    @contextlib.contextmanager
    def _acting(self) -> Iterator[None]:
        if not self._open:
            raise ReprieveError("these ranks are not running; use them in `with Ranks() as ranks:`")
        try:
            yield
            self._world.settle()
        except BaseException:
            self.__exit__()
            raise

    def _launch(self) -> None:
        world, plugins = self._world, self._plugins
        store = fakes.SharedStore(world)
        group: list[Rank] = []
        self._ranks = group
        for number in range(self._size):
            own = plugins(number) if callable(plugins) else plugins
            if not isinstance(own, Sequence):
                raise SettingError(f"plugins({number}) returned {own!r}; return a list of plugins")
            settings = attrs.evolve(self._settings, plugins=(*own, self._journal))
            group.append(rank := Rank(Process(world, world.now), group, settings))
            world.start(rank.process, functools.partial(rank.main, store))
        world.settle()
        if any(rank.driver is None and rank.state is State.EXITED for rank in group):
            # The start has failed, and the ranks wait for each other before they raise the error.
            world.advance(_FAILED_START_S)

    def _clear(self) -> None:
        """Do what the system does for processes that end: stop their threads, drop their lock."""
        for rank in self._ranks:
            _kill(rank)
        self._world.bury()
        self._world.errors.clear()
        if self._ranks and (attempt := self._ranks[0].loop.attempt) and attempt.lock:
            janitor = Process(self._world, self._world.now)
            self._world.start(janitor, attempt.lock.release)
            self._world.settle()

    def _chosen(self, rank: int | None) -> list[Rank]:
        if rank is None:
            return self._ranks
        require_count("rank", rank, 0, self._size - 1)
        return self._ranks[rank : rank + 1]

    def step(self, count: int = 1, *, rank: int | None = None, save: bool = False) -> None:
        """Take `count` steps on every rank, or on one. They take no time.

        A rank that is waiting for the others takes them once it can. One that has left takes none.
        """
        require_count("count", count, 0)
        chosen = self._chosen(rank)
        for _ in range(count):
            with self._acting():
                for each in chosen:
                    each.orders.append(bool(save))

    def advance(self, seconds: float) -> None:
        """Let time pass with no step: sources are polled, and deadlines come."""
        require_seconds("seconds", seconds)
        with self._acting():
            self._world.advance(seconds)

    def notify(self, notice: Notice, *, rank: int = 0) -> None:
        """Hand one rank a notice at once, as a signal does."""
        if not isinstance(notice, Notice):
            raise SettingError(f"notice={notice!r} cannot be used: give a reprieve.Notice")
        chosen = self._chosen(rank)
        with self._acting():
            for each in chosen:
                self._world.start(each.process, functools.partial(each.notify, notice))

    def finish(self) -> None:
        """Every rank comes to the end of its guarded block."""
        with self._acting():
            for each in self._ranks:
                each.orders.append(None)

    def kill(self, rank: int | None = None) -> None:
        """End every rank, or one, as SIGKILL does."""
        chosen = self._chosen(rank)
        with self._acting():
            for each in chosen:
                _kill(each)

    def resume(self) -> None:
        """Start the next attempt from the newest checkpoint, once every rank has left."""
        if self._open and None in self.exit_codes:
            raise ReprieveError(
                f"rank {self.exit_codes.index(None)} is still running; let it stop, or call kill()"
            )
        with self._acting():
            self._clear()
            self._launch()

    @property
    def now(self) -> float:
        """The fake clock: seconds since the first attempt began."""
        return self._world.now

    @property
    def steps(self) -> list[int]:
        """Each rank's `run.steps`."""
        return [rank.counter.steps for rank in self._ranks]

    @property
    def states(self) -> list[State]:
        """Each rank's state. One that was killed keeps its last."""
        return [rank.state for rank in self._ranks]

    @property
    def exit_codes(self) -> list[int | None]:
        """Each rank's exit status: None while it runs, and -9 if it was killed."""
        return [rank.process.exit_code for rank in self._ranks]

    @property
    def events(self) -> list[Event]:
        """The journal, of all attempts."""
        return list(self._journal.events)

    @property
    def saves(self) -> list[int]:
        """The step of each checkpoint that was committed."""
        return [event.step for event in self.events if event.kind == "save"]

    @property
    def requeues(self) -> list[bool]:
        """For each stop, whether another attempt was to come."""
        return [event.details["done"] for event in self.events if event.kind == "requeue"]


def _kill(rank: Rank) -> None:
    if rank.process.exit_code is None:
        rank.process.exit_code = -signal.SIGKILL
