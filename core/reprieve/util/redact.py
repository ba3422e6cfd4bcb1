"""What is kept of a failure: its frames and messages, with no secret.

Lines of source, local variables and the rest of a log are left out, as any of them may hold one.
"""

from __future__ import annotations

import itertools
import os
import re
import traceback
from collections.abc import Iterable, Sequence
from types import FrameType

from reprieve.errors import describe

_HEAD = "Traceback (most recent call last):"
_MOST_FRAMES, _MOST_CAUSES = 40, 3
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASS|CRED|JWT", re.IGNORECASE)
_USER, _QUERY = re.compile(r"(://)[^/\s]+(?=@)"), re.compile(r"(://[^\s?]+\?)[^\s'\"]+")
_SECRET = re.compile(
    r"""((?:(?:api|access|private|secret)[_-]?key|secret|token|passw(?:or)?d|authorization)
        ['"]?\s?[=:]\s?(?:bearer\s|basic\s)? | bearer\s) (?:'[^']*'|"[^"]*"|[^\s,;)]+)
    | \b(?:hf_|gh[pos]_|sk-|AKIA|ASIA)(?=[a-z_-]*\d|[a-z]{30})[\w-]{16,}""",
    re.IGNORECASE | re.VERBOSE,
)


def secrets_in_environment() -> list[str]:
    named = (value for name, value in os.environ.items() if _SECRET_NAME.search(name))
    # A short value is a switch, and a path only says where a secret is.
    return [value for value in named if len(value) >= 8 and not value.startswith("/")]


def masked(text: str, known: Iterable[str] | None = None) -> str:
    for secret in secrets_in_environment() if known is None else known:
        text = text.replace(secret, "***")
    for pattern in (_USER, _QUERY, _SECRET):
        text = pattern.sub(r"\1***", text)
    return text


def _shortened(frames: Iterable[str]) -> list[str]:
    kept = [frame for frame, _ in itertools.groupby(frames)]
    half = _MOST_FRAMES // 2
    return kept if len(kept) <= _MOST_FRAMES else [*kept[:half], "  ...", *kept[-half:]]


def _shown(frames: Iterable[tuple[FrameType, int]]) -> list[str]:
    return _shortened(
        f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
        for frame, line in frames
    )


def of_error(error: BaseException) -> list[str]:
    """It reads no file, since the disk may be what has failed."""
    lines: list[str] = []
    link: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if link is not None:
            own = [_HEAD, *_shown(traceback.walk_tb(link.__traceback__)), masked(describe(link))]
            lines = [*own, "", "That led to:", *lines] if lines else own
            link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return lines


def of_frame(frame: FrameType) -> list[str]:
    frames = reversed(list(traceback.walk_stack(frame)))
    return ["The training thread (most recent call last):", *_shown(frames)]


def in_log(tail: Sequence[str]) -> list[str]:
    """The last traceback in the end of a rank's log, be it Python's or faulthandler's."""
    lines = [re.sub(r"^\[rank\d+\]: ?", "", line) for line in tail]
    heads = [i for i, line in enumerate(lines) if _HEAD in line or "most recent call first" in line]
    if not heads:
        return []
    head, rest = lines[heads[-1]], lines[heads[-1] + 1 :]
    body = list(itertools.takewhile(lambda line: line.startswith(" "), rest))
    frames = _shortened(line for line in body if re.match(r'  File ".*", line \d+', line))
    if _HEAD not in head:
        return ["A fatal error (most recent call first):", *frames]
    return [_HEAD, *frames, *map(masked, rest[len(body) :][:1])]
