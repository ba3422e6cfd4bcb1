"""Tensors as bytes: where they lie, how they are cut up, and room for more."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import weakref
from collections.abc import Iterator, Sequence

import torch

from reprieve.util.linux import LIBC

# The most that is ever copied at once, to or from a device or a strided tensor.
BOUNCE_BYTES = 8 << 20

_HUGE = 2 << 20
_MADV_WIPEONFORK = 18
_PORTABLE = 1  # cudaHostRegisterPortable


def is_flat(tensor: torch.Tensor) -> bool:
    """Its memory is its bytes in a file."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg()


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a flat tensor, for as long as that lives."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def are_equal(one: memoryview, other: memoryview) -> bool:
    """Python's own comparison goes byte by byte, and holds the GIL."""
    if LIBC is None:
        return one == other
    ends = (ctypes.byref(ctypes.c_char.from_buffer(view)) for view in (one, other))
    return len(one) == len(other) and not LIBC.memcmp(*ends, ctypes.c_size_t(len(one)))


class Bounce:
    """One thread's way between a file and a tensor that is not flat."""

    def __init__(self) -> None:
        self._rooms: dict[bool, torch.Tensor] = {}

    def _like(self, part: torch.Tensor) -> torch.Tensor:
        if part.is_cuda not in self._rooms:
            self._rooms[part.is_cuda] = torch.empty(
                BOUNCE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=part.is_cuda
            )
        return self._rooms[part.is_cuda][: part.nbytes].view(part.dtype).view(part.shape)

    def out_of(self, tensor: torch.Tensor) -> Iterator[memoryview]:
        """The tensor's bytes in row-major order. Each view is good until the next."""
        if is_flat(tensor):
            yield from [bytes_of(tensor)] if tensor.numel() else ()
            return
        for part in _parts(tensor):
            yield bytes_of(self._like(part).copy_(part))

    def into(self, tensor: torch.Tensor) -> Iterator[memoryview]:
        """Views to be filled one after the other, with the tensor's bytes in row-major order."""
        if is_flat(tensor):
            yield from [bytes_of(tensor)] if tensor.numel() else ()
            return
        for part in _parts(tensor):
            yield bytes_of(room := self._like(part))
            with torch.inference_mode(part.is_inference()):
                part.copy_(room)


def _parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.nbytes <= BOUNCE_BYTES:
        yield from [tensor] if tensor.numel() else ()
    elif tensor.shape[0] == 1:
        yield from _parts(tensor[0])
    else:
        for part in tensor.split(max(1, tensor.shape[0] * BOUNCE_BYTES // tensor.nbytes)):
            yield from _parts(part)


def slices(view: memoryview, size: int) -> Iterator[memoryview]:
    return (view[start : start + size] for start in range(0, len(view), size))


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
    """A tensor that is about to be filled. Faulting it in by small pages takes longer than that."""
    tensor = torch.empty(tuple(shape), dtype=dtype, device=device)
    if tensor.is_cpu and tensor.nbytes >= _HUGE and LIBC and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        length = (tensor.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() + skipped)
        LIBC.madvise(start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return tensor


class HostBuffer:
    """Room for a copy of a tensor, kept from save to save, and pinned if that is on a GPU."""

    def __init__(self, like: torch.Tensor) -> None:
        size = math.prod(like.shape) * like.element_size()
        if size < _HUGE or not hasattr(mmap, "MAP_PRIVATE"):
            self.tensor = torch.empty(
                like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda
            )
            return
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        # A forked loader worker would otherwise keep the old contents alive, as a second copy.
        for advice in (
            (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK) if hasattr(mmap, "MADV_HUGEPAGE") else ()
        ):
            with contextlib.suppress(OSError):
                pages.madvise(advice)
        self.tensor = torch.frombuffer(pages, dtype=torch.uint8).view(like.dtype).view(like.shape)
        if like.is_cuda:
            self._pin(like.device)

    def _pin(self, device: torch.device) -> None:
        """torch's own pinned memory is rounded up to a power of two."""
        runtime, tensor = torch.cuda.cudart(), self.tensor
        if int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, _PORTABLE)) == 0:
            unpin = weakref.finalize(self, lambda: runtime.cudaHostUnregister(tensor.data_ptr()))
            unpin.atexit = False
            return
        # Copies work without. But this thread's next kernel would report the failure as its own.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=device)
