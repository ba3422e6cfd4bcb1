"""Tracebacks as the journal keeps them: only the frames and the error messages.

Lines of source, local variables and the rest of a log are left out, since any of them may hold a
secret in a form that `redact` does not recognise.
"""

from __future__ import annotations

import itertools
import re
import traceback
from collections.abc import Iterable, Sequence
from types import FrameType

from reprieve.errors import describe

_HEADING = "Traceback (most recent call last):"
_MOST_FRAMES = 40
_MOST_CAUSES = 3


def of_error(error: BaseException) -> list[str]:
    """Format `error` and its causes. No file is read, since the disk may be what has failed."""
    lines: list[str] = []
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if cause is None:
            break
        own = [_HEADING, *_formatted(traceback.walk_tb(cause.__traceback__)), describe(cause)]
        lines = [*own, "", "That led to:", *lines] if lines else own
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return lines


def of_frame(frame: FrameType) -> list[str]:
    """Format the stack of the training thread, whose innermost frame is `frame`."""
    frames = reversed(list(traceback.walk_stack(frame)))
    return ["The training thread (most recent call last):", *_formatted(frames)]


def in_log(tail: Sequence[str]) -> list[str]:
    """Find the last traceback in the end of a rank's log, whether Python's or faulthandler's."""
    lines = [re.sub(r"^\[rank\d+\]: ?", "", line) for line in tail]
    starts = [i for i, line in enumerate(lines) if _HEADING in line or "recent call first" in line]
    if not starts:
        return []
    heading, rest = lines[starts[-1]], lines[starts[-1] + 1 :]
    body = list(itertools.takewhile(lambda line: line.startswith(" "), rest))
    frames = _shortened(line for line in body if re.match(r'  File ".*", line \d+', line))
    if _HEADING not in heading:
        return ["A fatal error (most recent call first):", *frames]
    message = rest[len(body) : len(body) + 1]
    return [_HEADING, *frames, *message]


def _formatted(frames: Iterable[tuple[FrameType, int]]) -> list[str]:
    return _shortened(
        f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
        for frame, line in frames
    )


def _shortened(frames: Iterable[str]) -> list[str]:
    """Drop the repeats of a recursion, and the middle of a stack that is still too long."""
    kept = [frame for frame, _ in itertools.groupby(frames)]
    half = _MOST_FRAMES // 2
    return kept if len(kept) <= _MOST_FRAMES else [*kept[:half], "  ...", *kept[-half:]]
