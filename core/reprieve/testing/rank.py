"""One rank in memory: the real driver, under a loop that steps when it is told to."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import attrs

from reprieve.checkpoint.interfaces import Files, StateMetadata
from reprieve.errors import exit_status
from reprieve.hooks import Agreement, Plugins, hookimpl, require
from reprieve.machine import State
from reprieve.notice import Notice
from reprieve.runtime import startup
from reprieve.runtime.agreement import StoreAgreement
from reprieve.runtime.attempt import Attempt
from reprieve.runtime.counter import StepCounter
from reprieve.runtime.driver import Driver
from reprieve.runtime.interfaces import Backend
from reprieve.runtime.kvstore import Store
from reprieve.settings import Settings
from reprieve.testing.fakes import SimulatedEnvironment
from reprieve.testing.simulator import Killed, Process, running


class _NoTensors:
    """The subject, its snapshot, the writer and its engine, of a job whose state is its step."""

    name, background, streams = "reprieve.testing", True, False
    metadata = StateMetadata(trees={}, sizes={}, replicated={}, idle=set(), boxes={}, meshes={})

    def capture(self, *, background: bool = False) -> _NoTensors:
        return self

    def waited(self) -> float:
        return 0.0

    def fingerprint(self) -> str:
        return ""

    def take(self, parts: Mapping[str, object]) -> dict[str, Any]:
        return {}

    def release(self) -> None: ...

    def settle(self, *, for_certain: bool) -> None: ...

    def write(self, *order: object) -> Files:
        return {}

    def finish(self, *written: object) -> Files:
        return {}

    def read(self, *wanted: object) -> Callable[[], None]:
        return lambda: None


class _Loop:
    """The `TrainingLoop` of a job that has no state but its step."""

    state: Any = _NoTensors()
    started_other_ranks = False

    def __init__(self) -> None:
        self.attempt: Attempt | None = None

    def before_load(self, attempt: Attempt) -> None:
        self.attempt = attempt

    def after_first_step(self) -> None: ...

    def can_save(self, kind: str) -> bool:
        return True

    def is_evaluating(self) -> bool:
        return False


class _Outside:
    """A plugin's agreement. It talks by means of its own, so it may block for real."""

    def __init__(self, agreement: Agreement, rank: Rank) -> None:
        self._agreement, self._rank, self.request = agreement, rank, agreement.request

    def reach(self, point: int) -> Notice | None:
        self._rank.point = point
        with running().outside(lambda: all(peer.point >= point for peer in self._rank.group)):
            return self._agreement.reach(point)

    def close(self) -> None:
        with running().outside(lambda: all(peer.is_closing for peer in self._rank.group)):
            self._agreement.close()


class Rank:
    """A plugin that follows the rank's state. `group` has all ranks by the time `main` runs."""

    def __init__(self, process: Process, group: Sequence[Rank], settings: Settings) -> None:
        self.process, self.group, self._settings = process, group, settings
        self.counter, self.loop = StepCounter(), _Loop()
        self.state, self.point, self.is_closing = State.ARMED, 0, False
        self.driver: Driver | None = None
        self.orders: collections.deque[bool | None] = collections.deque()  # `save`; None: finish

    @hookimpl(tryfirst=True)
    def reprieve_on_transition(self, new: State) -> None:
        self.state = new

    @hookimpl(trylast=True)
    def reprieve_checkpoint_writer(self) -> object:
        return _NoTensors()

    @hookimpl(wrapper=True)
    def reprieve_agreement(self) -> Generator[None, Agreement, Agreement]:
        # A plugin's agreement may wait for the other ranks as it is made.
        plugged = Plugins(self._settings.plugins, ()).implements("reprieve_agreement")
        with running().outside(lambda: True) if plugged else contextlib.nullcontext():
            agreement = yield
        require(agreement, "reprieve_agreement", "request", "reach", "close")
        return agreement if type(agreement) is StoreAgreement else _Outside(agreement, self)

    def notify(self, notice: Notice) -> None:
        running().wait(lambda: self.driver)
        assert self.driver is not None
        self.driver.notify(notice)

    def main(self, store: Store) -> None:
        code = 0
        try:
            self._train(store)
        except Killed:
            raise
        except BaseException as error:
            code = exit_status(error)
            if self.driver is None and isinstance(error, Exception):
                self.process.world.errors.append(error)  # The test must hear of a refused plugin.
        self.is_closing = True
        if self.driver is not None:
            self.driver.close()
        self.process.exit_code = code

    def _train(self, store: Store) -> None:
        """Do what a guard does."""
        backend = Backend(
            rank=self.group.index(self),
            world_size=len(self.group),
            connect=lambda: store,
            count_collectives=lambda: 0,
            may_be_in_collective=lambda: False,
            waits_for_peers=lambda: False,
            on_gpu=lambda: False,
            built_in_writers=[],
            tensor_io=lambda writer, storage: self.loop.state,
        )
        settings = attrs.evolve(self._settings, plugins=(*self._settings.plugins, self))
        environment = SimulatedEnvironment()
        driver = self.driver = startup.start(
            settings, backend, self.loop, self.counter, environment
        )
        try:
            while running().wait(lambda: self.orders):
                if (save := self.orders.popleft()) is None:
                    return driver.finish()
                driver.step(save)
        except Killed:
            raise
        except BaseException as error:
            driver.fail(error)
            raise
