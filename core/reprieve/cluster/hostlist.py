"""Expands Slurm's short form of a list of nodes."""

from __future__ import annotations

import itertools
import re

from reprieve.errors import ReprieveError

# A mistyped range must not fill the memory.
_MOST_HOSTS = 100_000
# A comma separates two groups, unless it is inside brackets.
_GROUP = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
_BRACKETS = re.compile(r"\[([^\]]*)\]")
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?")


def expand_hosts(hostlist: str) -> tuple[str, ...]:
    """Return the names in a node list. For `r[0-1]n[01-02,09],login` there are seven."""
    hosts: list[str] = []
    try:
        for group in _GROUP.findall(hostlist):
            hosts += _expand_group(group)
            if len(hosts) > _MOST_HOSTS:
                raise ValueError("too many hosts")
    except ValueError:
        raise ReprieveError(f"Slurm's node list {hostlist[:80]!r} cannot be read") from None
    return tuple(hosts)


def _expand_group(group: str) -> list[str]:
    """Return the names in a group such as `r[0-1]n[01-02]`, but stop once there are too many."""
    choices = []
    # The split alternates between literal text and the contents of a pair of brackets.
    for index, piece in enumerate(_BRACKETS.split(group)):
        is_in_brackets = index % 2 == 1
        choices.append(_expand_ranges(piece) if is_in_brackets else [piece])
    combinations = itertools.islice(itertools.product(*choices), _MOST_HOSTS + 1)
    return ["".join(pieces) for pieces in combinations]


def _expand_ranges(ranges: str) -> list[str]:
    """Return the numbers in text such as `01-02,09`. Leading zeros fix a number's width."""
    numbers: list[str] = []
    for text in ranges.split(","):
        match = _RANGE.fullmatch(text)
        if match is None:
            raise ValueError("not a range")
        first, last = int(match[1]), int(match[2] or match[1])
        if last - first > _MOST_HOSTS:
            raise ValueError("too many hosts")
        width = len(match[1])
        numbers += [str(number).zfill(width) for number in range(first, last + 1)]
    return numbers
