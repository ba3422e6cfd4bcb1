"""Reprieve for a training loop that you write yourself."""

from reprieve.pytorch.guard import Loader, Run
from reprieve_torch._guard import guard

__all__ = ["Loader", "Run", "guard"]
