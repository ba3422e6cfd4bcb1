"""Against a real Slurm controller and two real nodes."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import slurm_cluster
import training
import with_lightning
from harness import ROOT, checkpoints, events, results, wait_for, waiting

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(480)]

SCRIPT = shlex.quote(str(ROOT / "tests/scripted.py"))


@pytest.fixture
def cluster(request, tmp_path):
    if why := slurm_cluster.why_not():
        (pytest.fail if request.config.getoption("--require-slurm") else pytest.skip)(why)
    with slurm_cluster.Cluster() as cluster:
        yield cluster
    for log in tmp_path.glob("slurm-*.out"):
        print(log.read_text())


def submit(cluster, folder, *options, suffix=""):
    # A later attempt waits here, so that a test can change the job while it is in the queue.
    gate = f'while [ "$SLURM_RESTART_COUNT" -gt 0 -a ! -e {folder}.open ]; do sleep 0.1; done 2>&-'
    command = f"{gate}; srun python {SCRIPT} {folder}{suffix}"
    return cluster.submit("--open-mode=append", *options, "--wrap", command, cwd=folder.parent)


def comes_back(cluster, job, folder, launch, ranks=2, train=training.train):
    wait_for(lambda: cluster.show(job)["Restarts"] == "1", "the requeue")
    wait_for(lambda: cluster.show(job)["JobState"] != "COMPLETING", "the first attempt to end")
    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    Path(f"{folder}.open").touch()
    ended = cluster.end_of(job)
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "1")
    assert results(folder, ranks) == launch(train, f"{folder}-alone", ranks=ranks).values
    assert [event.details["done"] for event in events(folder, "requeue")] == [True]
    assert [event.details["restart_count"] for event in events(folder, "attempt")] == [0, 1]
    assert events(folder, "start")[1].step >= 4


def test_the_warning_before_the_time_limit(cluster, folder, launch):
    job = submit(cluster, folder, "-N2", "--time=60", "--signal=USR1@600")
    waiting(folder, 2)
    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=9")
    comes_back(cluster, job, folder, launch)
    assert events(folder, "notice")[0].details["reason"] == "SIGUSR1"


def test_the_time_limit_with_no_warning(cluster, folder, launch):
    job = submit(cluster, folder, "--time=60")
    waiting(folder)
    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=1")
    comes_back(cluster, job, folder, launch, ranks=1)


def test_preemption_by_a_higher_partition(cluster, folder, launch):
    job = submit(cluster, folder, "-N2")
    waiting(folder, 2)
    urgent = cluster.submit("-phigh", "-N2", "--wrap=true", cwd=folder.parent)
    comes_back(cluster, job, folder, launch)
    assert cluster.end_of(urgent)["JobState"] == "COMPLETED"


def test_lightning_is_preempted_and_comes_back(cluster, folder, launch):
    options = {"job": "with_lightning", "devices": 1, "nodes": 2}
    cluster.environ["TRAINING_OPTIONS"] = json.dumps(options)
    job = submit(cluster, folder, "-N2", "--ntasks-per-node=1")
    waiting(folder, 2)
    cluster.submit("-phigh", "-N2", "--wrap=true", cwd=folder.parent)
    comes_back(cluster, job, folder, launch, train=with_lightning.train)


def test_scancel_saves_and_stays_cancelled(cluster, folder):
    job = submit(cluster, folder, "-N2")
    waiting(folder, 2)
    cluster.run("scancel", job)
    ended = cluster.end_of(job)
    assert (ended["JobState"], ended["Restarts"]) == ("CANCELLED", "0")
    assert len(checkpoints(folder)) == 1
    assert events(folder, "requeue")[0].details == {
        "done": False,
        "reason": "the job was cancelled",
    }


def test_a_requeue_from_outside_is_not_repeated(cluster, folder, launch):
    job = submit(cluster, folder)
    waiting(folder)
    cluster.run("scontrol", "requeue", job)
    comes_back(cluster, job, folder, launch, ranks=1)


def test_an_array_task_requeues_only_itself(cluster, folder):
    array = submit(cluster, folder, "--array=0-1", suffix="-$SLURM_ARRAY_TASK_ID")
    for task in (0, 1):
        waiting(f"{folder}-{task}")
    # The last task has the array's own id, which is the one that would requeue them all.
    assert events(f"{folder}-1", "attempt")[0].details["job_id"] == array
    Path(f"{folder}.open").touch()
    cluster.run("scancel", "--signal=USR1", f"{array}_1")
    assert cluster.end_of(f"{array}_1")["Restarts"] == "1"
    Path(f"{folder}-0.go").touch()
    assert cluster.end_of(f"{array}_0")["Restarts"] == "0"
    assert results(f"{folder}-0") == results(f"{folder}-1")


def test_an_interactive_job_is_told_at_start_up(cluster, folder):
    Path(f"{folder}.go").touch()
    output = cluster.run("srun", "sh", "-c", f"python {SCRIPT} {folder} 2>&1")
    assert "cannot requeue itself: it is interactive" in output


def test_the_example_batch_script(cluster, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    cluster.environ["REPRIEVE_SIMULATE"] = "USR1@20:1"
    job = cluster.submit("examples/train.sbatch", "--epochs=1", cwd=tmp_path)
    ended = cluster.end_of(job)
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "1")
    output = (tmp_path / f"slurm-{job}.out").read_text()
    assert (
        output.index("saving and stopping")
        < output.index("resumed from")
        < output.index("weights:")
    )
