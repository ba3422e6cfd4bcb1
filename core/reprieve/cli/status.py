"""`reprieve status`, which sums up a run's attempts and checkpoints.

The status of a run is first built as the object that `--json` prints. The text is made from that
object, so the two cannot disagree.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

import click

from reprieve.checkpoint.folder import RunFolder
from reprieve.checkpoint.history import AttemptOutcome, AttemptRecord, History
from reprieve.checkpoint.manifest import Damaged
from reprieve.cli.common import examples, explained, json_option, line, not_a_run, open_run, table
from reprieve.event import Event
from reprieve.util import threads
from reprieve.util.redact import masked
from reprieve.util.units import show_bytes

_ATTEMPTS_SHOWN = 20
_WARNINGS_SHOWN = 4
_WARNING_KINDS = ("damaged", "save_failed", "inexact", "crash", "hang", "straggler")
_FOLDERS_AT_ONCE = 32

JsonObject = dict[str, Any]


@click.command(
    epilog=examples(
        "reprieve status runs/gpt",
        "reprieve status runs/*",
        "reprieve status s3://bucket/runs/gpt --json",
    )
)
@click.argument("directories", metavar="DIRECTORY...", nargs=-1, required=True)
@json_option
def status(directories: tuple[str, ...], as_json: bool) -> None:
    """Show the state, checkpoints and history of the run in DIRECTORY.

    It says how each attempt ended, and gives the reason if an attempt was not requeued. Several
    folders get a line each, and the exit status is then 1 if any of them cannot be read.
    """
    if len(directories) == 1:
        run = _run_status(directories[0])
        click.echo(json.dumps(run, indent=2) if as_json else "\n".join(map(line, _run_lines(run))))
        return
    # The folders are read in parallel, since each may have to wait for a heartbeat.
    runs = threads.each(_run_status_or_error, directories, _FOLDERS_AT_ONCE)
    if as_json:
        click.echo(json.dumps(runs, indent=2))
    else:
        click.echo("\n".join(map(line, _overview_lines(directories, runs))))
    if any("error" in run for run in runs):
        raise SystemExit(1)


def _run_status_or_error(directory: str) -> JsonObject:
    try:
        return _run_status(directory)
    except click.ClickException as error:
        return {"directory": masked(directory), "error": error.message}


def _run_status(directory: str) -> JsonObject:
    with explained():
        folder = open_run(directory)
        history = History.read_live(folder.storage)
        checkpoints = list(_checkpoint_statuses(folder))
    attempts = [_attempt_status(record) for record in history.attempts]
    if not attempts and not checkpoints:
        raise not_a_run(directory, "no journal and no checkpoint")
    newest = next((checkpoint for checkpoint in checkpoints if not checkpoint["fault"]), {})
    if attempts:
        state = attempts[-1]["outcome"]
    else:
        state = "finished" if newest.get("finished") else "unknown"
    return {
        "directory": str(folder.storage.location),
        "state": state,
        "step": newest.get("step"),
        "checkpoints": checkpoints,
        "attempts": attempts,
        "events": [_event_as_json(event) for event in history.events],
    }


def _checkpoint_statuses(folder: RunFolder) -> Iterator[JsonObject]:
    for name in folder.checkpoints():
        try:
            contents = folder.complete(name).manifest
        except Damaged as fault:
            # A checkpoint that is no longer listed is not damaged. A live run has just pruned it.
            if name in folder.checkpoints():
                yield {"name": name, "fault": str(fault)}
            continue
        yield {
            "name": name,
            "fault": None,
            "time": contents.time,
            "step": contents.step,
            "finished": contents.finished,
            "bytes": contents.size,
        }


def _attempt_status(record: AttemptRecord) -> JsonObject:
    start, end, requeue = record.start, record.end, record.last("requeue")
    outcome = record.outcome.value
    if record.outcome is AttemptOutcome.UNKNOWN:
        # A later release may record an outcome that this one does not know.
        outcome = str(_detail(end, "outcome") or AttemptOutcome.KILLED.value)
    return {
        "number": record.number,
        "began": record.events[0].time,
        "job_id": _detail(record.first("attempt"), "job_id"),
        "first_step": start.step if start else None,
        "last_step": record.last_step,
        "saves": len(record.saves),
        "outcome": outcome,
        "exit_code": _detail(requeue, "exit_code") or _detail(end, "exit_code"),
        "cause": _detail(requeue, "cause"),
        "reason": _detail(end, "reason") or _detail(record.last("notice"), "reason"),
        "steps_lost": _detail(end, "steps_lost"),
        "requeued": _detail(requeue, "done"),
        "not_requeued": _detail(requeue, "reason"),
        "warnings": [
            f"{event.kind.replace('_', ' ')} at step {event.step}: {_detail(event, 'reason')}"
            for event in record.of_kind(*_WARNING_KINDS)
        ],
        "findings": [str(finding) for finding in record.findings],
    }


def _detail(event: Event | None, name: str) -> Any:
    return event.details.get(name) if event else None


def _event_as_json(event: Event) -> JsonObject:
    head = {"kind": event.kind, "time": event.time, "attempt": event.attempt, "step": event.step}
    return {**head, **event.details}


def _run_lines(run: JsonObject) -> Iterator[str]:
    saved = "nothing saved" if run["step"] is None else f"saved at step {run['step']}"
    yield f"{run['directory']}: {run['state']}, {saved}"

    if run["checkpoints"]:
        yield from ("", "Checkpoints")
    for checkpoint in run["checkpoints"]:
        if checkpoint["fault"]:
            summary = f"damaged: {checkpoint['fault']}"
        else:
            summary = f"{_local_time(checkpoint['time'])}  {show_bytes(checkpoint['bytes'])}"
        yield f"  {checkpoint['name']}  {summary}"

    attempts = run["attempts"]
    if not attempts:
        return
    yield from ("", "Attempts")
    if len(attempts) > _ATTEMPTS_SHOWN:
        yield f"  ({len(attempts) - _ATTEMPTS_SHOWN} earlier ones: see --json)"
    for attempt in attempts[-_ATTEMPTS_SHOWN:]:
        yield from _attempt_lines(attempt)

    if findings := attempts[-1]["findings"]:
        yield from ("", "To change")
        yield from (f"  {finding}" for finding in findings)


def _attempt_lines(attempt: JsonObject) -> Iterator[str]:
    steps = "not started"
    if attempt["first_step"] is not None:
        steps = f"steps {attempt['first_step']} to {attempt['last_step']}"
    ending = attempt["outcome"]
    if attempt["reason"]:
        ending += f" ({attempt['reason']})"
    phrases = [steps, ending]
    if attempt["steps_lost"]:
        phrases.append(f"{attempt['steps_lost']} steps lost")
    if attempt["requeued"]:
        phrases.append("requeued")
    yield f"  {attempt['number']:>2}  {_local_time(attempt['began'])}  {', '.join(phrases)}"

    notes = list(attempt["warnings"])
    if len(notes) > _WARNINGS_SHOWN:
        hidden = len(notes) - (_WARNINGS_SHOWN - 1)
        notes[-hidden:] = [f"and {hidden} more warnings"]
    if attempt["not_requeued"]:
        notes.append(f"not requeued: {attempt['not_requeued']}")
    yield from (f"      {note}" for note in notes)


def _overview_lines(directories: Sequence[str], runs: Sequence[JsonObject]) -> list[str]:
    """Return a table of the runs, followed by a line for each folder that could not be read."""
    rows = [["Run", "State", "Step", "Saved", "Attempts", "Last event", ""]]
    errors = []
    for directory, run in zip(directories, runs, strict=True):
        if "error" in run:
            errors.append(f"{run['directory']}: {run['error']}")
        else:
            rows.append(_overview_row(directory, run))
    return [*table(rows), *errors]


def _overview_row(directory: str, run: JsonObject) -> list[str]:
    last_attempt = run["attempts"][-1] if run["attempts"] else {}
    notes = []
    if reason := last_attempt.get("reason"):
        notes.append(str(reason)[:60])
    if last_attempt.get("requeued"):
        notes.append("requeued")
    return [
        directory,
        run["state"],
        str(last_attempt.get("last_step", "-")),
        "-" if run["step"] is None else str(run["step"]),
        str(len(run["attempts"])),
        _local_time(run["events"][-1]["time"]) if run["events"] else "-",
        ", ".join(notes),
    ]


def _local_time(since_epoch: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(since_epoch))
    except (OverflowError, OSError, ValueError):
        return "at an unknown time"
