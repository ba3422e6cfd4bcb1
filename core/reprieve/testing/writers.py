"""Tests that a `CheckpointWriter` keeps its contract.

Everything that needs torch is in `tensor_samples.py`, which is imported only when a check runs.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from reprieve.checkpoint import checksums, manifest
from reprieve.checkpoint.disk import Disk
from reprieve.errors import describe
from reprieve.hooks import CheckpointWriter
from reprieve.testing import calls

_REMEDIES = {
    "members": "give the writer a `name` that is a constant string, write(), read(), and a "
    "`background` that is True, False or absent",
    "files": "write only files that lie directly in the folder and start with the stem, finish "
    "them before returning, and return a dict with the name of each",
    "checksums": "return the XXH3-128 of the whole file in lower-case hex, or None",
    "input": "the tensors may be the model's live ones, so copy a tensor before changing it",
    "randomness": "use a generator of your own, or else a save changes the run's random numbers",
    "background": "leave `background` out, or use no collective and nothing bound to a thread",
    "round trip": "keep all that read() needs in the files, and return dense tensors on the CPU",
    "dtypes": "store the bytes of each dtype as they are",
    "layouts": "take .cpu().resolve_neg().contiguous() of a tensor before using its memory",
    "shapes": "keep the shape of scalars and of empty tensors, and accept an empty dict",
    "views": "store each name's own elements, even where tensors share memory",
    "names": "accept any string as a name, and keep it in an index, not in a file's name",
    "stems": "touch only the files of the stem that is given, since ranks share the folder",
    "subsets": "return a dict of exactly the names that are asked for",
    "independence": "copy tensors out of a mapped file, and leave the files as they are",
}
_STEM = manifest.stem(0)


def check_writer(make: Callable[[], CheckpointWriter], *, patience_s: float = 60.0) -> None:
    """Raise `AssertionError` unless what `make()` returns behaves as a `CheckpointWriter` must.

    One writer writes, and another reads, as after a resume. If the writer uses a process group,
    call this on every rank. No call to the writer may take more than `patience_s`.
    """
    calls.require_factory(make, "write", "check_writer(MyWriter)")
    calls.require_seconds("patience_s", patience_s)
    with (
        tempfile.TemporaryDirectory(prefix="reprieve-", ignore_cleanup_errors=True) as root,
        contextlib.closing(calls.DaemonExecutor()) as training_thread,
        contextlib.closing(calls.DaemonExecutor()) as background_thread,
    ):
        _Check(make, Path(root), training_thread, background_thread, patience_s).run()


def _fail(rule: str, problem: str, cause: BaseException | None = None) -> NoReturn:
    raise calls.broken_rule(rule, problem, _REMEDIES[rule]) from cause


def _checksums(folder: Path) -> dict[str, str | None]:
    """Return the checksum of each entry of `folder`, or None for an entry that is not a file."""
    disk = Disk(folder)
    return {
        path.name: checksums.checksum(disk.read_chunks(path.name)) if path.is_file() else None
        for path in folder.iterdir()
    }


def _changed(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    """Return the keys of `before` that `after` lacks, or for which it has another value."""
    return [name for name in before if name not in after or after[name] != before[name]]


def _check_files(
    folder: Path,
    stem: str,
    returned: object,
    before: Mapping[str, str | None],
    after: Mapping[str, str | None],
) -> list[str]:
    """Check what `write` has returned against the folder's checksums. Return the files' names."""
    if changed := _changed(before, after):
        _fail("stems", f"writing {stem!r} changed or removed {changed[0]!r}")
    if not isinstance(returned, Mapping) or not returned:
        _fail("files", f"write() returned {returned!r}")
    for name, checksum in returned.items():
        if not (manifest.is_plain_name(name) and name.startswith(stem)):
            _fail("files", f"write() returned the name {name!r} for the stem {stem!r}")
        if after.get(name) is None or (folder / name).is_symlink():
            _fail("files", f"write() returned {name!r}, which is not a plain file there")
        if checksum not in (None, after[name]):
            _fail("checksums", f"write() gave {checksum!r} for {name!r}, not {after[name]!r}")
    if unlisted := sorted(after.keys() - before.keys() - returned.keys()):
        _fail("files", f"write() left {unlisted[0]!r} behind, and did not return it")
    return list(returned)


class _Check:
    """In each method, `rule` is the rule that counts as broken if the writer fails there."""

    def __init__(
        self,
        make: Callable[[], Any],
        root: Path,
        training_thread: calls.DaemonExecutor,
        background_thread: calls.DaemonExecutor,
        patience_s: float,
    ) -> None:
        from reprieve.testing import tensor_samples

        self._samples = tensor_samples
        self._root = root
        self._folder_numbers = itertools.count()
        self._training_thread = training_thread
        self._background_thread = background_thread
        self._patience_s = patience_s
        self._writer = self._call("members", "make()", make)
        self._reader = self._call("members", "make()", make)

    def run(self) -> None:
        self._check_members()
        for rule, make_tensors in self._samples.BY_RULE.items():
            self._check_round_trip(rule, make_tensors)
        self._check_round_trip("shapes", dict)  # A rank may have no tensors at all to write.
        self._check_shared_folder()
        self._check_reading()
        if getattr(self._writer, "background", False):
            self._check_background()

    def _check_members(self) -> None:
        writer = self._writer
        name = getattr(writer, "name", None)
        for method in ("write", "read"):
            if not callable(getattr(writer, method, None)):
                _fail("members", f"make() returned {writer!r}, which has no {method}()")
        if not (isinstance(name, str) and name):
            _fail("members", f"the writer's name is {name!r}")
        other_name = getattr(self._reader, "name", None)
        if name != other_name:
            _fail("members", f"one writer is named {name!r}, and the next {other_name!r}")
        background = getattr(writer, "background", False)
        if not isinstance(background, bool):
            _fail("members", f"background is {background!r}")

    def _check_round_trip(
        self,
        rule: str,
        make_tensors: Callable[[], dict[str, Any]],
        thread: calls.DaemonExecutor | None = None,
    ) -> None:
        folder, tensors = self._new_folder(), make_tensors()
        files = self._write(rule, folder, _STEM, tensors, thread)
        self._samples.overwrite(tensors)  # Training goes on after a save, and changes the tensors.
        # A commit renames the folder, and from an object store only one rank's files are fetched.
        elsewhere = self._new_folder()
        for name in files:
            shutil.move(folder / name, elsewhere / name)
        self._read(rule, elsewhere, _STEM, make_tensors())

    def _check_shared_folder(self) -> None:
        """Check that several ranks can write to one folder, each under its own stem."""
        folder, ranks = self._new_folder(), (1, 0, 10)
        for rank in ranks:
            self._write("stems", folder, manifest.stem(rank), self._samples.ordinary(seed=rank))
        for rank in ranks:
            self._read("stems", folder, manifest.stem(rank), self._samples.ordinary(seed=rank))

    def _check_reading(self) -> None:
        """Check that `read` can pick tensors, leaves the files alone, and copies out of them."""
        folder, tensors = self._new_folder(), self._samples.ordinary()
        files = self._write("round trip", folder, _STEM, tensors)
        before = _checksums(folder)
        returned = self._read("round trip", folder, _STEM, tensors)
        if _checksums(folder) != before:
            _fail("independence", "read() changed the files")
        names = list(tensors)
        for subset in (names[1:2], names[::-2], []):
            self._read("subsets", folder, _STEM, {name: tensors[name] for name in subset})
        for name in files:
            # The file is zeroed in place. Truncating a file that is mapped would kill this process.
            path = folder / name
            with path.open("r+b") as file:
                file.write(bytes(path.stat().st_size))
            path.unlink()
        prefix = "once the files were overwritten, the result of read() had"
        self._compare("independence", returned, tensors, prefix)

    def _check_background(self) -> None:
        collectives_before = self._samples.count_collectives()
        self._check_round_trip("background", self._samples.ordinary, self._background_thread)
        if self._samples.count_collectives() != collectives_before:
            _fail("background", "write() used the process group, which training uses meanwhile")

    def _new_folder(self) -> Path:
        folder = self._root / str(next(self._folder_numbers))
        folder.mkdir()
        return folder

    def _call(
        self,
        rule: str,
        call: str,
        work: Callable[[], Any],
        thread: calls.DaemonExecutor | None = None,
    ) -> Any:
        """Return the result of `work`, which runs on `thread` or else on the training thread."""
        executor = thread or self._training_thread
        future = executor.submit(work)
        if not concurrent.futures.wait([future], self._patience_s).done:
            raise calls.broken_rule(
                "returns",
                f"{call} has not returned within {self._patience_s:g} s",
                "give what it waits for a timeout, or raise patience_s. It is at:\n"
                + calls.format_stack(executor.thread),
            )
        if error := future.exception():
            _fail(rule, f"{call} raised {describe(error)}", error)
        return future.result()

    def _write(
        self,
        rule: str,
        folder: Path,
        stem: str,
        tensors: dict[str, Any],
        thread: calls.DaemonExecutor | None = None,
    ) -> list[str]:
        """Call `write`, check all that it has done, and return the names of its files."""
        given = dict(tensors)
        files_before = _checksums(folder)
        tensors_before = self._samples.signatures(given)
        random_state_before = self._samples.random_state()
        write = functools.partial(self._writer.write, folder, stem, given)
        returned = self._call(rule, "write()", write, thread)
        files_after = _checksums(folder)
        tensors_after = self._samples.signatures(given)
        added = [name for name in tensors_after if name not in tensors_before]
        if changed := _changed(tensors_before, tensors_after) + added:
            _fail("input", f"write() changed {changed[0]!r} of the tensors that it was given")
        if self._samples.random_state() != random_state_before:
            _fail("randomness", "write() drew from a global random generator")
        return _check_files(folder, stem, returned, files_before, files_after)

    def _read(self, rule: str, folder: Path, stem: str, expected: Mapping[str, Any]) -> Any:
        """Call `read` for the names of `expected`, check its result, and return that result."""
        read = functools.partial(self._reader.read, folder, stem, list(expected))
        returned = self._call(rule, "read()", read)
        if not isinstance(returned, Mapping):
            _fail(rule, f"read() returned a {type(returned).__name__}")
        for name in returned:
            if name not in expected:
                _fail(rule, f"read() returned {name!r}, which was not asked for")
        self._compare(rule, returned, expected, "read() returned")
        return returned

    def _compare(
        self, rule: str, actual: Mapping[str, Any], expected: Mapping[str, Any], prefix: str
    ) -> None:
        for name, tensor in expected.items():
            if difference := self._samples.difference(actual.get(name), tensor):
                _fail(rule, f"{prefix} {name!r} {difference}")
