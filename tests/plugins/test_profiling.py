"""The profiling window, torch's trace of it, and what doctor says of both."""

import inspect
import json
import os
import signal
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from click.testing import CliRunner

from conformance import JOBS
from harness import events, findings, hang
from profiled import profiles, read, saved, steps_in
from reprieve.checkpoint.disk import Disk
from reprieve.checkpoint.locate import storage_at
from reprieve.cli import main
from reprieve.plugins.profiling import private_api, recording
from training import count, train


def test_chosen_ranks_shapes_and_one_save(launch, folder):
    options = {"profile_steps": 2, "profile_ranks": "1,5", "profile_with": "shapes"}
    launch(train, folder, ranks=2, epochs=1, save_every=2, **options).expect(0)
    assert profiles(folder) == ["rank-00001.steps-2-2.attempt-1.pt.trace.json"]
    assert any("Input Dims" in e.get("args", {}) for e in read(folder, "json")["traceEvents"])
    assert saved(folder) == [2, 3]
    assert "has rank 5, and the job's last is 1" in findings(folder)["profile"]


def exporting(folder, export, **options):
    with mock.patch.object(torch.profiler.profile, "export_chrome_trace", export):
        count(folder, profile_steps="2-3", **options)


def stuck(_, path):
    Path(path).write_text("{")
    signal.raise_signal(signal.SIGTERM)
    hang()


def test_a_notice_during_an_export_that_never_ends_loses_no_step(launch, folder):
    launch(exporting, folder, stuck, grace=1).expect(75)
    assert events(folder, "end")[0].details["steps_lost"] == 0
    assert launch(count, folder).value == 3
    assert not profiles(folder)
    assert not list(folder.glob(".work-*"))


def broken(*_):
    raise RuntimeError("no CUPTI")


def failing_to_start(folder):
    with mock.patch.object(torch.profiler.profile, "start", broken):
        count(folder, profile_steps="2-3", profile_with="torch, memory")


def test_a_failing_profiler_only_warns(launch, tmp_path):
    assert "no CUPTI" in launch(exporting, tmp_path / "a", broken).expect(0).output
    assert "no CUPTI" in launch(failing_to_start, tmp_path / "b").expect(0).output


def on_a_full_disk(folder):
    def export(_, path):
        Path(path).write_text("{}")
        Disk.free_bytes = lambda _: 10 if Path(path).exists() else 1 << 30

    exporting(folder, export)


def test_a_profile_does_not_take_a_checkpoints_room(launch, folder):
    assert "the room for a checkpoint" in launch(on_a_full_disk, folder).expect(0).output
    assert (profiles(folder), saved(folder)) == ([], [3, 6])


def with_scripts_profiler(folder, begin, end, warmup=0):
    schedule = torch.profiler.schedule(wait=0, warmup=warmup, active=9) if warmup else None
    profiler = torch.profiler.profile(schedule=schedule)

    def each(run):
        if run.steps + 1 == begin:
            profiler.start()
        torch.ones(2).sum()
        if run.steps + 1 == end:
            profiler.stop()
            profiler.export_chrome_trace(f"{folder}.json")
        elif begin <= run.steps + 1 < end:
            profiler.step()

    count(folder, each=each, profile_steps="2-4")
    return "aten::sum" in Path(f"{folder}.json").read_text()


@pytest.mark.parametrize(
    ("script_steps", "recorded"),
    [((3, 3), [2, 3]), ((3, 5), [2, 3]), ((1, 5), []), ((1, 6, 3), [])],
)
def test_the_scripts_own_profiler_wins(launch, folder, script_steps, recorded):
    job = launch(with_scripts_profiler, folder, *script_steps)
    assert job.value
    assert "turn one off" in job.output
    if recorded:
        assert steps_in(read(folder, "2-3.*")) == recorded
    else:
        assert not profiles(folder)


def from_a_thread(run):
    def profile():
        with torch.profiler.profile():
            torch.ones(2)

    if run.steps == 2:
        thread = threading.Thread(target=profile)
        thread.start()
        thread.join()


def test_a_profiler_on_another_thread_costs_only_the_profile(launch, folder):
    job = launch(count, folder, each=from_a_thread, profile_steps="2-4").expect(0)
    assert "the profile is lost in step 3" in job.output


def test_a_profile_goes_to_an_object_store(launch):
    names, text = launch(in_a_bucket, "memory://bucket/run").value
    assert names == ["rank-00000.steps-2-3.attempt-1.pt.trace.json"]
    assert steps_in(json.loads(text)) == [2, 3]


def in_a_bucket(url):
    count(url, profile_steps="2-3")
    names = storage_at(url).names("profiles")
    return names, storage_at(url).read(f"profiles/{names[0]}")


def uses_private_parts():
    assert not private_api.is_profiling()
    started = []
    profiler = recording.kineto(memory=True)
    with private_api.before_any_profiler(lambda: started.append(1)), profiler:
        assert private_api.is_profiling()
        torch.empty(7, dtype=torch.uint8)
    assert len(started) == 2
    assert not private_api.is_profiling()
    assert ("[memory]", 7) in [event[2:] for event in private_api.cpu_events(profiler)]


def test_torchs_private_parts_are_as_they_were(launch):
    launch(uses_private_parts).expect(0)
    taken = inspect.signature(torch.cuda.memory._record_memory_history_impl).parameters
    assert {"enabled", "stacks", "max_entries"} <= taken.keys()
    inspect.signature(torch.cuda.memory._snapshot).bind()
    # A build for the CPU lacks the function itself.
    assert (
        "def _cuda_isHistoryEnabled("
        in Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
    )


@pytest.mark.parametrize(
    ("job", "options", "total"),
    [
        (train, {}, "about 9"),
        (train, {"loop": "cycle"}, "9"),
        (JOBS["accelerate"], {}, "about 9"),
        (JOBS["lightning"], {}, "about 9"),
        (JOBS["transformers"], {}, "about 9"),
    ],
    ids=["epochs", "cycle", "accelerate", "lightning", "transformers"],
)
def test_a_starting_guard_finds_a_window_past_the_end(launch, folder, job, options, total):
    launch(job, folder, profile_steps="10-12", simulate="TERM@1", **options).expect(75)
    assert f"begins after the run's last step, which is {total};" in findings(folder)["profile"]


def test_a_window_at_the_very_end_is_fine_after_a_resume(launch, folder):
    launch(train, folder, profile_steps="9", simulate="TERM@1").expect(75)
    launch(train, folder, profile_steps="9").expect(0)
    launch(train, folder, profile_steps="9").expect(0)
    assert profiles(folder) == ["rank-00000.steps-9-9.attempt-2.pt.trace.json"]
    assert "profile" not in findings(folder)


def doctor(*words, env=None):
    with (
        mock.patch.dict(os.environ, env or {}),
        mock.patch("reprieve.diagnostics.doctor.folder._BLOCKS", 1),
    ):
        result = CliRunner().invoke(main, ["doctor", "--json", *map(str, words)])
    reported = json.loads(result.stdout)["findings"]
    return "\n".join(each["problem"] for each in reported if each["check"] == "profile")


def test_a_window_that_a_run_missed(launch, folder):
    launch(count, folder, profile_steps="5-8").expect(0)
    assert steps_in(read(folder, "steps-5-6.*"))[:2] == [5, 6]
    assert "5-8 ends after the run's last step, which is 6" in findings(folder)["profile"]
    assert "1-2 is behind the run" in launch(count, folder, profile_steps="1-2").expect(0).output
    launch(count, folder).expect(0)
    assert "7-9 begins after the run's last step" in doctor(folder, "--profile-steps", "7-9")
    assert "is behind the run, which is at step 6" in doctor(folder, "--profile-steps", "3-4")
    assert not doctor(folder, "--profile-steps", "5-6")


def test_doctor_runs_a_command_to_find_its_last_step(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = """
        from reprieve_torch import guard
        with guard("run", {"history": {}}) as run:
            for _ in run.loader(range(3)).cycle(steps=30):
                run.step()
    """
    problems = doctor("--profile-steps=40-50", "--", sys.executable, script(code))
    assert "40-50 begins after the run's last step, which is 30" in problems


def test_doctor_checks_each_tool_that_is_on(tmp_path):
    nowhere = {"PATH": str(tmp_path), "PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    assert not doctor("--profile-steps", "1-5", env=nowhere)
    assert "not on PATH" in doctor("--profile-with", "nsys", env=nowhere)
    assert "cudaMallocAsync" in doctor("--profile-with", "memory", env=nowhere)
    assert "5000 steps" in doctor("--profile-steps", "1-5000")
    assert "has shapes" in doctor("--profile-steps", "1", "--profile-with", "memory,shapes")
