"""Values as people type them: durations, signals, numbers and switches.

Each reader raises `ValueError` with the remedy. The caller adds the setting's name and the value.
"""

from __future__ import annotations

import math
import operator
import re
import signal
from datetime import timedelta
from typing import Any

LONGEST_TEXT = 200

_UNITS = {
    **dict.fromkeys(["ms"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86400.0),
}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_PART = re.compile(rf"({_NUMBER}) ?([a-z]+) ?")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):(\d\d?):(\d\d?)")
_DAYS = re.compile(r"(\d+)-(\d\d?)(?::(\d\d?))?")


def tidy(text: str) -> str:
    """`text` without what env files and editors leave around a value."""
    if len(text) > LONGEST_TEXT:
        raise ValueError(f"it is longer than {LONGEST_TEXT} characters")
    text = " ".join(text.replace("\ufeff", "").split())
    # `docker --env-file` and some schedulers hand the quotes over with the value.
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1].strip()
    return text


def is_off(value: object) -> bool:
    if isinstance(value, str):
        return tidy(value).lower() in ("none", "null", "off", "never", "false", "no")
    return value is None or value is False


def seconds(value: object) -> float:
    """A duration above zero. A bare number is seconds."""
    if isinstance(value, timedelta):
        result = value.total_seconds()
    elif isinstance(value, (int, float)) and not isinstance(value, bool):
        result = float(value)
    elif isinstance(value, str):
        result = _read_duration(tidy(value).lower())
    else:
        raise ValueError("give a duration, such as 90, '90s', '1h30m' or '01:30:00'")
    if not 0 < result < math.inf:
        raise ValueError("a duration must be finite and above zero")
    return result


def _read_duration(text: str) -> float:
    if re.fullmatch(rf"[-+]?{_NUMBER}", text):
        return float(text)
    if match := _CLOCK.fullmatch(text) or _DAYS.fullmatch(text):
        fields = zip(match.groups(), (86400, 3600, 60, 1), strict=False)
        return float(sum(int(field or 0) * scale for field, scale in fields))
    if re.fullmatch(r"\d+:\d\d?", text):
        raise ValueError(
            f"it could be minutes:seconds or hours:minutes; write '00:{text}' or '{text}:00'"
        )
    parts = _PART.findall(text)
    if parts and not _PART.sub("", text) and all(unit in _UNITS for _, unit in parts):
        return sum(float(number) * _UNITS[unit] for number, unit in parts)
    raise ValueError("give a duration, such as 90, '90s', '1h30m' or '01:30:00'")


def size(text: str) -> int:
    """A number of bytes."""
    match = re.fullmatch(rf"({_NUMBER}) ?([kmgt]?)(i?)b?", tidy(text).lower())
    if match is None or float(match[1]) == 0:
        raise ValueError("give a size, such as 500MB, 20GB or 1.5TiB")
    scale = math.pow(1024 if match[3] else 1000, " kmgt".index(match[2] or " "))
    return math.ceil(float(match[1]) * scale)


def whole(value: Any, low: int, high: float = math.inf) -> int:
    """A whole number from `low` to `high`."""
    span = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
    problem = ValueError(f"give a whole number {span}")
    if isinstance(value, str):
        text = tidy(value)
        if re.fullmatch(r"[-+]?\d+(_\d+)*", text):
            value = int(text)
        elif re.fullmatch(rf"{_NUMBER}([eE]\d+)?", text):
            value = float(text)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise problem
    if not low <= operator.index(value) <= high:
        raise problem
    return operator.index(value)


def switch(value: object) -> bool:
    text = tidy(str(value)).lower()
    if text in ("true", "yes", "y", "on", "1"):
        return True
    if text in ("false", "no", "n", "off", "0"):
        return False
    raise ValueError("give true or false")


def one_signal(value: object) -> signal.Signals:
    text = str(int(value)) if isinstance(value, int) else tidy(str(value)).upper()
    try:
        if text.isdecimal():
            return signal.Signals(int(text))
        return signal.Signals["SIG" + text.removeprefix("SIG")]
    except (KeyError, ValueError):
        raise ValueError(
            f"{text!r} is not a signal; give a name or a number, such as 'USR1', 'SIGTERM' or 10"
        ) from None


def show_seconds(value: float) -> str:
    if value < 1:
        return f"{value:.2f} s"
    if value < 120:
        return f"{value:.1f}".removesuffix(".0") + " s"
    if value < 7200:
        return f"{value / 60:.0f} min"
    return f"{value / 3600:.1f} h"


def show_bytes(value: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if value < 999.5:
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{value:.1f} TB"
