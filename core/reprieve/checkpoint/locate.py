"""From what a user calls the run's folder to its storage."""

from __future__ import annotations

import os
import re
import urllib.parse
from pathlib import Path
from typing import Any

from reprieve.checkpoint.disk import Disk
from reprieve.checkpoint.object_store import Bucket
from reprieve.checkpoint.storage import Storage


class SecretInUrl(ValueError):
    """The value must not be quoted."""


def location(value: Any) -> Path | str:
    """A path, or the text of a URL. Raises ValueError with the remedy."""
    if not isinstance(value, (str, os.PathLike)) or not str(value).strip():
        raise ValueError("give the path of the run's folder, such as 'runs/gpt'")
    match = re.fullmatch(r"([A-Za-z][\w+.-]+)://(.*)", str(value).strip(), re.DOTALL)
    if match is None:
        if re.match(r"(s3a?|gs|gcs):/", str(value), re.IGNORECASE):
            raise ValueError("a URL needs two slashes, and Path() drops one; give it as text")
        # Absolute at once: a script may change its working directory before the first save.
        return Path(value).expanduser().absolute()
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


def storage_at(place: Path | str) -> Storage:
    return Disk(place) if isinstance(place, Path) else Bucket(place)
