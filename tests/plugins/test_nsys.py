"""Ranks under Nsight Systems, for which a script stands in."""

import contextlib
import os
import shutil
import signal
import socket
import sys
from unittest import mock

import pytest
import torch

import reprieve
import supervised
from harness import findings, wait_for, waiting
from profiled import by_hand, profiles, reports, saved
from reprieve.plugins.profiling import nsys
from training import count


def under_nsys(folder):
    folder.mkdir()
    calls = mock.Mock()
    with (
        mock.patch.dict(os.environ, _REPRIEVE_NSYS_REPORT="/logs/report"),
        mock.patch.multiple(torch.cuda, is_available=lambda: True, synchronize=lambda: None),
        mock.patch.multiple(torch.cuda.profiler, start=calls.start, stop=calls.stop),
        mock.patch.object(torch.autograd.profiler, "emit_nvtx", mock.MagicMock()) as emit,
    ):
        by_hand(nsys, folder, profile_with="nsys, shapes")
    emit.assert_called_once_with(record_shapes=True)
    emit.return_value.__exit__.assert_called_once()
    return [call[0] for call in calls.mock_calls]


def test_the_window_drives_the_capture_range(launch, folder):
    assert launch(under_nsys, folder).value == ["start", "stop"]
    assert (folder / "profiles" / profiles(folder)[0]).read_text() == "/logs/report\n"


# The stand-in copies the real nsys. It gives the command a new session and a umask of 0. A SIGTERM
# that is not blocked ends it with status 0 and no report. Otherwise it writes its report after the
# command has ended, and exits with the command's status.
STAND_IN = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
flags = [word for word in sys.argv[2:11] if word.startswith("--")]
if any("nonsense" in flag for flag in flags):
    sys.exit("Illegal --trace option-argument")
command = sys.argv[2 + len(flags) :]
status = subprocess.call(command, start_new_session=True, umask=0)
if command != ["true"]:
    time.sleep(0.3)
    with open(flags[-1].removeprefix("--output=") + ".nsys-rep", "x") as report:
        report.write(" ".join(flags))
sys.exit(128 - status if status < 0 else status)
"""


@pytest.fixture
def stand_in(command, script, tmp_path):
    return command("nsys", f'exec {sys.executable} -S {script(STAND_IN, "nsys.py")} "$@"')


def test_nsys_asked_for_in_the_script_alone(launch, folder, stand_in):
    launch(count, folder, profile_with="nsys", env=stand_in).expect(0)
    assert "reprieve run --profile-with nsys" in findings(folder)["profile"]
    assert "no window" in findings(folder)["profile"]


def test_a_signal_to_every_process_leaves_status_and_report(run, folder, stand_in, tmp_path):
    real = shutil.which("nsys")  # The real program writes no report without a GPU.
    words = supervised.job(folder, ["wait", 0, 3], job="count")
    job = run("--profile-steps=2-5", "--profile-with=nsys", *words, env=None if real else stand_in)
    waiting(folder)
    family = supervised.family(job)
    for pid in [*family, job.processes[0].pid]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    job.expect(75)
    supervised.all_go(family)
    assert saved(folder) == [3]
    assert "profile" not in findings(folder)
    if not real:
        [report] = reports(tmp_path)
        assert "--trace=nvtx,cuda --capture-range=cudaProfilerApi" in report.read_text()


WAITS = """
    import os, signal, sys, time
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(print("told") or 75))
    rank, again = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
    open(f"ready-{rank}-{again}", "w").close()
    while not (rank == again == "0" and os.path.exists("ready-1-0")):
        time.sleep(0.01)
    sys.exit(3)
"""


def test_reports_outlive_a_crash_and_a_restart(run, script, stand_in, tmp_path):
    flags = ["--profile-with=nsys", "--profile-ranks=1", "--nsys-traces=cuda,cublas"]
    job = run("--nproc-per-node=2", "--log-dir=/dev/null", *flags, script(WAITS), env=stand_in)
    wait_for(lambda: len(list(tmp_path.glob("ready-?-1"))) == 2, "the restart")
    job.signal(signal.SIGUSR1)
    assert job.expect(75).output.count("told") == 2
    assert "rank 0 failed with status 3" in job.output
    stem = f"job-{job.processes[0].pid}_{socket.gethostname().replace('.', '-')}_rank-1"
    assert [path.stem for path in reports(tmp_path)] == [stem, f"{stem}_2"]
    assert (tmp_path / "ready-1-1").stat().st_mode == (tmp_path / "ready-0-1").stat().st_mode
    assert "--trace=cuda,cublas " in reports(tmp_path)[0].read_text()


@pytest.mark.parametrize("why", ["Illegal --trace", "not on PATH"])
def test_a_rank_runs_without_an_nsys_that_cannot(run, script, stand_in, tmp_path, why):
    env = stand_in if "Illegal" in why else {"PATH": str(tmp_path)}
    job = run("--profile-with=nsys", "--nsys-traces=nonsense", script("print('ran')"), env=env)
    assert why in job.expect(0).output
    assert "ran\n" in job.output


@pytest.mark.parametrize("is_old", [False, True])
def test_the_environment_is_kept_out_of_a_report(command, monkeypatch, tmp_path, is_old):
    refusal = 'case "$*" in *--discard*) echo unrecognised option; exit 1; esac'
    monkeypatch.setenv("PATH", command("nsys", refusal if is_old else "")["PATH"])
    plugin, words = nsys.Plugin(reprieve.Settings(directory="x", profile_with="nsys")), ["python"]
    with mock.patch.object(nsys, "log") as log:
        plugin.reprieve_prepare_worker(reprieve.Job(), words, {}, tmp_path)
    assert words[0] == "nsys"
    assert ("--discard-environment=true" in words) != is_old
    assert ("secrets" in str(log.warning.mock_calls)) == is_old
