"""Says that a resume is not exact, or that the script has changed. Under `strict` that is an error.

The code that finds such a cause may be a sampler on a prefetching thread, far from any guard. So
the open guards' reporters are listed here, and are not passed down to each such place.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from reprieve.errors import ReprieveError
from reprieve.event import Finding
from reprieve.runtime.attempt import Attempt
from reprieve.util.log import log
from reprieve.util.redact import masked

_reporters: list[Reporter] = []


class Refused(ReprieveError):
    """What would have been a warning, if `strict` had not been set."""


class Reporter:
    """Logs each warning of one attempt once. Rank 0 also writes it to the journal."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._said: set[str] = set()
        self._is_saving = False
        self._postponed: ReprieveError | None = None

    def __enter__(self) -> Reporter:
        _reporters.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _reporters.remove(self)

    def say(self, text: str, emit: Callable[[Attempt], None]) -> None:
        if text in self._said:
            return
        self._said.add(text)
        if not self._attempt.settings.strict:
            emit(self._attempt)
            return
        error = Refused(masked(f"strict=True refuses to go on: {text}"))
        if not self._is_saving:
            raise error
        emit(self._attempt)
        self._postponed = self._postponed or error
        self._attempt.counter.request_attention()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Postpone the errors of `strict`, since none of them may cost a checkpoint."""
        was_saving, self._is_saving = self._is_saving, True
        try:
            yield
        finally:
            self._is_saving = was_saving

    def raise_postponed(self) -> None:
        error, self._postponed = self._postponed, None
        if error is not None:
            raise error


def saving() -> contextlib.AbstractContextManager[None]:
    """Return `Reporter.saving` of the innermost guard."""
    return _reporters[-1].saving() if _reporters else contextlib.nullcontext()


def warn_inexact(message: str, *arguments: object) -> None:
    """Say that this resume is not exact. Each rank that finds the cause logs it."""
    reason = message % arguments

    def emit(attempt: Attempt) -> None:
        log.warning("%s", reason)
        attempt.report("inexact", reason=reason)

    if _reporters:
        _reporters[-1].say(reason, emit)
    else:
        log.warning("%s", reason)


def warn(finding: Finding) -> None:
    """Name a change to the script, or what a resume would lose. Only rank 0 logs it."""
    if _reporters:
        _reporters[-1].say(str(finding), lambda attempt: attempt.warn(finding))
    else:
        log.warning("%s", finding)


def warn_changed(name: str, old: object, new: object, outcome: str) -> None:
    """Name one difference from what the run was built with. `outcome` says what became of it."""
    warn(Finding("changed", f"{name} was {old}, and is now {new}", outcome))
