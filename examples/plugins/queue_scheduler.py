"""A plugin for a site's own scheduler, which sets QUEUE_JOB and has a `queue` command.

Use it as `guard(..., plugins=[Queue()])`.
"""

from __future__ import annotations

import os
import subprocess

import reprieve


class Queue:
    @reprieve.hookimpl
    def reprieve_scheduler(self) -> reprieve.Scheduler | None:
        return self if "QUEUE_JOB" in os.environ else None

    @property
    def job(self) -> reprieve.Job:
        return reprieve.Job(scheduler="queue", job_id=os.environ.get("QUEUE_JOB"))

    def time_left(self) -> float | None:
        return float(self._queue("left"))

    def cause(self, notice: reprieve.Notice) -> str | None:
        return {"cancelled": "cancellation", "evicted": "preemption"}.get(self._queue("state"))

    @reprieve.hookimpl
    def reprieve_requeue(self, job: reprieve.Job) -> bool | None:
        if job.scheduler != "queue":
            return None
        self._queue("again")
        return True

    def _queue(self, subcommand: str) -> str:
        command = ["queue", subcommand, str(self.job.job_id)]
        return subprocess.check_output(command, text=True, timeout=10).strip()
