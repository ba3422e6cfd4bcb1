"""One TensorBoard folder over all attempts, in which a step that is done again replaces the old.

`purge_step` is not used: it takes every curve to be on the axis of steps, and would wipe out one
that counts tokens. Here each curve is cut back to wherever it is first written again.
"""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import json
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from reprieve import dry_run
from reprieve.checkpoint.locate import storage_at
from reprieve.errors import describe
from reprieve.event import Event, Finding
from reprieve.hooks import hookimpl
from reprieve.job import Job
from reprieve.settings import Settings
from reprieve.util import threads
from reprieve.util.log import log

FILE = "tensorboard.json"
_AT_A_SAVE_S, _AT_THE_END_S = 0.2, 5.0


def check(settings: Settings) -> list[Finding]:
    if importlib.util.find_spec("tensorboard") is not None:
        return []
    problem = "tensorboard is switched on, but not installed"
    return [Finding("tracker", problem, "pip install tensorboard")]


def recall(directory: Path | str) -> list[str]:
    """The folders that earlier attempts have written to."""
    storage = storage_at(directory)
    try:
        return [str(folder) for folder in json.loads(storage.retry(lambda: storage.read(FILE)))]
    except FileNotFoundError:
        return []
    except (ValueError, TypeError) as error:
        log.warning("%s is damaged (%s), and is passed over", storage.show(FILE), describe(error))
        return []


def _absolute(folder: object) -> str:
    return str(folder).rstrip("/") if "://" in str(folder) else os.path.abspath(str(folder))


def _differ_by_a_stamp(one: str, other: str) -> bool:
    """As `version_0` and `version_1` do, or two times of day, but not `train` and `val`."""
    ones, others = one.split("/"), other.split("/")
    pairs = zip(ones, others, strict=False)
    stamped = (a == b or all(any(map(str.isdigit, part)) for part in (a, b)) for a, b in pairs)
    return len(ones) == len(others) and all(stamped)


class Plugin:
    """`_get_file_writer` and `_file_name` are private; `tests/test_tensorboard.py` needs both."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._undo = contextlib.ExitStack()
        self._writers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._placed: dict[str, str] = {}  # where each folder that was asked for is
        self._written: set[tuple[str, str]] = set()  # folders and tags, in this attempt
        self._first: int | None = None  # the step that it began with, until the next is complete

    @hookimpl
    def reprieve_on_start(self, job: Job, attempt: int, step: int) -> None:
        if job.rank != 0 or check(self._settings):
            return
        from torch.utils.tensorboard import FileWriter, SummaryWriter

        self._known, self._first = recall(self._settings.directory), step
        self._patch(SummaryWriter, "_get_file_writer", self._open)
        if attempt > 1:
            self._patch(FileWriter, "add_event", self._add)
        # By type: isinstance would ask each object for its class, which wakes lazy ones.
        found = (each for each in gc.get_objects() if issubclass(type(each), SummaryWriter))
        live = [writer for writer in found if getattr(writer, "file_writer", None) is not None]
        for writer in sorted(live, key=lambda writer: _absolute(writer.log_dir)):
            self._take(writer)

    def _patch(self, kind: type, name: str, replacement: Callable[..., Any]) -> None:
        plain = getattr(kind, name)
        setattr(kind, name, lambda *given, **named: replacement(plain, *given, **named))
        self._undo.callback(setattr, kind, name, plain)

    def _take(self, writer: Any) -> None:
        """One that was opened before the guard, perhaps in a folder of this attempt's own."""
        asked = _absolute(writer.log_dir)
        if self._place(asked) != asked:
            files = [each.event_writer._file_name for each in writer.all_writers.values()]
            writer.close()
            # What they hold, the first attempt wrote too.
            for file in reversed(files):
                with contextlib.suppress(OSError):
                    os.remove(file)
                    os.rmdir(os.path.dirname(file))
        writer._get_file_writer()
        self._writers.add(writer)

    def _open(self, plain: Callable[..., Any], writer: Any) -> Any:
        if writer.file_writer is None:
            asked = _absolute(writer.log_dir)
            if (place := self._place(asked)) != asked:
                writer.log_dir = place
            self._writers.add(writer)
        return plain(writer)

    def _place(self, asked: str) -> str:
        with self._lock:
            if asked not in self._placed and asked not in self._placed.values():
                self._placed[asked] = self._choose(asked)
            return self._placed.get(asked, asked)

    def _choose(self, asked: str) -> str:
        if scratch := dry_run.scratch():
            return str(scratch / "tensorboard" / str(len(self._placed)))
        # A folder that is first opened later may well be numbered on purpose, as by the epoch.
        if asked in self._known or self._first is None:
            return asked
        for folder in self._known:
            if folder not in self._placed.values() and _differ_by_a_stamp(folder, asked):
                log.info("TensorBoard goes on in %s, and not in %s", folder, asked)
                return folder
        self._known.append(asked)
        storage = storage_at(self._settings.directory)
        try:
            storage.retry(lambda: storage.put(FILE, json.dumps(self._known).encode()))
        except OSError as error:
            log.warning("the name of TensorBoard's folder is not kept: %s", describe(error))
        return asked

    def _add(
        self,
        plain: Callable[..., None],
        writer: Any,
        event: Any,
        step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        curves = {(writer.get_logdir(), value.tag) for value in event.summary.value}
        if curves <= self._written:
            plain(writer, event, step, walltime)
            return
        self._written |= curves
        # TensorBoard's data server cuts a curve back whenever its step does not advance. Its
        # Python reader does so only in a file of version 1, and after an event of a later step.
        make = type(event)
        plain(writer, make(file_version="brain.Event:1"))
        plain(writer, make(summary={}), int(event.step if step is None else step) + 1)
        plain(writer, event, step, walltime)
        plain(writer, make(file_version="brain.Event:2"))

    @hookimpl
    def reprieve_on_step(self, step: int) -> int | None:
        if step == self._first:
            return step + 1
        self._first = None
        return None

    @hookimpl
    def reprieve_on_event(self, event: Event) -> None:
        # A kill would lose points that no later attempt writes again.
        if event.kind == "save" and self._writers:
            threads.within(_AT_A_SAVE_S, self._flush)

    def _flush(self) -> None:
        for writer in list(self._writers):
            writer.flush()

    @hookimpl
    def reprieve_on_end(self) -> None:
        self._undo.close()
        threads.within(min(_AT_THE_END_S, self._settings.grace / 4), self._flush)
