"""How the report writes counts, lists and durations."""

from __future__ import annotations

from collections.abc import Sequence

from reprieve.util.units import show_seconds

_NUMBERS_SHOWN = 8


def count(number: int, noun: str) -> str:
    """Return text such as `1 step` or `1,200 steps`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def numbered(noun: str, numbers: Sequence[int]) -> str:
    """Return text such as `rank 3` or `ranks 0, 2`. A long list is cut short."""
    if len(numbers) > 1:
        noun += "s"
    text = f"{noun} {', '.join(map(str, numbers[:_NUMBERS_SHOWN]))}"
    if len(numbers) > _NUMBERS_SHOWN:
        text += f" and {len(numbers) - _NUMBERS_SHOWN} more"
    return text


def duration(seconds: float) -> str:
    """Extend `show_seconds` with signs, milliseconds, tenths of a minute, and days."""
    if seconds < 0:
        return f"-{duration(-seconds)}"
    if seconds == 0:
        return "0 s"
    if seconds < 0.1:
        return f"{seconds * 1000:.0f} ms"
    if 120 <= seconds < 600:
        return f"{seconds / 60:.1f}".removesuffix(".0") + " min"
    if seconds >= 72 * 3600:
        return f"{seconds / 86400:.1f} days"
    return show_seconds(seconds)
