"""Compute Engine: preemption and host maintenance."""

from __future__ import annotations

from reprieve.cluster.clouds.metadata import MetadataClient, NoUsableReply
from reprieve.notice import Notice

# Maintenance is announced an hour ahead. A minute is taken off, in case the notice is seen late.
_MAINTENANCE_S = 3540.0


class GCP:
    name = "GCP"
    interval_s = 1.0
    advice = "allow this container or VM to reach it"

    def __init__(self, client: MetadataClient) -> None:
        self._client = client

    def most_urgent_event(self) -> Notice | None:
        preempted = self._get("preempted")
        if preempted == "TRUE":
            # The reply has no deadline, and a VM's notice may be set to 30 s or to 120 s. So the
            # `grace` setting applies.
            return Notice("GCP preemption")
        event = self._get("maintenance-event")
        if preempted is None and event is None:
            raise NoUsableReply("it has neither instance/preempted nor instance/maintenance-event")
        if event is None or event == "NONE":
            return None
        if event == "MIGRATE_ON_HOST_MAINTENANCE":
            return Notice("GCP live migration", stop=False)
        # Google's own sources begin this value with TERMINATE in one place and SHUTDOWN in another.
        if event.endswith("_ON_HOST_MAINTENANCE"):
            return Notice("GCP host maintenance", grace=_MAINTENANCE_S)
        raise NoUsableReply("instance/maintenance-event has an unknown value")

    def _get(self, name: str) -> str | None:
        """Return one of the instance's values in capitals, or None if there is no such value."""
        path = f"/computeMetadata/v1/instance/{name}"
        try:
            return self._client.request(path, {"Metadata-Flavor": "Google"}).upper()
        except NoUsableReply as error:
            if error.status == 404:
                return None
            raise
