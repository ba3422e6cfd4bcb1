"""Reprieve for a training loop that you write yourself."""

from reprieve.backend.data.loader import Loader
from reprieve.backend.run import Run
from reprieve_torch._guard import guard

__all__ = ["Loader", "Run", "guard"]
