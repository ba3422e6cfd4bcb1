"""The one reader of the journal. Everything that asks about a run's past asks a `History`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from reprieve.checkpoint import journal, lock
from reprieve.checkpoint.storage import Storage
from reprieve.event import Event
from reprieve.util import redact
from reprieve.util.log import printable

_LATEST = 7e9  # late in the 22nd century
_LARGEST, _LONGEST_TEXT, _MOST_LINES = 1e15, 1000, 200
# Threads and nodes write a little out of turn. More than this is a clock that has been set.
_JITTER_S = 2.0


@attrs.frozen(kw_only=True)
class Beat:
    """The last that an attempt's heartbeat said."""

    time: float
    step: int


@attrs.frozen(kw_only=True)
class History:
    events: Sequence[Event]
    # Only `read_live` fills these two in.
    alive: bool = False  # Whether the last attempt is still running.
    progress: Mapping[str, Any] | None = None  # What the last heartbeat said.

    @classmethod
    def read(cls, storage: Storage) -> History:
        return cls(events=journal.read(storage))

    def of_kind(self, kind: str) -> list[Event]:
        return [event for event in self.events if event.kind == kind]

    def by_attempt(self) -> list[list[Event]]:
        attempts: dict[int, list[Event]] = {}
        for event in self.events:
            attempts.setdefault(event.attempt, []).append(event)
        return list(attempts.values())

    @property
    def last_attempt(self) -> int:
        return max((event.attempt for event in self.events), default=0)

    @property
    def last_saved_step(self) -> int:
        return max((event.step for event in self.of_kind("save")), default=0)

    @property
    def simulated(self) -> list[str]:
        return [str(event.details.get("what")) for event in self.of_kind("simulate")]

    @property
    def requeue_causes(self) -> list[object]:
        """The cause of each stop after which the run was requeued."""
        return [e.details.get("cause") for e in self.of_kind("requeue") if e.details.get("done")]

    @property
    def retries(self) -> int:
        """How often `reprieve run` has asked for a requeue after a failure."""
        return len(self.of_kind("retry"))

    def attempts_without_progress(self, saved_step: int) -> int:
        """Count the attempts since the last one that started before `saved_step`."""
        # An attempt that ended while it was still loading has no "start", and made no progress.
        last = max((e.attempt for e in self.of_kind("start") if e.step < saved_step), default=0)
        return sum(event.attempt > last for event in self.of_kind("attempt"))

    @classmethod
    def read_live(cls, storage: Storage) -> History:
        """Also find out whether the last attempt is running, which can take several seconds."""
        events, alive, dead = journal.read(storage), False, None
        # While a claim is watched, its attempt may end, and another begin.
        while (last := _unended(events)) not in (None, dead):
            if alive := lock.is_alive(storage):
                break
            events, dead = journal.read(storage), last
        return cls(events=events, alive=alive, progress=lock.read_progress(storage))

    def beats(self) -> dict[int, Beat]:
        """By attempt. Each has had its own written down by the next, save for the last."""
        found = {}
        for said in [*(event.details.get("previous") for event in self.events), self.progress]:
            if isinstance(said, dict):
                attempt, time, step = (number(said.get(key)) for key in ("attempt", "time", "step"))
                if attempt and time and time < _LATEST and step is not None:
                    found[int(attempt)] = Beat(time=time, step=int(step))
        return found


def _unended(events: Sequence[Event]) -> int | None:
    last = max((event.attempt for event in events), default=None)
    return None if any(e.kind == "end" and e.attempt == last for e in events) else last


def number(value: object) -> float | None:
    if isinstance(value, (int, float)) and not isinstance(value, bool) and 0 <= value < _LARGEST:
        return value
    return None


@attrs.frozen(kw_only=True)
class Entry:
    """An event. `at` is its time on a clock that never goes back, and `time` is as written."""

    kind: str
    attempt: int
    step: int
    at: float
    time: float | None
    details: Mapping[str, Any]
    secrets: Sequence[str] = attrs.field(repr=False)

    @property
    def mistimed(self) -> bool:
        return self.time is None

    def number(self, name: str) -> float | None:
        return number(self.details.get(name))

    def whole(self, name: str) -> int | None:
        return None if (value := self.number(name)) is None else int(value)

    def text(self, name: str) -> str | None:
        value = self.details.get(name)
        return self._clean(value) if isinstance(value, str) and value else None

    def lines(self, value: object) -> list[str]:
        given = value[:_MOST_LINES] if isinstance(value, list) else []
        return [self._clean(line) for line in given if isinstance(line, str)]

    def _clean(self, text: str) -> str:
        # Cut last, or half of a secret would be left that nothing knows for one.
        text = redact.masked(text[: 4 * _LONGEST_TEXT], self.secrets)
        return printable(text[:_LONGEST_TEXT]) + "…" * (len(text) > _LONGEST_TEXT)


def _steady(times: Sequence[float]) -> list[tuple[float, float | None]]:
    """Each time on the steady clock, and as it was written unless that is not to be believed."""
    valid = [time for time in times if 0 < time < _LATEST]
    following = iter(valid[1:])
    before = at = valid[0] if valid else 0.0
    found: list[tuple[float, float | None]] = []
    for time in times:
        if not 0 < time < _LATEST:
            found.append((at, None))
            continue
        after = next(following, None)
        # One that is far ahead of both its neighbours, or far behind them.
        if after is not None and before <= after and not _is_between(before, time, after):
            found.append((at, None))
        elif time < before - _JITTER_S:
            before = time
            found.append((at, None))
        else:
            at, before = at + max(0.0, time - before), max(before, time)
            found.append((at, time))
    return found


def _is_between(before: float, time: float, after: float) -> bool:
    return before - _JITTER_S <= time <= after + _JITTER_S


def by_attempt(events: Sequence[Event]) -> list[list[Entry]]:
    ordered, secrets = sorted(events, key=lambda e: e.attempt), redact.secrets_in_environment()
    found: dict[int, list[Entry]] = {}
    for event, (at, time) in zip(ordered, _steady([e.time for e in ordered]), strict=True):
        entry = Entry(
            kind=event.kind,
            attempt=event.attempt,
            step=int(number(event.step) or 0),
            at=at,
            time=time,
            details=event.details,
            secrets=secrets,
        )
        found.setdefault(event.attempt, []).append(entry)
    return list(found.values())


def of_kind(entries: Sequence[Entry], *kinds: str) -> list[Entry]:
    return [entry for entry in entries if entry.kind in kinds]


def first(entries: Sequence[Entry], *kinds: str) -> Entry | None:
    return next((entry for entry in entries if entry.kind in kinds), None)
