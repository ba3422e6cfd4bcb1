"""Calls into a plugin that may never return, and the words for one that has not."""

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


class Caller:
    """One thread that makes calls in order. An executor's would be joined at exit, for ever."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name="reprieve-check", daemon=True)
        self.thread.start()

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((work, future))
        return future

    def _serve(self) -> None:
        for work, future in iter(self._calls.get, None):
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    def close(self) -> None:
        self._calls.put(None)
        # A thread that is still letting go of tensors when Python shuts down aborts the process.
        self.thread.join(0.1)


def whereabouts(thread: threading.Thread) -> str:
    """The innermost calls of a thread that is stuck."""
    frame = sys._current_frames().get(thread.ident or 0)
    return "".join(traceback.format_stack(frame, 4)).rstrip() if frame else ""


def broken(rule: str, problem: str, remedy: str) -> AssertionError:
    return AssertionError(f"the rule {rule!r} is broken: {problem}; {remedy}")


def require_factory(make: object, member: str, example: str) -> None:
    if not callable(make) or (hasattr(make, member) and not isinstance(make, type)):
        raise SettingError(f"make={make!r} cannot be used: give what makes one, as in {example}")


def require_count(name: str, value: object, least: int, most: float = math.inf) -> None:
    if type(value) is not int or not least <= value <= most:
        span = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise SettingError(f"{name}={value!r} cannot be used: give a whole number {span}")


def require_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 < value < math.inf:
        raise SettingError(f"{name}={value!r} cannot be used: give a positive number of seconds")
