"""`reprieve stop` and `reprieve save`, which ask a live run and wait for the result.

A request is a STOP or SAVE file in the run folder. The run removes the file when it has read it
(`runtime/request_files.py`), and the journal then shows what the run did.
"""

from __future__ import annotations

import time

import click

from reprieve.checkpoint import lock
from reprieve.checkpoint.claim import Claim
from reprieve.checkpoint.event_details import text_in
from reprieve.checkpoint.history import (
    AttemptOutcome,
    AttemptRecord,
    History,
    is_committed_snapshot,
)
from reprieve.checkpoint.storage import Storage
from reprieve.cli.common import Read, examples, explained, line, open_run
from reprieve.errors import ReprieveError
from reprieve.event import Event
from reprieve.util import units

_no_wait_option = click.option(
    "--no-wait", is_flag=True, help="Leave the request, and return at once."
)
_timeout_option = click.option(
    "--timeout",
    type=Read("duration", units.seconds),
    default="10m",
    show_default=True,
    help="How long to wait for the outcome. After that the request still stands.",
)


@click.command(
    epilog=examples("reprieve stop runs/gpt", "reprieve stop s3://bucket/runs/gpt --no-wait")
)
@click.argument("directory")
@_timeout_option
@_no_wait_option
def stop(directory: str, timeout: float, no_wait: bool) -> None:
    """Have the live run in DIRECTORY save and stop, with no requeue.

    It works from any machine that can write to DIRECTORY. To resume, start the job again. The exit
    status is 1 if no run is alive, or if it has not saved and stopped in time.
    """
    _ask(directory, "STOP", None if no_wait else timeout)


@click.command(epilog=examples("reprieve save runs/gpt", "reprieve save runs/gpt --timeout 1h"))
@click.argument("directory")
@_timeout_option
@_no_wait_option
def save(directory: str, timeout: float, no_wait: bool) -> None:
    """Have the live run in DIRECTORY save a checkpoint, and go on.

    It works from any machine that can write to DIRECTORY, and prints the checkpoint's name. The
    exit status is 1 if no run is alive, or if it has not saved in time.
    """
    _ask(directory, "SAVE", None if no_wait else timeout)


def _ask(directory: str, name: str, timeout: float | None) -> None:
    """Send a request, and wait for its result unless `timeout` is None."""
    with explained():
        request = Request.send(open_run(directory).storage, name)
        # If a result follows, standard output holds that result alone.
        click.echo(f"asked the run to {name.lower()}", err=timeout is not None)
        if timeout is not None:
            click.echo(line(request.wait(timeout)))


class Request:
    """A STOP or SAVE file that has been left for the attempt that holds the folder's lock.

    `token` identifies that attempt's claim, and `attempt` is its number in the journal. The attempt
    had written `events_before` events when the request was made.
    """

    def __init__(
        self, storage: Storage, name: str, *, token: object, attempt: int, events_before: int
    ) -> None:
        self._storage = storage
        self._name = name
        self._token = token
        self._attempt = attempt
        self._events_before = events_before
        # How many events the attempt had written when the file was first seen to be gone.
        self._events_when_read: int | None = None

    @classmethod
    def send(cls, storage: Storage, name: str) -> Request:
        """Leave the file `name`, which is STOP or SAVE. Raises ReprieveError if no run is alive."""
        if not lock.is_alive(storage, for_certain=True):
            raise ReprieveError(
                f"no run is alive in {storage.location}, so nothing was asked; `reprieve status` "
                "says how it ended. If it is in a queue, ask its scheduler"
            )
        claim = lock.read_claim(storage)
        history = History.read(storage)
        if history.attempts and _is_same_process(history.attempts[-1], claim):
            attempt, events_before = history.last_attempt, len(history.attempts[-1].events)
        else:
            # The lock's holder has only just started, and is not in the journal yet.
            attempt, events_before = history.last_attempt + 1, 0
        token = claim.get("token")
        # The file names the holder, so that a later attempt drops it. A file that somebody has made
        # by hand is meant for any attempt, and is left as it is.
        if name not in storage.names():
            storage.put(name, lock.request_text(token))
        return cls(storage, name, token=token, attempt=attempt, events_before=events_before)

    def wait(self, timeout: float) -> str:
        """Return what the run has done. Raises ReprieveError unless it did as it was asked."""
        storage = self._storage
        give_up = time.monotonic() + timeout
        while not storage.retry(self._has_attempt_ended):
            if self._name == "SAVE" and (saved := storage.retry(self._look_for_save)):
                return f"saved {text_in(saved, 'checkpoint')}"
            if time.monotonic() > give_up:
                seen = "has not yet seen" if self._is_unread() else "has seen"
                raise ReprieveError(
                    f"after {units.show_seconds(timeout)} the run {seen} the request, and is not "
                    "done. The request stands; see `reprieve status`, or give a longer --timeout"
                )
            time.sleep(storage.poll_interval_s)
        if self._is_unread() and storage.read(self._name, 200) == lock.request_text(self._token):
            storage.remove(self._name)
        return self._result_after_end()

    def _is_unread(self) -> bool:
        return self._name in self._storage.names()

    def _has_attempt_ended(self) -> bool:
        is_replaced = lock.read_claim(self._storage).get("token") != self._token
        return is_replaced or not lock.is_alive(self._storage)

    def _read_record(self) -> AttemptRecord | None:
        return History.read(self._storage).attempt(self._attempt)

    def _look_for_save(self) -> Event | None:
        """Return the save that meets a SAVE request, or None so far. Raises if a save failed."""
        if self._events_when_read is None and self._is_unread():
            return None
        record = self._read_record()
        events = record.events if record else []
        if self._events_when_read is None:
            self._events_when_read = len(events)
        since_request = events[self._events_before :]
        for event in since_request:
            if _is_requested_save(event):
                return event
        # A save that also serves another purpose may be recorded under that other reason. The first
        # save after the file was read may have begun before the request, but the second cannot.
        later_saves = [
            event
            for event in events[self._events_when_read :]
            if event.kind == "save" and not is_committed_snapshot(event)
        ]
        if len(later_saves) >= 2:
            return later_saves[1]
        for event in since_request:
            if event.kind == "save_failed":
                reason = text_in(event, "reason")
                raise ReprieveError(f"a save failed, and training goes on: {reason}")
        return None

    def _result_after_end(self) -> str:
        record = self._read_record()
        if record is None:
            raise self._ended_too_soon(reason=None, last_save=None)
        end = record.end
        if end and record.outcome is AttemptOutcome.FINISHED:
            return f"the run has finished, and is saved at step {end.step}"
        if end and record.outcome is AttemptOutcome.PREEMPTED:
            if self._name == "STOP" and record.was_requeued:
                raise ReprieveError(
                    f"the run stopped at step {end.step} for {text_in(end, 'reason')}, and has "
                    "been requeued; cancel its job, or ask again once it is back"
                )
            return f"stopped, and saved at step {end.step}"
        since_request = record.events[self._events_before :]
        if self._name == "SAVE" and any(map(_is_requested_save, since_request)):
            checkpoint = text_in(record.saves[-1], "checkpoint")
            return f"saved {checkpoint}, and the attempt has since ended"
        cause_of_end = record.failure or end
        reason = text_in(cause_of_end, "reason") if cause_of_end else None
        raise self._ended_too_soon(reason=reason, last_save=record.last("save"))

    def _ended_too_soon(self, *, reason: str | None, last_save: Event | None) -> ReprieveError:
        kept = f"its last save is of step {last_save.step}" if last_save else "it saved nothing"
        return ReprieveError(
            f"the attempt ended before it could {self._name.lower()} as asked "
            f"({reason or 'it was killed'}); {kept}. If the run starts again, ask again"
        )


def _is_same_process(record: AttemptRecord, claim: Claim) -> bool:
    """Return whether the attempt may hold the claim. A missing detail counts as a match."""
    details = record.events[0].details
    return all(details.get(key) in (None, claim.get(key)) for key in ("host", "pid"))


def _is_requested_save(event: Event) -> bool:
    return event.kind == "save" and (text_in(event, "reason") or "").startswith("SAVE file")
