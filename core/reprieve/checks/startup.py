"""The checks that are cheap enough for every start."""

from __future__ import annotations

import os
from pathlib import Path

from reprieve.checks import processes, storage
from reprieve.findings import Finding
from reprieve.notices import clouds
from reprieve.schedulers.base import BaseScheduler
from reprieve.settings import Settings


def check(settings: Settings, scheduler: BaseScheduler) -> list[Finding]:
    found = scheduler.findings(settings) + processes.check_timer(settings.grace)
    # On somebody's own machine nobody sends a notice, and /tmp is a fine place for a trial.
    if scheduler.job.scheduler not in (None, "submitit") or clouds.which(settings.cloud):
        found += processes.check_init()
        if isinstance(settings.directory, Path):
            found += storage.check(settings.directory, os.environ)
    return found
