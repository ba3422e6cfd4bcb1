"""The imports that the fork server makes once, for every job."""

import atexit
import contextlib
import gc
import os

import accelerate  # noqa: F401
import datasets  # noqa: F401
import hypothesis  # noqa: F401
import peft  # noqa: F401
import pytest  # noqa: F401
import torch
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.optim
import torch.distributed.tensor.parallel
import torch.utils.tensorboard
import torchdata.stateful_dataloader  # noqa: F401
from transformers import GPT2LMHeadModel, Trainer  # noqa: F401

import reprieve_accelerate  # noqa: F401
import reprieve_lightning  # noqa: F401
import reprieve_torch  # noqa: F401
import reprieve_transformers  # noqa: F401

with contextlib.suppress(ImportError):
    import s3fs  # noqa: F401

os.environ["WANDB_ERROR_REPORTING"] = "false"
import wandb  # noqa: F401

# The first optimizer of a process imports half of torch.
torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])
# A job that collects garbage would otherwise copy every page of all this.
gc.freeze()
atexit.register(gc.unfreeze)  # or Triton reports it all as leaked
