"""The tensors of a safe point: as they lie, or copied so that training can go on.

Parameters and optimizer state do not change before the next `optimizer.step()`, so a background
save copies them meanwhile, and that call waits for what is left. Other code may write to them all
the same, also through `.data`, which no version counter shows. So:

- On the CPU they are made copy-on-write. torch gives whoever writes a copy of its own, at once.
- On a GPU, where that could run out of memory, their bits are summed at the safe point, and the
  host's copy is summed again. If the sums differ, the save is dropped and made anew.

After either, every later snapshot is complete before training goes on.
"""

from __future__ import annotations

import collections
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch
import xxhash
from torch.optim.optimizer import register_optimizer_step_pre_hook

from reprieve.checkpoint.interfaces import RetrySave, StateMetadata
from reprieve.checkpoint.shards import Box
from reprieve.pytorch import private_api
from reprieve.pytorch.io import buffers
from reprieve.pytorch.state.encode import INTEGERS
from reprieve.util.log import log

# Copying less takes no longer than arranging to do it later.
SMALL_BYTES = 1 << 16

Tensors = dict[str, torch.Tensor]
Parts = Mapping[str, tuple[str, Box]]


def _sums(tensor: torch.Tensor, *, by_row: bool) -> torch.Tensor:
    """Of its bits, in their own width, where they wrap around. A wider sum would copy it first."""
    bits = tensor.resolve_neg().view(INTEGERS[tensor.element_size()])
    kept = 1 if by_row and bits.ndim > 1 else 0
    total = bits.sum(tuple(range(kept, bits.ndim)), dtype=bits.dtype)
    # A change of sign, or by a power of two, adds the same to each term, and an even number of
    # those can wrap around to nothing. So then the first counts twice.
    if bits.numel() and math.prod(bits.shape[kept:]) % 2 == 0:
        total += bits[(slice(None),) * kept + (0,) * (bits.ndim - kept)]
    return total


def fingerprint(tensors: Mapping[str, torch.Tensor]) -> str:
    """Of names, shapes and each tensor's bits, summed where they lie. Hashing would be slower."""
    digest = xxhash.xxh3_64(repr([(name, tuple(t.shape)) for name, t in tensors.items()]).encode())
    sums: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors.values():
        sums.setdefault(tensor.device, []).append(_sums(tensor, by_row=False).long())
    for totals in sums.values():
        digest.update(repr(torch.stack(totals).tolist()).encode())
    return digest.hexdigest()


def _part(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    return tensor[tuple(slice(*span) for span in box)] if box else tensor


def _gpus(tensors: Mapping[str, torch.Tensor]) -> set[torch.device]:
    return {tensor.device for tensor in tensors.values() if tensor.is_cuda}


@attrs.frozen(kw_only=True)
class LiveCapture:
    """For a save that holds the training thread. Nothing is copied."""

    metadata: StateMetadata
    tensors: Tensors
    steady: set[str]

    def fingerprint(self) -> str:
        return fingerprint({name: self.tensors[name] for name in self.metadata.replicated})

    def take(self, parts: Parts) -> Tensors:
        # The threads that write know nothing of the training's stream.
        for device in _gpus(self.tensors):
            torch.cuda.current_stream(device).synchronize()
        return {stored: _part(self.tensors[name], box) for stored, (name, box) in parts.items()}

    def release(self) -> None:
        pass

    def settle(self, *, for_certain: bool) -> None:
        pass


class Stager:
    """The host buffers of a run's background saves, and the wait in `optimizer.step()`."""

    def __init__(self, *, overlaps: bool) -> None:
        self.overlaps = overlaps
        self.waited = 0.0
        self.buffers: dict[object, buffers.HostBuffer] = {}
        self.streams: dict[torch.device, Any] = {}
        self._pending: StagedCapture | None = None
        self._hook: Any = None

    def snapshot(self, live: LiveCapture) -> StagedCapture:
        self._hook = self._hook or register_optimizer_step_pre_hook(self._before_step)
        self._pending = StagedCapture(live, self)
        return self._pending

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._pending is None:
            return None
        # With a closure, as under Lightning, forward and backward are still to come.
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._then_wait(kwargs["closure"])}
        if len(args) == 2 and callable(args[1]):
            return (args[0], self._then_wait(args[1])), kwargs
        self.wait()
        return None

    def _then_wait(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self.wait()
            return loss

        return call

    def wait(self) -> None:
        """Until the live tensors may change."""
        pending, self._pending = self._pending, None
        if pending is None:
            return
        began, name = time.monotonic(), pending.finish()
        self.waited += time.monotonic() - began
        if name and self.overlaps:
            self.overlaps = False
            log.info(
                "%r may be written to outside optimizer.step(), so from now on training waits "
                "while a save copies the state",
                name,
            )

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook = self._pending = None
        self.buffers = {}


def is_checked_by_sums(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


class StagedCapture:
    """Made on the training thread. `fingerprint`, `take` and `release` run on the save's."""

    def __init__(self, live: LiveCapture, stage: Stager) -> None:
        self.metadata, self._stage = live.metadata, stage
        self._copied = threading.Event()
        self._spare, stage.buffers = stage.buffers, {}
        self._early: Tensors = {}
        self._late: Tensors = {}
        self._sums: Tensors = {}
        self._addresses: dict[str, tuple[torch.Tensor, int]] = {}
        self._holds = False
        for name, tensor in live.tensors.items():
            large = tensor.nbytes >= SMALL_BYTES
            if large and stage.overlaps and name in live.steady and self._protect(name, tensor):
                continue
            if large and name in live.metadata.replicated:
                # Not yet known is which part is this rank's to copy.
                self._late[name], self._holds = tensor, True
            else:
                self._early[name] = self._copy(name, tensor)
        self._overlaps = bool(self._late)
        self._ready = {
            device: torch.cuda.current_stream(device).record_event()
            for device in _gpus(live.tensors)
        }

    def _protect(self, name: str, tensor: torch.Tensor) -> bool:
        if is_checked_by_sums(tensor):
            self._late[name], self._sums[name] = tensor, _sums(tensor, by_row=True)
        elif tensor.is_cpu and (found := private_api.copy_on_write(tensor)):
            self._late[name], address = found
            self._addresses[name] = tensor, address
        return name in self._late

    def _copy(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        key = name, tensor.shape, tensor.dtype, tensor.is_cuda
        buffer = self._spare.pop(key, None)
        if buffer is None:
            with torch.inference_mode(False):  # a save may be made inside an evaluation
                buffer = buffers.HostBuffer(tensor)
        self._stage.buffers[key] = buffer
        return buffer.tensor.copy_(tensor, non_blocking=tensor.is_cuda)

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """On side streams, after all that the training had queued at the safe point."""
        streams = self._stage.streams
        with contextlib.ExitStack() as stack:
            for device, ready in self._ready.items():
                torch.cuda.set_device(device)  # or else this thread would start a context on GPU 0
                streams[device] = streams.get(device) or torch.cuda.Stream(device)
                streams[device].wait_event(ready)
                stack.callback(streams[device].synchronize)
                stack.enter_context(torch.cuda.stream(streams[device]))
            yield

    def fingerprint(self) -> str:
        tensors = self._early | self._late
        for ready in self._ready.values():
            ready.synchronize()
        with self._aside():
            return fingerprint({name: tensors[name] for name in self.metadata.replicated})

    def take(self, parts: Parts) -> Tensors:
        taken: Tensors = {}
        uses = collections.Counter(name for name, _ in parts.values())
        try:
            with self._aside():
                # Each is let go as soon as can be, so that a later write to it copies nothing.
                self._late = {name: t for name, t in self._late.items() if name in uses}
                for stored, (name, box) in parts.items():
                    if name in self._early:
                        taken[stored] = _part(self._early[name], box)
                        continue
                    taken[stored] = self._copy(stored, _part(self._late[name], box))
                    uses[name] -= 1
                    if not uses[name] and name in self._addresses:
                        del self._late[name]
                sums = {name: found.cpu() for name, found in self._sums.items()}
        finally:
            self.release()
        for stored, (name, box) in parts.items():
            if name in sums and not _sums(taken[stored], by_row=True).equal(_part(sums[name], box)):
                self._stage.overlaps = False
                raise RetrySave(
                    f"{name!r} was written to outside optimizer.step(), so from now on training "
                    "waits while a save copies the state"
                )
        return taken

    def release(self) -> None:
        self._late.clear()
        self._sums.clear()
        self._copied.set()
        self._spare.clear()

    def settle(self, *, for_certain: bool) -> None:
        if self._holds or (for_certain and self._sums):
            self._copied.wait()

    def finish(self) -> str | None:
        """Wait for the copy. Returns the name of a tensor that was written to before that."""
        if self._overlaps:
            self._copied.wait()
        # Asking for the address also ends the copy-on-write, which some kernels cannot do.
        return [None, *(n for n, (t, was) in self._addresses.items() if t.data_ptr() != was)][-1]
