"""Keeps Inductor's and Triton's caches with the run.

Neither is safe on a network filesystem, so the ranks compile into a folder on their node. What is
new there goes to the run as an archive, which is named for its list of files: nodes that have
compiled the same store it once. A note for each node says which archives it needs.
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
from collections.abc import Callable, Iterator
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
from reprieve.util.log import log

FOLDER = "compile-cache"
_VARIABLES = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}
_ROOT = b"<reprieve compile cache>"  # Triton's indexes hold absolute paths


def _is_whole(name: str, data: bytes) -> bool:
    """A library is the one kind of file that is not renamed into place. Its header comes last."""
    if not name.endswith((".so", ".o")):
        return True
    if len(data) < 64 or data[:4] != b"\x7fELF":
        return False
    table, size, count = struct.unpack_from("=Q10xHH", data, 40)
    return bool(0 < table + size * count <= len(data))


def _members(packed: bytes) -> Iterator[tuple[str, bytes]]:
    """Any damage is a ValueError. zipfile has many errors for it, and OSError is one."""
    try:
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            for name in archive.namelist():
                yield name, archive.read(name)
    except Exception as error:
        raise ValueError(describe(error)) from error


class Cache:
    """`root` is on this node, and all its ranks share it."""

    def __init__(self, root: Path, storage: Storage, node: int) -> None:
        self._root, self._storage, self._node = root, storage, node

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[dict[str, list[str]]]:
        """The files of each archive that this node has packed or unpacked. One rank at a time."""
        with (self._root / "ledger").open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            try:
                ledger = json.load(file)
            except ValueError:
                ledger = {}
            try:
                yield ledger
            finally:
                file.truncate(0)
                json.dump(ledger, file)
                file.flush()
                fcntl.flock(file, fcntl.LOCK_UN)  # a loader's worker may have been forked with it

    def _put(self, name: str, data: bytes) -> None:
        storage = self._storage
        storage.make_folder(f"{FOLDER}/{name}".rpartition("/")[0])
        storage.retry(lambda: storage.put(f"{FOLDER}/{name}", data))

    def restore(self) -> int:
        """Returns the number of files that the run has for this node."""
        storage = self._storage
        names = storage.names(f"{FOLDER}/node-{self._node}") or storage.names(f"{FOLDER}/node-0")
        with self._ledger() as ledger:
            for name in ledger.keys() - names:  # the run's folder has been emptied
                del ledger[name]
            for name in names:
                # A cleaner of temporary files may have been here.
                if not all((self._root / file).exists() for file in ledger.get(name, ["?"])):
                    ledger.pop(name, None)
                    try:
                        ledger[name] = self._unpack(f"{FOLDER}/{name}.zip")
                    except (FileNotFoundError, ValueError) as error:
                        log.warning("%s/%s.zip is passed over: %s", FOLDER, name, describe(error))
                        storage.remove(f"{FOLDER}/{name}.zip")
                        storage.remove(f"{FOLDER}/node-{self._node}/{name}")
            return sum(map(len, ledger.values()))

    def _unpack(self, archive: str) -> list[str]:
        storage, names = self._storage, []
        for name, data in _members(storage.retry(lambda: storage.read(archive))):
            if name.partition("/")[0] not in _VARIABLES.values() or ".." in name.split("/"):
                raise ValueError(f"it holds {name!r}")
            path = self._root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f"{path.name}.tmp")
            draft.write_bytes(data.replace(_ROOT, bytes(self._root)))
            draft.replace(path)
            names.append(name)
        return names

    def _new_files(self, known: set[str]) -> Iterator[tuple[str, bytes]]:
        for path in sorted(self._root.glob("*/**/*")):
            name = path.relative_to(self._root).as_posix()
            if name not in known and not name.endswith((".lock", ".tmp")) and "/tmp." not in name:
                with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                    data = path.read_bytes()
                    if name.endswith(".json"):
                        data = data.replace(bytes(self._root), _ROOT)
                    if _is_whole(name, data):
                        yield name, data

    def publish(self) -> None:
        with self._ledger() as ledger:
            packed = io.BytesIO()
            with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                for file, data in self._new_files({f for files in ledger.values() for f in files}):
                    archive.writestr(file, data)
            if files := archive.namelist():
                name = hashlib.sha256("\0".join(files).encode()).hexdigest()[:24]
                if not self._storage.sizes(FOLDER, [f"{name}.zip"]):
                    artifacts.require(self._storage, packed.getbuffer().nbytes)
                    self._put(f"{name}.zip", packed.getvalue())
                for each in (*ledger, name):  # the others may have been node 0's
                    self._put(f"node-{self._node}/{each}", b"")
                ledger[name] = files


def _private_folder(run: str) -> Path:
    base = next(filter(None, map(os.environ.get, _VARIABLES)), tempfile.gettempdir())
    root = Path(base).absolute() / f"reprieve-{hashlib.sha256(run.encode()).hexdigest()[:16]}"
    root.mkdir(0o700, parents=True, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise PermissionError(f"{root} is somebody else's, and code would be loaded from it")
    return root


class Plugin:
    def __init__(self, settings: Settings) -> None:
        self._cache: Cache | None = None
        self._earlier: dict[str, str | None] = {}
        self._thread: threading.Thread | None = None
        self._began, self._patience = 0, settings.grace / 4

    def _try(self, work: Callable[[], object], what: str) -> None:
        try:
            work()
        except Exception as error:
            log.warning("the compile cache cannot be %s: %s", what, describe(error))

    @hookimpl
    def reprieve_on_start(self, settings: Settings, job: Job, step: int) -> None:
        if not dry_run.scratch():  # or else each of its runs would compile
            self._began = step
            self._try(lambda: self._open(settings, job), "used")

    def _open(self, settings: Settings, job: Job) -> None:
        root = _private_folder(f"{os.getuid()} {os.uname().nodename} {settings.directory}")
        self._earlier = {name: os.environ.get(name) for name in _VARIABLES}
        os.environ.update({name: str(root / part) for name, part in _VARIABLES.items()})
        self._cache = Cache(root, storage_at(settings.directory), job.node)
        if (count := self._cache.restore()) and job.rank == 0:
            log.info("the compile cache has %d files of earlier attempts", count)

    def _publish(self) -> None:
        if self._cache is not None:
            self._try(self._cache.publish, "kept")

    @hookimpl
    def reprieve_on_step(self, step: int) -> int:
        """After 1, 2, 4, ... steps, as that is where compiling happens."""
        taken = step - self._began
        if taken and not (self._thread and self._thread.is_alive()):
            self._thread = threads.start("compile-cache", self._publish)
        return step + max(1, taken)

    @hookimpl
    def reprieve_on_end(self) -> None:
        threads.within(self._patience, self._publish)
        for name, value in self._earlier.items():
            os.environ.pop(name, None)
            os.environ.update({name: value} if value else {})


def check(settings: Settings) -> list[Finding]:
    return []
