"""Reads the place of a run folder as a user gives it: a path, or the URL of an object store."""

from __future__ import annotations

import os
import re
import urllib.parse
from pathlib import Path
from typing import Any


class SecretInUrl(ValueError):
    """The value holds a credential, so the error message must not quote it."""


def location(value: Any) -> Path | str:
    """Return an absolute path, or a normalised URL. Raises ValueError with the remedy."""
    if not isinstance(value, (str, os.PathLike)) or not str(value).strip():
        raise ValueError("give the path of the run's folder, such as 'runs/gpt'")
    match = re.fullmatch(r"([A-Za-z][\w+.-]+)://(.*)", str(value).strip(), re.DOTALL)
    if match is None:
        return _path(value)
    protocol, rest = match[1].lower(), match[2]
    if protocol == "file":
        return location(urllib.parse.unquote(rest))
    if "?" in rest or re.match(r"[^/]*:.*@", rest):
        raise SecretInUrl(
            "a URL with a password or a query would be shown in logs; give credentials through "
            "the environment or the driver's own files"
        )
    if protocol in ("http", "https"):
        raise ValueError("write s3://bucket/run, with the server's address in AWS_ENDPOINT_URL")
    parts = [part for part in rest.split("/") if part]
    if not parts or {".", ".."} & set(parts):
        raise ValueError(f"name a bucket and a folder, as in {protocol}://bucket/runs/gpt")
    return f"{protocol}://{'/'.join(parts)}"


def _path(value: str | os.PathLike[str]) -> Path:
    if re.match(r"(s3a?|gs|gcs):/", str(value), re.IGNORECASE):
        raise ValueError("a URL needs two slashes, and Path() drops one; give it as text")
    path = Path(value)
    try:
        # The path is made absolute now, since a script may change its working directory later.
        return path.expanduser().absolute()
    except RuntimeError:
        raise ValueError(
            f"{path.parts[0]} is not the home folder of any user here; give the full path, or "
            f"write ./{path} for a folder of that name"
        ) from None
