"""Turns attrs values into JSON values and back, for messages between Reprieve's own processes.

The annotations of a class say how to rebuild it. Nothing is validated, so this is not for files
that a user may have edited or that another release may have written.
"""

from __future__ import annotations

import enum
import functools
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from reprieve.notice import Notice, decode_notice, encode_notice


def encode(value: Any) -> Any:
    """Return `value` in a form that `json.dumps` accepts."""
    if isinstance(value, Notice):
        return encode_notice(value)
    if attrs.has(type(value)):
        return encode(attrs.asdict(value, recurse=False))
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Mapping):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [encode(item) for item in value]
    return value


def decode(annotation: Any, data: Any) -> Any:
    """Rebuild a value of the type `annotation` from what `encode` made of it.

    The only unions that are understood have the form `X | None`.
    """
    if data is None:
        return None
    container, parameters = typing.get_origin(annotation), typing.get_args(annotation)
    if container in (types.UnionType, typing.Union):
        [member] = (each for each in parameters if each is not types.NoneType)
        return decode(member, data)
    if container in (list, Sequence):
        return [decode(parameters[0], item) for item in data]
    if container in (dict, Mapping):
        # JSON turns every key into a string.
        key_type, item_type = parameters
        return {key_type(key): decode(item_type, item) for key, item in data.items()}
    if annotation is Notice:
        return decode_notice(data)
    if attrs.has(annotation):
        fields = _annotations(annotation)
        return annotation(**{name: decode(fields[name], item) for name, item in data.items()})
    if isinstance(annotation, enum.EnumMeta):
        return annotation(data)
    return data


_annotations = functools.cache(typing.get_type_hints)
