"""The contract tests of `reprieve.testing`: sound plugins pass, and broken ones fail."""

import collections
import json
import random
import re
import threading

import attrs
import pytest
import torch
import torch.distributed as dist

from broadcast_agreement import Broadcast, BroadcastAgreement
from harness import ROOT
from reprieve import Notice, ReprieveError, hookimpl
from reprieve.pytorch import distributed
from reprieve.pytorch.io.dcp import DcpWriter
from reprieve.pytorch.io.writers import SafetensorsWriter
from reprieve.runtime.agreement import StoreAgreement
from reprieve.runtime.kvstore import MemoryStore
from reprieve.testing import Ranks, agreements, check_agreement, check_writer, writers
from torch_writer import TorchWriter

STOP, SAVE = Notice("stop"), Notice("save", stop=False)


class Lockstep:
    """A sound agreement for threads, which all meet at every point."""

    def __init__(self, job, shared):
        self.job, self.shared, self.never = job, shared, shared["never"]
        self.waiting = shared.setdefault((job.job_id, "waiting"), collections.deque())
        self.barrier = shared.setdefault(
            job.job_id, threading.Barrier(job.world_size, self.decide, timeout=30)
        )

    def decide(self):
        self.shared["answer"] = self.waiting.popleft() if self.waiting else None

    def request(self, notice):
        self.waiting.append(notice)

    def reach(self, point):
        self.barrier.wait()
        return self.shared["answer"]

    def close(self):
        pass


def test_an_agreement_that_waits_for_other_ranks_runs_in_memory():
    class Plugin:
        @hookimpl
        def reprieve_agreement(self, job):
            return Lockstep(job, shared)

    shared = {"never": None}
    with Ranks(3, plugins=[Plugin()]) as ranks:
        ranks.step(2)
        ranks.step(3, rank=1)
        assert ranks.steps == [2, 3, 2]
        ranks.notify(STOP, rank=2)
        ranks.step()
        assert (ranks.saves, ranks.exit_codes) == ([3], [75] * 3)


def built_in(job, connect):
    place = {"prefix": job.job_id, "rank": job.rank, "world_size": job.world_size}
    return StoreAgreement(connect(), connect(), **place)


@pytest.mark.parametrize("size", [1, 4])
def test_sound_agreements_pass_on_threads(size):
    memory, shared = MemoryStore(), {"never": None}
    check_agreement(lambda job: built_in(job, lambda: memory), world_size=size)
    check_agreement(lambda job: Lockstep(job, shared), world_size=size)


class Unheld(Lockstep):
    """Each rank acts on a request at its own next safe point, without waiting for the others."""

    seen = 0

    def reach(self, point):
        if self.seen >= len(self.waiting):
            return None
        self.seen += 1
        return self.waiting[self.seen - 1]


class OnlyRankZero(Lockstep):
    def request(self, notice):
        if self.job.rank == 0:
            super().request(notice)


class LatestWins(Lockstep):
    def request(self, notice):
        self.waiting.clear()
        super().request(notice)


class Remembers(Lockstep):
    def __init__(self, job, shared):
        super().__init__(job, shared)
        self.waiting = shared.setdefault("waiting", collections.deque())


class OnlyTheReason(Lockstep):
    def request(self, notice):
        super().request(Notice(notice.reason, stop=notice.stop))


class Repeats(Lockstep):
    def decide(self):
        self.shared["answer"] = self.waiting[-1] if self.waiting else None


class OneLock(Lockstep):
    def request(self, notice):
        with self.shared.setdefault((self.job, "lock"), threading.Lock()):
            super().request(notice)

    def reach(self, point):
        with self.shared.setdefault((self.job, "lock"), threading.Lock()):
            return super().reach(point)


class Sticks(Lockstep):
    def reach(self, point):
        self.never.wait()


class Raises(Lockstep):
    def reach(self, point):
        return {}[point]


class ClosesTogether(Lockstep):
    def close(self):
        self.barrier.wait()


BAD_AGREEMENTS = [
    ("members", lambda job, shared: None),
    ("same point", Unheld),
    ("delivery", OnlyRankZero),
    ("delivery", LatestWins),
    ("quiet", Remembers),
    ("intact", OnlyTheReason),
    ("once", Repeats),
    ("request", OneLock),
    ("reach", Sticks),
    ("reach", Raises),
    ("close", ClosesTogether),
]


@pytest.mark.parametrize(("rule", "kind"), BAD_AGREEMENTS)
def test_a_broken_agreement_is_caught(rule, kind, never):
    shared = {"never": never}
    with pytest.raises(AssertionError, match=f"the rule '{rule}' is broken: .*; "):
        check_agreement(lambda job: kind(job, shared), patience_s=1.5)
    for barrier in shared.values():
        if isinstance(barrier, threading.Barrier):
            barrier.abort()


class RaisesInCloseToo(Raises):
    def close(self):
        raise RuntimeError("a consequence")


def test_an_error_in_close_after_a_failure_is_not_logged(caplog):
    shared = {"never": None}
    with pytest.raises(AssertionError, match="the rule 'reach' is broken"):
        check_agreement(lambda job: RaisesInCloseToo(job, shared))
    assert "a consequence" not in caplog.text


class Garbles(BroadcastAgreement):
    def reach(self, point):
        notice = super().reach(point)
        return attrs.evolve(notice, grace=1) if notice and dist.get_rank() == 1 else notice


class WithBarrier(TorchWriter):
    background = False

    def write(self, folder, stem, tensors):
        dist.barrier()
        return super().write(folder, stem, tensors)


def in_a_process_group():
    check_agreement(Broadcast().reprieve_agreement)
    check_agreement(lambda job: built_in(job, distributed.connector()))
    check_writer(WithBarrier)
    with pytest.raises(AssertionError, match=r"'background' .* used the process group"):
        check_writer(type("Behind", (WithBarrier,), {"background": True}))
    with pytest.raises(ReprieveError, match="the process group has 2 ranks"):
        check_agreement(print, world_size=3)
    with pytest.raises(AssertionError, match="'same point'") as caught:
        check_agreement(lambda job: Garbles())
    return str(caught.value)


def test_the_contracts_run_on_every_rank_of_a_process_group(launch):
    first, second = launch(in_a_process_group, ranks=2).values
    assert first == second


@pytest.mark.parametrize("kind", [SafetensorsWriter, DcpWriter, TorchWriter])
def test_the_built_in_and_example_writers_pass(kind):
    check_writer(kind)


def writer(*, before=None, each=None, files=None, read=None, **members):
    """Return the class of the example writer, with one thing made wrong."""

    class Broken(TorchWriter):
        def write(self, folder, stem, tensors):
            if before:
                before(folder, tensors)
            tensors = {name: each(t) for name, t in tensors.items()} if each else tensors
            written = super().write(folder, stem, tensors)
            return files(folder, stem) if files else written

        def read(self, folder, stem, names):
            return read(folder / f"{stem}.pt", names) if read else super().read(folder, stem, names)

    return type("Broken", (Broken,), members)


def load(path, names, **options):
    tensors = torch.load(path, **options)
    return {name: tensors[name] for name in names}


def by_address(self, folder, stem, tensors):
    first = {}
    tied = {n: first.setdefault(t.data_ptr() or n, t) for n, t in tensors.items()}
    return TorchWriter.write(self, folder, stem, tied)


def file_each(self, folder, stem, tensors):
    files = {f"{stem}-{name.replace('/', '_')}": t for name, t in tensors.items()}
    for file, tensor in files.items():
        torch.save(tensor.clone(), folder / file)
    (folder / f"{stem}.json").write_text(json.dumps(dict(zip(tensors, files, strict=True))))
    return dict.fromkeys([*files, f"{stem}.json"])


def read_each(self, folder, stem, names):
    index = json.loads((folder / f"{stem}.json").read_text())
    return {name: torch.load(folder / index[name]) for name in names}


def in_memory(self, folder, stem, tensors):
    self.kept = dict(tensors)
    return TorchWriter.write(self, folder, stem, {})


def from_memory(self, folder, stem, names):
    return {name: self.kept[name] for name in names}


def on_one_thread(self, folder, stem, tensors):
    assert vars(self).setdefault("thread", threading.get_ident()) == threading.get_ident()
    return TorchWriter.write(self, folder, stem, tensors)


def ignoring_strides(t):
    dense = t.untyped_storage().nbytes() == t.nbytes and t.ndim == 2
    return t.as_strided((t.numel(),), (1,)).reshape(t.shape) if dense else t


BAD_WRITERS = [
    ("members", writer(name=None)),
    ("members", writer(background="yes")),
    ("members", writer(name=property(lambda self: f"writer {id(self)}"))),
    ("files", writer(files=lambda folder, stem: [f"{stem}.pt"])),
    ("files", writer(files=lambda folder, stem: {folder / f"{stem}.pt": None})),
    ("files", writer(files=lambda folder, stem: {f"{stem}.bin": None})),
    ("files", writer(before=lambda folder, _: (folder / "scratch").mkdir())),
    ("checksums", writer(files=lambda folder, stem: {f"{stem}.pt": "0" * 32})),
    ("input", writer(each=lambda t: t.neg_())),
    ("input", writer(before=lambda _, tensors: tensors.popitem())),
    ("input", writer(before=lambda _, tensors: tensors.update(more=torch.ones(1)))),
    ("randomness", writer(before=lambda *_: random.random())),
    ("randomness", writer(before=lambda *_: torch.rand(1))),
    ("round trip", type("Cache", (TorchWriter,), {"write": in_memory, "read": from_memory})),
    ("round trip", writer(read=lambda path, names: load(path, names, map_location="meta"))),
    ("dtypes", writer(each=lambda t: t.float() if t.dtype == torch.bfloat16 else t)),
    ("dtypes", writer(each=lambda t: t.float().double() if t.dtype == torch.float64 else t)),
    ("layouts", writer(each=ignoring_strides)),
    ("shapes", writer(each=torch.atleast_1d)),
    ("shapes", writer(before=lambda _, tensors: max(tensors))),
    ("views", writer(write=by_address)),
    ("names", type("Files", (TorchWriter,), {"write": file_each, "read": read_each})),
    ("stems", writer(before=lambda folder, _: [path.unlink() for path in folder.iterdir()])),
    ("subsets", writer(read=lambda path, names: torch.load(path))),
    ("independence", writer(read=lambda path, names: load(path, names, mmap=True))),
    ("background", writer(write=on_one_thread, background=True)),
]


@pytest.mark.parametrize(("rule", "kind"), BAD_WRITERS)
def test_a_broken_writer_is_caught(rule, kind):
    with pytest.raises(AssertionError, match=f"the rule '{rule}' is broken: .*; "):
        check_writer(kind)


def test_a_writer_that_hangs_is_caught(never):
    with pytest.raises(AssertionError, match=r"(?s)'returns' .* write\(\) .*never.wait"):
        check_writer(writer(before=lambda *_: never.wait() and 1 / 0), patience_s=1)


def test_every_rule_is_in_the_manual_and_has_been_broken_here():
    rules = [*writers._REMEDIES, "returns", *agreements._REMEDIES]
    contracts = (ROOT / "docs/reference/plugins.md").read_text().partition("## The contracts")[2]
    assert sorted(re.findall(r"^\| `([\w ]+)`", contracts, re.MULTILINE)) == sorted(rules)
    assert {rule for rule, _ in BAD_WRITERS} == set(writers._REMEDIES)
    assert {rule for rule, _ in BAD_AGREEMENTS} == set(agreements._REMEDIES)
