"""Reprieve for a training loop that uses Accelerate."""

from reprieve.pytorch.framework import require_extra as _require_extra
from reprieve_accelerate._guard import guard

_require_extra("accelerate")

__all__ = ["guard"]
