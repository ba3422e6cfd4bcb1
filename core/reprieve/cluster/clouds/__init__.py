"""Notices from a cloud's metadata service.

A cloud is recognised by its firmware, so on any other machine nothing is contacted. Each cloud is a
class in a module of its own, which implements `Cloud` and is listed in `_CLOUDS`.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

from reprieve.cluster.clouds.aws import AWS
from reprieve.cluster.clouds.azure import Azure
from reprieve.cluster.clouds.gcp import GCP
from reprieve.cluster.clouds.metadata import DEFAULT_URL, MetadataClient, NoUsableReply
from reprieve.hooks import hookimpl
from reprieve.notice import Notice, Origin, with_grace, with_origin
from reprieve.settings import Settings
from reprieve.util.log import log

DMI = Path("/sys/class/dmi/id")

# Every Hyper-V guest has Microsoft as its vendor, but only Azure's have this asset tag.
_AZURE_TAG = "7783-7084-3265-9085-8269-3286-77"
# Clocks differ and notices are best effort, so a save is tried even when the time seems to be up.
_LEAST_GRACE_S = 15.0
_FAILURES_TO_WARN = 3
# The hook is called about once a second. A request that is due before the next call is made early.
_POLL_EARLY_S = 0.5


class Cloud(Protocol):
    """Reads the events of one cloud."""

    name: str
    interval_s: float  # How often the cloud recommends asking.
    advice: str  # What the user can do if the metadata service does not answer.

    def most_urgent_event(self) -> Notice | None:
        """Return the notice for this machine's most urgent event, or raise `NoUsableReply`."""


_CLOUDS: dict[str, Callable[[MetadataClient], Cloud]] = {"aws": AWS, "gcp": GCP, "azure": Azure}


def _firmware(name: str) -> str:
    with contextlib.suppress(OSError):
        return (DMI / name).read_text(errors="replace").strip().lower()
    return ""


def which(setting: str | None) -> str | None:
    """Return the name of the cloud to watch, given the `cloud` setting."""
    if setting != "auto":
        return setting
    # EC2's Nitro instances name Amazon as the vendor, and its Xen instances in the BIOS version.
    if _firmware("sys_vendor") == "amazon ec2" or "amazon" in _firmware("bios_version"):
        return "aws"
    # The vendor would not do here, because a Chromebook has the same one.
    if _firmware("product_name") == "google compute engine":
        return "gcp"
    if _firmware("chassis_asset_tag") == _AZURE_TAG:
        return "azure"
    return None


def watch(
    settings: Settings, environ: Mapping[str, str], withdraw: Callable[[str], None]
) -> CloudWatcher | None:
    """Return a source of this cloud's notices, or None if there is no cloud to watch."""
    name = which(settings.cloud)
    if name is None:
        return None
    # AWS's own tools obey this variable, which sites set where the service is blocked.
    is_blocked = environ.get("AWS_EC2_METADATA_DISABLED", "").strip().lower() == "true"
    if name == "aws" and is_blocked and settings.cloud == "auto":
        return None
    client = MetadataClient(settings.metadata_url or DEFAULT_URL)
    return CloudWatcher(_CLOUDS[name](client), client.url, withdraw)


class CloudWatcher:
    """A source of notices, which one rank of each node polls.

    When the cloud calls an event off, `withdraw` is given the reason of that event's notice.
    """

    def __init__(self, cloud: Cloud, url: str, withdraw: Callable[[str], None]) -> None:
        self._cloud, self._url, self._withdraw = cloud, url, withdraw
        self._latest: Notice | None = None
        # The deadline of each stop that has been reported and not called off, by its reason.
        self._deadlines: dict[str, float] = {}
        self._next_request_at = 0.0
        self._failures_in_a_row = 0
        self._has_warned = False

    @hookimpl
    def reprieve_poll_notice(self) -> Notice | None:
        if time.monotonic() >= self._next_request_at:
            self._next_request_at = time.monotonic() + self._cloud.interval_s - _POLL_EARLY_S
            self.refresh()
        return self._latest

    def refresh(self) -> Notice | None:
        """Ask the metadata service, and return the notice that is now in force."""
        try:
            notice = self._cloud.most_urgent_event()
        except NoUsableReply as error:
            self._note_failure(error)
            return self._latest  # Only a good reply can call an event off.
        self._failures_in_a_row = 0
        if notice is not None:
            notice = with_origin(notice, Origin.CLOUD)
            if notice.grace is not None:
                notice = with_grace(notice, max(_LEAST_GRACE_S, round(notice.grace)))
        self._update_deadlines(notice)
        self._latest = notice
        return notice

    def _update_deadlines(self, notice: Notice | None) -> None:
        """Record the deadline of `notice`, and withdraw the events that have been called off."""
        deadline, current_reason = math.inf, None
        if notice is not None and notice.stop:
            deadline, current_reason = time.monotonic() + (notice.grace or 0), notice.reason
        # A cloud reports its most urgent event, so any event that was due earlier is gone.
        for reason, due in list(self._deadlines.items()):
            if due < deadline and reason != current_reason:
                del self._deadlines[reason]
                self._withdraw(reason)
        if current_reason is not None:
            self._deadlines[current_reason] = deadline

    def _note_failure(self, error: NoUsableReply) -> None:
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= _FAILURES_TO_WARN and not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s's metadata service at %s gives no usable answer (%s), so its notices may be "
                "missed; %s, or set cloud=None",
                self._cloud.name,
                self._url,
                error,
                self._cloud.advice,
            )
