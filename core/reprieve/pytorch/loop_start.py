"""Notices when a script comes to a training loop that uses neither `run.epochs` nor `cycle`.

Such a loop calls nothing before its first round. So the frame that has the loop is traced, line by
line, until it gets there. Under a debugger, a read of `run.steps` in the loop's header has to do.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from reprieve.pytorch.state.script_source import ScriptSource


class LoopStart:
    """`on_start` is called at most once, just before the loop's header runs."""

    def __init__(self, source: ScriptSource, on_start: Callable[[], None]) -> None:
        self._source, self._on_start = source, on_start
        self.is_waiting = True
        self._traced: FrameType | None = None
        self._line = 0

    def at_entry(self) -> None:
        frame, loops = self._source.coming_loops()
        if frame and (loop := next(filter(_marks_steps, loops), None)):
            self._trace(frame, loop)

    def at_read_of_steps(self) -> None:
        if not self._source.is_before_loops():
            self.is_waiting = self._traced is not None
            return
        frame, loops = self._source.coming_loops()
        loop = next(filter(_marks_steps, loops), loops[0] if loops else None)
        if frame is None or loop is None:
            return
        if loop.lineno <= frame.f_lineno:
            self._start()
        elif self._traced is None:
            self._trace(frame, loop)

    def _trace(self, frame: FrameType, loop: ast.stmt) -> None:
        if sys.gettrace() is None:
            self._traced, self._line = frame, loop.lineno
            frame.f_trace = self._on_line
            sys.settrace(_trace_nothing)

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "line" and frame.f_lineno == self._line:
            self._start()
        return self._on_line if self.is_waiting else None

    def _start(self) -> None:
        self.cancel()
        self._on_start()

    def cancel(self) -> None:
        self.is_waiting = False
        frame, self._traced = self._traced, None
        if frame is not None and sys.gettrace() is _trace_nothing:
            sys.settrace(None)
            frame.f_trace = None


def _trace_nothing(frame: FrameType, event: str, argument: object) -> None:
    """Python traces a frame only while there is a trace function for new frames too."""


def _marks_steps(loop: ast.stmt) -> bool:
    """Whether the loop has a call such as `run.step()`, and not only `optimizer.step()`."""
    return any(
        isinstance(node, ast.Attribute) and node.attr == "step" and "run" in ast.unparse(node.value)
        for node in ast.walk(loop)
    )
