"""`manifest.json`: what a checkpoint holds and where. `docs/format.md` describes it."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import xxhash

from reprieve.errors import ReprieveError

FILE = "manifest.json"
FORMAT = 1

# The first line is the checksum of all that follows. That holds for every format version.
_HEAD = b'{"checksum": "%s",\n'


class Damaged(Exception):
    """A checkpoint's bytes are not those that were committed."""


@attrs.frozen(kw_only=True)
class Manifest:
    step: int
    finished: bool
    world_size: int
    writer: str
    time: float
    # For each rank, the files that it wrote: name -> {"bytes", "xxh3_128"}.
    files: list[dict[str, dict[str, Any]]]
    # Tensors that were written once for all ranks: name -> the rank whose files have it.
    # Any other tensor lies in the files of the rank whose tree names it.
    shared: dict[str, int]
    # For each key of the state, its distinct trees: [{"ranks", "tree"}].
    state: dict[str, list[dict[str, Any]]]

    @property
    def size(self) -> int:
        return sum(entry["bytes"] for files in self.files for entry in files.values())

    def trees(self, rank: int) -> dict[str, Any]:
        return {
            key: variant["tree"]
            for key, variants in self.state.items()
            for variant in variants
            if rank in variant["ranks"]
        }


def stem(rank: int) -> str:
    return f"rank-{rank:05d}"


def group_trees(trees: Sequence[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """Each rank's trees, with those that are the same on several ranks kept once."""
    groups: dict[str, dict[str, dict[str, Any]]] = {}
    for rank, own in enumerate(trees):
        for key, tree in own.items():
            variants = groups.setdefault(key, {})
            variants.setdefault(json.dumps(tree), {"ranks": [], "tree": tree})["ranks"].append(rank)
    return {key: list(variants.values()) for key, variants in groups.items()}


def is_plain_name(name: str) -> bool:
    return name not in ("", ".", "..", FILE) and "/" not in name and "\0" not in name


def write(folder: Path, manifest: Manifest) -> None:
    fields = {"format": FORMAT, **attrs.asdict(manifest, recurse=False)}
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items())
    body = (",\n".join(lines) + "}\n").encode()
    with (folder / FILE).open("xb") as file:
        file.write(_HEAD % xxhash.xxh3_128_hexdigest(body).encode() + body)
        file.flush()
        os.fsync(file.fileno())


def read(folder: Path) -> Manifest:
    try:
        data = (folder / FILE).read_bytes()
        fields = json.loads(data)
        version = int(fields.pop("format"))
    except FileNotFoundError:
        raise Damaged(f"{FILE} is missing") from None
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise Damaged(f"{FILE} cannot be parsed") from None
    if version > FORMAT:
        # Not damage: falling back would quietly throw the newer release's progress away.
        raise ReprieveError(
            f"{folder} has format version {version}, and this release reads up to {FORMAT}; "
            "upgrade Reprieve"
        )
    head, _, body = data.partition(b"\n")
    if head + b"\n" != _HEAD % xxhash.xxh3_128_hexdigest(body).encode():
        raise Damaged(f"{FILE} does not match its checksum")
    try:
        manifest = Manifest(**{name: fields[name] for name in attrs.fields_dict(Manifest)})
    except KeyError as error:
        raise Damaged(f"{FILE} has no {error}") from None
    for files in manifest.files:
        for name in files:
            if not is_plain_name(name):
                raise Damaged(f"{FILE} names {name!r}, which is not a file of its folder")
    return manifest


def checksum(path: Path, advance: Callable[[int], None] = lambda _: None) -> str:
    digest = xxhash.xxh3_128()
    buffer = memoryview(bytearray(1 << 20))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
            advance(count)
    return digest.hexdigest()
