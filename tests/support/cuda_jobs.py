"""The noisy job of `training.py` on a GPU."""

import torch
import torch.distributed as dist

from training import train

DETERMINISTIC = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}


def on_cuda(directory, own=None, size=1, **options):
    torch.use_deterministic_algorithms(True, warn_only=True)
    if own is not None:
        torch.cuda.set_device(own)
        dist.init_process_group(
            "nccl", f"file://{directory}.{options.pop('tag')}", rank=own, world_size=size
        )
    return train(directory, device="cuda", **options)
