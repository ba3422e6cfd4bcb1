"""Reads the details of a journal's events as values of a known type.

A journal may be damaged, edited by hand, or written by another release, so a detail can hold any
JSON value. A detail that is missing or has the wrong type is read as None. Text is made safe to
show, which is slow, so a guard reads no text through this module.
"""

from __future__ import annotations

from collections.abc import Sequence

from reprieve.event import Event
from reprieve.util import redact
from reprieve.util.log import printable

_LARGEST_NUMBER = 1e15
_LONGEST_TEXT = 1000
_MOST_LINES = 200


def as_number(value: object) -> float | None:
    """Return `value` if it can be a time, a count or a size."""
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return None
    return value if 0 <= value < _LARGEST_NUMBER else None


def as_lines(value: object) -> list[str]:
    """Return the strings in a list, such as a traceback, made safe to show."""
    if not isinstance(value, list):
        return []
    secrets = redact.secrets_in_environment()
    return [_safe_to_show(line, secrets) for line in value[:_MOST_LINES] if isinstance(line, str)]


def number_in(event: Event, detail: str) -> float | None:
    return as_number(event.details.get(detail))


def integer_in(event: Event, detail: str) -> int | None:
    value = number_in(event, detail)
    return None if value is None else int(value)


def text_in(event: Event, detail: str) -> str | None:
    """Return a detail's text, made safe to show. Empty text is read as None."""
    value = event.details.get(detail)
    if not isinstance(value, str) or not value:
        return None
    return _safe_to_show(value, redact.secrets_in_environment())


def _safe_to_show(text: str, secrets: Sequence[str]) -> str:
    """Mask the secrets that an older journal may hold, drop control characters, and shorten."""
    # The final cut comes after the masking, which would not recognise half of a secret.
    text = redact.masked(text[: 4 * _LONGEST_TEXT], secrets)
    if len(text) > _LONGEST_TEXT:
        text = text[:_LONGEST_TEXT] + "…"
    return printable(text)
