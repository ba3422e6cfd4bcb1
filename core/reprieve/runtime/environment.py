"""The process that a guard runs in. `reprieve.testing` passes a simulated one in its place."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import time
from collections.abc import Mapping
from typing import NoReturn

from reprieve import hooks
from reprieve.cluster import parent_launcher
from reprieve.cluster.parent_launcher import KillTimer
from reprieve.cluster.preflight import startup
from reprieve.cluster.scheduler import BaseScheduler
from reprieve.event import Finding
from reprieve.settings import Settings
from reprieve.util import processes, threads
from reprieve.util.log import log


class Environment:
    has_signal_handlers = True

    def __init__(self) -> None:
        # When this process last left a guard, on the monotonic clock.
        self.last_guard_closed: float | None = None

    @property
    def variables(self) -> Mapping[str, str]:
        return os.environ

    def installed_plugins(self) -> list[object]:
        return hooks.installed_plugins()

    def process_age(self) -> float:
        return processes.process_age()

    def kill_timer(self) -> KillTimer | None:
        return parent_launcher.kill_timer()

    def check_machine(self, settings: Settings, scheduler: BaseScheduler) -> list[Finding]:
        return startup.check_machine(settings, scheduler)

    def pause_between_polls(self, seconds: float) -> None:
        """Wait before looking in the ranks' store again."""
        time.sleep(seconds)

    def exit(self, status: int) -> NoReturn:
        """End the process from any thread, whatever the main thread is doing."""

        def flush() -> None:
            for stream in (sys.stdout, sys.stderr, *logging.getLogger().handlers, *log.handlers):
                with contextlib.suppress(Exception):
                    stream.flush()

        threads.within(0.3, flush)
        os._exit(status)


THIS_PROCESS = Environment()
