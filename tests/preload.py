"""The imports that the fork server makes once, for every job."""

import hypothesis  # noqa: F401
import pytest  # noqa: F401
import torch
import torchdata.stateful_dataloader  # noqa: F401

import reprieve_torch  # noqa: F401

# The first optimizer of a process imports half of torch.
torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])
