"""Flattens a script's configuration into plain values that can be stored and compared."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import re
import sys
import types
import zlib
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import PurePath
from typing import Any

import attrs

from reprieve.util import redact

MAX_ENTRIES = 10_000
_MAX_DEPTH = 16
_LONGEST_TEXT = 1000
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def flatten(config: object) -> dict[str, Any]:
    """Return a number, a boolean, None or text for each dotted name, with secrets masked.

    Raises ValueError for anything but a mapping, a dataclass, a namespace or an OmegaConf object.
    """
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(config):
        # Interpolations stay as they are written. Their values may be the time, or a secret.
        config = omegaconf.OmegaConf.to_container(config, resolve=False)
    if _fields_of(config) is None:
        raise ValueError("give a mapping, a dataclass, a Namespace or an OmegaConf object")
    secrets = redact.secrets_in_environment()
    flat: dict[str, Any] = {}
    for name, value in _leaves(config, "", 0):
        if len(flat) == MAX_ENTRIES:
            raise ValueError(f"it has more than {MAX_ENTRIES:,} values; leave the data out of it")
        if isinstance(value, str):
            value = "***" if redact.is_secret_name(name) else redact.masked(value, secrets)
        flat[name] = value
    return flat


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, (argparse.Namespace, types.SimpleNamespace)):
        return vars(value)
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return attrs.asdict(value, recurse=False) if attrs.has(type(value)) else None


def _leaves(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > _MAX_DEPTH:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} deep, or contains itself")
    fields = _fields_of(value)
    if fields is None and _is_collection(value) and any(map(_is_nested, value)):
        fields = dict(enumerate(value))
    if fields is None:
        yield name, plain(value)
        return
    for key, item in fields.items():
        yield from _leaves(item, f"{name}.{key}" if name else str(key), depth + 1)


def _is_collection(value: object) -> bool:
    return isinstance(value, (Sequence, Set)) and not isinstance(value, (str, bytes, range))


def _is_nested(value: object) -> bool:
    return _is_collection(value) or _fields_of(value) is not None


def plain(value: Any) -> Any:
    """Return a number, a boolean, None or text that is equal for equal values in every process."""
    if isinstance(value, enum.Enum):
        value = value.value
    elif hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, (str, PurePath)):
        text = str(value)
    elif _is_collection(value):
        items = [repr(plain(item)) for item in value]
        text = f"[{', '.join(sorted(items) if isinstance(value, Set) else items)}]"
    else:
        text = _ADDRESS.sub("", getattr(value, "__qualname__", None) or repr(value))
    return text if len(text) <= _LONGEST_TEXT else _shortened(text)


def _shortened(text: str) -> str:
    """Cut a long text, and end it with a checksum so that a change further on still shows."""
    return f"{text[:100]}... (checksum {zlib.crc32(text.encode(errors='replace')):08x})"
