"""Every use of a private part of torch. `tests/test_torch_private.py` fails if one changes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import dataloader, get_worker_info
from torch.utils.data._utils import worker


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def count_collectives() -> int:
    """How many collectives this rank has issued on the default group; 0 if that is not known."""
    with contextlib.suppress(Exception):
        group: Any = dist.group.WORLD
        return int(group._get_sequence_number_for_group())
    return 0


def is_worker_loop(target: object) -> bool:
    """Whether a process with this target is a loader worker, of torch or of torchdata."""
    return getattr(target, "__name__", None) == worker._worker_loop.__name__


def show_worker_dataset(dataset: object) -> None:
    """Make `get_worker_info().dataset` the user's dataset, and not our wrapper of it."""
    object.__setattr__(get_worker_info(), "dataset", dataset)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Without this, a scheduler warns after a resume that it was stepped before the optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def buckets_can_move(ddp: DistributedDataParallel) -> bool:
    if not hasattr(ddp, "reducer") or ddp._has_rebuilt_buckets:
        return False
    return bool(ddp.static_graph or not ddp.find_unused_parameters)


def rebuild_buckets(
    ddp: DistributedDataParallel, backward: Callable[[], None], parameters: Sequence[torch.Tensor]
) -> bool:
    """Have DDP take its final bucket layout now, from the order of gradients in `backward`."""
    reducer = ddp.reducer
    reducer.prepare_for_forward()
    rebuilt = bool(reducer._rebuild_buckets())  # true if the script has run an iteration
    if not rebuilt:
        reducer.prepare_for_backward([])
        with _without_hooks(parameters):
            backward()
        rebuilt = bool(reducer._rebuild_buckets())
    ddp._has_rebuilt_buckets = rebuilt
    return rebuilt


@contextlib.contextmanager
def _without_hooks(parameters: Sequence[torch.Tensor]) -> Iterator[None]:
    """A gradient hook may step an optimizer. DDP's own hooks are in C++, and stay."""
    tables: list[Any] = [
        table
        for parameter in parameters
        for table in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)
        if table
    ]
    saved = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, saved, strict=True):
            table.update(hooks)


def quantized(values: torch.Tensor, *scheme: Any) -> torch.Tensor:
    """From integers and (scale, zero point), or (scales, zero points, axis)."""
    if len(scheme) == 2:
        return torch._make_per_tensor_quantized_tensor(values, *scheme)
    return torch._make_per_channel_quantized_tensor(values, *scheme)


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Indices and values as they are. Coalescing would change the order of later sums."""
    return [tensor._indices(), tensor._values()]


def local_tensor(dtensor: Any) -> torch.Tensor:
    """`to_local()` without its trip through autograd, which takes ten times as long."""
    part: torch.Tensor = dtensor._local_tensor
    return part


def shard_place(dtensor: Any) -> tuple[Sequence[int], Sequence[int]]:
    """The offsets and sizes of this rank's shard, as torch's own checkpoints see them."""
    (chunk,) = dtensor.__create_chunk_list__()
    return chunk.offsets, chunk.sizes


def copy_on_write(tensor: torch.Tensor) -> tuple[torch.Tensor, int] | None:
    """A tensor that keeps the present contents at no cost, and their address.

    A write to `tensor` while that one lives first moves `tensor` to new memory. So None is returned
    if NumPy or another process may be holding the old address.
    """
    if not tensor.untyped_storage().resizable():
        return None
    try:
        address = torch._C._data_address(tensor) + tensor.storage_offset() * tensor.element_size()  # type: ignore[attr-defined]
        return torch._lazy_clone(tensor), address
    except RuntimeError:
        return None


def loads_plainly(module: torch.nn.Module) -> bool:
    """Only torch's own code runs in its `load_state_dict`, which copies and does nothing else."""
    parts = list(module.modules())
    steps: list[Any] = [type(module).load_state_dict]
    steps += {type(part)._load_from_state_dict for part in parts}
    steps += (getattr(h, "hook", h) for p in parts for h in p._load_state_dict_pre_hooks.values())
    return all(str(getattr(step, "__module__", "")).startswith("torch.") for step in steps)


def has_scaled(scaler: Any) -> bool:
    return getattr(scaler, "_scale", None) is not None


def is_loader_iterator(value: object) -> bool:
    return isinstance(value, dataloader._BaseDataLoaderIter)
