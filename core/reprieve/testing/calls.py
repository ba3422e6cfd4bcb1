"""What the test helpers share: calls into a plugin that may never return, and their errors."""

from __future__ import annotations

import math
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from reprieve.errors import SettingError

_FRAMES_SHOWN = 4


class DaemonExecutor:
    """Makes calls in order on one daemon thread.

    Python joins a ThreadPoolExecutor's threads at exit, which never returns if a plugin is stuck.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name="reprieve-check", daemon=True)
        self.thread.start()

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((work, future))
        return future

    def _serve(self) -> None:
        while (call := self._calls.get()) is not None:
            work, future = call
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    def close(self) -> None:
        self._calls.put(None)
        # A thread that is still freeing tensors when Python shuts down aborts the process.
        self.thread.join(0.1)


def format_stack(thread: threading.Thread) -> str:
    """Return the innermost frames of a thread, to show where it is stuck."""
    frame = sys._current_frames().get(thread.ident or 0)
    return "".join(traceback.format_stack(frame, _FRAMES_SHOWN)).rstrip() if frame else ""


def broken_rule(rule: str, problem: str, remedy: str) -> AssertionError:
    return AssertionError(f"the rule {rule!r} is broken: {problem}; {remedy}")


def require_factory(make: object, method: str, example: str) -> None:
    """Check that `make` is a class or a function, and not an instance that has `method`."""
    is_instance = hasattr(make, method) and not isinstance(make, type)
    if is_instance or not callable(make):
        raise SettingError(
            f"make={make!r} cannot be used: give a class or a function that makes the object to "
            f"check, as in {example}"
        )


def require_count(name: str, value: object, least: int, most: float = math.inf) -> None:
    if type(value) is not int or not least <= value <= most:
        span = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise SettingError(f"{name}={value!r} cannot be used: give a whole number {span}")


def require_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 < value < math.inf:
        raise SettingError(f"{name}={value!r} cannot be used: give a positive number of seconds")
