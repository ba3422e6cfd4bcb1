"""Short slices of `benchmarks/`: the campaign of faults, the search for leaks, and many ranks."""

import os
import subprocess
import sys

import pytest

import leaks
from campaign import faults
from campaign.trial import Harm, Trial
from harness import ROOT, checkpoints


@pytest.fixture
def trial(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{ROOT}/benchmarks")
    return lambda seed: Trial(seed, tmp_path / "trial")


@pytest.mark.parametrize("seed", [2, 3, 5, 12])
def test_a_run_comes_through_its_faults_unharmed(trial, seed):
    own = trial(seed)
    own.carry_out(most=6)
    assert own.struck


def spoiling(how):
    def fault(trial):
        trial.settle(faults.notice_to_all_ranks(trial))
        how(trial, trial.folder / checkpoints(trial.folder)[-1])

    return fault


def cut_a_file(trial, newest):
    (newest / "manifest.json").write_text("{}")
    trial.inspect()


SABOTAGE = {
    "harmed checkpoints": spoiling(cut_a_file),
    "lost checkpoints": spoiling(lambda trial, newest: newest.rename(newest.with_name("gone"))),
    "wrong exit codes": lambda trial: faults.sigkill_to_a_rank(trial) and faults.Ends({75}),
    "inexact resumes": lambda trial: (trial.place / "alone/result-0").write_text("x") and None,
}


@pytest.mark.parametrize("harm", SABOTAGE)
def test_the_campaign_can_find_harm(trial, monkeypatch, harm):
    monkeypatch.setattr(faults, "possible", lambda _: [SABOTAGE[harm]])
    with pytest.raises(Harm, match=harm):
        trial(0).carry_out(most=1)


@pytest.mark.parametrize(("work", "count"), [("steps", 20_000), ("saves", 100), ("guards", 20)])
def test_nothing_piles_up(launch, folder, work, count):
    first, last = launch(leaks.measure, getattr(leaks, work), folder, count).value
    assert last["descriptors"] <= first["descriptors"]
    assert last["threads"] <= first["threads"]
    assert last["objects"] - first["objects"] < count


def test_many_simulated_ranks_read_one_manifest_between_them():
    command = [sys.executable, ROOT / "benchmarks/ranks.py", "16"]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    _, save, resume = (line.split("|") for line in table.splitlines()[2:])
    assert float(save[9]) <= float(resume[7]) * 1.01 < 3 * float(save[9])
