"""Small samples of an object's content, which tell whether it has changed in place.

A tensor on a device is never read. Its version counter, which is private API of torch, stands in
for its content.
"""

from __future__ import annotations

import collections
import functools
import itertools
import random
import sys
import weakref
import zlib
from collections.abc import Container, Iterable
from typing import Any, TypeAlias

import attrs

from reprieve.pytorch.script import values

# A token for each part of an object, by the hash of the route to that part.
Fingerprint: TypeAlias = dict[int, object]

_MAX_PARTS = 256
_MAX_ARRAYS = 16
_MAX_ITEMS = 24  # Of one container.
_TENSOR_SAMPLES = 32
_ARRAY_SAMPLES = 4096
_SEQUENCES = (list, tuple, collections.deque)
_MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")
# The place in the data is the business of run.loader, and validation data has none to keep.
_DATA = (
    *("torch.DataLoader", "torch.Dataset", "torch.Sampler", "datasets.Dataset", "numpy.memmap"),
    "accelerate.DataLoaderAdapter",
)


def is_opaque(value: object) -> bool:
    """Whether a change inside this object is never the loop's own state."""
    if values.is_code(value) or values.belongs_to_process(value):
        return True
    return values.is_named(value, *_DATA) or values.is_iterator(value)


def take(root: object, restored: Container[object]) -> Fingerprint:
    """Sample an object, breadth first, without the parts that a resume restores."""
    found: Fingerprint = {}
    queue, seen, arrays = [(0, root)], set(), 0
    held = {0}
    for route, value in queue:
        kind = _kind(value)
        if kind == "scalar":
            if not values.is_clock_reading(value):
                found[route] = value if value == value else "nan"
        elif kind == "opaque" or id(value) in seen or value in restored:
            continue
        elif kind == "array":
            if (arrays := arrays + 1) <= _MAX_ARRAYS:
                found[route] = _of_array(value)
                if route in held and values.is_named(value, "torch.Tensor"):
                    found[route] = _Held(weakref.ref(value), found[route])
        elif kind == "random":
            found[route] = _of_generator(value)
        else:
            seen.add(id(value))
            found[route], children = _open(value)
            room = max(_MAX_PARTS - len(queue), 0)
            queue += [
                (hash((route, key)), child) for key, child in itertools.islice(children, room)
            ]
            if value is root and type(root) in (dict, list):
                held.update(route for route, _ in queue)
    return found


@attrs.frozen(eq=False)
class _Held:
    """A tensor that the script holds directly. Only a change of that very tensor counts.

    If it is replaced, and the loop's code does not show how, then a forward hook has stored it.
    """

    tensor: weakref.ref[Any]
    token: object

    def __ne__(self, other: object) -> bool:
        is_same = isinstance(other, _Held) and self.tensor() is other.tensor()
        return is_same and self.token != getattr(other, "token", None)


def has_changed(old: Fingerprint, new: Fingerprint) -> bool:
    return any(old.get(route, token) != token for route, token in new.items())


_kinds: dict[type, str] = {}


def _kind(value: object) -> str:
    if (kind := _kinds.get(type(value))) is None:
        if type(value) in values.SCALARS or values.is_named(value, "numpy.number", "numpy.bool"):
            kind = "scalar"
        elif is_opaque(value):
            kind = "opaque"
        elif values.is_array(value):
            kind = "array"
        else:
            kind = "random" if values.is_random_generator(value) else "object"
        _kinds[type(value)] = kind
    return kind


def _open(value: Any) -> tuple[object, Iterable[tuple[object, object]]]:
    """Return the size of a container, and some of the parts of a container or an object."""
    if values.is_a(value, dict):
        ends = itertools.islice(reversed(dict.items(value)), _MAX_ITEMS)
        items = ((key, item) for key, item in ends if type(key) in values.SCALARS)
        return dict.__len__(value), items
    for base in _SEQUENCES:
        if values.is_a(value, base):
            size = base.__len__(value)
            places = {*range(0, size, max(size // _MAX_ITEMS, 1)), *([size - 1] if size else [])}
            return size, ((place, base.__getitem__(value, place)) for place in sorted(places))
    if values.is_a(value, set):
        return set.__len__(value), ()
    own = values.attributes(value)
    is_module = values.is_named(value, "torch.Module")
    return None, [(key, part) for key, part in own.items() if _may_be_state(key, is_module)]


@functools.lru_cache(maxsize=4096)
def _may_be_state(attribute: object, is_of_module: bool) -> bool:
    name = str(attribute)
    if is_of_module and name.startswith("_"):
        return name in _MODULE_REGISTRIES
    words = name.lower().split("_")
    timings = {"time", "times", "elapsed", "seconds", "duration"}
    return name != "training" and "cache" not in name.lower() and timings.isdisjoint(words)


def _of_array(array: Any) -> object:
    if values.is_named(array, "numpy.ndarray"):
        plain = sys.modules["numpy"].asarray(array)
        if plain.dtype.hasobject or not plain.flags.writeable:
            return plain.shape
        return zlib.crc32(plain.flat[:: plain.size // _ARRAY_SAMPLES + 1].tobytes())
    torch = sys.modules["torch"]
    if type(array) not in (torch.Tensor, torch.nn.Parameter):
        return None  # Any use of a subclass may run its code, or a collective.
    version = None if array.is_inference() else array._version
    is_plain = array.is_cpu and array.layout is torch.strided and not array.is_quantized
    if not (is_plain and not array.is_nested and array.is_contiguous()):
        return id(array), version
    stride = array.numel() // _TENSOR_SAMPLES + 1
    sample = repr(array.detach().view(-1)[::stride].tolist())
    return sample if stride == 1 else (sample, version)


def _of_generator(generator: Any) -> object:
    if values.is_named(generator, "_random.Random"):
        return hash(random.Random.getstate(generator)[1])
    if values.is_named(generator, "torch.Generator"):
        state = sys.modules["torch"].Generator.get_state(generator)
        return zlib.crc32(bytes(state.tolist()))
    numpy = sys.modules["numpy"]
    if values.is_named(generator, "numpy.RandomState"):
        _, words, position, *_ = numpy.random.RandomState.get_state(generator)
        return zlib.crc32(words.tobytes()), position
    return repr(generator.bit_generator.state)
