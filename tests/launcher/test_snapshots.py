"""Snapshots in shared memory, and the checkpoints that the launcher makes of them."""

import contextlib
import ctypes
import json
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

import training
from harness import (
    checkpoints,
    events,
    finish_saving,
    results,
    wait_for,
)
from reprieve import Job, Notice
from reprieve.checkpoint import shared_memory
from reprieve.checkpoint.timing import History, Pace
from reprieve.cluster import worker_status
from reprieve.hooks import Plugins
from reprieve.launcher.journal_writer import Chronicle
from reprieve.launcher.snapshot_commit import Rescue
from reprieve.runtime.save import Saver
from reprieve.runtime.snapshots import Shelving
from supervised import job, reasons, reprieve_run

_NEW_MOUNTS = 0x20000
TWO = "--nproc-per-node=2"


def with_snapshots(folder, *faults, **options):
    words = job(folder, *faults, job="count", pause=0.01, **options)
    return "--snapshot-share=100%", *words


def test_a_crash_goes_back_only_to_the_last_snapshot(run, folder):
    before = set(os.listdir(shared_memory.HOME))
    faults = [("kill", 0, "snapshot"), ("exit", 0, "snapshot")]
    run(TWO, "--max-restarts=1", *with_snapshots(folder, *faults, steps=10**9)).expect(7)
    first, second = (event.step for event in events(folder, "save"))
    assert reasons(folder, "save") == ["snapshot", "snapshot"]
    assert 0 < first == events(folder, "start")[1].step < second
    assert checkpoints(folder) == [f"step-{second:08d}"]
    assert not [name for name in set(os.listdir(shared_memory.HOME)) - before if "tmp" in name]


def test_a_resume_from_a_snapshot_is_exact(run, launch, folder, tmp_path):
    words = job(folder, ("kill", 0, "snapshot"), epochs=25, pause=0.04)
    run("--nproc-per-node=3", "--snapshot-share=100%", *words).expect(0)
    assert reasons(folder, "save") == ["snapshot", "finished"]
    assert results(folder, 3) == launch(training.train, tmp_path / "a", ranks=3, epochs=25).values


def shelving(folder, slots):
    """Three snapshots. Returns what the slots hold after the second, and after the third."""
    Path(f"{folder}.beacon").write_bytes(bytes(worker_status.PAGE))
    told = {"pid": 0, "share": 1, "began": 0, "deadline": None, "kill_after": None}
    paths = {"beacon": f"{folder}.beacon", "stacks": os.devnull, "slots": list(map(str, slots))}
    os.environ[worker_status.VARIABLE] = json.dumps(told | paths)
    Shelving.due = lambda self: None
    held = []

    def each(run):
        finish_saving()
        held.append([slot.read_bytes() for slot in slots])
        run._driver._board.notify(Notice("snapshot 1", stop=False))

    training.count(folder, 4, each=each)
    return held[2:]


def test_a_snapshot_that_is_torn_or_damaged_is_never_used(launch, folder, tmp_path):
    slots = [tmp_path / "a", tmp_path / "b"]
    for slot in slots:
        slot.touch()
    (old, second), (new, unchanged) = launch(shelving, folder, slots).value
    assert unchanged == second

    session = new[2:14].decode()

    def rescued(number, data, session=session):
        place = tmp_path / f"rescued-{number}"
        place.mkdir()
        slots[0].write_bytes(data)
        slots[1].write_bytes(second)
        chronicle = Chronicle(Plugins(()))
        chronicle.run = {"directory": str(place), "session": session, "attempt": 1}
        with slots[0].open() as a, slots[1].open() as b:
            rescue = Rescue([a.fileno(), b.fileno()], Job(), chronicle)
            rescue.carry_out(lambda name, value, decide: decide([value]))
        assert not list(place.glob(".work*"))
        return checkpoints(place)

    assert rescued("whole", new) == ["step-00000003"]
    assert rescued("of another guard", new, "0" * 12) == []
    for cut in range(0, new.index(b'"step"'), 499):
        assert rescued(cut, new[:cut] + old[cut:]) == ["step-00000002"]
    assert rescued("flipped", new[:2000] + bytes([new[2000] ^ 1]) + new[2001:]) == []


def test_the_wait_for_a_snapshot_follows_its_cost_and_not_its_waits(monkeypatch):
    clock = SimpleNamespace(now=0, thread_time=lambda: 0.2, monotonic=lambda: clock.now)
    monkeypatch.setattr("reprieve.runtime.snapshots.time", clock)
    launcher = SimpleNamespace(share=0.01, slots=[os.devnull] * 2)
    attempt = SimpleNamespace(beacon=SimpleNamespace(launcher=launcher), pace=Pace(History()))
    monkeypatch.setattr(shared_memory.Shelf, "empty", lambda self: None)

    def waits(on_gpu):
        saver = Saver(folder=None, peers=None, engine=None, confirm_owner=None)
        with contextlib.ExitStack() as stack:
            snapshots = Shelving(attempt, saver, on_gpu=on_gpu)
            stack.callback(snapshots.close, needed=True)
            for _ in range(3):
                clock.now = 0
                snapshots.charge(held=0.11, whole=1.5)
                while not snapshots.due():
                    clock.now += 1
                yield clock.now

    assert list(waits(on_gpu=False)) == [6, 6, 31]
    assert list(waits(on_gpu=True)) == [2, 2, 11]


def small_shared_memory(directory, *words):
    private = "mount --make-rprivate / && mount -t tmpfs -o size=40k tmpfs /dev/shm"
    if ctypes.CDLL(None).unshare(_NEW_MOUNTS) or os.system(private):
        return
    reprieve_run(directory, *words)


def test_too_little_shared_memory_turns_snapshots_off(launch, folder, tmp_path):
    launcher = launch(small_shared_memory, tmp_path, *with_snapshots(folder, steps=10**9))
    wait_for(lambda: "snapshots are off" in launcher.output or launcher.codes != [None])
    if launcher.codes == [0]:
        pytest.skip("no right to mount")
    launcher.signal(signal.SIGTERM)
    assert "of /dev/shm to be free" in launcher.expect(75).output
