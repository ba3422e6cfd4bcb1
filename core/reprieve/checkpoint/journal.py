"""The journal: one JSON object for each event of a run, on a line of its own.

This module writes the lines and parses them. `history.py` answers questions about them.
"""

from __future__ import annotations

import codecs
import itertools
import json
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from reprieve.checkpoint import routine_lines
from reprieve.checkpoint.storage import Storage
from reprieve.errors import describe
from reprieve.event import Event
from reprieve.util import redact, threads
from reprieve.util.log import log

FILE = "journal.jsonl"
# An object store cannot append, so there the lines are spread over the files of this folder.
_PARTS = Path(FILE).stem
# The process may be gone a moment after these events, and the next attempt acts on them.
_DURABLE = ("end", "requeue", "retry", "simulate", "rewind", "fork")
_OPENING = ("attempt", "start")
_PARSED_AT_ONCE = 1024
# Later attempts and other programs act on these details, and none holds free text. Masking could
# only corrupt them.
_IDENTIFIERS = (
    "outcome",
    "cause",
    "checkpoint",
    "check",
    "by",
    "what",
    "host",
    "job_id",
    "scheduler",
    "log",
)


def read(storage: Storage, *, brief: bool = False) -> list[Event]:
    """Return the events so far. A line that a kill tore, or that is not an event, is skipped.

    With `brief`, only the last few of many saves and metrics in a row are returned.
    """
    # Both places are read, since a run folder may have been copied between kinds of storage.
    parts = [f"{_PARTS}/{name}" for name in sorted(storage.names(_PARTS)) if name.endswith("jsonl")]
    texts = threads.each(lambda name: _text(storage, name), parts, 16)
    if not brief:
        texts.insert(0, _text(storage, FILE))
    else:
        chunks = storage.read_chunks(FILE) if storage.sizes("", [FILE]).get(FILE) else ()
        texts = list(routine_lines.thinned(itertools.chain(chunks, [b"\n"], texts)))
    events = _parse(b"\n".join(texts).splitlines())
    return sorted(events, key=lambda event: event.attempt) if parts else events


def has_text(storage: Storage) -> bool:
    """Whether there is a journal with anything in it, be that events or not."""
    return bool(storage.sizes("", [FILE]).get(FILE) or storage.names(_PARTS))


def _text(storage: Storage, name: str) -> bytes:
    try:
        return storage.read(name)
    except FileNotFoundError:
        return b""


def _values(lines: list[bytes]) -> list[Any]:
    """Return the JSON of each line that has any. One call for many lines takes half the time."""
    try:
        values: list[Any] = json.loads(b"[%b]" % b",".join(lines))
        if len(values) == len(lines):
            return values
    except (ValueError, RecursionError):
        pass
    if len(lines) == 1:
        return []
    return _values(lines[: len(lines) // 2]) + _values(lines[len(lines) // 2 :])


def _parse(lines: list[bytes]) -> list[Event]:
    lines = [line.removeprefix(codecs.BOM_UTF8) for line in lines if line]
    batches = (lines[at : at + _PARSED_AT_ONCE] for at in range(0, len(lines), _PARSED_AT_ONCE))
    events = []
    for data in itertools.chain.from_iterable(map(_values, batches)):
        try:
            events.append(
                Event(
                    kind=str(data.pop("kind")),
                    time=float(data.pop("time")),
                    attempt=int(data.pop("attempt")),
                    step=int(data.pop("step")),
                    details=data,
                )
            )
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
            continue
    return events


class Journal:
    """Appends the events of one attempt, with secrets masked. A failed write never stops the run.

    `observe` is called with each event once it has been written.
    """

    def __init__(
        self, storage: Storage, attempt: int, observe: Callable[[Event], None] = lambda _: None
    ) -> None:
        self.attempt = attempt
        self._location, self._observe = storage.location, observe
        self._append = storage.appender(FILE, f"{attempt:06d}")
        self._lock = threading.Lock()
        self._has_warned = False
        self._opening: list[str] = []

    def repeat_opening(self) -> None:
        """Write the events with which the attempt began once more, to a journal that is new."""
        with self._lock:
            for line in self._opening:
                self._append(line, durable=False)

    def record(self, kind: str, step: int, **details: Any) -> None:
        secrets = redact.secrets_in_environment()
        details = {
            name: value if name in _IDENTIFIERS else redact.masked_json(value, secrets)
            for name, value in details.items()
        }
        head: dict[str, Any] = {"kind": kind, "time": round(time.time(), 3)}
        head |= {"attempt": self.attempt, "step": step}
        line = json.dumps(head | details)
        if kind in _OPENING:
            self._opening.append(line)
        try:
            with self._lock:
                self._append(line, durable=kind in _DURABLE)
        except OSError as error:
            if not self._has_warned:
                log.warning(
                    "cannot write to the journal of %s: %s", self._location, describe(error)
                )
            self._has_warned = True
        self._observe(Event(**head, details=details))
