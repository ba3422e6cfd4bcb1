"""A run folder on a filesystem, local or shared."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import math
import os
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from reprieve.checkpoint.storage import Storage
from reprieve.errors import ReprieveError
from reprieve.util.linux import LIBC
from reprieve.util.log import log

# NFS may go on denying that a name exists for a minute.
VISIBILITY_S = 90.0

_WRITEBACK_BYTES = 8 << 20
_SYNC_FILE_RANGE_WRITE = 2


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # which cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network filesystems cannot sync a folder, and have no need to.
        if not (error.errno in (errno.EINVAL, errno.ENOTSUP) and path.is_dir()):
            raise
    finally:
        os.close(descriptor)


def _hint(call: str, *arguments: object) -> None:
    """A Linux call that only saves time. A fault that matters shows again in write or fsync."""
    if function := getattr(LIBC, call, None):
        function(*arguments)


class Disk(Storage):
    streams = 4

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.path = path

    def names(self, folder: str = "") -> list[str]:
        try:
            return os.listdir(self.path / folder)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def sizes(self, folder: str, names: Iterable[str]) -> dict[str, int]:
        sizes = {}
        for name in names:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                found = (self.path / folder / name).stat()
                if stat.S_ISREG(found.st_mode):
                    sizes[name] = found.st_size
        return sizes

    def read(self, name: str, most: int | None = None) -> bytes:
        with (self.path / name).open("rb") as file:
            return file.read(most)

    def put(self, name: str, data: bytes) -> None:
        draft = self.path / f".work-draft-{secrets.token_hex(6)}"
        try:
            draft.write_bytes(data)
            os.replace(draft, self.path / name)
        finally:
            draft.unlink(missing_ok=True)

    def create(self, name: str, data: bytes) -> None:
        with self.writing(name, len(data)) as write:
            write(data)

    def remove(self, name: str) -> None:
        path = self.path / name
        if path.is_symlink() or path.is_file():
            path.unlink(missing_ok=True)
        shutil.rmtree(path, ignore_errors=True)

    def reading(self, name: str) -> Any:
        return (self.path / name).open("rb", buffering=1 << 16)

    @contextlib.contextmanager
    def writing(self, name: str, size: int) -> Iterator[Callable[[Any], object]]:
        wide = ctypes.c_int64
        with (self.path / name).open("xb", buffering=1 << 18) as file:
            # Not os.posix_fallocate, which writes every block where the filesystem cannot do it.
            _hint("fallocate", file.fileno(), 0, wide(0), wide(size))
            sent = written = 0

            def write(data: Any) -> None:
                nonlocal sent, written
                written += file.write(data)
                # The disk starts at once, and not only when fsync asks for the whole file.
                if written - sent >= _WRITEBACK_BYTES:
                    span = wide(sent), wide(written - sent)
                    _hint("sync_file_range", file.fileno(), *span, _SYNC_FILE_RANGE_WRITE)
                    sent = written

            yield write
            file.flush()
            os.fsync(file.fileno())

    def reuse(self, old: str, new: str) -> None:
        os.link(self.path / old, self.path / new)

    def await_visible(self, name: str, size: int | None = None) -> None:
        path, began, warned = self.path / name, time.monotonic(), False
        while not (path.exists() and size in (None, path.stat().st_size)):
            waited = time.monotonic() - began
            if waited > VISIBILITY_S:
                raise ReprieveError(
                    f"{path} was written by another rank but is not visible here after "
                    f"{VISIBILITY_S:g} s; put the run folder on a filesystem that all nodes share"
                )
            if waited > 5 and not warned:
                log.warning("waiting for %s, which another rank wrote, to become visible", path)
                warned = True
            time.sleep(0.05)

    def free_bytes(self) -> float:
        with contextlib.suppress(OSError):
            usage = shutil.disk_usage(self.path)
            if usage.total:  # some FUSE mounts report nothing at all
                return usage.free
        return math.inf
