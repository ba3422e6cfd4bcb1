"""Seeds the global generators for one batch, and then puts them back as they were."""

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

# The Mersenne Twister's 624 words and its position.
_TWISTER_BYTES = 625 * 4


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
    python, own = random.getstate(), torch.default_generator.get_state()
    numpy = sys.modules.get("numpy")
    restore_numpy = _keep_numpy(numpy.random) if numpy else None
    try:
        seed_all(seed)
        return work(*arguments)
    finally:
        random.setstate(python)
        torch.default_generator.set_state(own)
        if restore_numpy is not None:
            restore_numpy()


def _keep_numpy(module: Any) -> Callable[[], None]:
    """NumPy's get_state and set_state take 170 µs together. Copying the words takes under 1."""
    twister = module.get_bit_generator() if hasattr(module, "get_bit_generator") else None
    address = _address(twister)
    if address is None:
        return functools.partial(module.set_state, module.get_state(legacy=False))
    words = ctypes.string_at(address, _TWISTER_BYTES)
    # Normal deviates come in pairs, and the spare is kept elsewhere. If there is one, drawing it
    # leaves the words as they are.
    drawn = module.standard_normal()
    spare = drawn if ctypes.string_at(address, _TWISTER_BYTES) == words else None

    def restore() -> None:
        module.set_bit_generator(twister)  # drops any spare that the batch left
        ctypes.memmove(address, words, _TWISTER_BYTES)
        if spare is not None:
            module.set_state(module.get_state(legacy=False) | {"has_gauss": 1, "gauss": spare})

    return restore


@functools.lru_cache(maxsize=1)
def _address(twister: Any) -> int | None:
    """Where NumPy's ctypes interface says the state is, if it is laid out as expected."""
    with contextlib.suppress(Exception):
        state = twister.state
        if state["bit_generator"] == "MT19937":
            address = int(twister.ctypes.state_address)
            expected = state["state"]["key"].tobytes() + bytes(ctypes.c_int(state["state"]["pos"]))
            if ctypes.string_at(address, _TWISTER_BYTES) == expected:
                return address
    return None
