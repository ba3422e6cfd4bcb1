"""The values that switch the optional plugins on. Each reader raises `ValueError`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import attrs

from reprieve.util import units

_TOOLS = ("torch", "nsys", "memory", "shapes")
_MOST_RANKS = 1 << 20
_SPAN = r"(\d[\d_]*)(?: ?(?:-|\u2013|\.\.|to) ?(\d[\d_]*))?"
_SPELLINGS = {"tp": "tensor", "cp": "context", "pp": "pipeline", "chunk_size": "chunk"}


def _words(value: Any) -> list[str]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [word for item in value for word in _words(item)]
    text = re.sub(r" ?(=|-|\u2013|\.\.) ?", r"\1", units.tidy(str(value)).lower())
    return [word for word in re.split(r"[,;+]| (?![kmg]i?b?\b)", text) if word.strip()]


def window(value: Any) -> tuple[int, int] | None:
    """The first step and the last."""
    if units.is_off(value):
        return None
    if isinstance(value, range) and value:
        value = (value[0], value[-1])
    text = "-".join(map(str, value)) if isinstance(value, (tuple, list)) else str(value)
    match = re.fullmatch(_SPAN, units.tidy(text).lower())
    if match is None or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise ValueError("give the first step and the last, counted from 1, as in 100-110")
    return int(match[1]), int(match[2] or match[1])


def ranks(value: Any) -> frozenset[int] | None:
    """None is all of them."""
    if isinstance(value, frozenset) or value is None:
        return value
    words, found = _words(value), set[int]()
    if words == ["all"]:
        return None
    for word in words or [""]:
        match = re.fullmatch(_SPAN, word.strip())
        if match is None or not int(match[1]) <= int(match[2] or match[1]) < _MOST_RANKS:
            raise ValueError(f"give ranks below {_MOST_RANKS}, as in 0,4-7, or all")
        found.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return frozenset(found)


def tools(value: Any) -> tuple[str, ...]:
    words = {word.strip() for word in _words(value)}
    if not words or words - {*_TOOLS}:
        raise ValueError(f"choose from {', '.join(_TOOLS)}")
    if {"torch", "nsys"} <= words:
        raise ValueError("torch and nsys cannot both trace a GPU; choose one")
    words |= {"torch"} if words == {"shapes"} else set()
    return tuple(tool for tool in _TOOLS if tool in words)


def traces(value: Any) -> tuple[str, ...]:
    words = tuple(dict.fromkeys(word.strip() for word in _words(value)))
    if not words or not all(re.fullmatch(r"[a-z][a-z0-9-]*", word) for word in words):
        raise ValueError("give names that nsys profile --trace takes, as in nvtx,cuda,cublas")
    return words


@attrs.frozen(kw_only=True)
class Tuning:
    """What the user has declared of the job."""

    tensor: int = 1
    context: int = 1
    pipeline: int = 1
    chunk: int | None = None  # bytes
    layernorm_margin: int = 16
    user_buffers: bool = False
    cuda_graphs: bool = False
    boost: bool = False


def _chunk(text: str) -> int:
    size = units.size(text)
    if size & (size - 1):
        raise ValueError("NCCL takes a power of two, such as 512KiB, 2MiB or 2097152")
    return size


def tuning(value: Any) -> Tuning | None:
    if isinstance(value, Tuning) or value is None:
        return value
    if isinstance(value, dict):
        value = [f"{name}={item}" for name, item in value.items()] or True
    try:
        return Tuning() if units.switch(value) else None
    except ValueError:
        if units.is_off(value):
            return None
    fields, facts = attrs.fields_dict(Tuning), dict[str, Any]()
    for word in _words(value) or [""]:
        given, equals, text = word.strip().partition("=")
        name = given.replace("-", "_").removesuffix("_parallel")
        name = _SPELLINGS.get(name, name)
        if name not in fields:
            raise ValueError(
                f"{given!r} is not known; give on, or some of tp=N, cp=N, pp=N, chunk=SIZE, "
                "layernorm_margin=N, user_buffers, cuda_graphs, boost"
            )
        try:
            if isinstance(fields[name].default, bool):
                facts[name] = units.switch(text) if equals else True
            elif name == "chunk":
                facts[name] = _chunk(text)
            else:
                facts[name] = units.whole(text, int(name != "layernorm_margin"))
        except ValueError as error:
            raise ValueError(f"for {given}, {error}") from None
    return Tuning(**facts)
