"""Reprieve for a training loop that uses Accelerate."""

import importlib.util

from reprieve.errors import missing_extra

if importlib.util.find_spec("accelerate") is None:
    raise missing_extra("accelerate")

from reprieve_accelerate._guard import guard

__all__ = ["guard"]
