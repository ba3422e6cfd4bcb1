"""All use of wandb's private API. `tests/plugins/test_wandb.py` fails if any of it changes.

The "service" is wandb-core, a child process that writes a run's file and talks to the server.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs

from reprieve.errors import describe
from reprieve.plugins.wandb import transaction_log
from reprieve.util import threads
from reprieve.util.log import log

# How much is read from the head or the tail of a run's file, which can be very large.
_READ_BYTES = 1 << 22
_MOST_BUFFERED_RECORDS = 5000
_TIMESTAMP = "_timestamp"


def _setup() -> Any:
    """Return wandb's state in this process, or None. `wandb.setup()` would start the service."""
    setup = getattr(sys.modules.get("wandb.sdk.wandb_setup"), "_singleton", None)
    return setup if setup is not None and setup._pid == os.getpid() else None


def _service_connection() -> Any:
    return getattr(_setup(), "_connection", None)


def _service_process() -> Any:
    """Return the Popen of the service, or None unless this process has started it."""
    service = getattr(_service_connection(), "_proc", None)
    return getattr(service, "_process", None)


def loaded_settings() -> Any:
    """Return wandb's settings for this process, or None if wandb has not read them yet."""
    return getattr(_setup(), "settings_if_loaded", None)


def unset_run_id() -> None:
    """Unset the variables that name a run, also in the settings that wandb has made of them."""
    settings = loaded_settings()
    for name in ("WANDB_RUN_ID", "WANDB_RESUME"):
        os.environ.pop(name, None)
        if settings is not None:
            _setup()._settings_environ.pop(name, None)
    if settings is not None:
        settings.run_id = settings.resume = None


def was_given_id(run: Any) -> bool:
    """Whether the run's id was chosen for it, and not made up by wandb."""
    return bool(run._telemetry_obj.feature.set_init_id or run.settings.resume_from)


def has_defined_metrics(run: Any) -> bool:
    """Whether `define_metric` has been called for the run."""
    return bool(run._telemetry_obj.feature.metric)


def wrap_log(run: Any, wrap: Callable[[Any, Callable[..., None]], Callable[..., None]]) -> None:
    """Replace the method behind `run.log` with `wrap(run, original)`, for the rest of the run.

    Replacing `run.log` itself would not do, since the script may have bound it to a name already.
    """
    if "_log" not in vars(run):  # An earlier guard may have wrapped it, and left the run open.
        run._log = wrap(run, run._log)


@attrs.frozen
class RunTemplate:
    """What it takes to start a new run in the way that the script started an earlier one."""

    settings: Any
    config: dict[str, Any]

    @classmethod
    def of(cls, run: Any) -> RunTemplate:
        settings = run.settings  # This is a copy.
        settings.fork_from = settings.resume_from = None
        settings.resumed = False
        settings.reinit = "default"
        if not run._telemetry_obj.feature.set_init_name:
            # The server made this name up, and it would rename the run that is resumed.
            settings.run_name = None
        return cls(settings, dict(run.config))

    def define_metrics(self, run: Any) -> None:
        """Repeat on `run` the script's calls of `define_metric` on the earlier run.

        The earlier run must be finished, because only its file has a record of those calls.
        """
        with contextlib.suppress(OSError):
            for record in transaction_log.read_head(Path(self.settings.sync_file), _READ_BYTES):
                if record.metric.options.defined:
                    run._interface._publish_metric(record.metric)
                    run._telemetry_obj.feature.metric = True


def redirect(old: Any, new: Any) -> None:
    """Turn the run `old` into a proxy for `new`, since the script and its loggers hold `old`."""
    members = {
        "__getattribute__": lambda _, name: getattr(new, name),
        "__setattr__": lambda _, name, value: setattr(new, name, value),
    }
    object.__setattr__(old, "__class__", type("Run", (type(old),), members))


def replace_with_placeholder(run: Any, template: RunTemplate) -> None:
    """Put a disabled run in the place of `run`, since a finished run raises at every call."""
    from wandb.sdk.lib.noop_run import init_noop_run

    settings = template.settings.clone()
    settings.mode = "disabled"
    placeholder = init_noop_run(settings, template.config)
    placeholder._reprieve_template = template
    redirect(run, placeholder)


def template_of_placeholder(run: Any) -> RunTemplate | None:
    """If `run` is a placeholder, return the template of the run that it replaced."""
    return getattr(run, "_reprieve_template", None)


class ServiceLink:
    """Sits between a run and the service, and buffers the run's records if the service dies.

    A scheduler's SIGTERM ends the service, whatever its parent does. Without this class, the next
    `log` would raise in the middle of a step, where no checkpoint can be saved.
    """

    def __init__(self, run: Any) -> None:
        self._run = run
        self._file = Path(run.settings.sync_file)
        self._service = _service_process()
        self._is_broken = False
        self._buffer: deque[Any] = deque(maxlen=_MOST_BUFFERED_RECORDS)
        self._original_publish = run._interface._publish
        run._interface._publish = self._publish

    def _publish(self, record: Any, **options: Any) -> None:
        if not self._is_broken:
            try:
                self._original_publish(record, **options)
            except OSError as error:
                self._is_broken = True
                log.warning("wandb's service has gone (%s); training goes on", describe(error))
        # Rows that were sent are buffered too, since the service may die before it reads them.
        if self._is_broken or record.request.HasField("partial_history"):
            self._buffer.append(record)

    def is_service_lost(self) -> bool:
        """Whether the run is still open, but its service is gone. This may block."""
        if self._run._is_finished:
            return False
        try:
            self._run.status()
        except Exception:
            return True
        return False

    def wait_for_service_exit(self) -> None:
        """Wait while a terminated service writes and sends its rows, which must come first."""
        if self._service is not None:
            self._service.wait()

    def resend(self, run: Any) -> None:
        """Send `run`, which resumes this one on a new service, what the old file does not have."""
        tail = transaction_log.read_tail(self._file, _READ_BYTES)
        written_until = max((_timestamp_of(record.history) for record in tail), default=0.0)
        has_open_row = False
        for record in list(self._buffer):
            row = record.request.partial_history
            if 0 < _timestamp_of(row) <= written_until:
                continue
            run._interface._publish(record)
            if row.item:
                has_open_row = row.HasField("action") and not row.action.flush
        if has_open_row:
            run._log({}, None, True)  # This commits the row.


def _timestamp_of(row: Any) -> float:
    """Return the time at which a row was logged, or 0 for the empty row of any other record."""
    for item in row.item:
        if item.key == _TIMESTAMP or _TIMESTAMP in item.nested_key:
            return float(item.value_json)
    return 0.0


def skip_exit_hook() -> None:
    """Unregister wandb's exit hook, which waits for the service without a time limit.

    The service ends by itself when this process does.
    """
    connection = _service_connection()
    if connection is not None and connection._cleanup:
        connection._cleanup()


def limit_exit_hook(seconds: float) -> None:
    """End the service once wandb's exit hook has waited `seconds` for it."""
    service = _service_process()
    if service is None:
        return
    exiting = threading.Event()

    def end_service() -> None:
        exiting.wait()
        time.sleep(seconds)
        service.terminate()  # On SIGTERM, the service first writes out its file.
        time.sleep(1)
        service.kill()

    # The thread starts now, since Python may refuse to start one while it exits.
    threads.start("wandb", end_service)
    atexit.register(exiting.set)
