"""Limits on requeues, so that a job which cannot get anywhere stops asking."""

from __future__ import annotations

from collections.abc import Sequence

from reprieve.journal import Event
from reprieve.settings import Settings


def exceeded(events: Sequence[Event], saved_step: int, settings: Settings) -> str | None:
    """Why no further attempt should be asked for, if so. `events` include this attempt's."""
    requeues = sum(event.kind == "requeue" and bool(event.details.get("done")) for event in events)
    if settings.max_requeues is not None and requeues >= settings.max_requeues:
        return f"the run has been requeued {requeues} times; raise max_requeues to allow more"

    # An attempt that ended while it was still loading has no "start", and made no progress.
    progressed = [e.attempt for e in events if e.kind == "start" and e.step < saved_step]
    stalled = sum(e.kind == "attempt" and e.attempt > max(progressed, default=0) for e in events)
    if settings.max_stalled_attempts is not None and stalled >= settings.max_stalled_attempts:
        return (
            f"{stalled} attempts in a row saved no new step; give the job more time or more "
            "grace, or raise max_stalled_attempts"
        )
    return None
