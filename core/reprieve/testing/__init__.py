"""Helps the authors of plugins to test them.

`Ranks` runs a job in memory, under a fake clock. `check_writer` and `check_agreement` test that a
checkpoint writer or an agreement keeps its contract. Only these three names are public. The package
needs no test framework, and importing it does not import torch.
"""

from reprieve.testing.agreements import check_agreement
from reprieve.testing.ranks import Ranks
from reprieve.testing.writers import check_writer

__all__ = ["Ranks", "check_agreement", "check_writer"]
