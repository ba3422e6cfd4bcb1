"""Who this process is, in the scheduler's terms and in the launcher's."""

from __future__ import annotations

import attrs


@attrs.frozen(kw_only=True)
class Job:
    """This process's place in its job. Outside a scheduler, `scheduler` and the ids are None."""

    scheduler: str | None = None
    job_id: str | None = None
    array_job_id: str | None = None
    array_task_id: str | None = None
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    node: int = 0
    hosts: tuple[str, ...] = ()
    restart_count: int = 0

    @classmethod
    def current(cls) -> Job:
        """The job that this process's environment describes."""
        from reprieve.schedulers.detect import detect

        return detect()[0]
