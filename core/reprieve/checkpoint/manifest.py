"""`manifest.json`: what a checkpoint holds and where. `docs/format.md` describes it."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Any

import attrs
import xxhash

from reprieve.checkpoint import tree
from reprieve.errors import ReprieveError
from reprieve.util.units import show_bytes

FILE = "manifest.json"
FORMAT = 2
LARGEST = 256 << 20

# The first line is the checksum of all that follows. That holds for every format version.
_HEAD = b'{"checksum": "%s",\n'


class Damaged(ReprieveError):
    """A checkpoint's bytes are not those that were committed."""


@attrs.frozen(kw_only=True)
class Manifest:
    step: int
    finished: bool
    world_size: int
    writer: str
    time: float
    under: str = ""  # the folder beside the manifest that holds the files, if there is one
    from_snapshot: bool = False  # `reprieve run` committed it from shared memory.
    # For each rank, the files that it wrote: name -> {"bytes", "xxh3_128", perhaps "reused"}.
    files: list[dict[str, dict[str, Any]]]
    # Tensors that were written once for all ranks: name -> the rank whose files have it, or
    # [[first row, end, rank]]. Any other plain tensor lies with the rank whose tree names it.
    shared: dict[str, Any]
    # For each way in which tensors are sharded: [[box, the ranks that hold it]].
    layouts: dict[str, list[list[Any]]] = attrs.field(factory=dict)
    # For each key of the state, its distinct trees: [{"ranks", "tree"}].
    state: dict[str, list[dict[str, Any]]]

    def entries(self) -> Iterator[tuple[str, dict[str, Any]]]:
        return (item for files in self.files for item in files.items())

    @property
    def size(self) -> int:
        return sum(entry["bytes"] for _, entry in self.entries())

    def trees(self, rank: int) -> dict[str, Any]:
        return {
            key: variant["tree"]
            for key, variants in self.state.items()
            for variant in variants
            if rank in variant["ranks"]
        }


def stem(rank: int) -> str:
    return f"rank-{rank:05d}"


def is_plain_name(name: object) -> bool:
    return (
        isinstance(name, str)
        and name not in ("", ".", "..", FILE)
        and name.isprintable()
        and not {"/", "\\"} & set(name)
        and len(name.encode()) <= 255
    )


def encode(manifest: Manifest) -> bytes:
    fields = {"format": FORMAT, **attrs.asdict(manifest, recurse=False)}
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items())
    body = (",\n".join(lines) + "}\n").encode()
    data = _HEAD % xxhash.xxh3_128_hexdigest(body).encode() + body
    if len(data) > LARGEST:
        raise ReprieveError(
            f"the manifest would take {show_bytes(len(data))}, and the limit is "
            f"{show_bytes(LARGEST)}; keep long lists of numbers in tensors or arrays"
        )
    return data


def decode(data: bytes, where: str) -> Manifest:
    head, _, body = data.partition(b"\n")
    intact = head + b"\n" == _HEAD % xxhash.xxh3_128_hexdigest(body).encode()
    # Read on its own, so that a large file is not parsed only to be refused.
    version = body[:40].partition(b",")[0].removeprefix(b'"format": ')
    if not intact:
        cut = not data.endswith(b"}\n")
        raise Damaged(f"{FILE} {'is cut short' if cut else 'does not match its checksum'}")
    if not version.isdigit():
        raise Damaged(f"{FILE} names no format version")
    if int(version) > FORMAT:
        # Not damage: falling back would quietly throw the newer release's progress away.
        raise ReprieveError(
            f"{where} has format version {int(version)}, and this release reads up to {FORMAT}; "
            "upgrade Reprieve"
        )
    try:
        fields = json.loads(data)
    except RecursionError:
        raise Damaged(f"{FILE} is nested too deep") from None
    except ValueError:
        raise Damaged(f"{FILE} cannot be parsed") from None
    for name, field in attrs.fields_dict(Manifest).items():
        if name not in fields and field.default is attrs.NOTHING:
            raise Damaged(f"{FILE} has no {name!r}")
    manifest = Manifest(**{k: fields[k] for k in attrs.fields_dict(Manifest) if k in fields})
    for name, is_sound in _CHECKS.items():
        try:
            sound = is_sound(getattr(manifest, name), manifest.world_size)
        except (TypeError, ValueError, KeyError, AttributeError, OverflowError):
            sound = False
        if not sound:
            raise Damaged(f"{FILE} has a malformed {name!r}")
    names = [name for name, _ in manifest.entries()] + [manifest.under] * bool(manifest.under)
    for name in names:
        if not is_plain_name(name):
            raise Damaged(f"{FILE} names {name[:80]!r}, which is not a file of its folder")
    return manifest


def check_trees(manifest: Manifest) -> None:
    """What a load relies on. It visits every value, so retention does without."""
    for key, variants in manifest.state.items():
        for variant in variants:
            if fault := tree.fault(variant["tree"]):
                raise Damaged(f"in {FILE}, {key[:80]!r} {fault}")


def _is_count(value: object, below: float = 2**63) -> bool:
    return type(value) is int and 0 <= value < below


def _are_ranks(ranks: object, world_size: int) -> bool:
    return type(ranks) is list and bool(ranks) and all(_is_count(r, world_size) for r in ranks)


def _is_box(box: Any) -> bool:
    return type(box) is list and all(_is_count(end) and _is_count(start, end) for start, end in box)


def _are_files(files: Any, world_size: int) -> bool:
    entries = (entry for own in files for entry in own.values())
    return len(files) == world_size and all(
        _is_count(entry["bytes"]) and type(entry["xxh3_128"]) is str for entry in entries
    )


def _are_shared(shared: Any, world_size: int) -> bool:
    return all(
        _is_count(where, world_size)
        or all(_is_box([[start, end]]) and _is_count(r, world_size) for start, end, r in where)
        for where in shared.values()
    )


def _are_layouts(layouts: Any, world_size: int) -> bool:
    pairs = (pair for layout in layouts.values() for pair in layout)
    return all(_is_box(box) and _are_ranks(ranks, world_size) for box, ranks in pairs)


def _is_state(state: Any, world_size: int) -> bool:
    return all(
        type(variants) is list
        and variants
        and all("tree" in each and _are_ranks(each["ranks"], world_size) for each in variants)
        for variants in state.values()
    )


_CHECKS: dict[str, Any] = {
    "world_size": lambda value, _: _is_count(value) and value > 0,
    "step": lambda value, _: _is_count(value),
    "finished": lambda value, _: type(value) is bool,
    "from_snapshot": lambda value, _: type(value) is bool,
    "writer": lambda value, _: type(value) is str,
    "time": lambda value, _: math.isfinite(value),
    "under": lambda value, _: type(value) is str,
    "files": _are_files,
    "shared": _are_shared,
    "layouts": _are_layouts,
    "state": _is_state,
}
