"""The kit for plugin authors: it behaves as a guard does, and its contracts can fail."""

import collections
import json
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time

import attrs
import pytest
import torch
import torch.distributed as dist

import reprieve.testing
from broadcast_agreement import Broadcast, BroadcastAgreement
from command_requeue import Resubmit
from drain_source import Drain
from harness import ROOT, finish_saving, wait_for
from queue_scheduler import Queue
from reprieve import Notice, ReprieveError, State, hookimpl, lifecycle
from reprieve.agreement import StoreAgreement
from reprieve.backend import store
from reprieve.backend.files.dcp import DcpWriter
from reprieve.backend.files.engines import SafetensorsWriter
from reprieve.store import MemoryStore
from reprieve.testing import Ranks, agreements, check_agreement, check_writer, writers
from test_plugins import install
from torch_writer import TorchWriter
from training import count

STOP, SAVE = Notice("stop"), Notice("save", stop=False)


@pytest.fixture
def never():
    """An event that is set only once the test is over, so that no thread is left behind."""
    event = threading.Event()
    yield event
    event.set()
    wait_for(lambda: lifecycle.time is time, "the patches to go")


def details(ranks, kind, name):
    return [event.details[name] for event in ranks.events if event.kind == kind]


def test_it_has_three_names_and_needs_neither_torch_nor_pytest():
    assert reprieve.testing.__all__ == ["Ranks", "check_agreement", "check_writer"]
    code = "import sys, reprieve.testing as t\nwith t.Ranks() as ranks: ranks.finish()"
    code += "\nassert ranks.exit_codes == [0, 0] and not {'torch', 'pytest'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


class Witness:
    def __init__(self):
        self.transitions, self.events, self.requeues = [], [], []

    @hookimpl
    def reprieve_on_transition(self, old, new):
        self.transitions.append((old, new))

    @hookimpl
    def reprieve_on_event(self, event):
        varying = ("pid", "age", "bytes", "written", "seconds", "held", "longest_step")
        kept = {name: name in varying or value for name, value in event.details.items()}
        self.events.append((event.kind, event.attempt, event.step, kept))

    @hookimpl
    def reprieve_requeue(self, job, notice):
        self.requeues.append((job.rank, job.world_size, notice))
        return True


def under_a_guard(directory):
    def each(run):
        if run.steps == 2:
            finish_saving()
            signal.raise_signal(signal.SIGTERM)
            wait_for(lambda: witness.events[-1][0] == "notice")

    witness = Witness()
    with pytest.raises(reprieve.Preempted):
        count(directory, save_every=2, plugins=[witness], each=each)
    count(directory, 3, plugins=[witness])
    return vars(witness)


def test_an_observer_sees_what_it_sees_under_a_guard(launch, folder):
    witness = Witness()
    with Ranks(1, plugins=[witness], save_every=2) as ranks:
        ranks.step(2)
        ranks.notify(Notice("SIGTERM"))
        ranks.step()
        ranks.resume()
        ranks.finish()
    assert vars(witness) == launch(under_a_guard, folder).value


def test_skewed_ranks_stop_after_the_same_step_and_resume_there(tmp_path):
    marker = tmp_path / "drain"
    requeue = Resubmit(["touch", tmp_path / "submitted"])
    with Ranks(3, plugins=lambda rank: [requeue] + [Drain(marker)] * (rank == 2)) as ranks:
        ranks.step(2)
        ranks.step(4, rank=1)
        marker.touch()
        ranks.advance(0.9)
        assert ranks.states == [State.ARMED] * 3
        ranks.advance(0.1)
        assert ranks.states == [State.SIGNALLED] * 3
        ranks.step()
        assert ranks.states == [State.SIGNALLED, State.AGREED, State.SIGNALLED]
        ranks.step(10)
        assert (ranks.steps, ranks.exit_codes, ranks.now) == ([7] * 3, [75] * 3, 1)
        assert (ranks.saves, ranks.requeues, details(ranks, "notice", "rank")) == ([7], [True], [2])
        assert (tmp_path / "submitted").exists()
        marker.unlink()
        ranks.resume()
        ranks.step(save=True)
        ranks.step()
        ranks.finish()
        assert (ranks.saves, ranks.exit_codes) == ([7, 8, 9], [0] * 3)


class Source:
    def __init__(self, notice):
        self.notice, self.polls = notice, 0

    @hookimpl
    def reprieve_poll_notice(self):
        self.polls += 1
        return self.notice


def test_a_source_is_polled_each_second_and_a_lasting_notice_counts_once():
    source = Source(SAVE)
    with Ranks(1, plugins=[source]) as ranks:
        for _ in range(5):
            ranks.advance(2)
            ranks.step()
        assert (source.polls, ranks.saves) == (11, [1])


def test_a_long_notice_saves_now_and_stops_near_its_end():
    with Ranks(1, plugins=[Source(Notice("maintenance", grace=300))]) as ranks:
        while ranks.exit_codes == [None]:
            ranks.step()
            ranks.advance(2)
        assert ranks.saves == [1, ranks.steps[0]]
        assert 280 < ranks.now < 300


def test_the_time_limit_counts_from_the_start_of_each_attempt():
    with Ranks(1, time_limit=20) as ranks:
        for _ in range(2):
            ranks.advance(13)
            assert ranks.states == [State.ARMED]
            ranks.advance(1)
            ranks.step()
            ranks.resume()
        assert ranks.saves == [1, 2]


def test_a_missed_deadline_cuts_every_rank_short_and_still_requeues():
    witness = Witness()
    with Ranks(plugins=[witness], grace=20) as ranks:
        ranks.step(3)
        ranks.notify(STOP, rank=1)
        ranks.advance(14.9)
        assert ranks.states == [State.SIGNALLED] * 2
        ranks.advance(1)
        assert (ranks.exit_codes, ranks.saves, len(witness.requeues)) == ([75, 75], [], 1)
        assert details(ranks, "end", "outcome") == ["cut short"]
        assert details(ranks, "end", "steps_lost") == [3]


def test_a_killed_rank_takes_the_bounded_way_and_the_same_calls_give_the_same_history():
    def history():
        witness = Witness()
        with Ranks(3, plugins=[witness], max_requeues=1) as ranks:
            for _ in range(2):
                ranks.step(save=True)
                ranks.kill(0)
                ranks.notify(STOP, rank=2)
                ranks.advance(30)
                assert ranks.exit_codes == [-9, 75, 75]
                ranks.resume()
            assert (ranks.steps, ranks.requeues) == ([2] * 3, [True, False])
        return vars(witness), [event.time for event in ranks.events]

    assert history() == history()


def test_the_example_scheduler_gives_its_limit_and_its_cause(command, monkeypatch, tmp_path):
    script = "case $1 in left) cat left;; state) echo cancelled;; esac"
    for name, value in (command("queue", script) | {"QUEUE_JOB": "7"}).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "left").write_text("40")
    with Ranks(plugins=[Queue()]) as ranks:
        ranks.advance(10)
        assert ranks.states == [State.ARMED] * 2
        (tmp_path / "left").write_text("3")
        ranks.advance(8)
        ranks.step()
        assert details(ranks, "notice", "reason") == ["time limit"]
        assert (details(ranks, "requeue", "cause"), ranks.requeues) == (["cancellation"], [False])


def test_the_ranks_know_nothing_of_the_job_around_them_and_leave_nothing(tmp_path, monkeypatch):
    install(tmp_path, "no_such_module")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "localhost")
    monkeypatch.setenv("WORLD_SIZE", "64")
    monkeypatch.setenv("REPRIEVE_EXIT_CODE", "9")
    monkeypatch.setenv("_REPRIEVE_VERDICT", str(tmp_path / "verdict"))
    before = set(threading.enumerate()), len(os.listdir("/proc/self/fd"))
    with Ranks() as stopped, Ranks() as running:
        stopped.notify(STOP)
        stopped.step()
        running.advance(5)
        assert lifecycle.time.monotonic is time.monotonic
    assert (stopped.exit_codes, stopped.now, running.exit_codes) == ([75, 75], 0, [-9, -9])
    assert details(stopped, "attempt", "scheduler") == [None]
    assert not details(stopped, "finding", "check")
    assert not (tmp_path / "verdict").exists()
    assert lifecycle.time is time
    wait_for(lambda: set(threading.enumerate()) <= before[0], "the threads to end")
    assert len(os.listdir("/proc/self/fd")) <= before[1]


def test_a_plugin_that_hangs_fails_the_test_and_is_shown(never):
    class Stuck:
        @hookimpl
        def reprieve_requeue(self):
            never.wait()

    with Ranks(plugins=[Stuck()], patience_s=2) as ranks:
        ranks.notify(STOP)
        with pytest.raises(AssertionError, match=r"(?s)within 2 s.*in reprieve_requeue"):
            ranks.step()


class NoAgreement:
    @hookimpl
    def reprieve_agreement(self):
        return "soon"


def using(action, **options):
    with Ranks(**options) as ranks:
        action(ranks)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Ranks(0), "world_size=0 .* 1 or more"),
        (lambda: Ranks(directory="runs/x"), "directory='runs/x' .* temporary folder"),
        (lambda: Ranks(grase=3), "did you mean grace"),
        (lambda: Ranks(plugins=Witness), "give a list of plugins"),
        (lambda: Ranks().step(), "with Ranks"),
        (lambda: using(print, plugins=lambda rank: Witness()), "return a list of plugins"),
        (lambda: using(print, plugins=[Witness]), "pass an instance"),
        (lambda: using(print, plugins=[NoAgreement()]), "which has no request"),
        (lambda: using(lambda ranks: ranks.step(rank=2)), "rank=2 .* from 0 to 1"),
        (lambda: using(lambda ranks: ranks.advance(-1)), "seconds=-1 .* positive"),
        (lambda: using(lambda ranks: ranks.notify("stop")), "give a reprieve.Notice"),
        (lambda: using(Ranks.resume), "rank 0 is still running"),
        (lambda: using(Ranks.__enter__), "have been used"),
        (lambda: check_writer(TorchWriter()), r"as in check_writer\(MyWriter\)"),
        (lambda: check_writer(TorchWriter, patience_s=0), "patience_s=0"),
        (lambda: check_agreement(Broadcast()), "plugin.reprieve_agreement"),
        (lambda: check_agreement(print, world_size="3"), "world_size='3'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ReprieveError, match=message):
        call()
    assert lifecycle.time is time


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


def test_an_agreement_that_waits_for_its_peers_runs_in_memory():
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
    """Each rank acts at its own next point."""

    seen = 0

    def reach(self, point):
        self.seen += (new := self.seen < len(self.waiting))
        return self.waiting[self.seen - 1] if new else None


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
    check_agreement(lambda job: built_in(job, store.connector()))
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
    """The example writer, with one thing wrong."""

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


def as_it_lies(t):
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
    ("randomness", writer(before=lambda *_: random.random())),
    ("randomness", writer(before=lambda *_: torch.rand(1))),
    ("round trip", type("Cache", (TorchWriter,), {"write": in_memory, "read": from_memory})),
    ("round trip", writer(read=lambda path, names: load(path, names, map_location="meta"))),
    ("dtypes", writer(each=lambda t: t.float() if t.dtype == torch.bfloat16 else t)),
    ("dtypes", writer(each=lambda t: t.float().double() if t.dtype == torch.float64 else t)),
    ("layouts", writer(each=as_it_lies)),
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
    contracts = (ROOT / "docs/testing.md").read_text().partition("## The contracts")[2]
    assert sorted(re.findall(r"^\| `([\w ]+)`", contracts, re.MULTILINE)) == sorted(rules)
    assert {rule for rule, _ in BAD_WRITERS} == set(writers._REMEDIES)
    assert {rule for rule, _ in BAD_AGREEMENTS} == set(agreements._REMEDIES)
