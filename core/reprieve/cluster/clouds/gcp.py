"""Compute Engine: preemption and host maintenance."""

from __future__ import annotations

from reprieve.cluster.clouds.metadata import Metadata, Unanswered
from reprieve.notice import Notice

# An hour, less a minute for not having heard at once.
_MAINTENANCE_S = 3540.0


class GCP:
    # The address behind metadata.google.internal, which a container's resolver may not know.
    name, url, interval_s = "GCP", "http://169.254.169.254", 1.0
    advice = "allow this container or VM to reach it"

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata

    def look(self) -> Notice | None:
        preempted = self._get("preempted")
        if preempted == "TRUE":
            # The reply has no deadline, and the VM's notice may have been set to 30 s or 120 s.
            return Notice("GCP preemption")
        event = self._get("maintenance-event")
        if preempted is None and event is None:
            raise Unanswered("it has neither instance/preempted nor instance/maintenance-event")
        if event in (None, "NONE"):
            return None
        if event == "MIGRATE_ON_HOST_MAINTENANCE":
            return Notice("GCP live migration", stop=False)
        # Its makers spell the other value in more than one way.
        if event and event.endswith("_ON_HOST_MAINTENANCE"):
            return Notice("GCP host maintenance", grace=_MAINTENANCE_S)
        raise Unanswered("instance/maintenance-event has an unknown value")

    def _get(self, name: str) -> str | None:
        path = f"/computeMetadata/v1/instance/{name}"
        try:
            return self._metadata.text(path, {"Metadata-Flavor": "Google"}).upper()
        except Unanswered as error:
            if error.status == 404:
                return None
            raise
