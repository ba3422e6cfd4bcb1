"""Reads the values of options, in a batch script's directives and on its command lines."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

# The options of the `#SBATCH` lines, by their long names. A switch has the value None.
Directives = Mapping[str, str | None]


def integer_flag(words: Sequence[str], *names: str) -> int | None:
    """Return the value of the first flag that has one of `names` and a whole number as its value.

    Each name is a regular expression, in which a hyphen also matches an underscore.
    """
    flags = "|".join(name.replace("-", "[-_]") for name in names)
    match = re.search(rf"(?<!\S)(?:{flags})[= ]?(\d{{1,9}})(?!\S)", " ".join(words))
    return int(match[1]) if match else None
