"""The identity of this process: its scheduler's job, and its rank within that job."""

from __future__ import annotations

import os

import attrs


@attrs.frozen(kw_only=True)
class Job:
    """This process's place in its job. Outside a scheduler, `scheduler` and the ids are None."""

    scheduler: str | None = None  # The scheduler's name, such as "slurm".
    job_id: str | None = None
    array_job_id: str | None = None
    array_task_id: str | None = None
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    node: int = 0  # The index of this process's node.
    hosts: tuple[str, ...] = ()
    restart_count: int = 0  # How often the scheduler has started this job again.
    # The ranks meet at this address and port. Port 0 means any free port, which will do for a
    # process that is alone.
    address: str = "127.0.0.1"
    port: int = 0

    @classmethod
    def current(cls) -> Job:
        """Return the job that this process's environment describes."""
        # The import is here because `reprieve.cluster` itself imports this module.
        from reprieve.cluster.detect import detect

        job, _ = detect()
        return job

    def export(self) -> Job:
        """Set the variables that `init_process_group` reads, as torchrun would. Returns `self`."""
        os.environ.update(
            RANK=str(self.rank),
            LOCAL_RANK=str(self.local_rank),
            WORLD_SIZE=str(self.world_size),
            MASTER_ADDR=self.address,
            MASTER_PORT=str(self.port),
        )
        return self
