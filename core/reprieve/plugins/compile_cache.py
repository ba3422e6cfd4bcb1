"""Keeps Inductor's and Triton's caches with the run, so that another node need not compile again.

Neither cache is safe on a network filesystem, so the ranks compile into a folder on their node. The
files that are new there are packed into an archive in the run folder:

    compile-cache/<name>.zip        An archive. Its name is a hash of its list of files, so nodes
                                    that have compiled the same things store them only once.
    compile-cache/node-<n>/<name>   An empty file, which says that node n needs that archive.

A failure here costs a compilation and a warning, and never the run.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import io
import json
import os
import struct
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path

from reprieve import dry_run
from reprieve.checkpoint.locate import storage_at
from reprieve.checkpoint.storage import Storage
from reprieve.errors import describe
from reprieve.event import Finding
from reprieve.hooks import hookimpl
from reprieve.job import Job
from reprieve.plugins import artifacts
from reprieve.settings import Settings
from reprieve.util import threads
from reprieve.util.files import TEMPORARY, atomic_path
from reprieve.util.log import log

FOLDER = "compile-cache"
# The variable that places each compiler's cache, and that cache's name in the node's folder.
_SUBFOLDERS = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}
# Triton's indexes hold absolute paths. In an archive, this text stands for the node's folder.
_ROOT_PLACEHOLDER = b"<reprieve compile cache>"

_ELF_MAGIC = b"\x7fELF"
_ELF_HEADER_BYTES = 64
_ELF_SECTION_TABLE_FIELDS_AT = 40


def _is_temporary(name: str) -> bool:
    """Whether this is a compiler's lock or draft, or a draft that a killed `restore` has left."""
    return name.endswith((".lock", ".tmp")) or "/tmp." in name or f"/{TEMPORARY}" in name


def _is_complete(name: str, data: bytes) -> bool:
    """Whether the compiler has finished writing this file.

    Libraries and object files are the only files that are not renamed into place. Their ELF header
    is written last, and points to a table of sections that must lie within the file.
    """
    if not name.endswith((".so", ".o")):
        return True
    if len(data) < _ELF_HEADER_BYTES or not data.startswith(_ELF_MAGIC):
        return False
    offset, entry_size, entries = struct.unpack_from("=Q10xHH", data, _ELF_SECTION_TABLE_FIELDS_AT)
    table_end: int = offset + entry_size * entries
    return 0 < table_end <= len(data)


def _files_in_archive(packed: bytes) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the contents of each file. Any damage raises ValueError.

    zipfile reports damage with many classes. One is OSError, which would pass for a storage fault.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            for name in archive.namelist():
                yield name, archive.read(name)
    except Exception as error:
        raise ValueError(describe(error)) from error


class Cache:
    """Copies files between the run folder and `root`, which all ranks of one node share."""

    def __init__(self, root: Path, storage: Storage, node: int) -> None:
        self._root = root
        self._storage = storage
        self._node_folder = f"{FOLDER}/node-{node}"

    @contextlib.contextmanager
    def _locked_index(self) -> Iterator[dict[str, list[str]]]:
        """Yield the files of each archive that this node has packed or unpacked.

        Changes to the dict are written back. Only one rank at a time is inside the block.
        """
        with (self._root / "ledger").open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            try:
                index = json.load(file)
            except ValueError:
                index = {}
            try:
                yield index
            finally:
                file.truncate(0)
                json.dump(index, file)
                file.flush()
                # Closing would not unlock the file if a loader's worker has been forked meanwhile.
                fcntl.flock(file, fcntl.LOCK_UN)

    def restore(self) -> int:
        """Unpack this node's archives, or else node 0's, and return how many files they hold."""
        archives = self._storage.names(self._node_folder) or self._storage.names(f"{FOLDER}/node-0")
        with self._locked_index() as index:
            # If archives have been removed from the run folder, their files must be packed again.
            for archive in index.keys() - archives:
                del index[archive]
            for archive in archives:
                # A cleaner of temporary files may have removed some of what was unpacked.
                if archive in index and self._has_all(index[archive]):
                    continue
                index.pop(archive, None)
                try:
                    index[archive] = self._unpack(archive)
                except (FileNotFoundError, ValueError) as error:
                    self._discard(archive, error)
            return sum(len(files) for files in index.values())

    def _has_all(self, files: list[str]) -> bool:
        return all((self._root / file).exists() for file in files)

    def _unpack(self, archive: str) -> list[str]:
        packed = self._storage.retry(lambda: self._storage.read(f"{FOLDER}/{archive}.zip"))
        names = []
        for name, data in _files_in_archive(packed):
            parts = name.split("/")
            if parts[0] not in _SUBFOLDERS.values() or ".." in parts:
                raise ValueError(f"it holds {name!r}, which is outside the caches")
            path = self._root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_path(path) as draft:
                draft.write_bytes(data.replace(_ROOT_PLACEHOLDER, bytes(self._root)))
            names.append(name)
        return names

    def _discard(self, archive: str, error: Exception) -> None:
        """Remove an unusable archive, so that `publish` can write a sound one of the same name."""
        name = f"{FOLDER}/{archive}.zip"
        log.warning("%s cannot be used, so its code is compiled again: %s", name, describe(error))
        self._storage.remove(name)
        self._storage.remove(f"{self._node_folder}/{archive}")

    def publish(self) -> None:
        """Pack the files that are in no archive yet, and store them in the run folder."""
        with self._locked_index() as index:
            archived = {file for files in index.values() for file in files}
            files, packed = self._pack_all_but(archived)
            if not files:
                return
            archive = hashlib.sha256("\0".join(files).encode()).hexdigest()[:24]
            if not self._storage.sizes(FOLDER, [f"{archive}.zip"]):
                artifacts.require_space(self._storage, len(packed))
                self._put(FOLDER, f"{archive}.zip", packed)
            # The earlier archives are listed too, since they may have come from node 0's list.
            for needed in (*index, archive):
                self._put(self._node_folder, needed, b"")
            index[archive] = files

    def _pack_all_but(self, archived: set[str]) -> tuple[list[str], bytes]:
        """Return the names of the new, complete files, and a zip archive of them."""
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for path in sorted(self._root.glob("*/**/*")):
                name = path.relative_to(self._root).as_posix()
                if name in archived or _is_temporary(name):
                    continue
                try:
                    data = path.read_bytes()
                except (FileNotFoundError, IsADirectoryError):
                    continue
                if name.endswith(".json"):
                    data = data.replace(bytes(self._root), _ROOT_PLACEHOLDER)
                if _is_complete(name, data):
                    archive.writestr(name, data)
        return archive.namelist(), packed.getvalue()

    def _put(self, folder: str, name: str, data: bytes) -> None:
        self._storage.make_folder(folder)
        self._storage.retry(lambda: self._storage.put(f"{folder}/{name}", data))


def _make_local_folder(directory: Path | str) -> Path:
    """Return this user's folder on this node for the run in `directory`, and make it if need be."""
    chosen_by_user = [os.environ[name] for name in _SUBFOLDERS if os.environ.get(name)]
    parent = chosen_by_user[0] if chosen_by_user else tempfile.gettempdir()
    identity = f"{os.getuid()} {os.uname().nodename} {directory}"
    digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
    root = Path(parent).absolute() / f"reprieve-{digest}"
    root.mkdir(0o700, parents=True, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise PermissionError(
            f"{root} belongs to another user, and code would be loaded from it; set "
            "TORCHINDUCTOR_CACHE_DIR to a folder of your own"
        )
    return root


class Plugin:
    def __init__(self, settings: Settings) -> None:
        self._final_publish_s = settings.grace / 4
        self._cache: Cache | None = None
        self._original_variables: dict[str, str | None] = {}
        self._publisher: threading.Thread | None = None
        self._start_step = 0

    @hookimpl
    def reprieve_on_start(self, settings: Settings, job: Job, step: int) -> None:
        # Every dry run has a new run folder, so each would start with an empty cache.
        if dry_run.scratch():
            return
        self._start_step = step
        try:
            self._open(settings, job)
        except Exception as error:
            log.warning("the compile cache cannot be used: %s", describe(error))

    def _open(self, settings: Settings, job: Job) -> None:
        root = _make_local_folder(settings.directory)
        for variable, subfolder in _SUBFOLDERS.items():
            self._original_variables[variable] = os.environ.get(variable)
            os.environ[variable] = str(root / subfolder)
        self._cache = Cache(root, storage_at(settings.directory), job.node)
        count = self._cache.restore()
        if count and job.rank == 0:
            log.info("the compile cache has %d files of earlier attempts", count)

    def _publish(self) -> None:
        if self._cache is None:
            return
        try:
            self._cache.publish()
        except Exception as error:
            log.warning("the compile cache cannot be kept: %s", describe(error))

    @hookimpl
    def reprieve_on_step(self, step: int) -> int:
        """Publish after 1, 2, 4, ... steps of the attempt, since most compiling happens early."""
        steps_taken = step - self._start_step
        is_publishing = self._publisher is not None and self._publisher.is_alive()
        if steps_taken > 0 and not is_publishing:
            self._publisher = threads.start("compile-cache", self._publish)
        return step + max(1, steps_taken)

    @hookimpl
    def reprieve_on_end(self) -> None:
        threads.within(self._final_publish_s, self._publish)
        for variable, value in self._original_variables.items():
            if value:
                os.environ[variable] = value
            else:
                os.environ.pop(variable, None)


def check(settings: Settings) -> list[Finding]:
    return []
