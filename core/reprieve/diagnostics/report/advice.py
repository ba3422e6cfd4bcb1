"""What to change, from what the run has shown. The costliest comes first."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterator

import attrs

from reprieve.checkpoint.history import of_kind
from reprieve.checkpoint.timing import best_interval
from reprieve.diagnostics.report.summary import Figures
from reprieve.util.units import show_seconds

# The share of the wall time from which a part is worth a remark, if it is this long too.
_NOTABLE = {"redone": 0.05, "saving": 0.05, "hung": 0.02, "starting": 0.1, "waiting": 0.2}
_LEAST_S = 5.0
_THIN_MARGIN = 0.25  # of the grace
_REMEDIES = {
    "save_failed": ("A save failed", "Check the space and the health of the storage."),
    "damaged": ("A checkpoint was damaged", "Run `reprieve verify`, and keep at least two."),
    "straggler": ("A rank was steadily slower than its peers", "Look at its loader and its node."),
    "inexact": ("A resume was not bit for bit", "If that matters, remove the cause."),
}


@attrs.frozen(kw_only=True)
class Advice:
    topic: str
    problem: str
    remedy: str
    seconds: float | None = None  # of the wall time, that the problem has cost


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _interval_for(run: Figures) -> float | None:
    costs = [s.held for s in run.saves if s.held is not None]
    costs = costs or [s.seconds for s in run.saves if s.seconds is not None]
    if not costs or not run.failures:
        return None
    between = (run.seconds["training"] + run.seconds["redone"]) / len(run.failures)
    wholes = [save.seconds or 0 for save in run.saves]
    return max(best_interval(statistics.median(costs), between), statistics.median(wholes), 10)


def _redone(run: Figures) -> tuple[str, str]:
    steps, best = sum(each.steps_lost for each in run.attempts), _interval_for(run)
    remedy = 'Set `save_every="auto"`'
    remedy += (
        f"; this rate of failures calls for a save every {show_seconds(best)}." if best else "."
    )
    if not any(entry.details.get("supervised") for entry in run.entries):
        remedy += " `reprieve run` also keeps snapshots between saves."
    return f"Work that was lost ({count(steps, 'step')})", remedy


def _saving(run: Figures) -> tuple[str, str]:
    periodic = sum(save.held or 0 for save in run.saves)
    if periodic > run.seconds["saving"] / 2:
        return "Saving", 'Save less often, or set `save_every="auto"`.'
    return "Saving", "Most of it is at the end of attempts: use faster storage, or longer attempts."


def _hung(run: Figures) -> tuple[str, str]:
    longest = max(e.number("longest_step") or e.number("step_s") or 0 for e in run.entries)
    known = f"; the longest step on record took {show_seconds(longest)}" if longest else ""
    return "Hanging", f"Look at the stacks below. A shorter limit ends a hang sooner{known}."


def _starting(run: Figures) -> tuple[str, str]:
    loading = sum(entry.number("seconds") or 0 for entry in of_kind(run.entries, "start"))
    what = f"Starting {count(len(run.attempts), 'time')}"
    if loading > run.seconds["starting"] / 2:
        return what, "Most of it is loading the checkpoint: use faster storage, or longer attempts."
    return what, "Most of it is not the checkpoint: shorten the imports and the script's set-up."


def _waiting(run: Figures) -> tuple[str, str]:
    requeues = of_kind(run.entries, "requeue", "retry")
    asked = {e.attempt for e in requeues if e.kind == "retry" or e.details.get("done") is True}
    queued = sum(each.seconds["waiting"] for each in run.attempts if each.number - 1 in asked)
    if queued > run.seconds["waiting"] / 2:
        return "The queue", "Ask for fewer nodes or a shorter time, or allow more partitions."
    remedy = (
        "Most of it followed attempts with no requeue. A job from `reprieve submit` comes back."
    )
    return "Waiting between attempts", remedy


def _of_time(run: Figures) -> Iterator[Advice]:
    rules = {"redone": _redone, "saving": _saving, "hung": _hung}
    if len(run.attempts) > 1:
        rules |= {"starting": _starting, "waiting": _waiting}
    for part in sorted(rules, key=run.share, reverse=True):
        spent = run.seconds[part]
        if run.share(part) >= _NOTABLE[part] and spent >= _LEAST_S:
            what, remedy = rules[part](run)
            about = "about " * run.is_estimate(part)
            problem = (
                f"{what} took {about}{show_seconds(spent)}, {run.share(part):.0%} of the time."
            )
            yield Advice(topic=part, problem=problem, remedy=remedy, seconds=spent)


def _of_notices(run: Figures) -> Iterator[Advice]:
    remedy = (
        "Get a longer notice from the platform and set `grace` to it, or call "
        "`run.step(save=True)` before a long evaluation."
    )
    if missed := sum(notice.result == "missed" for notice in run.notices):
        problem = f"{missed} of {count(len(run.notices), 'notice')} did not lead to a save."
        yield Advice(topic="notice", problem=problem, remedy=remedy)
    margins = [(n.margin, n.grace) for n in run.notices if n.margin is not None and n.grace]
    if thin := [pair for pair in margins if pair[0] < pair[1] * _THIN_MARGIN]:
        margin, grace = min(thin)
        problem = (
            f"{count(len(thin), 'save')} came close to the deadline; the closest left "
            f"{show_seconds(margin)} of {show_seconds(grace)}."
        )
        yield Advice(topic="margin", problem=problem, remedy=remedy)


def _of_failures(run: Figures) -> Iterator[Advice]:
    crashes = collections.Counter(f.reason for f in run.failures if f.kind == "crash")
    for reason, times in crashes.most_common(1):
        if times > 1:
            problem = f"The same crash came {times} times: {reason or 'no reason is given'}"
            yield Advice(topic="crash", problem=problem, remedy="Mend it: restarts only hide it.")
    if kills := sum(failure.kind == "kill" for failure in run.failures):
        yield Advice(
            topic="kill",
            problem=f"{count(kills, 'attempt')} ended with no last word.",
            remedy="Look for a lack of memory or a lost node. `reprieve doctor` checks that "
            "notices get through.",
        )


def _of_warnings(run: Figures) -> Iterator[Advice]:
    for kind, (what, remedy) in _REMEDIES.items():
        if found := of_kind(run.entries, kind):
            times = f" {len(found)} times, last" if len(found) > 1 else ""
            rank = found[-1].whole("rank")
            where = f"in attempt {found[-1].attempt}" + ("" if rank is None else f" (rank {rank})")
            problem = f"{what}{times} {where}: {found[-1].text('reason') or 'no reason is given'}"
            yield Advice(topic=kind, problem=problem, remedy=remedy)
    # Those of earlier attempts have been dealt with, or else they would have come again.
    for entry in of_kind(run.entries, "finding"):
        if entry.attempt == run.attempts[-1].number and (said := entry.text("problem")):
            topic = entry.text("check") or "finding"
            yield Advice(topic=topic, problem=said, remedy=entry.text("remedy") or "")


def advise(run: Figures) -> list[Advice]:
    return [*_of_time(run), *_of_notices(run), *_of_failures(run), *_of_warnings(run)]
