"""The checks of the machine that are cheap enough for every start of a guard."""

from __future__ import annotations

import os
from pathlib import Path

from reprieve.cluster import clouds
from reprieve.cluster.preflight import filesystem, signal_delivery
from reprieve.cluster.scheduler import BaseScheduler
from reprieve.event import Finding
from reprieve.settings import Settings


def check_machine(settings: Settings, scheduler: BaseScheduler) -> list[Finding]:
    """Check that a signal reaches this process in time, and that the run folder will last."""
    findings = signal_delivery.check_timer(settings.grace)
    # On a personal machine nobody sends a notice, and /tmp is a fine place for an experiment. The
    # scheduler "submitit" is submitit's local executor, which runs on such machines.
    is_on_cluster = scheduler.job.scheduler not in (None, "submitit")
    if is_on_cluster or clouds.which(settings.cloud):
        findings += signal_delivery.check_init()
        if isinstance(settings.directory, Path):
            findings += filesystem.check(settings.directory, os.environ)
    return findings
