"""Seeds the global generators for one batch, and then puts them back as they were.

Python's and torch's generators are saved and restored through their public methods. NumPy's
`get_state` and `set_state` are some ten times slower than Python's, which would be most of the cost
of a batch. So the state of its Mersenne Twister is copied in place, at the address that NumPy
publishes. The layout at that address is first checked against the public state, and the public
methods are used if the check fails.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import random
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import xxhash

T = TypeVar("T")


def derive(*parts: object) -> int:
    """Return a 63-bit seed that is the same in every process and on every version of Python.

    The seed is a hash of the `repr` of `parts`. Released runs resume exactly only as long as each
    caller passes the same values, of the same types and in the same order.
    """
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


def batch_seed(pass_seed: int, index: int) -> int:
    """Return `derive(pass_seed, index)` in half the time, since every batch needs it."""
    return xxhash.xxh3_64_intdigest(b"(%d, %d)" % (pass_seed, index)) >> 1


def draw_seed(seed: int, pass_number: int, index: int) -> int:
    """Return `derive(seed, pass_number, index)` in half the time."""
    return xxhash.xxh3_64_intdigest(b"(%d, %d, %d)" % (seed, pass_number, index)) >> 1


def seed_all(seed: int) -> None:
    """Seed the global CPU generators of Python, torch and, if it has been imported, NumPy."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        # torch and NumPy fill the same kind of generator from 32 bits in the same way. They would
        # draw the same numbers if NumPy were given the low bits too.
        numpy.random.seed(seed >> 31)


def call_seeded(seed: int | None, work: Callable[..., T], *arguments: Any) -> T:
    """Return `work(*arguments)`, called under `seed`. The global generators are left unchanged.

    Without a seed, `work` is to seed them itself.
    """
    torch_state = torch.default_generator.get_state()
    python_state = random.getstate()
    numpy = sys.modules.get("numpy")
    restore_numpy = _save_numpy_state(numpy.random) if numpy else None
    try:
        if seed is not None:
            seed_all(seed)
        return work(*arguments)
    finally:
        torch.default_generator.set_state(torch_state)
        random.setstate(python_state)
        if restore_numpy is not None:
            restore_numpy()


def _save_numpy_state(numpy_random: Any) -> Callable[[], None]:
    """Return a function that puts NumPy's global generator back into its present state."""
    bit_generator = None
    if hasattr(numpy_random, "get_bit_generator"):
        bit_generator = numpy_random.get_bit_generator()
    memory = _twister_memory(bit_generator)
    if memory is None:
        return functools.partial(numpy_random.set_state, numpy_random.get_state(legacy=False))
    saved = memory.tobytes()
    # NumPy makes normal deviates in pairs, and caches the second one outside the bit generator. A
    # draw that leaves the bit generator unchanged has therefore returned that cached value.
    normal = numpy_random.standard_normal()
    cached_normal = normal if memory.tobytes() == saved else None

    def restore() -> None:
        # This call drops any deviate that the batch has left in the cache.
        numpy_random.set_bit_generator(bit_generator)
        memory[:] = saved
        if cached_normal is not None:
            state = numpy_random.get_state(legacy=False)
            numpy_random.set_state(state | {"has_gauss": 1, "gauss": cached_normal})

    return restore


@functools.lru_cache(maxsize=1)
def _twister_memory(bit_generator: Any) -> memoryview | None:
    """Return a writable view of a Mersenne Twister's state, or None for any other layout."""
    with contextlib.suppress(Exception):
        state = bit_generator.state
        if state["bit_generator"] == "MT19937":
            expected = state["state"]["key"].tobytes() + bytes(ctypes.c_int(state["state"]["pos"]))
            address = int(bit_generator.ctypes.state_address)
            view = memoryview((ctypes.c_char * len(expected)).from_address(address)).cast("B")
            if view.tobytes() == expected:
                return view
    return None
