"""Azure: Scheduled Events. None is ever acknowledged, as that would start it for every VM in it."""

from __future__ import annotations

import email.utils
import time
from typing import Any

from reprieve.cluster.clouds.metadata import Metadata, Unanswered, as_object
from reprieve.notice import Notice

_HEADERS = {"Metadata": "true"}
_NAME = "/metadata/instance/compute/name?api-version=2021-02-01&format=text"
_EVENTS = "/metadata/scheduledevents?api-version=2020-07-01"
# The first request turns the service on.
_FIRST_TIMEOUT_S = 130.0
# A Freeze is a short pause that keeps memory.
_ENDINGS = ("preempt", "terminate", "redeploy", "reboot")


class Azure:
    name, url, interval_s = "Azure", "http://169.254.169.254", 1.0
    advice = "allow this container or VM to reach it"

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._vm = ""
        self._timeout: float | None = _FIRST_TIMEOUT_S

    def look(self) -> Notice | None:
        self._vm = self._vm or self._metadata.text(_NAME, _HEADERS).lower()
        if not self._vm:
            raise Unanswered("it does not give this VM's name")
        text = self._metadata.text(_EVENTS, _HEADERS, timeout=self._timeout)
        self._timeout = None
        events = as_object(text).get("Events")
        if not isinstance(events, list):
            raise Unanswered("the reply has no list of events")
        ours = [(_left(event), event["EventType"]) for event in events if self._ends_us(event)]
        if not ours:
            return None
        left, kind = min(ours)
        return Notice(f"Azure {kind.lower()} event", grace=left)

    def _ends_us(self, event: Any) -> bool:
        if not isinstance(event, dict) or not isinstance(event.get("Resources"), list):
            return False
        # An availability set has been known to put an underscore before the name.
        names = [str(name).lower().removeprefix("_") for name in event["Resources"]]
        return self._vm in names and str(event.get("EventType")).lower() in _ENDINGS


def _left(event: dict[str, Any]) -> float:
    try:
        return email.utils.parsedate_to_datetime(event["NotBefore"]).timestamp() - time.time()
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        return 0.0  # it is empty once the event has started
