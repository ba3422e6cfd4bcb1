"""Opens the storage and the run folder at a location. This is the one place that picks the kind."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path

from reprieve.checkpoint.bucket_folder import BucketFolder
from reprieve.checkpoint.disk import Disk
from reprieve.checkpoint.disk_folder import DiskFolder
from reprieve.checkpoint.folder import RunFolder
from reprieve.checkpoint.object_store import Bucket
from reprieve.checkpoint.storage import Storage


def run_folder(place: Path | str, deadline: Callable[[], float] = lambda: math.inf) -> RunFolder:
    """`place` is what `util.location` returns. No request is retried after `deadline()`."""
    if isinstance(place, Path):
        return DiskFolder(Disk(place))
    return BucketFolder(Bucket(place, deadline))


def storage_at(place: Path | str) -> Storage:
    return run_folder(place).storage
