"""Limits on requeues, so that a job which cannot get anywhere stops asking."""

from __future__ import annotations

from collections.abc import Sequence

from reprieve.checkpoint.journal import Event
from reprieve.cluster.scheduler import TIMEOUT
from reprieve.settings import Settings

CAPS = ("requeue", "max_requeues", "max_timeouts", "max_preemptions", "max_stalled_attempts")


def exceeded(events: Sequence[Event], cause: str, settings: Settings) -> str | None:
    """Why no further attempt should be asked for, if the run has had its share."""
    causes = [
        e.details.get("cause") for e in events if e.kind == "requeue" and e.details.get("done")
    ]
    if settings.max_requeues is not None and len(causes) >= settings.max_requeues:
        return f"the run has been requeued {len(causes)} times; raise max_requeues to allow more"
    cap = settings.max_timeouts if cause == TIMEOUT else settings.max_preemptions
    if cap is not None and causes.count(cause) >= cap:
        return f"this is {cause} number {causes.count(cause) + 1}; raise max_{cause}s to allow more"
    return None


def stalled(events: Sequence[Event], saved_step: int, settings: Settings) -> str | None:
    """Why none should be, if the run is getting nowhere. `events` include this attempt's."""
    # An attempt that ended while it was still loading has no "start", and made no progress.
    progressed = [e.attempt for e in events if e.kind == "start" and e.step < saved_step]
    count = sum(e.kind == "attempt" and e.attempt > max(progressed, default=0) for e in events)
    if settings.max_stalled_attempts is not None and count >= settings.max_stalled_attempts:
        return (
            f"{count} attempts in a row saved no new step; give the job more time or more "
            "grace, or raise max_stalled_attempts"
        )
    return None
