"""What the runtime uses of `torch.distributed`: the ranks, and their key-value store."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from reprieve.checkpoint.interfaces import TensorIO
from reprieve.checkpoint.storage import Storage
from reprieve.errors import describe
from reprieve.hooks import CheckpointWriter
from reprieve.pytorch import private_api
from reprieve.runtime.interfaces import Backend
from reprieve.runtime.kvstore import MemoryStore, Store, StoreLost

# The longest wait that fits the 32 bits of milliseconds that poll() takes.
_FOR_EVER = timedelta(days=20)
_CALL_TIMEOUT = timedelta(seconds=60)


def ranks() -> tuple[int, int]:
    """This process's rank, and the world size."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def backend(
    writers: Sequence[CheckpointWriter], tensor_io: Callable[[CheckpointWriter, Storage], TensorIO]
) -> Backend:
    """Describe this process to the runtime. The training thread must be the caller."""
    rank, world_size = ranks()
    training_thread = threading.get_ident()
    return Backend(
        rank=rank,
        world_size=world_size,
        connect=connector(),
        count_collectives=private_api.count_collectives,
        may_be_in_collective=functools.partial(may_be_in_collective, training_thread),
        waits_for_peers=functools.partial(waits_in_torch, training_thread),
        on_gpu=torch.cuda.is_initialized,
        built_in_writers=writers,
        tensor_io=tensor_io,
    )


def may_be_in_collective(thread: int) -> bool:
    """gloo counts sends and receives as collectives, but it waits inside torch, where that shows.

    NCCL counts only collectives, and the wait may come at any later line.
    """
    with contextlib.suppress(Exception):
        if dist.get_backend() == "gloo":
            return waits_in_torch(thread)
    return True


def waits_in_torch(thread: int) -> bool:
    module = sys._current_frames()[thread].f_globals["__name__"]
    return bool(module.startswith(("torch.distributed", "torch.autograd", "torch.nn.parallel")))


def connector() -> Callable[[], Store]:
    """A function that opens one more connection to the default group's store."""
    if ranks()[1] == 1:
        alone = MemoryStore()
        return lambda: alone
    base = private_api.default_store()
    while isinstance(base, PrefixStore):
        base = base.underlying_store
    return lambda: TorchStore.connect(base)


class TorchStore:
    def __init__(self, store: Any, host: Any = None) -> None:
        self._store = store
        # On rank 0 this keeps the server up, should the script destroy its process group.
        self._host = host

    @classmethod
    def connect(cls, base: Any) -> TorchStore:
        if isinstance(base, TCPStore):
            with _translated():
                client = TCPStore(
                    base.host, base.port, timeout=_CALL_TIMEOUT, wait_for_workers=False
                )
            return cls(client, base)
        # File and hash stores wait without holding a lock, so threads can share them.
        return cls(base)

    def put(self, key: str, value: str) -> None:
        with _translated():
            self._store.set(key, value)

    def claim(self, key: str, value: str) -> str:
        with _translated():
            return str(self._store.compare_set(key, "", value).decode())

    def add(self, key: str, amount: int) -> int:
        with _translated():
            return int(self._store.add(key, amount))

    def peek(self, key: str) -> str | None:
        with _translated():
            return self._store.get(key).decode() if self._store.check([key]) else None

    def fetch(self, keys: Sequence[str]) -> list[str]:
        with _translated():
            return [value.decode() for value in self._store.multi_get(list(keys))]

    def wait(self, key: str, timeout: float | None) -> str | None:
        while True:
            # A timeout and a lost link raise the same class. Only the lost link fails again.
            with contextlib.suppress(RuntimeError):
                self._store.wait(
                    [key], _FOR_EVER if timeout is None else timedelta(seconds=timeout)
                )
            value = self.peek(key)
            if value is not None or timeout is not None:
                return value

    def delete(self, key: str) -> None:
        with _translated():
            self._store.delete_key(key)


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise StoreLost(
            f"the ranks' store is gone, so rank 0 or the launcher has died ({describe(error)})"
        ) from error
