"""A digest of a sample's content that is the same in every process.

It serves to notice other data, so it reads only a few evenly spaced items of anything large. It
calls no `__getitem__` or `repr` of the user's, since those may do work, or show an address.

Checkpoints store these digests. Any change to what goes into them would give the runs of an earlier
release a false warning.
"""

from __future__ import annotations

import ctypes
import os
import sys
import types
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import xxhash
from torch.utils.data import Dataset

_ITEMS = 16  # How many items of a sequence are read.
_FIELDS = 64  # How many entries of a dict, or attributes of an object, are read.
_ELEMENTS = 512  # How many elements of a tensor or an array are read.
_VALUES = 2048  # How many values one digest reads in all, so that a cycle does no harm.
_DEPTH = 8
_OBJECT_DEPTH = 2  # An object that lies deeper is more likely to be machinery than data.

_NUMBERS = frozenset({int, float, bool, complex, type(None)})
_MODULES_WITH_PLAIN_REPR = frozenset({"datetime", "decimal", "fractions", "uuid"})
_NOT_DATA = (type, types.ModuleType, types.FunctionType, Dataset, torch.nn.Module)
# webdataset adds these to each sample. They say where a shard is kept, which may vary by job.
_LOCATION_KEYS = frozenset({"__url__", "__local_path__"})


def content_digest(value: Any, *, read_devices: bool) -> int:
    """Return a 63-bit digest. Unless `read_devices`, a device's tensor counts by its shape."""
    hasher = _Hasher(read_devices)
    hasher.add(value, 0, 0)
    return hasher.digest()


def spaced(length: int, count: int = _ITEMS) -> Sequence[int]:
    """Return up to `count` evenly spaced indices, including the first and the last."""
    if length <= count:
        return range(length)
    return [index * (length - 1) // (count - 1) for index in range(count)]


def is_instance_of(value: object, module: str, name: str) -> bool:
    """Like `isinstance`, for a class of a library that need not be installed or imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


class _Hasher:
    def __init__(self, read_devices: bool) -> None:
        self._hash = xxhash.xxh3_64()
        self._read_devices = read_devices
        self._values_left = _VALUES

    def digest(self) -> int:
        return self._hash.intdigest() >> 1

    def _note(self, plain: object) -> None:
        self._hash.update(ascii(plain).encode())

    def add(self, value: Any, depth: int, objects: int) -> None:
        """Add a value that lies inside `depth` others, of which so many are `objects`."""
        self._values_left -= 1
        if self._values_left < 0 or depth > _DEPTH:
            return
        try:
            self._add(value, depth + 1, objects)
        except Exception:  # A sample may be anything, and a check must not end the training.
            self._note("unreadable")

    def _add(self, value: Any, depth: int, objects: int) -> None:
        if type(value) in _NUMBERS:
            self._note(value)
        elif type(value) is torch.Tensor:  # The tests in between are slow, and this is common.
            self._add_tensor(value)
        elif isinstance(value, (str, os.PathLike)):
            self._hash.update(_without_folder(os.fspath(value)).encode(errors="replace") + b"\0")
        elif isinstance(value, (bytes, bytearray)):
            self._hash.update(value[:: 1 + len(value) // (16 * _ELEMENTS)])
        elif isinstance(value, (list, tuple, deque, range)):
            self._add_sequence(value, depth, objects)
        elif isinstance(value, dict):
            self._add_fields(dict.items(value), depth, objects)
        elif isinstance(value, torch.Tensor):
            self._add_tensor(value)
        elif isinstance(value, (set, frozenset)):
            # The order of a set differs from process to process.
            self._note(sorted(ascii(item) for item in value if type(item) in (int, str)))
        else:
            self._add_other(value, depth, objects)

    def _add_sequence(self, value: Any, depth: int, objects: int) -> None:
        base: Any = next(kind for kind in (list, tuple, deque, range) if isinstance(value, kind))
        length = base.__len__(value)
        if base is list and length <= _ELEMENTS and _NUMBERS.issuperset(map(type, value)):
            self._hash.update(list.__repr__(value).encode())
            return
        self._note(length)
        for index in spaced(length):
            self.add(base.__getitem__(value, index), depth, objects)

    def _add_fields(self, fields: Iterable[tuple[Any, Any]], depth: int, objects: int) -> None:
        named = {ascii(key): item for key, item in fields if _names_content(key)}
        for name in sorted(named)[:_FIELDS]:
            self._note(name)
            self.add(named[name], depth, objects)

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        self._note(tuple(tensor.shape))
        if not (tensor.is_cpu or self._read_devices):
            return
        if _is_simple(tensor):  # This gives the same bytes as the rest, in a tenth of the time.
            self._hash.update(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
            return
        tensor = tensor.detach()
        if tensor.numel() > _ELEMENTS:
            # `take` copies nothing but the chosen elements, whatever the strides.
            chosen = torch.arange(_ELEMENTS, device=tensor.device) * (tensor.numel() - 1)
            tensor = tensor.take(chosen // (_ELEMENTS - 1))
        flat = tensor.cpu().contiguous().as_strided((tensor.numel(),), (1,))
        self._hash.update(bytes(flat.view(torch.uint8).tolist()))

    def _add_other(self, value: Any, depth: int, objects: int) -> None:
        kind = type(value)
        if is_instance_of(value, "numpy", "ndarray"):
            self._add_array(value, depth, objects)
        elif is_instance_of(value, "numpy", "generic"):
            self.add(value.item(), depth, objects)
        elif is_instance_of(value, "PIL.Image", "Image"):
            self._note((value.mode, value.size))
            self._hash.update(value.resize((32, 32), resample=0).tobytes())
        elif kind.__module__.startswith("pandas") and hasattr(value, "iloc"):
            self._add_array(value.iloc[list(spaced(len(value)))].to_numpy(), depth, objects)
        elif kind.__module__ in _MODULES_WITH_PLAIN_REPR:
            self._note(value)
        elif objects < _OBJECT_DEPTH and _may_be_data(value):
            self._add_fields(attributes_of(value).items(), depth, objects + 1)

    def _add_array(self, array: Any, depth: int, objects: int) -> None:
        self._note(array.shape)
        if array.dtype.kind in "biufc":
            self._hash.update(array.flat[list(spaced(array.size, _ELEMENTS))].tobytes())
        else:  # The bytes would hold addresses, padding, or the folders of files.
            self.add(array.flat[list(spaced(array.size))].tolist(), depth, objects)


def _is_simple(tensor: torch.Tensor) -> bool:
    """Whether a tensor is small, and its memory holds just its elements, in their order."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and 0 < tensor.numel() <= _ELEMENTS
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg() or tensor.is_quantized)
        and tensor.data_ptr() != 0
    )


def attributes_of(value: object) -> dict[str, Any]:
    """Return what an object holds in its `__dict__` and its slots. No property is run."""
    attributes = dict(vars(value)) if type(value).__dictoffset__ else {}
    for kind in type(value).__mro__:
        if "__slots__" not in vars(kind):
            continue
        for name, member in vars(kind).items():
            if isinstance(member, types.MemberDescriptorType) and hasattr(value, name):
                attributes[name] = getattr(value, name)
    return attributes


def _may_be_data(value: object) -> bool:
    """Rule out code, and the standard library's handles, such as loggers, threads and files."""
    package = type(value).__module__.partition(".")[0]
    is_handle = package in sys.stdlib_module_names and package not in ("types", "collections")
    return not is_handle and not isinstance(value, _NOT_DATA)


def _names_content(key: object) -> bool:
    return type(key) in (str, int) and key not in _LOCATION_KEYS


def _without_folder(text: str) -> str:
    """Drop the folder of an absolute path, since each job may copy its data to another one."""
    return os.path.basename(text) if text.startswith("/") and "\n" not in text else text
