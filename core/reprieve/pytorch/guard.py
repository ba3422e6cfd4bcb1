"""The `run` that a guarded loop sees."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import TypeVar

from reprieve.errors import ReprieveError
from reprieve.pytorch.data.loader import Loader
from reprieve.pytorch.session import Arguments, Session

T = TypeVar("T")


class Run:
    """A run, over all its attempts. `docs/loop.md` has the rules of the loop."""

    def __init__(self, session: Session) -> None:
        self._driver, self._progress = session.driver, session.progress
        self._step = session.step

    def step(self, save: bool = False) -> None:
        """One optimizer step is complete. Make it the last statement of the step.

        It may save, and may raise `reprieve.Preempted`. With `save=True`, which all ranks must
        pass at the same step, it saves here.
        """
        self._step(save)

    @property
    def steps(self) -> int:
        """Steps completed, over all attempts."""
        return self._progress.steps

    @property
    def resumed(self) -> bool:
        """A checkpoint was restored."""
        return self._driver.loaded is not None

    @property
    def finished(self) -> bool:
        """An earlier attempt left the block cleanly."""
        return self._progress.finished

    @property
    def mid_epoch(self) -> bool:
        """This attempt is continuing an epoch that an earlier one began."""
        return self._progress.mid_epoch

    def epochs(self, n: int) -> Iterator[int]:
        """The epochs below `n` that are still to do, starting with the interrupted one."""
        return self._progress.epochs(n, self._driver.pause)

    def loader(self, loader: Iterable[T], name: str | None = None) -> Loader[T]:
        """`loader`, resumable. A second loader needs a name."""
        return self._progress.loader(loader, name)


class Guard:
    """The context manager that starts a session, and closes it."""

    def __init__(self, arguments: Arguments, make_run: Callable[[Session], Run] = Run) -> None:
        self._arguments, self._make_run = arguments, make_run
        self._entered = False

    def __enter__(self) -> Run:
        if self._entered:
            raise ReprieveError("a guard can be entered only once; call guard() again")
        self._entered = True
        self._session = Session(self._arguments)
        return self._make_run(self._session)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._session.close(error)
