"""Slurm's short form of a list of nodes."""

from __future__ import annotations

import itertools
import re

from reprieve.errors import ReprieveError

_MOST_HOSTS = 100_000


def expand_hosts(hostlist: str) -> tuple[str, ...]:
    """`r[0-1]n[01-02,09],login` as seven names. Leading zeros fix a number's width."""
    problem = ReprieveError(f"Slurm's node list {hostlist[:80]!r} cannot be read")
    hosts: list[str] = []
    for group in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hostlist):
        choices = []
        for index, piece in enumerate(re.split(r"\[([^\]]*)\]", group)):
            options = [] if index % 2 else [piece]
            for span in piece.split(",") if index % 2 else ():
                match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", span)
                if not match or int(match[2] or 0) - int(match[1]) > _MOST_HOSTS:
                    raise problem
                numbers = range(int(match[1]), int(match[2] or match[1]) + 1)
                options += [str(number).zfill(len(match[1])) for number in numbers]
            choices.append(options)
        hosts += map("".join, itertools.islice(itertools.product(*choices), _MOST_HOSTS + 1))
        if len(hosts) > _MOST_HOSTS:
            raise problem
    return tuple(hosts)
