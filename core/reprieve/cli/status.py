"""`reprieve status`: the journal and the checkpoints, summed up."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from reprieve.checkpoint.folder import RunFolder
from reprieve.checkpoint.history import History
from reprieve.checkpoint.manifest import Damaged
from reprieve.event import Event
from reprieve.util.units import show_bytes

_ATTEMPTS_SHOWN = 20


def gather(folder: RunFolder) -> dict[str, Any]:
    source = History.read_live(folder.storage)
    checkpoints: list[dict[str, Any]] = []
    for name in folder.checkpoints():
        try:
            found = folder.complete(name).manifest
        except Damaged as fault:
            if name in folder.checkpoints():  # or else a live run has just pruned it
                checkpoints.append({"name": name, "fault": str(fault)})
            continue
        about = {"step": found.step, "finished": found.finished, "bytes": found.size}
        checkpoints.append({"name": name, "fault": None, "time": found.time, **about})

    events, beats = source.events, source.beats()
    by_attempt: dict[int, list[Event]] = {}
    for event in events:
        by_attempt.setdefault(event.attempt, []).append(event)
    attempts = [_attempt(number, own) for number, own in sorted(by_attempt.items())]
    for attempt in attempts:
        if beat := beats.get(attempt["number"]):
            attempt["last_step"] = max(attempt["last_step"], beat.step)
    if source.alive:
        attempts[-1]["outcome"] = "running"

    newest = next((found for found in checkpoints if not found["fault"]), {})
    state = "finished" if newest.get("finished") else "unknown"
    return {
        "directory": str(folder.storage.location),
        "state": attempts[-1]["outcome"] if attempts else state,
        "step": newest.get("step"),
        "checkpoints": checkpoints,
        "attempts": attempts,
        "events": [
            {"kind": e.kind, "time": e.time, "attempt": e.attempt, "step": e.step, **e.details}
            for e in events
        ],
    }


def _attempt(number: int, events: list[Event]) -> dict[str, Any]:
    last = {event.kind: event for event in events}

    def detail(kind: str, name: str) -> Any:
        return last[kind].details.get(name) if kind in last else None

    return {
        "number": number,
        "began": events[0].time,
        "job_id": detail("attempt", "job_id"),
        "first_step": last["start"].step if "start" in last else None,
        "last_step": max(event.step for event in events),
        "saves": sum(event.kind == "save" for event in events),
        # An attempt that recorded no ending had no chance to.
        "outcome": str(detail("end", "outcome") or "killed"),
        "exit_code": detail("requeue", "exit_code") or detail("end", "exit_code"),
        "cause": detail("requeue", "cause"),
        "reason": detail("end", "reason") or detail("notice", "reason"),
        "steps_lost": detail("end", "steps_lost"),
        "requeued": detail("requeue", "done"),
        "not_requeued": detail("requeue", "reason"),
        "warnings": [
            f"{event.kind.replace('_', ' ')} at step {event.step}: {event.details.get('reason')}"
            for event in events
            if event.kind in ("damaged", "save_failed", "inexact", "crash", "hang", "straggler")
        ],
        "findings": [
            f"{event.details.get('problem')}; {event.details.get('remedy')}"
            for event in events
            if event.kind == "finding"
        ],
    }


def render(status: dict[str, Any]) -> list[str]:
    saved = "nothing saved" if status["step"] is None else f"saved at step {status['step']}"
    lines = [f"{status['directory']}: {status['state']}, {saved}"]
    if status["checkpoints"]:
        lines += ["", "Checkpoints"]
    for found in status["checkpoints"]:
        about = (
            f"damaged: {found['fault']}"
            if found["fault"]
            else f"{_when(found['time'])}  {show_bytes(found['bytes'])}"
        )
        lines.append(f"  {found['name']}  {about}")

    attempts = status["attempts"]
    if attempts:
        lines += ["", "Attempts"]
    if len(attempts) > _ATTEMPTS_SHOWN:
        lines.append(f"  ({len(attempts) - _ATTEMPTS_SHOWN} earlier ones: see --json)")
    for attempt in attempts[-_ATTEMPTS_SHOWN:]:
        first = attempt["first_step"]
        steps = "not started" if first is None else f"steps {first} to {attempt['last_step']}"
        parts = [
            steps,
            attempt["outcome"] + (f" ({attempt['reason']})" if attempt["reason"] else ""),
        ]
        if attempt["steps_lost"]:
            parts.append(f"{attempt['steps_lost']} steps lost")
        if attempt["requeued"]:
            parts.append("requeued")
        lines.append(f"  {attempt['number']:>2}  {_when(attempt['began'])}  {', '.join(parts)}")
        notes = attempt["warnings"]
        notes = notes if len(notes) <= 4 else [*notes[:3], f"and {len(notes) - 3} more warnings"]
        if attempt["not_requeued"]:
            notes = [*notes, f"not requeued: {attempt['not_requeued']}"]
        lines += (f"      {note}" for note in notes)
    if attempts and attempts[-1]["findings"]:
        lines += ["", "To change", *(f"  {finding}" for finding in attempts[-1]["findings"])]
    return lines


def overview(names: Sequence[str], runs: Sequence[dict[str, Any]]) -> list[str]:
    """A line for each run, and then one for each folder that could not be read."""
    rows = [["Run", "State", "Step", "Saved", "Attempts", "Last event", ""]]
    for name, run in zip(names, runs, strict=True):
        if "error" not in run:
            last = run["attempts"][-1] if run["attempts"] else {}
            figures = [last.get("last_step"), run["step"], len(run["attempts"])]
            notes = [last.get("reason"), last.get("requeued") and "requeued"]
            rows.append(
                [
                    *(name, run["state"]),
                    *("-" if figure is None else str(figure) for figure in figures),
                    _when(run["events"][-1]["time"]) if run["events"] else "-",
                    ", ".join(str(note)[:60] for note in notes if note),
                ]
            )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return lines + [f"{run['directory']}: {run['error']}" for run in runs if "error" in run]


def _when(moment: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
    except (OverflowError, OSError, ValueError):
        return "at an unknown time"
