"""For the authors of plugins: ranks in memory, and the contracts of a writer and an agreement.

Only the names listed here are public. It needs no test framework, and importing it loads no torch.
"""

from reprieve.testing.agreements import check_agreement
from reprieve.testing.ranks import Ranks
from reprieve.testing.writers import check_writer

__all__ = ["Ranks", "check_agreement", "check_writer"]
