"""Files against their checksums, without loading them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import xxhash

from reprieve.checkpoint.manifest import Damaged
from reprieve.checkpoint.storage import Storage


def chunks(storage: Storage, path: str) -> Iterator[memoryview]:
    """Each is good until the next."""
    room = memoryview(bytearray(1 << 19))
    with storage.reading(path) as file:
        while count := file.readinto(room):
            yield room[:count]


def checksum(storage: Storage, path: str) -> str:
    digest = xxhash.xxh3_128()
    for chunk in chunks(storage, path):
        digest.update(chunk)
    return digest.hexdigest()


def verify(storage: Storage, path: str, entry: Mapping[str, Any]) -> None:
    if storage.retry(lambda: checksum(storage, path)) != entry["xxh3_128"]:
        raise Damaged(f"{path.rpartition('/')[2]} does not match its checksum")
