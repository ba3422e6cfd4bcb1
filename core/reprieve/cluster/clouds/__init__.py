"""Notices from a cloud's metadata service. Off a cloud, nothing is contacted."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import attrs

from reprieve.cluster.clouds.aws import AWS
from reprieve.cluster.clouds.azure import Azure
from reprieve.cluster.clouds.gcp import GCP
from reprieve.cluster.clouds.metadata import Metadata, Unanswered
from reprieve.hooks import hookimpl
from reprieve.notice import Notice, Origin, with_origin
from reprieve.settings import Settings
from reprieve.util.log import log

DMI = Path("/sys/class/dmi/id")

_CLOUDS: dict[str, type[AWS | GCP | Azure]] = {"aws": AWS, "gcp": GCP, "azure": Azure}
# Any Hyper-V guest has Microsoft as its vendor. This tag is Azure's alone.
_AZURE_TAG = "7783-7084-3265-9085-8269-3286-77"
# Clocks differ and notices are best effort, so a save is tried even when the time seems to be up.
_LEAST_GRACE_S = 15.0
_FAILURES_TO_WARN = 3


def _dmi(name: str) -> str:
    with contextlib.suppress(OSError):
        return (DMI / name).read_text(errors="replace").strip().lower()
    return ""


def which(setting: str | None) -> str | None:
    if setting != "auto":
        return setting
    if _dmi("sys_vendor") == "amazon ec2" or "amazon" in _dmi("bios_version"):  # Nitro; Xen
        return "aws"
    if _dmi("product_name") == "google compute engine":  # a Chromebook has the same vendor
        return "gcp"
    return "azure" if _dmi("chassis_asset_tag") == _AZURE_TAG else None


def watch(
    settings: Settings, environ: Mapping[str, str], withdraw: Callable[[str], None]
) -> Watch | None:
    name = which(settings.cloud)
    # The AWS tools' own switch, for sites where the service is blocked.
    blocked = environ.get("AWS_EC2_METADATA_DISABLED", "").strip().lower() == "true"
    if name is None or (name == "aws" and blocked and settings.cloud == "auto"):
        return None
    metadata = Metadata(settings.metadata_url or _CLOUDS[name].url)
    return Watch(_CLOUDS[name](metadata), metadata.url, withdraw)


class Watch:
    """For one rank of each node. `withdraw` is given the reason of an event that has vanished."""

    def __init__(self, cloud: AWS | GCP | Azure, url: str, withdraw: Callable[[str], None]) -> None:
        self._cloud, self._url, self._withdraw = cloud, url, withdraw
        self._last: Notice | None = None
        self._announced: dict[str, float] = {}
        self._next_look = 0.0
        self._failures = 0
        self._warned = False

    @hookimpl
    def reprieve_poll_notice(self) -> Notice | None:
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + self._cloud.interval_s - 0.5
            self.look()
        return self._last

    def look(self) -> Notice | None:
        try:
            found = self._cloud.look()
        except Unanswered as error:
            self._complain(error)
            return self._last  # silence calls nothing off
        self._failures = 0
        if found is not None and found.grace is not None:
            found = attrs.evolve(found, grace=max(_LEAST_GRACE_S, round(found.grace)))
        found = found and with_origin(found, Origin.CLOUD)
        at = math.inf if found is None or not found.stop else time.monotonic() + (found.grace or 0)
        # A cloud reports its most urgent event, so any that was more urgent still has vanished.
        for reason, due in list(self._announced.items()):
            if due < at and reason != (found and found.reason):
                del self._announced[reason]
                self._withdraw(reason)
        if found is not None and found.stop:
            self._announced[found.reason] = at
        self._last = found
        return found

    def _complain(self, error: Unanswered) -> None:
        self._failures += 1
        if self._failures >= _FAILURES_TO_WARN and not self._warned:
            self._warned = True
            log.warning(
                "%s's metadata service at %s gives no usable answer (%s), so its notices may be "
                "missed; %s, or set cloud=None",
                *(self._cloud.name, self._url, error, self._cloud.advice),
            )
