"""Where each attempt's time went.

An attempt is cut into spans that follow one another with no gap, so the parts always add up.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import attrs

from reprieve.checkpoint.history import Beat, Entry, first, of_kind

PARTS = ("training", "saving", "starting", "waiting", "redone", "hung")
CLEAN = ("finished", "preempted", "running")
_OUTCOMES = ("finished", "preempted", "cut short", "failed")
_LONGEST_START_S = 30 * 86400.0

# Why a figure is an estimate, and the parts that it touches.
DOUBTS: Mapping[str, tuple[str, Sequence[str]]] = {
    "age": (
        "The journal does not say when the process began, so its start-up counts as waiting, or "
        "not at all.",
        ("starting", "waiting"),
    ),
    "heartbeat": (
        "Killed with no last word, and taken to have ended at its last heartbeat.",
        ("redone", "waiting"),
    ),
    "silence": (
        "Killed with no last word and no heartbeat, and taken to have ended at its last event.",
        ("redone", "waiting"),
    ),
    "pace": (
        "The time of the last step that was kept is worked out from the pace of the steps.",
        ("training", "redone"),
    ),
    "hang": ("A hang is taken to have lasted as long as its limit.", ("hung", "redone")),
    "held": (
        "A save does not say how long it held training, so all of it counts.",
        ("training", "saving"),
    ),
    "clock": ("A time is unusable, or the clock jumps. No time is counted for that.", PARTS),
}


@attrs.frozen(kw_only=True)
class Span:
    """In seconds of the run's wall time. One of training includes the saves that held it."""

    part: str
    begin: float
    end: float


@attrs.frozen(kw_only=True)
class Account:
    number: int
    time: float | None  # when it took the folder
    host: str | None
    job_id: str | None
    world_size: int | None
    outcome: str
    reason: str | None
    first_step: int | None
    last_step: int
    steps_lost: int
    seconds: Mapping[str, float]  # by part; `waiting` is what came before it
    spans: Sequence[Span]
    progress: Sequence[tuple[float, int]]  # wall time and step
    doubts: Sequence[str]
    origin: float  # what to take from an entry's `at` for the wall time


def is_snapshot(save: Entry) -> bool:
    """Such a one is committed by the launcher, long after its step."""
    # A plugin may give its own request the same reason, but that save has held training.
    return save.details.get("reason") == "snapshot" and save.details.get("held") is None


def _held(save: Entry) -> tuple[float, float]:
    """From when to when it kept training waiting."""
    whole, held = save.number("seconds") or 0.0, save.number("held")
    began = save.at - whole
    return began, began + (whole if held is None else min(held, whole))


def _outcome(own: Sequence[Entry], *, alive: bool) -> str:
    end, failure = first(own, "end"), first(own, "crash", "hang")
    said = end.text("outcome") if end else None
    if failure and said in (None, "failed"):
        return "hung" if failure.kind == "hang" else "crashed"
    if end:
        return "crashed" if said == "failed" else said if said and said in _OUTCOMES else "unknown"
    return "running" if alive else "killed"


def _hung_for(own: Sequence[Entry]) -> float:
    hang = first(own, "hang")
    return (hang and hang.number("limit")) or 0.0


def _time_of(step: int, marks: Sequence[tuple[float, int]]) -> float:
    for (since, low), (until, high) in itertools.pairwise(marks):
        if low < step <= high:
            return since + (until - since) * (step - low) / (high - low)
    return marks[0][0] if step <= marks[0][1] else marks[-1][0]


class _Ledger:
    """One attempt. Its times are on the entries' clock. `limit` is when the next took over."""

    def __init__(self, own: Sequence[Entry], beat: Beat | None, limit: float, alive: bool) -> None:
        self.own, self.outcome = own, _outcome(own, alive=alive)
        self.doubts = {"clock"} if any(entry.mistimed for entry in own) else set()
        self.start, self.saves = first(own, "start"), of_kind(own, "save")
        self.last_step = max(beat.step if beat else 0, *(entry.step for entry in own))
        last, final = own[-1], first(own, "end", "crash", "hang")
        self.over = (final or last).at
        if final is None and beat and last.time:
            self.over = min(limit, last.at + max(0.0, beat.time - last.time))
        if self.outcome == "killed":
            self.doubts.add("heartbeat" if beat else "silence")
        # What a launcher saves once the ranks have gone.
        late = sum(save.number("seconds") or 0 for save in self.saves if save.at > self.over)
        self.ended = max(self.over, min(self.over + late, last.at))

    def cut(self, kept: int) -> tuple[dict[str, float], list[tuple[float, int]]]:
        """When each part ends, if steps beyond `kept` are lost; and when some steps were taken."""
        stalled = self.over
        if self.outcome == "hung":
            stalled -= _hung_for(self.own)
            self.doubts.add("hang")
        if self.start is None:
            hung = {"starting": stalled, "hung": self.ended}
            return hung if self.outcome == "hung" else {"starting": self.ended}, []
        began = min(self.start.at, self.over)
        stalled = max(began, stalled)

        def within(at: float) -> float:
            return min(max(at, began), stalled)

        exact = {s.step: within(_held(s)[1]) for s in self.saves if not is_snapshot(s)}
        marks = sorted((at, step) for step, at in exact.items())
        marks = [(began, self.start.step), *marks, (stalled, self.last_step)]
        if self.outcome in CLEAN and kept >= self.last_step:
            useful = stalled
        elif kept <= self.start.step:
            useful = began
        elif kept in exact:
            useful = exact[kept]
        else:
            useful = _time_of(kept, marks)
            self.doubts.add("pace")
        ends = {"starting": began, "training": useful, "redone": stalled, "hung": self.over}
        return ends | {"saving": self.ended}, marks

    def divide(self, spans: Sequence[Span], origin: float) -> dict[str, float]:
        seconds = dict.fromkeys(PARTS, 0.0)
        holds = [_held(save) for save in self.saves]
        if any("held" not in save.details for save in self.saves):
            self.doubts.add("held")
        for span in spans:
            begin, end, held = span.begin + origin, span.end + origin, 0.0
            if span.part in ("training", "redone"):
                held = sum(max(0.0, min(end, b) - max(begin, a)) for a, b in holds)
            held = min(held, span.end - span.begin)
            seconds[span.part] += span.end - span.begin - held
            seconds["saving"] += held
        return seconds


def _kept(ledgers: Sequence[_Ledger]) -> list[int]:
    """For each attempt, the last of its steps that no later one has had to take again."""
    found, resumed = [], None
    for ledger in reversed(ledgers):
        own = [save.step for save in ledger.saves] + [ledger.start.step if ledger.start else 0]
        safe = ledger.last_step if ledger.outcome in CLEAN else max(own)
        found.append(min(ledger.last_step, safe if resumed is None else resumed))
        if ledger.start is not None:
            resumed = ledger.start.step if resumed is None else min(resumed, ledger.start.step)
    return found[::-1]


def settle(
    attempts: Sequence[Sequence[Entry]], beats: Mapping[int, Beat], *, alive: bool
) -> list[Account]:
    limits = [*(own[0].at for own in attempts[1:]), math.inf]
    ledgers = [
        _Ledger(own, beats.get(own[0].attempt), limit, alive and own is attempts[-1])
        for own, limit in zip(attempts, limits, strict=False)
    ]
    accounts: list[Account] = []
    wall, before = 0.0, None
    for ledger, kept in zip(ledgers, _kept(ledgers), strict=True):
        head = ledger.own[0]
        age = head.number("age")
        if age is None or age > _LONGEST_START_S:
            age = 0.0
            ledger.doubts.add("age")
        # A launcher is older than the attempts that it starts again.
        began = max(head.at - age, before.ended if before else -math.inf)
        # Nobody waits for a run that has finished.
        since = before.ended if before and before.outcome != "finished" else began
        ends, marks = ledger.cut(kept)
        origin, spans = since - wall, []
        for part, end in ({"waiting": began} | ends).items():
            if end - origin > wall + 1e-5:
                spans.append(Span(part=part, begin=wall, end=(wall := end - origin)))
        progress = [(at - origin, step) for at, step in marks]
        accounts.append(_account(ledger, kept, spans, progress, origin))
        before = ledger
    return accounts


def _account(
    ledger: _Ledger, kept: int, spans: list[Span], progress: list[tuple[float, int]], origin: float
) -> Account:
    own, start = ledger.own, ledger.start
    told = first(own, "crash", "hang") or first(own, "end") or first(own, "notice")
    seconds = ledger.divide(spans, origin)
    return Account(
        number=own[0].attempt,
        time=own[0].time,
        host=own[0].text("host"),
        job_id=own[0].text("job_id"),
        world_size=own[0].whole("world_size"),
        outcome=ledger.outcome,
        reason=told.text("reason") if told else None,
        first_step=start.step if start else None,
        last_step=ledger.last_step,
        steps_lost=ledger.last_step - max(kept, start.step) if start else 0,
        seconds=seconds,
        spans=spans,
        progress=progress,
        doubts=sorted(ledger.doubts),
        origin=origin,
    )
