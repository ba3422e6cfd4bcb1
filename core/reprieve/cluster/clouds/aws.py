"""EC2: spot interruptions and rebalance recommendations, through IMDSv2."""

from __future__ import annotations

import time
from datetime import datetime
from typing import Any

from reprieve.cluster.clouds.metadata import Metadata, Unanswered, as_object
from reprieve.notice import Notice

_TOKEN_TTL_S = 21600
_NOTICE_S = 120.0


class AWS:
    name, url, interval_s = "AWS", "http://169.254.169.254", 5.0
    advice = "in a container, set the instance's --http-put-response-hop-limit to 2"

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._token: dict[str, str] | None = None

    def look(self) -> Notice | None:
        action = self._get("spot/instance-action")
        if action is not None:
            if not action.get("action"):
                raise Unanswered("spot/instance-action names no action")
            return Notice("AWS spot interruption", grace=_left(action))
        advice = self._get("events/recommendations/rebalance")
        if advice is not None and advice.get("noticeTime"):
            # Raised risk, and no deadline.
            return Notice("AWS rebalance recommendation", stop=False)
        return None

    def _get(self, path: str, *, renewed: bool = False) -> dict[str, Any] | None:
        if self._token is None:
            self._token = self._new_token()
        try:
            return as_object(self._metadata.text(f"/latest/meta-data/{path}", self._token))
        except Unanswered as error:
            if error.status == 404:
                return None
            if error.status in (None, 401):
                self._token = None
            if error.status == 401 and not renewed:
                return self._get(path, renewed=True)
            raise

    def _new_token(self) -> dict[str, str]:
        headers = {"X-aws-ec2-metadata-token-ttl-seconds": str(_TOKEN_TTL_S)}
        try:
            token = self._metadata.text("/latest/api/token", headers, method="PUT")
        except Unanswered:
            return {}  # an instance may still allow requests without one
        return {"X-aws-ec2-metadata-token": token} if token else {}


def _left(action: dict[str, Any]) -> float:
    try:
        at = datetime.fromisoformat(action["time"].replace("Z", "+00:00"))
        return min(_NOTICE_S, at.timestamp() - time.time())
    except (KeyError, AttributeError, ValueError, OverflowError):
        return _NOTICE_S - 2 * AWS.interval_s
