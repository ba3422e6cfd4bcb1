"""The run folder: commit, damage, retention and ownership."""

import errno
import fcntl
import itertools
import json
import os
import resource
import shutil
import signal
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch

from checkpoint_files import flip
from harness import checkpoints, contents, events, finish_saving, rank, slow, wait_for
from reprieve.checkpoint import disk, lock, manifest
from reprieve.checkpoint.claim import ClaimFile
from reprieve.checkpoint.locate import run_folder
from reprieve_torch import guard
from stopping import Recorder, endless, started
from training import count, note, trace, train

FILE_CALLS = {"open", "write", "flush", "fsync", "mkdir", "rename", "replace", "unlink", "rmdir"}


def leftovers(folder):
    return sorted(name for name in os.listdir(folder) if name.startswith(".work"))


def killed_at_call(directory, victim, number):
    """Saves step 3 and prunes step 1. Dies before the `number`th file operation of that."""
    calls = itertools.count(1)

    def trap(frame, kind, function):
        if kind == "c_call" and function.__name__ in FILE_CALLS and next(calls) == number:
            note(directory, function.__name__)
            os.kill(os.getpid(), signal.SIGKILL)

    state = {"small": torch.zeros(4), "large": torch.zeros(100_000)}
    with guard(directory, state, keep=2) as run:
        while run.steps < 3:
            for tensor in state.values():
                tensor += 1 + rank()
            finish_saving()
            threading.setprofile(trap if (run.steps, rank()) == (2, victim) else None)
            run.step(save=True)
        finish_saving()
        threading.setprofile(None)


def inspect(directory):
    state = {"small": torch.zeros(4), "large": torch.zeros(100_000)}
    with guard(directory, state, keep=2) as run:
        assert all(bool((tensor == run.steps * (1 + rank())).all()) for tensor in state.values())
    return run.steps


@pytest.mark.parametrize(("ranks", "victim"), [(1, 0), (2, 1), *slow((2, 0))])
@pytest.mark.fast
def test_a_kill_at_every_file_operation_of_a_save_and_a_prune(launch, tmp_path, ranks, victim):
    resumed, killed_in = [], set()
    for number in itertools.count(1):
        folder = tmp_path / f"run-{number}"
        job = launch(killed_at_call, folder, victim, number, ranks=ranks).wait(victim)
        job.kill()
        if not trace(folder, victim):
            break
        killed_in.add(trace(folder, victim)[0][0])
        for name in checkpoints(folder):
            run_folder(folder).complete(name)
        resumed.append(launch(inspect, folder, ranks=ranks).value)
        assert not leftovers(folder)
        assert not events(folder, "damaged")
    assert resumed == sorted(resumed)
    assert set(resumed) == ({2, 3} if victim == 0 else {2})
    assert killed_in >= {"open", "write", "fsync"}
    assert victim or killed_in >= {"mkdir", "rename", "unlink", "rmdir"}


def order_of_calls(directory):
    calls = []
    plain_sync, plain_rename = os.fsync, os.rename
    with guard(directory, {}, keep=1) as run:
        run.step(save=True)
        finish_saving()
        os.fsync = lambda fd: calls.append(os.readlink(f"/proc/self/fd/{fd}")) or plain_sync(fd)
        os.rename = lambda old, new: calls.append(f"to {new.name}") or plain_rename(old, new)
        run.step(save=True)
        finish_saving()
        return [Path(call).name for call in calls]


def test_all_is_synced_before_it_is_published_and_pruned_only_after(launch, folder):
    shard, listing, staging, *rest = launch(order_of_calls, folder).value
    assert (shard, listing, staging[:6]) == ("rank-00000.safetensors", "manifest.json", ".work-")
    assert rest == ["to step-00000002", "run", "to .work-old-step-00000001"]


def test_repeated_preemptions_keep_two_and_stage_only_in_the_run_folder(launch, folder):
    for step in range(1, 7):
        options = {"keep": 2, "simulate": f"TERM@{step}", "env": {"TMPDIR": "/proc/nowhere"}}
        launch(count, folder, 10, **options).expect(75)
    assert (checkpoints(folder), leftovers(folder)) == (["step-00000005", "step-00000006"], [])


def test_a_checkpoint_is_never_rewritten(launch, folder):
    launch(count, folder, simulate="TERM@6").expect(75)
    before = contents(folder / "step-00000006")
    launch(count, folder).expect(0)
    assert checkpoints(folder) == ["step-00000006", "step-00000006-1"]
    assert contents(folder / "step-00000006") == before


DAMAGE = {
    "flipped tensor": lambda path: flip(path / "rank-00001.safetensors"),
    "flipped manifest": lambda path: flip(path / "manifest.json", 70),
    "short file": lambda path: os.truncate(path / "rank-00000.safetensors", 100),
    "short manifest": lambda path: os.truncate(path / "manifest.json", 100),
    "no file": lambda path: (path / "rank-00001.safetensors").unlink(),
    "no manifest": lambda path: (path / "manifest.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.fast
def test_a_damaged_checkpoint_is_set_aside_loudly(launch, folder, damage):
    launch(count, folder, ranks=2, save_every=2, simulate="TERM@4").expect(75)
    DAMAGE[damage](folder / "step-00000004")
    job = launch(count, folder, ranks=2)
    assert job.values == [2, 2]
    assert "step-00000004 is damaged" in job.output_of(0)
    assert (folder / events(folder, "damaged")[0].details["checkpoint"]).is_dir()


def test_if_none_loads_that_is_an_error_on_every_start(launch, folder):
    launch(count, folder, save_every=2, simulate="TERM@4").expect(75)
    for name in checkpoints(folder):
        flip(folder / name / "rank-00000.safetensors")
    for _ in range(2):
        assert "none can be loaded" in launch(count, folder).expect(1).output
    assert len(checkpoints(folder)) == 2


def test_a_broken_folder_takes_no_place_and_the_users_files_stay(launch, folder):
    launch(count, folder, 2, save_every=1, keep=5).expect(0)
    (folder / "step-00000002/manifest.json").unlink()
    (folder / "step-00000001-best").mkdir()
    launch(count, folder, 3, keep=3).expect(0)
    assert {"step-00000001", "step-00000001-best", "step-00000002"} < set(checkpoints(folder))


def rewrite(path, **changes):
    fields = json.loads((path / "manifest.json").read_text()) | changes
    (path / "manifest.json").unlink()
    del fields["checksum"], fields["format"]
    (path / "manifest.json").write_bytes(manifest.encode(manifest.Manifest(**fields)))


def test_a_newer_format_is_refused_and_not_taken_for_damage(launch, folder, monkeypatch):
    launch(count, folder, save_every=2).expect(0)
    monkeypatch.setattr(manifest, "FORMAT", 99)
    rewrite(folder / checkpoints(folder)[-1])
    assert "format version 99" in launch(count, folder).expect(1).output


def test_replicated_tensors_are_written_once_and_buffers_by_each_rank(launch, folder):
    launch(train, folder, ranks=3).expect(0)
    files = [safetensors.torch.load_file(path) for path in folder.glob("step-*/*.safetensors")]
    for name in ("model/state/0.weight", "optimizer/state/state/0/exp_avg"):
        assert sum(name in file for file in files) == 1
    assert all("model/state/1.running_mean" in file for file in files)
    assert all(any("exp_avg" in name or "weight" in name for name in file) for file in files)


def drifted(directory):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(30, 30))
    with guard(directory, {"model": model}) as run, torch.no_grad():
        if not run.resumed:
            model.module.weight[7, 11] = rank()
    return model.module.weight[7, 11].item()


def test_replicas_that_have_drifted_apart_are_each_kept(launch, folder):
    assert (
        launch(drifted, folder, ranks=2).values == launch(drifted, folder, ranks=2).values == [0, 1]
    )


def disk_fills(directory, full_on, free_at=None, **settings):
    def each(run):
        finish_saving()
        full = rank() == full_on and 2 <= run.steps < (free_at or 99)
        unlimited = resource.RLIM_INFINITY
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000 if full else unlimited, unlimited))

    state = {"large": torch.zeros(100_000)}
    count(
        directory, each=each, state=state, save_every=2, plugins=[Recorder(directory)], **settings
    )


def test_a_failed_periodic_save_warns_and_training_goes_on(launch, folder):
    job = launch(disk_fills, folder, 1, free_at=4, ranks=2).expect(0)
    assert "the save at step 4 failed, and training goes on: rank 1: OSError" in job.output_of(0)
    assert ("step-00000004" in checkpoints(folder), leftovers(folder)) == (False, [])


@pytest.mark.parametrize("full_on", [0, 1])
def test_a_failed_emergency_save_keeps_the_last_checkpoint_and_requeues(launch, folder, full_on):
    launch(disk_fills, folder, full_on, ranks=2, simulate="TERM@3").expect(75)
    assert trace(folder) + trace(folder, 1) == [["requeue", "SIGTERM", ["step-00000002"]]]
    assert events(folder, "end")[0].details["steps_lost"] == 1


def test_a_failed_last_save_is_a_failure(launch, folder):
    assert "the last save failed: " in launch(disk_fills, folder, 0).expect(1).output
    assert launch(count, folder, state={"large": torch.zeros(100_000)}).value == 2


def test_a_folder_that_cannot_be_written_fails_at_start_up(launch, tmp_path):
    (tmp_path / "file").touch()
    job = launch(count, tmp_path / "file/run", ranks=2).expect(1)
    assert "cannot be written" in job.output_of(1)


def with_stale_answers(directory, denials, **settings):
    """Rank 1 is told `denials` times that each path does not exist, as an NFS client may be."""
    disk.VISIBILITY_S = 1 if denials > 100 else 90
    exists, asked = Path.exists, {}

    def stale(path):
        asked[path] = asked.get(path, 0) + 1
        return asked[path] > denials and exists(path)

    if rank() == 1:
        Path.exists = stale
    rename = os.rename

    def noted(old, new):
        if new.name.startswith("step-"):
            note(directory, new.name)
        rename(old, new)

    os.rename = noted
    return count(directory, **settings)


def test_a_node_that_sees_files_late(launch, folder):
    launch(with_stale_answers, folder, 5, ranks=4, simulate="TERM@2").expect(75)
    assert [trace(folder, each) for each in range(4)] == [[["step-00000002"]], [], [], []]
    assert launch(with_stale_answers, folder, 5, ranks=4).values == [2] * 4


def test_a_node_that_never_sees_them_is_an_error_on_all_ranks(launch, folder):
    job = launch(with_stale_answers, folder, 10**9, ranks=2).expect(1)
    assert all("that all nodes share" in job.output_of(each) for each in (0, 1))


def test_a_second_job_is_refused_and_a_dead_owner_blocks_nobody(launch, folder):
    first = launch(endless, folder)
    started(folder)
    output = launch(count, folder).expect(1).output
    assert f"in use by process {first.processes[0].pid}" in output
    assert len(events(folder, "attempt")) == 1
    first.signal(signal.SIGKILL)
    first.wait()
    launch(count, folder).expect(0)


def on_another_machine(function, *arguments, **settings):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no locks on this filesystem")

    fcntl.flock, ClaimFile.machine_id = unsupported, lambda _: str(os.getpid())
    lock.BEAT_S, lock.LEASE_S = 0.05, settings.pop("lease_s")
    return function(*arguments, **settings)


def test_without_locks_the_heartbeat_decides_and_a_replaced_owner_leaves(launch, folder):
    first = launch(on_another_machine, endless, folder, lease_s=60)
    started(folder)
    assert "in use by" in launch(on_another_machine, count, folder, lease_s=60).expect(1).output
    first.signal(signal.SIGSTOP)
    launch(on_another_machine, count, folder, lease_s=1).expect(0)
    first.signal(signal.SIGCONT)
    assert "has been taken over" in first.expect(1).output
    assert (checkpoints(folder), len(events(folder, "end"))) == (["step-00000006"], 1)


def replaced_between_two_beats(directory):
    lock.BEAT_S = 1000
    with guard(directory, {}):
        (directory / ".owner").write_text('{"token": "another"}')


def test_a_commit_checks_the_claim_itself(launch, folder):
    assert "has been taken over" in launch(replaced_between_two_beats, folder).expect(1).output
    assert not checkpoints(folder)


def slow_to_leave(directory):
    def each(run):
        signal.raise_signal(signal.SIGTERM)
        wait_for(Path(f"{directory}.go").exists)

    count(directory, each=each, grace=100)


def test_a_replacement_waits_for_an_owner_that_is_leaving(launch, folder):
    first = launch(slow_to_leave, folder)
    wait_for(lambda: lock.read_claim(disk.Disk(folder)).get("leaving_within"))
    second = launch(count, folder)
    wait_for(lambda: (second.folder / "output-0").exists() and "waiting for" in second.output)
    Path(f"{folder}.go").touch()
    first.expect(75)
    assert second.value == 1


def test_a_copied_run_folder_resumes(launch, folder, tmp_path):
    job = launch(endless, folder, save_every=5, keep=10**6)
    wait_for(lambda: checkpoints(folder))
    job.signal(signal.SIGKILL)
    job.wait()
    shutil.copytree(folder, tmp_path / "copy")
    assert launch(count, tmp_path / "copy", 0).value >= 5
