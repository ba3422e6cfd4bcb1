"""Who this process is, in the scheduler's terms and in the launcher's."""

from __future__ import annotations

import os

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
    address: str = "127.0.0.1"  # where the ranks meet
    port: int = 0  # 0: any, as a lone process needs no particular one

    @classmethod
    def current(cls) -> Job:
        """The job that this process's environment describes."""
        from reprieve.cluster.detect import detect

        return detect()[0]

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
