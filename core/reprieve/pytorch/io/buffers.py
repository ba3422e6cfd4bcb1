"""Access to the bytes of tensors, and host memory for copies of them."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import weakref
from collections.abc import Iterator, Sequence

import torch

from reprieve.pytorch import private_api
from reprieve.util import linux

# The most that is copied at once between a file and a tensor that is strided or on a device.
BOUNCE_BYTES = 8 << 20

# Smaller tensors are written and read together. One by one, the threads would spend most of their
# time handing the GIL to each other.
_SMALL_BYTES = 1 << 16
_HUGE_PAGE_BYTES = 2 << 20
_MADV_WIPEONFORK = 18
_CUDA_HOST_REGISTER_PORTABLE = 1


def is_flat(tensor: torch.Tensor) -> bool:
    """Whether the tensor lies in host memory exactly as it does in a file."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg()


def is_small_and_flat(tensor: torch.Tensor) -> bool:
    return 0 < tensor.nbytes < _SMALL_BYTES and is_flat(tensor)


def joined(tensors: Sequence[torch.Tensor]) -> memoryview:
    """Return a copy of the bytes of flat tensors."""
    return memoryview(bytearray().join(map(bytes_to_read, tensors)))


def into_all(tensors: Sequence[torch.Tensor]) -> Iterator[memoryview]:
    """Yield one view for the bytes of flat tensors, and fill them once the caller has filled it."""
    views = list(map(_bytes_to_write, tensors))
    whole, start = memoryview(bytearray(sum(map(len, views)))), 0
    yield whole
    for view in views:
        view[:] = whole[start : start + len(view)]
        start += len(view)


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Return the tensor's dimensions, from the outermost in memory to the innermost."""
    strides = tensor.stride()
    return sorted(range(tensor.ndim), key=lambda dim: -strides[dim])


def bytes_to_read(tensor: torch.Tensor) -> memoryview:
    """Return a flat tensor's memory. The view is valid only for as long as the tensor lives.

    Nothing may be written to it, since a copy-on-write tensor shares this memory with another.
    """
    return _memory_at(private_api.read_only_address(tensor), tensor.nbytes)


def _bytes_to_write(tensor: torch.Tensor) -> memoryview:
    return _memory_at(tensor.data_ptr(), tensor.nbytes)


def _memory_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


class BounceBuffer:
    """Presents any tensor as bytes in row-major order. Each thread needs its own.

    A flat tensor is used where it lies. Any other passes through a small host buffer, part by part.
    """

    def __init__(self) -> None:
        self._buffers: dict[bool, torch.Tensor] = {}  # The key says whether the buffer is pinned.

    def _buffer_like(self, part: torch.Tensor) -> torch.Tensor:
        pinned = part.is_cuda
        if pinned not in self._buffers:
            self._buffers[pinned] = torch.empty(
                BOUNCE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned
            )
        return self._buffers[pinned][: part.nbytes].view(part.dtype).view(part.shape)

    def out_of(self, tensor: torch.Tensor) -> Iterator[memoryview]:
        """Yield the tensor's bytes. Each view is valid only until the next one is asked for."""
        if tensor.numel() and is_flat(tensor):
            yield bytes_to_read(tensor)
            return
        for part in split(tensor, BOUNCE_BYTES):
            yield bytes_to_read(self._buffer_like(part).copy_(part))

    def into(self, tensor: torch.Tensor) -> Iterator[memoryview]:
        """Yield views for the tensor's bytes. The caller fills each before it asks for the next."""
        if tensor.numel() and is_flat(tensor):
            yield _bytes_to_write(tensor)
            return
        for part in split(tensor, BOUNCE_BYTES):
            buffer = self._buffer_like(part)
            yield _bytes_to_write(buffer)
            with torch.inference_mode(part.is_inference()):
                part.copy_(buffer)


def split(tensor: torch.Tensor, most_bytes: int) -> Iterator[torch.Tensor]:
    """Yield views that cover the tensor in row-major order. None is empty or above `most_bytes`."""
    if not tensor.numel():
        return
    if tensor.nbytes <= most_bytes:
        yield tensor
    elif tensor.shape[0] == 1:
        yield from split(tensor[0], most_bytes)
    else:
        rows_per_part = max(1, tensor.shape[0] * most_bytes // tensor.nbytes)
        for part in tensor.split(rows_per_part):
            yield from split(part, most_bytes)


def slices(view: memoryview, size: int) -> Iterator[memoryview]:
    return (view[start : start + size] for start in range(0, len(view), size))


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
    """Return an uninitialised tensor that is about to be filled.

    A large one asks for huge pages, since faulting in small pages takes longer than filling them.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE_BYTES or torch.device(device).type != "cpu":
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    # With deterministic algorithms on, `torch.empty` would fill all of the memory with NaN first.
    storage = torch.UntypedStorage(size, device="cpu")
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        # madvise takes only whole pages.
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        length = (tensor.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() + skipped)
        linux.advise("madvise", start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return tensor


class HostBuffer:
    """Host memory for a copy of the tensor `like`. It is pinned if that tensor is on a GPU."""

    def __init__(self, like: torch.Tensor) -> None:
        self.is_for_gpu = like.is_cuda
        size = math.prod(like.shape) * like.element_size()
        if size < _HUGE_PAGE_BYTES or not hasattr(mmap, "MAP_PRIVATE"):
            self.tensor = torch.empty(
                like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda
            )
            return
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            # Without WIPEONFORK, a forked loader worker would keep the old contents alive, as a
            # second copy.
            for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
                with contextlib.suppress(OSError):
                    pages.madvise(advice)
        self.tensor = torch.frombuffer(pages, dtype=torch.uint8).view(like.dtype).view(like.shape)
        if like.is_cuda:
            self._pin(like.device)

    def _pin(self, device: torch.device) -> None:
        """Pin the buffer where it lies. torch's allocator would round it up to a power of two."""
        cudart, tensor = torch.cuda.cudart(), self.tensor
        status = cudart.cudaHostRegister(
            tensor.data_ptr(), tensor.nbytes, _CUDA_HOST_REGISTER_PORTABLE
        )
        if int(status) == 0:
            unpin = weakref.finalize(self, lambda: cudart.cudaHostUnregister(tensor.data_ptr()))
            unpin.atexit = False
            return
        # Copies work without pinning. But the next kernel on this thread would report the failure
        # as its own, so a kernel is launched here to clear it.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=device)
