"""Seeds the global generators for one batch, and then puts them back as they were.

Getting and setting the state costs 15 µs in Python and 170 µs in NumPy, which build an object for
each word. So the words are copied where they lie. Each layout is checked against the public
interface before it is trusted, and that interface is used if the check fails.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import random
import struct
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import xxhash

T = TypeVar("T")

_PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]


def derive(*parts: object) -> int:
    """A 63-bit seed that is the same in every process and on every Python."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


def seed_all(seed: int) -> None:
    random.seed(seed)
    # torch and NumPy fill the same generator from 32 bits the same way, so give them other bits.
    torch.default_generator.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed >> 31)


def seeded(seed: int, work: Callable[..., T], *arguments: Any) -> T:
    """`work(*arguments)` under `seed`, with no trace left in the global generators."""
    own = torch.default_generator.get_state()
    restore_python = _keep_python()
    numpy = sys.modules.get("numpy")
    restore_numpy = _keep_numpy(numpy.random) if numpy else None
    try:
        seed_all(seed)
        return work(*arguments)
    finally:
        torch.default_generator.set_state(own)
        restore_python()
        if restore_numpy is not None:
            restore_numpy()


def _keep_python() -> Callable[[], None]:
    words = _python_words()
    if words is None:
        return functools.partial(random.setstate, random.getstate())
    kept, spare = words.tobytes(), _PYTHON.gauss_next

    def restore() -> None:
        words[:], _PYTHON.gauss_next = kept, spare

    return restore


def _keep_numpy(module: Any) -> Callable[[], None]:
    twister = module.get_bit_generator() if hasattr(module, "get_bit_generator") else None
    words = _numpy_words(twister)
    if words is None:
        return functools.partial(module.set_state, module.get_state(legacy=False))
    kept = words.tobytes()
    # Normal deviates come in pairs, and the spare is kept elsewhere. If there is one, drawing it
    # leaves the words as they are.
    drawn = module.standard_normal()
    spare = drawn if words.tobytes() == kept else None

    def restore() -> None:
        module.set_bit_generator(twister)  # drops any spare that the batch left
        words[:] = kept
        if spare is not None:
            module.set_state(module.get_state(legacy=False) | {"has_gauss": 1, "gauss": spare})

    return restore


def _view(address: int, expected: bytes) -> memoryview | None:
    """The memory at `address`, if it holds what the public interface says that it should."""
    view = memoryview((ctypes.c_char * len(expected)).from_address(address)).cast("B")
    return view if view.tobytes() == expected else None


@functools.lru_cache(maxsize=1)
def _numpy_words(twister: Any) -> memoryview | None:
    with contextlib.suppress(Exception):
        state = twister.state
        if state["bit_generator"] == "MT19937":
            expected = state["state"]["key"].tobytes() + bytes(ctypes.c_int(state["state"]["pos"]))
            return _view(int(twister.ctypes.state_address), expected)
    return None


@functools.cache
def _python_words() -> memoryview | None:
    *key, position = _PYTHON.getstate()[1]
    expected = struct.pack("i624I", position, *key)
    head = object.__basicsize__
    if sys.implementation.name != "cpython" or type(_PYTHON).__basicsize__ < head + len(expected):
        return None
    return _view(id(_PYTHON) + head, expected)
