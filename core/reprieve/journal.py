"""The run's history: one JSON object per line, only ever appended to."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs

from reprieve.console import log
from reprieve.errors import describe

FILE = "journal.jsonl"


@attrs.frozen(kw_only=True)
class Event:
    """One line of the journal. `docs/journal.md` lists the kinds and their details."""

    kind: str
    time: float
    attempt: int
    step: int
    details: Mapping[str, Any] = attrs.field(factory=dict)


def read(directory: Path) -> list[Event]:
    """The events so far. A line that a kill tore, or that is not an event, is passed over."""
    try:
        lines = (directory / FILE).read_bytes().splitlines()
    except FileNotFoundError:
        return []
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

    def __init__(self, directory: Path, observe: Callable[[Event], None]) -> None:
        self.attempt = 0  # until the run folder is ours, and nothing may be written
        self._path = directory / FILE
        self._observe = observe
        self._lock = threading.Lock()
        self._warned = False

    def record(self, kind: str, step: int, **details: Any) -> None:
        if not self.attempt:
            return
        head: dict[str, Any] = {"kind": kind, "time": round(time.time(), 3)}
        head |= {"attempt": self.attempt, "step": step}
        try:
            # The process may be gone a moment after these, and the next attempt acts on them.
            self._append(json.dumps(head | details), sync=kind in ("end", "simulate"))
        except OSError as error:
            if not self._warned:
                log.warning("cannot write to %s: %s", self._path, describe(error))
            self._warned = True
        self._observe(Event(**head, details=details))

    def _append(self, line: str, *, sync: bool) -> None:
        with self._lock, self._path.open("a+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" * torn + line.encode() + b"\n")
            if sync:
                os.fsync(file.fileno())
