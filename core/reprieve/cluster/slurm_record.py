"""Reads the output of `scontrol show job`, which differs between versions and sites.

A field that is missing or cannot be read counts as unknown, and never stands in the way of a
requeue. The files that the comments cite are those of SchedMD/slurm.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping

import attrs

from reprieve.cluster import sbatch
from reprieve.cluster.hostlist import expand_hosts

# This begins the record of one component of a heterogeneous job (scontrol/info_job.c).
_COMPONENT_START = re.compile(r"^JobId=\d+ HetJobId=\d+ HetJobOffset=(\d+) ", re.MULTILINE)
_ENDING_FIELDS = ("JobState", "Reason", "RunTime", "TimeLimit")


@attrs.frozen
class JobRecord:
    """No property raises, whatever the output was."""

    fields: Mapping[str, str] = attrs.field(factory=dict)

    @classmethod
    def parse(cls, output: str) -> JobRecord:
        # Some values are the user's text, and may look like fields. The job's name comes before
        # JobState, so it is skipped. The others come later, so the first of each name is kept.
        if start := re.search(r"^\s+JobState=", output, re.MULTILINE):
            output = output[start.start() :]
        fields: dict[str, str] = {}
        for name, value in re.findall(r"(?<!\S)(\w+)=(\S*)", output):
            fields.setdefault(name, value)
        return cls(fields)

    @classmethod
    def parse_components(cls, output: str, used: Collection[int]) -> JobRecord:
        """Return the leader's record, with the state and times of the component that ends first.

        The leader's id shows every component of a heterogeneous job, and each reaches a time limit
        of its own (job_mgr.c, `job_time_limit`). Only the leader and those in `used` count.
        """
        _, *parts = _COMPONENT_START.split(output)
        texts = dict(zip(map(int, parts[::2]), parts[1::2], strict=True))
        if 0 not in texts:
            return cls.parse(output)
        records = [cls.parse(texts[offset]) for offset in sorted({0, *used}.intersection(texts))]
        first = min(records, key=lambda record: record._ending_order)
        ending = {name: value for name, value in first.fields.items() if name in _ENDING_FIELDS}
        return cls({**records[0].fields, **ending})

    @property
    def _ending_order(self) -> tuple[bool, bool, float]:
        left = math.inf if self.time_left is None else self.time_left
        return not self.has_timed_out, not self.is_ending, left

    @property
    def state(self) -> str | None:
        return self.fields.get("JobState")

    @property
    def is_ending(self) -> bool:
        # COMPLETING hides why a job is ending (slurm_protocol_defs.c, `job_state_string`).
        return self.state in ("COMPLETING", "CANCELLED", "PREEMPTED")

    @property
    def is_batch_job(self) -> bool:
        # The flag is a count, which grows when a launch fails, and when a job exits during the
        # grace time of a preemption (job_mgr.c, `_job_requeue_op` and `_job_complete`).
        return self.fields.get("BatchFlag", "0") != "0"

    @property
    def is_preempted(self) -> bool:
        # A cluster without preemption does not print the field (scontrol/info_job.c).
        return self.fields.get("PreemptTime", "None") != "None"

    @property
    def has_timed_out(self) -> bool:
        return self.fields.get("Reason") == "TimeLimit" and self.state != "RUNNING"

    @property
    def restarts(self) -> int | None:
        try:
            return int(self.fields["Restarts"])
        except (KeyError, ValueError):
            return None

    @property
    def time_limit(self) -> float | None:
        return self._duration("TimeLimit")

    @property
    def time_left(self) -> float | None:
        # EndTime is of no use, because it is printed without its time zone. RunTime leaves out
        # suspensions, as the limit does, and may be short by up to a second (scontrol/info_job.c).
        if self.time_limit is None:
            return None
        return self.time_limit - (self._duration("RunTime") or 0) - 1

    @property
    def requeue_obstacle(self) -> tuple[str, str] | None:
        """Why Slurm would refuse a requeue, and the remedy (job_mgr.c, `_job_requeue_op`)."""
        if self.fields.get("BatchFlag") == "0":
            return "it is interactive", "use sbatch for a job that is to come back"
        if self.fields.get("Requeue") == "0":
            return "requeueing is turned off for it", "submit it with --requeue"
        return None

    def hosts(self, name: str) -> tuple[str, ...]:
        hostlist = self.fields.get(name, "(null)")
        return () if hostlist == "(null)" else expand_hosts(hostlist)

    def _duration(self, name: str) -> float | None:
        try:
            return sbatch.duration(self.fields.get(name, ""))
        except ValueError:
            return None
