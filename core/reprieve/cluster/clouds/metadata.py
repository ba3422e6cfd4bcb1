"""Requests to a cloud's metadata service. They go through no proxy and follow no redirect."""

from __future__ import annotations

import http.client
import json
from collections.abc import Mapping
from typing import Any

from reprieve.errors import describe

TIMEOUT_S = 2.0
_MOST_BYTES = 1 << 20


class Unanswered(Exception):
    """There was no reply, or none that makes sense."""

    def __init__(self, why: str, status: int | None = None) -> None:
        super().__init__(why)
        self.status = status


class Metadata:
    def __init__(self, url: str) -> None:
        self.url = url
        self._host = url.removeprefix("http://")

    def text(
        self,
        path: str,
        headers: Mapping[str, str],
        *,
        method: str = "GET",
        timeout: float | None = None,
    ) -> str:
        # urllib would read the proxy variables, and a proxy would describe its own machine.
        link = http.client.HTTPConnection(self._host, timeout=timeout or TIMEOUT_S)
        try:
            link.request(method, path, headers=dict(headers))
            reply = link.getresponse()
            body = reply.read(_MOST_BYTES + 1)
        except (OSError, ValueError, http.client.HTTPException) as error:
            # Not a ValueError's own words: they quote the header, which may be a token.
            why = "a malformed exchange" if isinstance(error, ValueError) else describe(error)
            raise Unanswered(f"{path}: {why}") from None
        finally:
            link.close()
        if reply.status != 200:
            raise Unanswered(f"{path}: status {reply.status}", reply.status)
        if len(body) > _MOST_BYTES:
            raise Unanswered(f"{path}: the reply is longer than {_MOST_BYTES} bytes")
        return body.decode("utf-8-sig", errors="replace").strip()


def as_object(text: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise Unanswered("the reply is not a JSON object")
    return found
