"""All that a report says of a run, short of advice. `docs/report.md` describes the fields."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import attrs

from reprieve.checkpoint.history import Entry, History, by_attempt, first, number, of_kind
from reprieve.diagnostics.report import time_breakdown
from reprieve.diagnostics.report.time_breakdown import DOUBTS, PARTS, Account


@attrs.frozen(kw_only=True)
class Moment:
    attempt: int
    step: int
    at: float  # in seconds of the run's wall time
    reason: str | None


@attrs.frozen(kw_only=True)
class Heard(Moment):
    """A notice."""

    cause: str | None
    grace: float | None
    result: str  # saved, missed or pending
    saved_after: float | None
    margin: float | None


@attrs.frozen(kw_only=True)
class Stack:
    ranks: Sequence[int]
    lines: Sequence[str]


@attrs.frozen(kw_only=True)
class Failure(Moment):
    kind: str  # crash, hang, kill or cut short
    stacks: Sequence[Stack]
    log: str | None = None


@attrs.frozen(kw_only=True)
class Save(Moment):
    seconds: float | None
    held: float | None
    bytes: int | None
    written: int | None


@attrs.frozen(kw_only=True)
class Estimate:
    why: str
    attempts: Sequence[int]
    parts: Sequence[str]


@attrs.frozen(kw_only=True)
class Figures:
    state: str
    step: int
    wall: float
    seconds: Mapping[str, float]
    goodput: float | None
    goodput_while_running: float | None
    estimates: Sequence[Estimate]
    attempts: Sequence[Account]
    notices: Sequence[Heard]
    failures: Sequence[Failure]
    saves: Sequence[Save]
    entries: Sequence[Entry]

    def is_estimate(self, part: str) -> bool:
        return any(part in estimate.parts for estimate in self.estimates)

    def share(self, part: str) -> float:
        return self.seconds[part] / self.wall if self.wall else 0.0


def _notices(own: Sequence[Entry], account: Account) -> Iterator[Heard]:
    end, requeue = first(own, "end"), first(own, "requeue")
    saves = [save for save in of_kind(own, "save") if not time_breakdown.is_snapshot(save)]
    all_saved = end is not None and (
        account.outcome in time_breakdown.CLEAN or (bool(saves) and end.number("steps_lost") == 0)
    )
    stops = {notice.text("reason") for notice in of_kind(own, "notice")}
    for notice in of_kind(own, "notice", "deadline"):
        later = [save for save in saves if save.at >= notice.at]
        if notice.kind == "deadline":
            safe = later[0] if later else None
        elif all_saved:  # a save in flight may come first; and with no step taken, none is needed
            safe = later[-1] if later else end
        else:  # the kill may have come between the commit and the last word
            safe = next((save for save in later if save.text("reason") in stops), None)
        took, grace = max(0.0, safe.at - notice.at) if safe else None, notice.number("grace")
        cause = requeue.text("cause") if requeue else None
        yield Heard(
            attempt=notice.attempt,
            step=notice.step,
            at=notice.at - account.origin,
            reason=notice.text("reason"),
            cause="advance warning" if notice.kind == "deadline" else cause,
            grace=grace,
            result="saved" if safe else "pending" if account.outcome == "running" else "missed",
            saved_after=took,
            margin=None if grace is None or took is None else grace - took,
        )


def _stacks(entry: Entry) -> list[Stack]:
    if lines := entry.lines(entry.details.get("traceback")):
        rank = entry.whole("rank")
        return [Stack(ranks=[] if rank is None else [rank], lines=lines)]
    pairs, found = entry.details.get("stacks"), []
    for pair in pairs if isinstance(pairs, list) else ():
        if isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], list):
            ranks = [int(rank) for rank in pair[0] if number(rank) is not None]
            found.append(Stack(ranks=ranks, lines=entry.lines(pair[1])))
    return found


def _failures(own: Sequence[Entry], account: Account) -> Iterator[Failure]:
    end, seen = first(own, "end"), of_kind(own, "crash", "hang")
    ended = account.spans[-1].end if account.spans else own[-1].at - account.origin
    for entry in seen:
        stacks = _stacks(entry)
        # The guard's own has the causes too, which a log's last traceback lacks.
        if end and entry is seen[0] and entry.kind == "crash":
            same = end.whole("rank") == entry.whole("rank")
            stacks = (_stacks(end) if same else []) or stacks
        yield Failure(
            kind=entry.kind,
            attempt=entry.attempt,
            step=entry.step,
            at=min(ended, entry.at - account.origin),
            reason=entry.text("reason"),
            stacks=stacks,
            log=entry.text("log"),
        )
    kind = {"crashed": "crash", "killed": "kill", "cut short": "cut short"}.get(account.outcome)
    if kind and not seen:
        yield Failure(
            kind=kind,
            attempt=account.number,
            step=account.last_step,
            at=ended,
            reason=end.text("reason") if end else "it ended with no last word",
            stacks=_stacks(end) if end else [],
        )


def _saves(own: Sequence[Entry], account: Account) -> Iterator[Save]:
    for save in of_kind(own, "save"):
        yield Save(
            attempt=save.attempt,
            step=save.step,
            at=save.at - account.origin,
            reason=save.text("reason"),
            seconds=save.number("seconds"),
            held=save.number("held"),
            bytes=save.whole("bytes"),
            written=save.whole("written"),
        )


def gather(source: History) -> Figures:
    """`source` has at least one event."""
    entries = by_attempt(source.events)
    attempts = time_breakdown.settle(entries, source.beats(), alive=source.alive)
    seconds = {part: sum(each.seconds[part] for each in attempts) for part in PARTS}
    wall, pairs = sum(seconds.values()), list(zip(entries, attempts, strict=True))
    running = sum(spent for part, spent in seconds.items() if part != "waiting")
    started = [each for each in attempts if each.first_step is not None]
    return Figures(
        state=attempts[-1].outcome,
        step=started[-1].last_step - started[-1].steps_lost if started else 0,
        wall=wall,
        seconds=seconds,
        goodput=seconds["training"] / wall if wall else None,
        goodput_while_running=seconds["training"] / running if running else None,
        estimates=[
            Estimate(why=why, attempts=numbers, parts=parts)
            for doubt, (why, parts) in DOUBTS.items()
            if (numbers := [each.number for each in attempts if doubt in each.doubts])
        ],
        attempts=attempts,
        notices=[notice for pair in pairs for notice in _notices(*pair)],
        failures=[failure for pair in pairs for failure in _failures(*pair)],
        saves=[save for pair in pairs for save in _saves(*pair)],
        entries=[entry for own in entries for entry in own],
    )
