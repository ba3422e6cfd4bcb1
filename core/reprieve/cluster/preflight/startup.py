"""The checks that are cheap enough for every start."""

from __future__ import annotations

import os
from pathlib import Path

from reprieve.cluster import clouds
from reprieve.cluster.preflight import filesystem, signal_delivery
from reprieve.cluster.scheduler import BaseScheduler
from reprieve.event import Finding
from reprieve.settings import Settings


def check_machine(settings: Settings, scheduler: BaseScheduler) -> list[Finding]:
    found = signal_delivery.check_timer(settings.grace)
    # On somebody's own machine nobody sends a notice, and /tmp is a fine place for a trial.
    if scheduler.job.scheduler not in (None, "submitit") or clouds.which(settings.cloud):
        found += signal_delivery.check_init()
        if isinstance(settings.directory, Path):
            found += filesystem.check(settings.directory, os.environ)
    return found
