"""Guards under torchrun and other launchers, in new interpreters that exit as a user's do."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

import with_accelerate
import with_lightning
from harness import ROOT, checkpoints, events, is_gone, rank, results, slow, wait_for, waiting
from slurm_cluster import free_ports
from training import count, train

SCRIPT = ROOT / "tests/support/scripted.py"
TORCHRUN = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.fixture
def python(tmp_path):
    started = []

    def python(*arguments, **options):
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports(1)[0])}
        env["TRAINING_OPTIONS"] = json.dumps(options)
        with (tmp_path / "output").open("a") as output:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=os.environ | env,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        started.append(process)
        return process

    yield python
    for process in started:
        if process.poll() is None:
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                member.kill()
    print((tmp_path / "output").read_text())


def test_sigterm_to_torchrun(python, launch, folder, tmp_path):
    launcher = python(*TORCHRUN, SCRIPT, folder, workers=2)
    ranks = waiting(folder, 2)
    launcher.terminate()
    launcher.wait(120)
    assert all(map(is_gone, ranks))
    assert events(folder, "end")[0].details["outcome"] == "preempted"
    assert python(*TORCHRUN, SCRIPT, folder).wait(120) == 0
    assert results(folder, 2) == launch(train, tmp_path / "alone", ranks=2).values


def test_torchrun_restarts_preempted_ranks_on_the_same_store(python, launch, folder, tmp_path):
    launcher = python(*TORCHRUN, "--max-restarts=1", SCRIPT, folder)
    os.kill(waiting(folder, 2)[1], signal.SIGUSR1)
    assert launcher.wait(120) == 0
    assert [event.details["outcome"] for event in events(folder, "end")] == [
        "preempted",
        "finished",
    ]
    assert results(folder, 2) == launch(train, tmp_path / "alone", ranks=2).values


def test_a_grace_longer_than_torchrun_allows_is_named(launch, folder):
    job = launch(count, folder, grace=120, env={"TORCHELASTIC_RUN_ID": "x"}).expect(0)
    assert "torchrun kills its workers 30 s after a signal" in job.output
    env = {"TORCHELASTIC_RUN_ID": "x", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "90"}
    launch(count, folder, 9, grace=120, simulate="TERM@7", env=env).expect(75)
    assert events(folder, "notice")[0].details["grace"] == 90


@pytest.mark.slow
def test_multiprocessing_spawn(python, launch, folder, tmp_path):
    parent = python(SCRIPT, folder, 2)
    os.kill(waiting(folder, 2)[1], signal.SIGTERM)
    parent.wait(120)
    assert "exit code 75" in (tmp_path / "output").read_text()
    assert python(SCRIPT, folder, 2).wait(120) == 0
    assert results(folder, 2) == launch(train, tmp_path / "alone", ranks=2).values


@pytest.mark.parametrize(
    ("context", "number"),
    [
        ("spawn", signal.SIGUSR1),
        ("forkserver", signal.SIGTERM),
        *slow(("spawn", signal.SIGTERM), ("forkserver", signal.SIGUSR1)),
    ],
)
def test_workers_that_are_not_forked_survive_a_group_signal(
    python, folder, tmp_path, context, number
):
    process = python(SCRIPT, folder, workers=2, context=context, persistent=True)
    waiting(folder)
    family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) >= 3
    os.killpg(process.pid, number)
    assert process.wait(120) == 75
    assert checkpoints(folder) == ["step-00000004"]
    wait_for(lambda: all(is_gone(member.pid) for member in family), "the workers to go")
    assert all(
        line.startswith("reprieve: ") for line in (tmp_path / "output").read_text().splitlines()
    )


def test_lightnings_own_launcher(python, launch, folder, tmp_path):
    options = {"job": "with_lightning", "devices": 2}
    first = python(SCRIPT, folder, **options)
    _, child = waiting(folder, 2)
    os.kill(child, signal.SIGTERM)
    assert first.wait(120) == 75
    wait_for(lambda: is_gone(child))
    assert python(SCRIPT, folder, **options).wait(120) == 0
    assert results(folder) == launch(with_lightning.train, tmp_path / "alone", ranks=2).values[:1]


def as_lightnings_launcher(directory):
    from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher as Launcher

    Launcher.procs = property(lambda self: ["a child"] if not rank() else [], lambda *_: None)
    with_lightning.train(directory, simulate="TERM@2")


def test_children_of_lightnings_launcher_exit_0_or_it_would_kill_rank_0(launch, folder):
    launch(as_lightnings_launcher, folder, ranks=3).expect(75, 0, 0)


@pytest.mark.parametrize(
    "module", [with_lightning, *slow(with_accelerate)], ids=lambda m: m.__name__
)
def test_a_framework_under_torchrun(python, launch, folder, tmp_path, module):
    options = {"devices": 2} if module is with_lightning else {}
    launcher = python(*TORCHRUN, SCRIPT, folder, job=module.__name__, **options)
    waiting(folder, 2)
    launcher.terminate()
    launcher.wait(120)
    assert events(folder, "end")[0].details["outcome"] == "preempted"
    expected = launch(module.train, tmp_path / "alone", ranks=2).values
    assert launch(module.train, folder, ranks=2).values == expected


def test_accelerate_launch_and_its_short_kill_timer(python, launch, folder, tmp_path):
    command = ["-m", "accelerate.commands.accelerate_cli", "launch", "--cpu", "--num_processes=1"]
    launcher = python(*command, SCRIPT, folder, job="with_accelerate")
    waiting(folder)
    launcher.terminate()
    launcher.wait(120)
    assert "accelerate launch kills its workers 5 s after" in (tmp_path / "output").read_text()
    assert events(folder, "notice")[0].details["grace"] == 5
    expected = launch(with_accelerate.train, tmp_path / "alone").value
    assert launch(with_accelerate.train, folder).value == expected


@pytest.mark.slow
def test_the_demo(python, tmp_path):
    assert python(ROOT / "examples/demo.py").wait(280) == 0
    assert "the same weights, bit for bit" in (tmp_path / "output").read_text()
