"""Shows a failure on the launcher's console, so that the screen ends with its cause."""

from __future__ import annotations

import contextlib
import sys

from reprieve.job import Job
from reprieve.launcher.node_sync import NodeSync
from reprieve.launcher.outcome import Failure, RoundOutcome, show_ranks
from reprieve.util.log import log, printable


def show_failure(outcome: RoundOutcome, next_step: str, job: Job, sync: NodeSync | None) -> None:
    """Show the failure with what the launcher does next, unless node 0 shows it on this screen."""
    # Under a scheduler, as with srun, all nodes share one screen.
    if job.scheduler and sync is not None and sync.node != 0 and not sync.broken:
        return
    log.warning("%s; %s", printable(outcome.reason), next_step)
    if outcome.failure is not None:
        with contextlib.suppress(OSError):
            sys.stderr.write("".join(f"{printable(line)}\n" for line in _details(outcome.failure)))
            sys.stderr.flush()


def _details(failure: Failure) -> list[str]:
    lines = []
    # The stack of the rank to blame is the first in the list, and is shown last.
    for group in reversed(failure.stacks):
        lines.append(f"--- {show_ranks(group.ranks)}, most recent call first")
        lines += group.frames or ["no stack"]
    if failure.log_tail:
        lines.append(f"--- the end of {failure.log}")
        lines += failure.log_tail
    return lines
