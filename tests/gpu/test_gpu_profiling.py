"""The profiling plugins on CUDA, and under a real nsys. These skip without a device."""

import contextlib
import os
import pickle
import shutil
import signal
import sqlite3
import subprocess
from pathlib import Path

import pytest
import torch

import supervised
from cuda_jobs import DETERMINISTIC, on_cuda
from harness import findings, waiting
from profiled import profiles, read, reports, saved, steps_in
from reprieve.plugins.profiling import private_api
from training import count

pytestmark = pytest.mark.gpu
needs_nsys = pytest.mark.skipif(not shutil.which("nsys"), reason="nsys is not on PATH")

MIB = 1 << 20


def history(folder, pattern):
    [path] = Path(folder).glob(f"profiles/*{pattern}.memory.pickle")
    profile = pickle.loads(path.read_bytes())
    assert profile["segments"]
    return profile["device_traces"][0]


def test_kernels_and_memory_profiles_on_both_sides_of_a_notice(launch, folder, tmp_path):
    options = {"profile_steps": "4-7", "profile_with": "torch, memory", "env": DETERMINISTIC}
    uninterrupted = launch(on_cuda, tmp_path / "plain", env=DETERMINISTIC)
    launch(on_cuda, folder, simulate="TERM@5", **options).expect(75)
    assert launch(on_cuda, folder, **options).value == uninterrupted.value
    for part, steps in {"4-5.attempt-1": [4, 5], "6-7.attempt-2": [6, 7]}.items():
        record = read(folder, f"{part}.pt.trace.json")
        assert steps_in(record) == steps
        assert any(event["action"] == "alloc" for event in history(folder, part))
        assert any(event.get("cat") == "kernel" for event in record["traceEvents"])
    assert len(profiles(folder)) == 4


def run_out(folder, **settings):
    kept = [torch.ones(1, device="cuda")]

    def each(run):
        size = 1 << 40 if run.steps == 3 else 2 * MIB * (run.steps + 10)
        kept.append(torch.empty(size, dtype=torch.uint8, device="cuda"))

    count(folder, each=each, profile_with="memory", **settings)


@pytest.mark.parametrize(
    ("steps", "part", "sizes"),
    [
        ("3-6", "3-4", [24]),
        ("6-6", "1-4", [20, 22, 24]),
        (None, "1-4", [20, 22, 24]),
        ("1-1", "4-4", []),
    ],
    ids=["inside", "before", "no window", "after"],
)
def test_out_of_memory(launch, folder, steps, part, sizes):
    assert "OutOfMemoryError" in launch(run_out, folder, profile_steps=steps).expect(1).output
    entries = history(folder, f"steps-{part}.attempt-1")
    large = [e["size"] // MIB for e in entries if e["action"] == "alloc" and e["size"] >= 20 * MIB]
    assert large == sizes
    assert any(event["action"] == "oom" for event in entries) == bool(sizes)


def uses_private_parts():
    torch.ones(1, device="cuda")
    assert not private_api.has_cuda_history()
    private_api.keep_cuda_history(3)
    assert private_api.has_cuda_history()
    for _ in range(5):
        torch.ones(1, device="cuda")
    assert len(private_api.cuda_memory_profile()["device_traces"][0]) == 3
    private_api.keep_cuda_history(0)
    assert not private_api.has_cuda_history()


def test_torchs_private_parts_are_as_they_were(launch):
    launch(uses_private_parts).expect(0)


def check_report(tmp_path, *steps):
    """Check the report. Of the raw file that nsys leaves if it has no importer, check the size."""
    raw = list(tmp_path.rglob("job-*_rank-0.qdstrm"))
    [report] = reports(tmp_path) or raw
    assert report.stat().st_size > 1000
    if report.suffix == ".nsys-rep":
        tables = tmp_path / "report.sqlite"
        subprocess.run(["nsys", "export", "-t", "sqlite", "-o", tables, report], check=True)
        with contextlib.closing(sqlite3.connect(tables)) as database:
            texts = database.execute("select text from NVTX_EVENTS where text like 'ProfilerStep%'")
            assert {text.split(",")[0] for (text,) in texts} == {f"ProfilerStep#{n}" for n in steps}
            assert database.execute("select * from CUPTI_ACTIVITY_KIND_KERNEL").fetchone()


@needs_nsys
def test_nsys_records_the_window_and_training_goes_on(run, folder, tmp_path):
    flags = ["--profile-steps=3-4", "--profile-with=nsys,shapes", "--max-restarts=0"]
    job = run(*flags, *supervised.job(folder, device="cuda")).expect(0)
    assert "profile" not in findings(folder)
    assert saved(folder) == [4, 9]
    assert profiles(folder) == ["rank-00000.steps-3-4.attempt-1.nsys.txt"], job.output
    check_report(tmp_path, 3, 4)


@needs_nsys
def test_nsys_outlives_a_signal_to_every_process(run, folder, tmp_path):
    flags = ["--profile-steps=2-8", "--profile-with=nsys", "--max-restarts=0"]
    # The sixth batch is the first of step 4.
    job = run(*flags, *supervised.job(folder, ["wait", 0, 6], device="cuda", grace=60))
    waiting(folder)
    for pid in [*supervised.family(job), job.processes[0].pid]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    job.expect(75)
    assert profiles(folder) == ["rank-00000.steps-2-4.attempt-1.nsys.txt"], job.output
    check_report(tmp_path, 2, 3, 4)
