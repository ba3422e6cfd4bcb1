"""When a worker has taken too long, which rank the others wait for, and which is always slow."""

from __future__ import annotations

import collections
import itertools
import math
import re
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from reprieve.cluster.worker_status import Phase

FLAGS = {
    Phase.STARTUP: "startup-timeout",
    Phase.STEP: "step-timeout",
    Phase.SAVE: "save-timeout",
    Phase.EVALUATION: "eval-timeout",
}
DEFAULT_S = {Phase.STARTUP: 1800, Phase.STEP: 300, Phase.SAVE: 1800, Phase.EVALUATION: 3600}
_LEAST_S = {Phase.STARTUP: 600, Phase.STEP: 60, Phase.SAVE: 120, Phase.EVALUATION: 600}
_MARGIN = 5
_STEPS_TO_LEARN = 100
_WAITING = re.compile(r"/torch/(distributed|autograd|nn/parallel)/|/reprieve/|/threading\.py")
_STACKS_SHOWN, _FRAMES_SHOWN, _INNERMOST = 8, 20, 4


class Limits:
    """`given` are the user's, or None. The others follow the longest time that has been seen."""

    def __init__(self, given: Mapping[Phase, float | None]) -> None:
        self._given = given
        self.longest: dict[str, float] = {}
        self.hung_at = -1  # the step of the last hang

    def remember(self, longest: Mapping[str, float], hung_at: int) -> None:
        for name, seconds in longest.items():
            self.longest[name] = max(seconds, self.longest.get(name, 0))
        self.hung_at = max(self.hung_at, hung_at)

    def learn(self, phase: Phase, seconds: float) -> None:
        # A guard reports its whole saves. A pause between passes is no evaluation to go by.
        if phase in (Phase.STARTUP, Phase.STEP) or (phase is Phase.EVALUATION and seconds > 10):
            self.remember({phase.name.lower(): round(seconds, 1)}, -1)

    def of(self, phase: Phase, step: int) -> float:
        if phase is Phase.PLUGIN:  # nothing is learned of these, as they are rare
            long = self._given[Phase.EVALUATION] or DEFAULT_S[Phase.EVALUATION]
            return max(long, self.of(Phase.STEP, step))
        if (given := self._given[phase]) is not None:
            return given
        seen = self.longest.get(phase.name.lower())
        # A learned limit may have taken a rare, slow step for a hang. It gets the default's time.
        doubtful = seen is None or self.hung_at >= (0 if phase is Phase.STARTUP else step)
        doubtful = doubtful or (phase is Phase.STEP and step < _STEPS_TO_LEARN)
        return max((DEFAULT_S if doubtful else _LEAST_S)[phase], _MARGIN * (seen or 0))


class Watch:
    """Of one worker."""

    def __init__(self, limits: Limits, now: float) -> None:
        self._limits = limits
        self._state: tuple[object, Phase] = (None, Phase.STARTUP)
        self._since = now

    def rest(self) -> None:
        """The worker is between guards."""
        self._state = (None, Phase.OUTSIDE)

    def overdue(
        self, now: float, progress: object, step: int, phases: Collection[Phase]
    ) -> tuple[Phase, float] | None:
        """`phases` are all ranks'. One that waits for another's evaluation is not hung."""
        phase = max(phases, key=lambda each: (self._limits.of(each, step), each))
        # Start-up is one stretch, whatever it loads on the way.
        state = (None if phase is Phase.STARTUP else progress, phase)
        if state != self._state:
            self._limits.learn(self._state[1], now - self._since)
            self._state, self._since = state, now
        limit = self._limits.of(phase, step)
        return (phase, limit) if now - self._since > limit else None


def main_thread(dump: str) -> list[str]:
    """The lines of the last thread in what faulthandler has written, innermost first."""
    lines = re.split(r"(?m)^(?:Current t|T)hread 0x.*\n", dump)[-1].splitlines()
    frames = [
        line.strip() for line in lines if not re.search(r"fork_server\.py|<frozen |^\s*$", line)
    ]
    # Past the first few, the script's own frames say more than a library's.
    kept = [f if i < _INNERMOST or "-packages/" not in f else "..." for i, f in enumerate(frames)]
    return [frame for frame, _ in itertools.groupby(kept)][:_FRAMES_SHOWN]


def culprit(ranks: Sequence[Mapping[str, Any]]) -> tuple[list[int], str] | None:
    """The ranks that the others wait for, and how that shows."""

    def behind(name: str) -> list[Mapping[str, Any]]:
        least = min(each[name] for each in ranks)
        return [each for each in ranks if each[name] == least]

    stacks = collections.Counter(str(each["stack"]) for each in ranks)
    signs = {
        "has been stopped by a signal": [each for each in ranks if each["stopped"]],
        "holds the GIL": [each for each in ranks if each["silent"]],
        "has not come to their collective": behind("collectives"),
        "has taken the fewest steps": behind("steps"),
        "is not waiting for any other": [
            each for each in ranks if each["stack"] and not _WAITING.search(each["stack"][0])
        ],
        "is somewhere else": [e for e in ranks if stacks[str(e["stack"])] < max(stacks.values())],
    }
    for sign, found in signs.items():
        if 0 < len(found) < len(ranks):
            return [each["rank"] for each in found], sign
    return None


def by_stack(ranks: Sequence[Mapping[str, Any]], first: Collection[int]) -> list[list[Any]]:
    """Pairs of ranks and the stack that they share. Each rank's log has its own in full."""
    groups: dict[tuple[str, ...], list[int]] = {}
    for each in sorted(ranks, key=lambda each: each["rank"] not in first):
        groups.setdefault(tuple(each["stack"]), []).append(each["rank"])
    return [[members, list(stack)] for stack, members in groups.items()][:_STACKS_SHOWN]


class Stragglers:
    """Ranks in step take equally long. The slow one is the one that does not wait."""

    SAMPLES, WINDOWS = 50, 4

    def __init__(self) -> None:
        self._before: dict[int, tuple[int, int]] = {}
        self._streaks: collections.Counter[int] = collections.Counter()
        self._named: set[int] = set()

    def look(self, counts: Mapping[int, tuple[int, int]]) -> list[tuple[int, float, float]]:
        """`counts`: each rank's samples, and those in which it was at work of its own.

        Returns the ranks that have now been slow for long enough, with their share and the usual.
        """
        spans = {rank: counts[rank][0] - self._before.get(rank, (math.inf,))[0] for rank in counts}
        if len(counts) < 2 or 0 <= min(spans.values()) < self.SAMPLES:
            return []
        before, self._before = self._before, dict(counts)
        if min(spans.values()) < 0:
            return []  # these workers are new
        shares = {rank: (counts[rank][1] - before[rank][1]) / spans[rank] for rank in counts}
        usual, found = statistics.median_low(shares.values()), []
        for rank, share in shares.items():
            slow = share > max(usual + 0.25, usual * 1.5)
            self._streaks[rank] = self._streaks[rank] + 1 if slow else 0
            if self._streaks[rank] >= self.WINDOWS and rank not in self._named:
                self._named.add(rank)
                found.append((rank, share, usual))
        return found
