"""Says what to change, from the figures of a run."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterator

import attrs

from reprieve.checkpoint.event_details import integer_in, number_in, text_in
from reprieve.checkpoint.timing import best_interval
from reprieve.diagnostics.report.summary import RunSummary
from reprieve.diagnostics.report.wording import count
from reprieve.util.units import show_seconds

# A part of the time gets advice if it took this share of the wall time, and `_NOTABLE_S` as well.
_NOTABLE_SHARES = {"redone": 0.05, "saving": 0.05, "hung": 0.02, "starting": 0.1, "waiting": 0.2}
_NOTABLE_S = 5.0
# A save that left less than this share of the grace came too close to the deadline.
_THIN_MARGIN = 0.25
_SHORTEST_SAVE_INTERVAL_S = 10
# The problem and the remedy for each kind of event that is a warning.
_WARNINGS = {
    "save_failed": ("A save failed", "Check the space and the health of the storage."),
    "damaged": ("A checkpoint was damaged", "Run `reprieve verify`, and keep at least two."),
    "straggler": ("A rank was steadily slower than the others", "Look at its loader and its node."),
    "inexact": ("A resume was not bit for bit", "If that matters, remove the cause."),
}


@attrs.frozen(kw_only=True)
class Advice:
    topic: str
    problem: str
    remedy: str  # The page shows text between backquotes as code.
    seconds: float | None = None  # The wall time that the problem has cost.


def advise(run: RunSummary) -> list[Advice]:
    """Return all advice. The parts of the time come first, from the costliest down."""
    return [
        *_on_time(run),
        *_on_notices(run),
        *_on_failures(run),
        *_on_warnings(run),
        *_on_findings(run),
    ]


def _on_time(run: RunSummary) -> Iterator[Advice]:
    # Each rule returns what to call its part of the time in a sentence, and the remedy.
    rules = {"redone": _on_redone, "saving": _on_saving, "hung": _on_hanging}
    if len(run.attempts) > 1:
        rules |= {"starting": _on_starting, "waiting": _on_waiting}
    for part in sorted(rules, key=run.share, reverse=True):
        seconds, share = run.seconds[part], run.share(part)
        if share >= _NOTABLE_SHARES[part] and seconds >= _NOTABLE_S:
            subject, remedy = rules[part](run)
            about = "about " if run.is_estimate(part) else ""
            problem = f"{subject} took {about}{show_seconds(seconds)}, {share:.0%} of the time."
            yield Advice(topic=part, problem=problem, remedy=remedy, seconds=seconds)


def _on_redone(run: RunSummary) -> tuple[str, str]:
    remedy = 'Set `save_every="auto"`'
    if interval := _best_save_interval(run):
        remedy += f"; this rate of failures calls for a save every {show_seconds(interval)}"
    remedy += "."
    if not any(event.details.get("supervised") for event in run.events):
        remedy += " `reprieve run` also keeps snapshots between saves."
    return f"Work that was lost ({count(run.steps_lost, 'step')})", remedy


def _best_save_interval(run: RunSummary) -> float | None:
    """Return the interval that suits the run's saves and failures, if it has had both."""
    costs = [save.held for save in run.saves if save.held is not None]
    if not costs:
        costs = [save.seconds for save in run.saves if save.seconds is not None]
    if not costs or not run.failures:
        return None
    between_failures = (run.seconds["training"] + run.seconds["redone"]) / len(run.failures)
    best = best_interval(statistics.median(costs), between_failures)
    # A save cannot begin until the previous save is over.
    usual_save_s = statistics.median(save.seconds or 0 for save in run.saves)
    return max(best, usual_save_s, _SHORTEST_SAVE_INTERVAL_S)


def _on_saving(run: RunSummary) -> tuple[str, str]:
    held_by_periodic_saves = sum(save.held or 0 for save in run.saves)
    if held_by_periodic_saves > run.seconds["saving"] / 2:
        return "Saving", 'Save less often, or set `save_every="auto"`.'
    return "Saving", "Most of it is at the end of attempts: use faster storage, or longer attempts."


def _on_hanging(run: RunSummary) -> tuple[str, str]:
    # The guard records `longest_step`, and the launcher records `step_s`.
    longest_step = max(
        number_in(event, "longest_step") or number_in(event, "step_s") or 0 for event in run.events
    )
    remedy = "Look at the stacks below. A shorter limit ends a hang sooner"
    if longest_step:
        remedy += f"; the longest step on record took {show_seconds(longest_step)}"
    return "Hanging", f"{remedy}."


def _on_starting(run: RunSummary) -> tuple[str, str]:
    loading = sum(number_in(start, "seconds") or 0 for start in run.of_kind("start"))
    if loading > run.seconds["starting"] / 2:
        remedy = "Most of it is loading the checkpoint: use faster storage, or longer attempts."
    else:
        remedy = "Most of it is not the checkpoint: shorten the imports and the script's set-up."
    return f"Starting {count(len(run.attempts), 'time')}", remedy


def _on_waiting(run: RunSummary) -> tuple[str, str]:
    requeued = {attempt.number for attempt in run.attempts if attempt.record.was_requeued}
    in_queue = sum(
        attempt.seconds["waiting"] for attempt in run.attempts if attempt.number - 1 in requeued
    )
    if in_queue > run.seconds["waiting"] / 2:
        return "The queue", "Ask for fewer nodes or a shorter time, or allow more partitions."
    remedy = (
        "Most of it followed attempts that were not requeued. Start the job with "
        "`reprieve submit`, so that it requeues itself."
    )
    return "Waiting between attempts", remedy


def _on_notices(run: RunSummary) -> Iterator[Advice]:
    remedy = (
        "Get a longer notice from the platform and set `grace` to it, or call "
        "`run.step(save=True)` before a long evaluation."
    )
    if missed := [notice for notice in run.notices if notice.result == "missed"]:
        problem = f"{len(missed)} of {count(len(run.notices), 'notice')} did not lead to a save."
        yield Advice(topic="notice", problem=problem, remedy=remedy)
    close_calls = [
        (notice.margin, notice.grace)
        for notice in run.notices
        if notice.margin is not None
        and notice.grace
        and notice.margin < notice.grace * _THIN_MARGIN
    ]
    if close_calls:
        margin, grace = min(close_calls)
        problem = (
            f"{count(len(close_calls), 'save')} came close to the deadline; the closest left "
            f"{show_seconds(margin)} of {show_seconds(grace)}."
        )
        yield Advice(topic="margin", problem=problem, remedy=remedy)


def _on_failures(run: RunSummary) -> Iterator[Advice]:
    if reasons := [failure.reason for failure in run.failures if failure.kind == "crash"]:
        [(reason, times)] = collections.Counter(reasons).most_common(1)
        if times > 1:
            yield Advice(
                topic="crash",
                problem=f"The same crash came {times} times: {reason or 'no reason is given'}",
                remedy="Fix its cause, since restarts only hide it.",
            )
    if kills := [failure for failure in run.failures if failure.kind == "kill"]:
        yield Advice(
            topic="kill",
            problem=f"A kill ended {count(len(kills), 'attempt')} before a reason was recorded.",
            remedy="Look for a lack of memory or a lost node. `reprieve doctor` checks that "
            "notices get through.",
        )


def _on_warnings(run: RunSummary) -> Iterator[Advice]:
    for kind, (problem, remedy) in _WARNINGS.items():
        events = run.of_kind(kind)
        if not events:
            continue
        latest = events[-1]
        if len(events) > 1:
            problem += f" {len(events)} times, last"
        problem += f" in attempt {latest.attempt}"
        if (rank := integer_in(latest, "rank")) is not None:
            problem += f" (rank {rank})"
        problem += f": {text_in(latest, 'reason') or 'no reason is given'}"
        yield Advice(topic=kind, problem=problem, remedy=remedy)


def _on_findings(run: RunSummary) -> Iterator[Advice]:
    # A finding of an earlier attempt has been fixed, or else the last attempt would have it too.
    for finding in run.attempts[-1].record.of_kind("finding"):
        if problem := text_in(finding, "problem"):
            topic = text_in(finding, "check") or "finding"
            yield Advice(topic=topic, problem=problem, remedy=text_in(finding, "remedy") or "")
