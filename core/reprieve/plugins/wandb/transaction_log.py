"""Reads a run's `.wandb` file, which wandb calls its transaction log.

wandb 0.32 has no reader for this file in Python. Its only reader is in the wandb-core service,
which can upload a file or display it, but does not hand the records to a program. The plugin also
has to read a file that a dying service has cut short, and only the tail of a large one.

The file is a LevelDB log after a short file header. It consists of blocks of 32 KiB. A record is
stored as one or more fragments, none of which crosses a block boundary. Each fragment has a header
of a checksum (4 bytes, not verified here), a size (2 bytes) and a type (1 byte).
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 1 << 15
_FRAGMENT_HEADER = struct.Struct("<4xHB")

# The types of fragment. Type 3 is a middle one.
_WHOLE = 1
_FIRST = 2
_LAST = 4


def read_head(path: Path, size: int | None = None) -> Iterator[Any]:
    """Return the complete records in the first `size` bytes of the file, or in all of it."""
    with path.open("rb") as file:
        return _parse(file.read(size), _FILE_HEADER_BYTES)


def read_tail(path: Path, size: int) -> Iterator[Any]:
    """Return the complete records in the blocks that hold the last `size` bytes of the file."""
    first_block = max(0, path.stat().st_size - size) // _BLOCK_BYTES
    if first_block == 0:
        return read_head(path)
    with path.open("rb") as file:
        file.seek(first_block * _BLOCK_BYTES)
        return _parse(file.read(), 0)


def _parse(data: bytes, offset: int) -> Iterator[Any]:
    """Yield the records from `offset` on. `data` must start at a block boundary."""
    from wandb.proto.wandb_internal_pb2 import Record

    # This stays None while the fragments belong to a record that began before `data`.
    fragments: list[bytes] | None = None
    while offset + _FRAGMENT_HEADER.size <= len(data):
        left_in_block = _BLOCK_BYTES - offset % _BLOCK_BYTES
        if left_in_block < _FRAGMENT_HEADER.size:
            offset += left_in_block  # The rest of the block is padding.
            continue
        size, kind = _FRAGMENT_HEADER.unpack_from(data, offset)
        start = offset + _FRAGMENT_HEADER.size
        offset = start + size
        if offset > len(data):
            return  # The last fragment has been cut short.
        if kind in (_WHOLE, _FIRST):
            fragments = []
        if fragments is not None:
            fragments.append(data[start:offset])
            if kind in (_WHOLE, _LAST):
                yield Record.FromString(b"".join(fragments))
