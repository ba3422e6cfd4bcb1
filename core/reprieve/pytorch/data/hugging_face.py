"""Streams of Hugging Face's `datasets`. All use of the inside of those is here."""

from __future__ import annotations

from typing import Any


def drops_a_buffer(stream: object) -> bool:
    """Whether its `state_dict` leaves a shuffle buffer out, and so would skip those samples."""
    ours = any(kind.__module__.startswith("datasets.") for kind in type(stream).__mro__)
    stages: list[Any] = [getattr(stream, "_ex_iterable", None)] if ours else []
    for stage in stages:
        if type(stage).__name__ == "BufferShuffledExamplesIterable":
            return True
        stages += filter(None, [getattr(stage, "ex_iterable", None)])
        stages += getattr(stage, "ex_iterables", ())
    return False
