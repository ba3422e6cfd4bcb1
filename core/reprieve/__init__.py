"""Stop a PyTorch training job at any moment, and carry on as if it never had been.

This package holds what plugins and adapters share, and imports no torch. Only the names listed
here are public. Training scripts start from an adapter, such as `reprieve_torch.guard`.
"""

from reprieve.errors import Preempted, ReprieveError
from reprieve.event import Event
from reprieve.hooks import Agreement, CheckpointWriter, Scheduler, hookimpl
from reprieve.job import Job
from reprieve.machine import State
from reprieve.notice import Notice
from reprieve.settings import Settings

__all__ = [
    "Agreement",
    "CheckpointWriter",
    "Event",
    "Job",
    "Notice",
    "Preempted",
    "ReprieveError",
    "Scheduler",
    "Settings",
    "State",
    "hookimpl",
]
