"""Streams of Hugging Face's `datasets`. Every use of that library's private API is here."""

from __future__ import annotations

from typing import Any


def has_shuffle_buffer(stream: object) -> bool:
    """Whether this is a stream of `datasets` that has been through `shuffle()`.

    The `state_dict` of such a stream leaves the buffer out, so a resume from that state would skip
    the samples that were in the buffer.
    """
    if not any(base.__module__.startswith("datasets.") for base in type(stream).__mro__):
        return False
    # The stream is a tree of stages, each of which reads from one other stage or from several.
    stages: list[Any] = [getattr(stream, "_ex_iterable", None)]
    while stages:
        stage = stages.pop()
        if type(stage).__name__ == "BufferShuffledExamplesIterable":
            return True
        if upstream := getattr(stage, "ex_iterable", None):
            stages.append(upstream)
        stages.extend(getattr(stage, "ex_iterables", ()))
    return False
