"""A run folder in an object store, through fsspec.

One key is written atomically, and is seen at once. Nothing is atomic across keys, and there is no
rename, no append and no lock.
"""

from __future__ import annotations

import contextlib
import io
import random
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from reprieve.checkpoint.storage import Storage
from reprieve.errors import ReprieveError, SettingError, describe

T = TypeVar("T")

# How long a fault may last before a save or a load gives up.
PATIENCE_S = 60.0
_LAST_TRY_S = 3.0  # before a stop's deadline

# S3 takes 10,000 parts of at least 5 MiB. A driver holds about three copies of the one under way.
_PART_BYTES, _MOST_PARTS = 5 << 20, 9000
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_LASTING = (FileNotFoundError, FileExistsError, PermissionError)


def _connect(url: str) -> tuple[Any, str]:
    protocol = url.partition("://")[0]
    options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
    try:
        import fsspec

        if _EXTRAS.get(protocol) == "s3":
            # botocore's own retries take no account of a deadline.
            own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"retries": {"total_max_attempts": 1}} | own
        found: tuple[Any, str] = fsspec.core.url_to_fs(url, **options)
    except ImportError:
        extra = _EXTRAS.get(protocol)
        remedy = f"Reprieve's `{extra}` extra: pip install '.[{extra}]'" if extra else "it"
        raise SettingError(
            f"{url} needs the fsspec driver for {protocol}; install {remedy}"
        ) from None
    except Exception as error:
        raise SettingError(f"{url} cannot be used: {_redacted(error)}") from None
    if hasattr(found[0], "retries"):
        found[0].retries = 1
    return found


def _redacted(error: BaseException) -> str:
    """A driver's message can quote a request, whose address may carry a password or a token."""
    return re.sub(r"(://)[^/\s]*@|(?<=\S)\?[^\s'\"]+", r"\1", describe(error))


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    """Each driver has exceptions of its own."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ReprieveError):
            raise
        kind = next((kind for kind in _LASTING if isinstance(error, kind)), OSError)
        if "Credential" in type(error).__name__:
            kind = PermissionError
        raise kind(_redacted(error).removeprefix(f"{kind.__name__}: ")) from None


class Bucket(Storage):
    streams = 6

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._fs, self._root = _connect(url)
        self._retrying = threading.local()

    def _key(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def retry(self, work: Callable[[], T]) -> T:
        if getattr(self._retrying, "active", False):
            return work()
        self._retrying.active = True
        pause, give_up = 0.1, None
        try:
            while True:
                try:
                    return work()
                except _LASTING:
                    raise
                except OSError:
                    now = time.monotonic()
                    give_up = give_up or now + PATIENCE_S
                    if now + pause > min(give_up, self.deadline() - _LAST_TRY_S):
                        raise
                # Ranks that failed together must not come back together. The global generator
                # is the training's.
                time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
                pause = min(2 * pause, 2)
        finally:
            self._retrying.active = False

    def _listing(self, folder: str) -> dict[str, Any]:
        key = self._key(folder)
        try:
            with _translated():
                entries = self._fs.ls(key, detail=True)
        except FileNotFoundError:
            return {}
        named = {entry["name"].rstrip("/"): entry for entry in entries}
        return {name.rpartition("/")[2]: entry for name, entry in named.items() if name != key}

    def names(self, folder: str = "") -> list[str]:
        return list(self._listing(folder))

    def sizes(self, folder: str, names: Iterable[str]) -> dict[str, int]:
        files = {k: v["size"] for k, v in self._listing(folder).items() if v["type"] == "file"}
        return {name: files[name] for name in names if name in files}

    def read(self, name: str, most: int | None = None) -> bytes:
        with _translated():
            span = {} if most is None else {"start": 0, "end": most}
            return bytes(self._fs.cat_file(self._key(name), **span))

    def put(self, name: str, data: bytes) -> None:
        with _translated():
            self._fs.pipe_file(self._key(name), data)

    def create(self, name: str, data: bytes) -> None:
        taken = FileExistsError(f"{self.show(name)} has been written by another job")
        # Looked at first, for stores that ignore the condition. And an earlier try of our own may
        # have got through, with only its answer lost.
        with contextlib.suppress(FileNotFoundError):
            if self.read(name) == data:
                return
            raise taken
        try:
            with _translated():
                self._fs.pipe_file(self._key(name), data, mode="create")
        except OSError as error:
            if re.search("pre-?condition", str(error), re.IGNORECASE):
                raise taken from None
            if not re.search("not ?implemented", str(error), re.IGNORECASE):
                raise
            self.put(name, data)

    def remove(self, name: str) -> None:
        # Not rm(recursive=True), which takes brackets and stars in a name for a pattern.
        with contextlib.suppress(FileNotFoundError):
            for child, entry in self._listing(name).items():
                if entry["type"] == "file":
                    self.remove_file(f"{name}/{child}")
                else:
                    self.remove(f"{name}/{child}")
            self.remove_file(name)

    def remove_file(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), _translated():
            self._fs.rm_file(self._key(name))

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Any]:
        with _translated():
            file = self._fs.open(self._key(name), "rb", cache_type="none")
        with file:
            yield io.BufferedReader(_Ranges(file), 8 << 20)

    @contextlib.contextmanager
    def writing(self, name: str, size: int) -> Iterator[Callable[[Any], object]]:
        with _translated():
            part = max(_PART_BYTES, -(-size // _MOST_PARTS))
            file = self._fs.open(self._key(name), "wb", block_size=part)

        def write(data: Any) -> None:
            with _translated():
                file.write(data)

        try:
            yield write
            with _translated():
                file.close()
        except BaseException:
            # Parts that are not aborted stay, unseen and billed.
            with contextlib.suppress(Exception):
                file.discard()
            with contextlib.suppress(Exception):
                file.closed = True  # or else the garbage collector completes the upload
            raise

    def reuse(self, old: str, new: str) -> None:
        with _translated():
            self._fs.cp_file(self._key(old), self._key(new))


class _Ranges(io.RawIOBase):
    """Each read is one request."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _translated():
            return int(self._file.readinto(buffer))
