"""One rank in memory: the real driver, under a loop that steps when it is told to."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import attrs

from reprieve.checkpoint.interfaces import Files, Inventory
from reprieve.errors import exit_status
from reprieve.hooks import Agreement, hookimpl, require
from reprieve.machine import State
from reprieve.notice import Notice
from reprieve.runtime.agreement import StoreAgreement
from reprieve.runtime.driver import Driver
from reprieve.runtime.kvstore import Store
from reprieve.runtime.startup import Backend
from reprieve.settings import Settings
from reprieve.testing.simulator import Killed, Process, running


class _NoTensors:
    """The subject, its snapshot, the writer and its engine, of a job whose state is its step."""

    name, background, streams = "reprieve.testing", True, False
    inventory = Inventory(trees={}, sizes={}, replicated={}, idle=set(), boxes={}, meshes={})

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
    """`group` has all ranks of the attempt, by the time that `main` runs."""

    def __init__(self, process: Process, group: Sequence[Rank]) -> None:
        self.process, self.group = process, group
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
        assert self.driver is not None
        # Beyond this one and the built-in, there may be one that waits for its peers.
        plugged = len(self.driver.attempt.plugins.hook.reprieve_agreement.get_hookimpls()) > 2
        with running().outside(lambda: True) if plugged else contextlib.nullcontext():
            agreement = yield
        require(agreement, "reprieve_agreement", "request", "reach", "close")
        return agreement if type(agreement) is StoreAgreement else _Outside(agreement, self)

    def notify(self, notice: Notice) -> None:
        assert self.driver is not None
        self.driver._board.notify(notice)  # where a signal goes

    def main(self, settings: Settings, store: Store) -> None:
        nothing: Any = _NoTensors()
        backend = Backend(
            rank=self.group.index(self),
            world_size=len(self.group),
            connect=lambda: store,
            count_collectives=lambda: 0,
            may_be_in_collective=lambda: False,
            waits_for_peers=lambda: False,
            on_gpu=lambda: False,
            writers=[],
            engine_of=lambda _: nothing,
        )
        settings = attrs.evolve(settings, plugins=(*settings.plugins, self))
        driver = self.driver = Driver(settings, backend, nothing)
        driver.signals.install = lambda: None  # type: ignore[method-assign]
        code = 0
        try:
            self._train(driver)
        except Killed:
            raise
        except BaseException as error:
            code = exit_status(error)
        self.is_closing = True
        driver.close()
        self.process.exit_code = code

    def _train(self, driver: Driver) -> None:
        """As a guard does it."""
        started = False
        try:
            driver.start(lambda: None)
            started = True
            while running().wait(lambda: self.orders):
                if (save := self.orders.popleft()) is None:
                    return driver.finish()
                driver.step(save)
        except Killed:
            raise
        except BaseException as error:
            if not started and isinstance(error, Exception):
                self.process.world.errors.append(error)  # a plugin that is refused: tell the test
            driver.fail(error)
            raise
