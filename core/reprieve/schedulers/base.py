"""What the core asks of a scheduler, beyond the requeue hook."""

from __future__ import annotations


class Scheduler:
    """No scheduler: nothing to warn of, and nobody who cancels."""

    def check(self) -> list[str]:
        """Reasons, known at start-up, why a requeue will not work."""
        return []

    def cancelled(self) -> str | None:
        """If somebody has ended this job on purpose, a few words on how."""
        return None
