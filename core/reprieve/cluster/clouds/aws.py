"""EC2: spot interruptions and rebalance recommendations, through IMDSv2."""

from __future__ import annotations

import time
from datetime import datetime
from typing import Any

from reprieve.cluster.clouds.metadata import MetadataClient, NoUsableReply, json_object
from reprieve.notice import Notice

# This is the longest life that a token can be given.
_TOKEN_TTL_S = 21600
# EC2 announces an interruption this long before it comes.
_NOTICE_S = 120.0


class AWS:
    name = "AWS"
    interval_s = 5.0
    advice = "in a container, set the instance's --http-put-response-hop-limit to 2"

    def __init__(self, client: MetadataClient) -> None:
        self._client = client
        self._token_headers: dict[str, str] | None = None

    def most_urgent_event(self) -> Notice | None:
        interruption = self._get("spot/instance-action")
        if interruption is not None:
            if not interruption.get("action"):
                raise NoUsableReply("spot/instance-action names no action")
            return Notice("AWS spot interruption", grace=_seconds_until(interruption))
        recommendation = self._get("events/recommendations/rebalance")
        if recommendation is not None and recommendation.get("noticeTime"):
            # An interruption has become more likely, but there is no deadline yet.
            return Notice("AWS rebalance recommendation", stop=False)
        return None

    def _get(self, path: str, *, is_retry: bool = False) -> dict[str, Any] | None:
        """Return an event, or None if there is none. An expired token is renewed once."""
        if self._token_headers is None:
            self._token_headers = self._request_token()
        try:
            reply = self._client.request(f"/latest/meta-data/{path}", self._token_headers)
            return json_object(reply)
        except NoUsableReply as error:
            if error.status == 404:
                return None
            if error.status in (None, 401):
                self._token_headers = None
            if error.status == 401 and not is_retry:
                return self._get(path, is_retry=True)
            raise

    def _request_token(self) -> dict[str, str]:
        """Return the headers that carry a new token, or no headers if there is no token."""
        headers = {"X-aws-ec2-metadata-token-ttl-seconds": str(_TOKEN_TTL_S)}
        try:
            token = self._client.request("/latest/api/token", headers, method="PUT")
        except NoUsableReply:
            return {}  # The instance may still allow requests without a token.
        return {"X-aws-ec2-metadata-token": token} if token else {}


def _seconds_until(interruption: dict[str, Any]) -> float:
    try:
        deadline = datetime.fromisoformat(interruption["time"].replace("Z", "+00:00"))
        return min(_NOTICE_S, deadline.timestamp() - time.time())
    except (KeyError, AttributeError, ValueError, OverflowError):
        # The notice may have been there for a poll or two already.
        return _NOTICE_S - 2 * AWS.interval_s
