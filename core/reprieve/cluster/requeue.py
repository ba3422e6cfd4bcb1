"""After a stop: whether another attempt is wanted, and the request for one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from reprieve.checkpoint.journal import Event
from reprieve.cluster import caps, clouds
from reprieve.cluster.scheduler import CANCELLATION
from reprieve.errors import describe
from reprieve.hooks import Plugins
from reprieve.job import Job
from reprieve.notice import REGROUP, Notice
from reprieve.runtime.attempt import Attempt

# Names a file for the script that `reprieve submit` wrote. torchrun hides the exit status from it.
VERDICT_VARIABLE = "_REPRIEVE_VERDICT"


def ask(
    attempt: Attempt, notice: Notice, events: Sequence[Event]
) -> tuple[str | None, bool, str | None]:
    """Returns the stop's cause, whether another attempt will come, and why not."""
    cause, why = _refusal(attempt, notice, events)
    leave_word(again=why is None)
    why = why or call_backend(attempt.plugins, attempt.job, notice)
    return cause, why is None, why


def call_backend(plugins: Plugins, job: Job, notice: Notice) -> str | None:
    """Returns why no other attempt will come, if none will."""
    try:
        done = plugins.hook.reprieve_requeue(job=job, notice=notice)
    except Exception as error:
        return describe(error)
    return None if done else "the requeue backend declined"


def leave_word(*, again: bool | None) -> None:
    """None takes it back."""
    if path := os.environ.get(VERDICT_VARIABLE):
        with contextlib.suppress(OSError):
            Path(path).write_text({True: "again", False: "stop", None: ""}[again])


def _refusal(
    attempt: Attempt, notice: Notice, events: Sequence[Event]
) -> tuple[str | None, str | None]:
    settings, scheduler = attempt.settings, attempt.scheduler
    if notice == REGROUP:
        return None, "the launcher starts the workers again"
    if not notice.requeue:
        return None, f"{notice.reason} asks for no further attempt"
    if not settings.requeue:
        return None, "requeue is turned off"
    if not attempt.plugins.hook.reprieve_requeue.get_hookimpls():
        missing = "requeue backend" if attempt.job.scheduler else "scheduler"
        return None, f"there is no {missing}; run the same command to resume"
    # A job may be cancelled while it is stopping for another reason.
    fatal = [Notice(name) for name in scheduler.fatal if name in attempt.heard]
    cause = scheduler.verdict(fatal[0] if fatal else notice)
    if cause == CANCELLATION:
        return cause, scheduler.how_cancelled
    # A job may be started again and again on a machine that is about to go. That will pass.
    stalled = (
        None if clouds.sent(notice) else caps.stalled(events, attempt.saved_step or 0, settings)
    )
    return cause, caps.exceeded(events, cause, settings) or stalled
