"""The contract of a `CheckpointWriter`. What needs torch is in `tensor_samples.py`."""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from reprieve.checkpoint import checksums, manifest
from reprieve.checkpoint.disk import Disk
from reprieve.errors import describe
from reprieve.hooks import CheckpointWriter
from reprieve.testing import calls

_REMEDIES = {
    "members": "give it a `name` that is a constant string, write(), read(), and a `background` "
    "that is True, False or absent",
    "files": "write only files that lie directly in the folder and start with the stem, finish "
    "them before returning, and return a dict with the name of each",
    "checksums": "return the XXH3-128 of the whole file in lower-case hex, or None",
    "input": "the tensors may be the model's own, so copy what has to change",
    "randomness": "use a generator of your own, or a resumed run differs from one left alone",
    "background": "leave `background` out, or use no collective and nothing bound to a thread",
    "round trip": "keep all that read() needs in the files, and return dense tensors on the CPU",
    "dtypes": "store the bytes of each dtype as they are",
    "layouts": "take .cpu().resolve_neg().contiguous() of a tensor before using its memory",
    "shapes": "keep the shape of tensors with no dimension or no element, and take an empty dict",
    "views": "store each name's own elements, even where tensors share memory",
    "names": "take any string as a name, and keep it in an index, not in a file's name",
    "stems": "touch only the files of the stem that is given, since ranks share the folder",
    "subsets": "return a dict of exactly the names that are asked for",
    "independence": "copy tensors out of a mapped file, and leave the files as they are",
}
_STEM = manifest.stem(0)


def check_writer(make: Callable[[], CheckpointWriter], *, patience_s: float = 60.0) -> None:
    """Raise `AssertionError` unless what `make()` returns behaves as a `CheckpointWriter` must.

    One writer writes, and another reads, as after a resume. If it uses a process group, call this
    on every rank. No call may take more than `patience_s`.
    """
    calls.require_factory(make, "write", "check_writer(MyWriter)")
    calls.require_seconds("patience_s", patience_s)
    with (
        tempfile.TemporaryDirectory(prefix="reprieve-", ignore_cleanup_errors=True) as root,
        contextlib.closing(calls.Caller()) as training,
        contextlib.closing(calls.Caller()) as saving,
    ):
        _Check(make, Path(root), training, patience_s).run(saving)


def _fail(rule: str, problem: str, cause: BaseException | None = None) -> NoReturn:
    raise calls.broken(rule, problem, _REMEDIES[rule]) from cause


def _listing(folder: Path) -> dict[str, str]:
    return {
        path.name: checksums.checksum(Disk(folder).read_chunks(path.name)) if path.is_file() else ""
        for path in folder.iterdir()
    }


class _Check:
    def __init__(
        self, make: Callable[[], Any], root: Path, training: calls.Caller, patience_s: float
    ) -> None:
        from reprieve.testing import tensor_samples

        self._torch, self._training, self._patience_s = tensor_samples, training, patience_s
        self._folders = (root / str(number) for number in itertools.count())
        self._writer, self._reader = (self._call("members", "make()", make) for _ in range(2))

    def run(self, saving: calls.Caller) -> None:
        self._members()
        for rule, sample in self._torch.SAMPLES.items():
            self._round_trip(rule, sample)
        self._round_trip("shapes", dict)
        self._stems()
        self._reading()
        if getattr(self._writer, "background", False):
            before = self._torch.count_collectives()
            self._round_trip("background", self._torch.plain, saving)
            if self._torch.count_collectives() != before:
                _fail("background", "write() used the process group, which is the training's")

    def _members(self) -> None:
        writer, name = self._writer, getattr(self._writer, "name", None)
        for member in ("write", "read"):
            if not callable(getattr(writer, member, None)):
                _fail("members", f"make() returned {writer!r}, which has no {member}()")
        if not (isinstance(name, str) and name):
            _fail("members", f"its name is {name!r}")
        if name != (other := getattr(self._reader, "name", None)):
            _fail("members", f"one writer is named {name!r}, and the next {other!r}")
        if not isinstance(background := getattr(writer, "background", False), bool):
            _fail("members", f"background is {background!r}")

    def _call(
        self, rule: str, what: str, work: Callable[[], Any], caller: calls.Caller | None = None
    ) -> Any:
        caller = caller or self._training
        future = caller.submit(work)
        if not concurrent.futures.wait([future], self._patience_s).done:
            raise calls.broken(
                "returns",
                f"{what} has not returned within {self._patience_s:g} s",
                "give what it waits for a timeout, or raise patience_s. It is at:\n"
                + calls.whereabouts(caller.thread),
            )
        if error := future.exception():
            _fail(rule, f"{what} raised {describe(error)}", error)
        return future.result()

    def _folder(self) -> Path:
        (folder := next(self._folders)).mkdir()
        return folder

    def _write(
        self,
        rule: str,
        folder: Path,
        stem: str,
        tensors: dict[str, Any],
        caller: calls.Caller | None = None,
    ) -> list[str]:
        """Returns the names of the files."""
        before, given = _listing(folder), dict(tensors)
        marks, random = self._torch.marks(given), self._torch.random_state()
        written = self._call(
            rule, "write()", lambda: self._writer.write(folder, stem, given), caller
        )
        after = _listing(folder)
        for name, _ in marks.items() ^ self._torch.marks(given).items():
            _fail("input", f"write() changed {name!r} of the tensors that it was given")
        if self._torch.random_state() != random:
            _fail("randomness", "write() drew from a global random generator")
        for name, _ in before.items() - after.items():
            _fail("stems", f"writing {stem!r} changed or removed {name!r}")
        if not isinstance(written, Mapping) or not written:
            _fail("files", f"write() returned {written!r}")
        for name, checksum in written.items():
            if not (manifest.is_plain_name(name) and name.startswith(stem)):
                _fail("files", f"write() returned the name {name!r} for the stem {stem!r}")
            if not after.get(name) or (folder / name).is_symlink():
                _fail("files", f"write() returned {name!r}, which is not a plain file there")
            if checksum not in (None, after[name]):
                _fail("checksums", f"write() gave {checksum!r} for {name!r}, not {after[name]!r}")
        for name in sorted(after.keys() - before.keys() - written.keys()):
            _fail("files", f"write() left {name!r} behind, and did not return it")
        return list(written)

    def _read(self, rule: str, folder: Path, stem: str, expected: Mapping[str, Any]) -> Any:
        found = self._call(rule, "read()", lambda: self._reader.read(folder, stem, list(expected)))
        if not isinstance(found, Mapping):
            _fail(rule, f"read() returned a {type(found).__name__}")
        for name in found.keys() - expected.keys():
            _fail(rule, f"read() returned {name!r}, which was not asked for")
        self._compare(rule, found, expected, "read() returned")
        return found

    def _compare(
        self, rule: str, found: Mapping[str, Any], expected: Mapping[str, Any], when: str
    ) -> None:
        for name, tensor in expected.items():
            if how := self._torch.difference(found.get(name), tensor):
                _fail(rule, f"{when} {name!r} {how}")

    def _moved(self, folder: Path, files: Sequence[str]) -> Path:
        """A commit renames the folder, and from an object store one rank's files come alone."""
        target = self._folder()
        for name in files:
            shutil.move(folder / name, target / name)
        return target

    def _round_trip(
        self, rule: str, sample: Callable[[], dict[str, Any]], caller: calls.Caller | None = None
    ) -> None:
        folder, tensors = self._folder(), sample()
        files = self._write(rule, folder, _STEM, tensors, caller)
        self._torch.overwrite(tensors)  # training goes on
        self._read(rule, self._moved(folder, files), _STEM, sample())

    def _stems(self) -> None:
        folder, seeds = self._folder(), {manifest.stem(rank): rank for rank in (1, 0, 10)}
        for stem, seed in seeds.items():
            self._write("stems", folder, stem, self._torch.plain(seed))
        for stem, seed in seeds.items():
            self._read("stems", folder, stem, self._torch.plain(seed))

    def _reading(self) -> None:
        folder, tensors = self._folder(), self._torch.plain()
        files = self._write("round trip", folder, _STEM, tensors)
        before, names = _listing(folder), list(tensors)
        found = self._read("round trip", folder, _STEM, tensors)
        if _listing(folder) != before:
            _fail("independence", "read() changed the files")
        for some in (names[1:2], names[::-2], []):
            self._read("subsets", folder, _STEM, {name: tensors[name] for name in some})
        for path in (folder / name for name in files):
            # In place: to cut a mapped file short would kill this process.
            with path.open("r+b") as file:
                file.write(bytes(path.stat().st_size))
            path.unlink()
        self._compare("independence", found, tensors, "once the files were overwritten, it had")
