"""The journal, made safe to compute with: times that never go back, and details of known types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from reprieve.checkpoint import journal, lock
from reprieve.checkpoint.journal import Event
from reprieve.checkpoint.storage import Storage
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
class Source:
    events: Sequence[Event]
    alive: bool = False  # the last attempt
    progress: Mapping[str, Any] | None = None

    @classmethod
    def read(cls, storage: Storage) -> Source:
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
