"""Guards in jobs of submitit's local executor. `test_slurm_real.py` has submitit on Slurm."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import submitit
import torch.distributed as dist

import timing
from harness import causes, events, findings, requeued, results
from training import count, train


class Training:
    """A checkpointable submitit function. Each attempt simulates the next signal in `stops`."""

    def __init__(self, stops):
        self.stops = stops

    def __call__(self, directory):
        timing.join()
        result = train(directory, simulate=self.stops[:1])
        dist.destroy_process_group()
        return result

    def checkpoint(self, directory):
        with Path(f"{directory}.seen").open("a") as file:
            print(events(directory, "save")[-1].step, file=file)
        return submitit.helpers.DelayedSubmission(Training(self.stops[1:]), directory)


def test_the_guard_takes_the_signal_and_checkpoint_is_called_after_the_commit(
    launch, folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("SUBMITIT_PREEMPT_SIGNAL", "HUP")
    # The job imports this module when it unpickles `Training`.
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    executor = submitit.LocalExecutor(tmp_path / "logs", max_num_timeout=1)
    executor.update_parameters(tasks_per_node=2, timeout_min=60)
    job = executor.submit(Training(["HUP@2:1", "HUP@5"]), str(folder))
    assert job.results() == launch(train, tmp_path / "alone", ranks=2).values
    assert (causes(folder), findings(folder)) == (["preemption"] * 2, {})
    saved = [event.step for event in events(folder, "save")]
    assert Path(f"{folder}.seen").read_text().split() == list(map(str, saved[:2]))
    assert job.submission()._timeout_countdown == 1


def test_a_plain_function_comes_back_until_its_timeouts_are_used_up(folder, tmp_path):
    executor = submitit.LocalExecutor(tmp_path / "logs", max_num_timeout=1)
    executor.update_parameters(timeout_min=60)
    job = executor.submit(count, str(folder), 10**9, each=timing.unhurried, time_limit=1)
    with pytest.raises(submitit.core.utils.FailedJobError, match="stopped and not requeued"):
        job.result()
    assert (causes(folder), requeued(folder)) == (["timeout"] * 2, [True, False])
    assert [event.attempt for event in events(folder, "finding")] == [2]


def test_a_guard_in_a_child_of_the_task_says_what_it_cannot_do(launch, folder):
    env = {"SUBMITIT_EXECUTOR": "local", "SUBMITIT_LOCAL_JOB_ID": "1"}
    launch(count, folder, env=env).expect(0)
    assert "handler of SIGUSR2 is not in this process" in findings(folder)["requeue"]


HYDRA = """
import hydra

@hydra.main(version_base=None)
def main(config):
    from pathlib import Path
    from training import train

    result = train(config.folder, simulate="USR2@4")
    Path(f"{config.folder}.result-0").write_text(result)

main()
"""


def test_under_hydras_launcher(launch, folder, tmp_path):
    (tmp_path / "app.py").write_text(HYDRA)
    overrides = ["hydra/launcher=submitit_local", f"+folder={folder}"]
    command = [sys.executable, "app.py", "--multirun", *overrides]
    subprocess.run(command, cwd=tmp_path, env=os.environ, check=True, timeout=200)
    assert requeued(folder) == [True]
    assert results(folder) == launch(train, tmp_path / "alone").values
