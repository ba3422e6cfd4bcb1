"""The run's history: one JSON object per line, only ever appended to.

An object store cannot append. There each writer has objects of its own, and replaces the last.
"""

from __future__ import annotations

import json
import os
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs

from reprieve.checkpoint.disk import Disk
from reprieve.checkpoint.storage import Storage
from reprieve.errors import describe
from reprieve.util import threads
from reprieve.util.log import log

FILE = "journal.jsonl"
_PARTS, _LINES_IN_PART = "journal", 200


@attrs.frozen(kw_only=True)
class Event:
    """One line of the journal. `docs/journal.md` lists the kinds and their details."""

    kind: str
    time: float
    attempt: int
    step: int
    details: Mapping[str, Any] = attrs.field(factory=dict)


def read(storage: Storage) -> list[Event]:
    """The events so far. A line that a kill tore, or that is not an event, is passed over."""
    # Both, since a run folder may have been copied from one kind of storage to the other.
    parts = [f"{_PARTS}/{name}" for name in sorted(storage.names(_PARTS)) if name.endswith("jsonl")]
    texts = threads.each(lambda name: _text(storage, name), [FILE, *parts], 16 if parts else 1)
    events = _parse(b"\n".join(texts).splitlines())
    return sorted(events, key=lambda event: event.attempt) if parts else events


def _text(storage: Storage, name: str) -> bytes:
    try:
        return storage.read(name)
    except FileNotFoundError:
        return b""


def _parse(lines: list[bytes]) -> list[Event]:
    events = []
    for line in lines:
        try:
            data = json.loads(line)
            events.append(
                Event(
                    kind=str(data.pop("kind")),
                    time=float(data.pop("time")),
                    attempt=int(data.pop("attempt")),
                    step=int(data.pop("step")),
                    details=data,
                )
            )
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            continue
    return events


class Journal:
    """Appends one attempt's events. Failing to do so never stops the run."""

    def __init__(self, storage: Storage, observe: Callable[[Event], None]) -> None:
        self.attempt = 0  # until the run folder is ours, and nothing may be written
        self._storage = storage
        self._part = ""
        self._lines: list[str] = []
        self._observe = observe
        self._lock = threading.Lock()
        self._warned = False

    def record(self, kind: str, step: int, **details: Any) -> None:
        if not self.attempt:
            return
        head: dict[str, Any] = {"kind": kind, "time": round(time.time(), 3)}
        head |= {"attempt": self.attempt, "step": step}
        line = json.dumps(head | details)
        # The process may be gone a moment after these, and the next attempt acts on them.
        vital = kind in ("end", "requeue", "simulate")
        try:
            if isinstance(self._storage, Disk):
                self._append(self._storage.path / FILE, line, sync=vital)
            else:
                self._replace(line, tries=3 if vital else 1)
        except OSError as error:
            if not self._warned:
                log.warning(
                    "cannot write to the journal of %s: %s", self._storage.location, describe(error)
                )
            self._warned = True
        self._observe(Event(**head, details=details))

    def _replace(self, line: str, *, tries: int) -> None:
        """A line that does not get through goes along with the next."""
        with self._lock:
            if not self._lines:
                self._part = f"{self.attempt:06d}-{time.time_ns()}-{secrets.token_hex(3)}.jsonl"
            self._lines.append(line + "\n")
            for left in reversed(range(tries)):
                try:
                    self._storage.put(f"{_PARTS}/{self._part}", "".join(self._lines).encode())
                    break
                except OSError:
                    if not left:
                        raise
                    time.sleep(0.2)
            if len(self._lines) >= _LINES_IN_PART:
                self._lines = []

    def _append(self, path: Path, line: str, *, sync: bool) -> None:
        with self._lock, path.open("a+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - 1))
            torn = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * torn + line.encode() + b"\n")
            if sync:
                os.fsync(file.fileno())
