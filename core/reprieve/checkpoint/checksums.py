"""The checksums of a checkpoint's files."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import xxhash

from reprieve.checkpoint.manifest import Damaged
from reprieve.checkpoint.storage import Storage


def checksum(chunks: Iterable[Any]) -> str:
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def verify(storage: Storage, path: str, entry: Mapping[str, Any]) -> None:
    """Raise `Damaged` unless the file matches its entry in the manifest. Nothing is loaded."""
    if storage.retry(lambda: checksum(storage.read_chunks(path))) != entry["xxh3_128"]:
        raise Damaged(f"{path.rpartition('/')[2]} does not match its checksum")
