"""A scheduler of a site's own, which sets QUEUE_JOB and has a `queue` command."""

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
        return float(self._ask("left"))

    def cause(self, notice: reprieve.Notice) -> str | None:
        return {"cancelled": "cancellation", "evicted": "preemption"}.get(self._ask("state"))

    @reprieve.hookimpl
    def reprieve_requeue(self, job: reprieve.Job) -> bool | None:
        if job.scheduler != "queue":
            return None
        self._ask("again")
        return True

    def _ask(self, question: str) -> str:
        command = ["queue", question, str(self.job.job_id)]
        return subprocess.check_output(command, text=True, timeout=10).strip()
