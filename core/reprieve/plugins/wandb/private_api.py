"""All use of wandb's private API. `tests/test_wandb.py` fails if any of it changes."""

from __future__ import annotations

import atexit
import contextlib
import os
import struct
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs

from reprieve.errors import describe
from reprieve.util import threads
from reprieve.util.log import log

_BLOCK, _HEAD = 1 << 15, 7  # of a .wandb file, which is a LevelDB log
_WHOLE, _FIRST, _LAST = 1, 2, 4
_READ_BYTES, _KEPT_RECORDS = 1 << 22, 5000
_TIME = "_timestamp"


def _setup() -> Any:
    """wandb's state in this process, or None. Asking in public would start its service."""
    found = getattr(sys.modules.get("wandb.sdk.wandb_setup"), "_singleton", None)
    return found if found is not None and found._pid == os.getpid() else None


def session() -> Any:
    """The settings that wandb has read, or None if it has not come to that."""
    return getattr(_setup(), "settings_if_loaded", None)


def forget_id() -> None:
    """Unset the variables that name a run, also where wandb has read them already."""
    for name in ("WANDB_RUN_ID", "WANDB_RESUME"):
        os.environ.pop(name, None)
        if session() is not None:
            _setup()._settings_environ.pop(name, None)
    if (settings := session()) is not None:
        settings.run_id = settings.resume = None


def was_given_id(run: Any) -> bool:
    return bool(run._telemetry_obj.feature.set_init_id or run.settings.resume_from)


def defines_metrics(run: Any) -> bool:
    return bool(run._telemetry_obj.feature.metric)


def intercept_log(run: Any, make: Callable[[Callable[..., None]], Callable[..., None]]) -> None:
    """Below `run.log`, which the script may have bound to a name already."""
    if "_log" not in vars(run):  # an earlier guard may have left the run open
        run._log = make(run._log)


def records(path: Path, most: int | None = None, *, last: bool = False) -> Iterator[Any]:
    """Those in the first `most` bytes of a .wandb file, or in about as many of its `last`."""
    from wandb.proto.wandb_internal_pb2 import Record

    with path.open("rb") as file:
        start = max(0, path.stat().st_size - most) // _BLOCK * _BLOCK if last and most else 0
        file.seek(start)
        data = file.read(None if last else most)
    at = 0 if start else _HEAD
    parts: list[bytes] | None = None  # until a record begins
    while at + _HEAD <= len(data):
        if -at % _BLOCK in range(1, _HEAD):
            at += -at % _BLOCK
            continue
        size, kind = struct.unpack_from("<HB", data, at + 4)
        at += _HEAD + size
        if at > len(data):
            return
        parts = [] if kind in (_WHOLE, _FIRST) else parts
        if parts is not None:
            parts.append(data[at - size : at])
            if kind in (_WHOLE, _LAST):
                yield Record.FromString(b"".join(parts))


@attrs.frozen
class Likeness:
    """What it takes to start a run as the script started another."""

    settings: Any
    config: dict[str, Any]

    @classmethod
    def of(cls, run: Any) -> Likeness:
        settings = run.settings
        settings.fork_from = settings.resume_from = None
        settings.resumed, settings.reinit = False, "default"
        if not run._telemetry_obj.feature.set_init_name:
            settings.run_name = None  # the server made it up, and it would rename the other run
        return cls(settings, dict(run.config))

    def define_metrics(self, run: Any) -> None:
        """The other run must be over: only its file knows what the script has defined."""
        with contextlib.suppress(OSError):
            for record in records(Path(self.settings.sync_file), _READ_BYTES):
                if record.metric.options.defined:
                    run._interface._publish_metric(record.metric)
                    run._telemetry_obj.feature.metric = True


def forward(old: Any, new: Any) -> None:
    """Make the handle `old` stand for `new`, for the script and the loggers that hold it."""
    members = {
        "__getattribute__": lambda _, name: getattr(new, name),
        "__setattr__": lambda _, name, value: setattr(new, name, value),
    }
    object.__setattr__(old, "__class__", type("Run", (type(old),), members))


def stand_in(run: Any, likeness: Likeness) -> None:
    """Put a disabled run in the place of `run`. A finished one raises at every call."""
    from wandb.sdk.lib.noop_run import init_noop_run

    settings = likeness.settings.clone()
    settings.mode = "disabled"
    disabled = init_noop_run(settings, likeness.config)
    disabled._reprieve_stands_for = likeness
    forward(run, disabled)


def stood_for(run: Any) -> Likeness | None:
    return getattr(run, "_reprieve_stands_for", None)


class Wire:
    """Between a run and wandb's service process, which SIGTERM ends whatever its parent does.

    The next `log` would raise in the middle of a step, where nothing can be saved.
    """

    def __init__(self, run: Any) -> None:
        self._run, self._file, self._broken = run, Path(run.settings.sync_file), False
        self._service = _service()
        # The latest rows too: the service may have gone before it read them.
        self._kept: deque[Any] = deque(maxlen=_KEPT_RECORDS)
        self._plain, run._interface._publish = run._interface._publish, self._publish

    def _publish(self, record: Any, **options: Any) -> None:
        try:
            if not self._broken:
                self._plain(record, **options)
        except OSError as error:
            self._broken = True
            log.warning("wandb's service has gone (%s); training goes on", describe(error))
        if self._broken or record.request.HasField("partial_history"):
            self._kept.append(record)

    def is_cut(self) -> bool:
        if self._run._is_finished:
            return False
        with contextlib.suppress(Exception):
            self._run.status()
            return False
        return True

    def await_service(self) -> None:
        """On SIGTERM it writes and sends what it has, which must come before the rest."""
        if self._service is not None:
            self._service.wait()

    def resend(self, run: Any) -> None:
        """To the same run on a new service: what the old one's file does not have."""
        tail = records(self._file, _READ_BYTES, last=True)
        arrived = max((_logged_at(record.history) for record in tail), default=0.0)
        is_open = False
        for record in list(self._kept):
            row = record.request.partial_history
            if not 0 < _logged_at(row) <= arrived:
                run._interface._publish(record)
                is_open = (row.HasField("action") and not row.action.flush) if row.item else is_open
        if is_open:
            run._log({}, None, True)


def _logged_at(row: Any) -> float:
    return next((float(i.value_json) for i in row.item if _TIME in (i.key, *i.nested_key)), 0.0)


def _service() -> Any:
    """Its Popen, if this process has started it."""
    return getattr(getattr(getattr(_setup(), "_connection", None), "_proc", None), "_process", None)


def skip_exit_hook() -> None:
    """It waits for the service without a limit. That ends by itself with this process."""
    connection = getattr(_setup(), "_connection", None)
    if connection is not None and connection._cleanup:
        connection._cleanup()


def limit_exit_hook(seconds: float) -> None:
    """End the service once the exit has waited `seconds` for it."""
    if (service := _service()) is None:
        return
    exiting = threading.Event()

    def watch() -> None:
        exiting.wait()
        time.sleep(seconds)
        service.terminate()  # on which it writes its file out
        time.sleep(1)
        service.kill()

    threads.start("wandb", watch)  # now, as an exiting Python may refuse to
    atexit.register(exiting.set)
