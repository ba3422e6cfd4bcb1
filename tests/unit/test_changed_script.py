"""A script that differs from the one that began the run is noticed, and says what became of it."""

import argparse
import dataclasses
import functools

import omegaconf
import pytest
import torch
from torch.optim import lr_scheduler as schedules

from reprieve import ReprieveError
from reprieve_torch import guard
from resuming import attempt, descend, network, said


def warm_up(step, length):
    return min(1, (step + 1) / 2) * (1 - step / (length + 1))


SCHEDULES = {
    "none": lambda optimizer, lr, length: None,
    "cosine": lambda optimizer, lr, length: schedules.CosineAnnealingLR(optimizer, length),
    "one cycle": lambda optimizer, lr, length: schedules.OneCycleLR(optimizer, lr, length),
    "steps": lambda optimizer, lr, length: schedules.MultiStepLR(optimizer, [length // 4]),
    "function": lambda optimizer, lr, length: schedules.LambdaLR(
        optimizer, functools.partial(warm_up, length=length)
    ),
    "closure": lambda optimizer, lr, length: schedules.LambdaLR(
        optimizer, lambda step: 1 - step / (length + 1)
    ),
    "sequence": lambda optimizer, lr, length: schedules.SequentialLR(
        optimizer,
        [
            schedules.LinearLR(optimizer, total_iters=2),
            schedules.CosineAnnealingLR(optimizer, length),
        ],
        [2],
    ),
}


def train(directory, schedule="none", lr=0.1, decay=0.0, length=8, **settings):
    """Return the rate, the momentum and the decay of each step."""
    model, used = network(), []
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters()}]
    optimizer = torch.optim.AdamW(groups, lr, weight_decay=decay)
    scheduler = SCHEDULES[schedule](optimizer, lr, length)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "used": used}
    with guard(directory, state, **settings) as run:
        for _ in run.loader(range(3)).cycle(steps=length):
            group = optimizer.param_groups[1]
            used.append((group["lr"], group["betas"][0], group["weight_decay"]))
            descend(optimizer, model(torch.ones(3)))
            if scheduler:
                scheduler.step()
            run.step()
    return used


@pytest.mark.parametrize("schedule", ["none", "cosine", "function"])
def test_a_new_rate_is_named_once_and_the_saved_one_is_kept(tmp_path, folder, schedule):
    attempt(train, folder, 3, schedule=schedule)
    used = attempt(train, folder, schedule=schedule, lr=0.01, decay=0.5)
    assert used == attempt(train, tmp_path / "alone", schedule=schedule)
    rate, decay = said(folder)
    assert rate.startswith(
        "the lr of 'optimizer' was 0.1, and is now 0.01; the saved value is kept"
    )
    assert decay.startswith("the weight_decay of 'optimizer' was 0.0, and is now 0.5")


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("edit", [{"lr": 0.01, "decay": 0.5}, {"length": 16}], ids=str)
def test_apply_goes_on_as_the_new_script_would_at_this_step(tmp_path, folder, schedule, edit):
    attempt(train, folder, 5, schedule=schedule)
    attempt(train, folder, 6, schedule=schedule, on_change="apply", **edit)
    warnings = said(folder)
    assert warnings
    # What was applied is the run's own from then on.
    used = attempt(train, folder, schedule=schedule, **edit)
    assert used[5:] == attempt(train, tmp_path / "alone", schedule=schedule, **edit)[5:]
    assert said(folder) == warnings


@pytest.mark.parametrize(
    ("schedule", "text"),
    [
        ("cosine", "T_max of 'scheduler' was 8, and is now 16; the saved value is kept, so the "),
        ("one cycle", "total_steps of 'scheduler' was 8, and is now 16; the new value is applied"),
        ("function", "length of 'scheduler' was 8, and is now 16; the new one is used"),
        ("closure", "The rate goes from 0.0111111 to 0.0529412"),
    ],
)
def test_no_schedule_crashes_or_climbs_back_unannounced(folder, schedule, text):
    attempt(train, folder, schedule=schedule)
    assert len(attempt(train, folder, schedule=schedule, length=16)) == 16
    of_schedule, of_length = said(folder)
    assert text in of_schedule
    assert "the number of steps was 8, and is now 16" in of_length


@pytest.mark.parametrize("loop", ["cycle", "while"])
def test_a_longer_run_with_the_same_cosine_is_told_that_it_climbs_back(folder, loop):
    for length in (4, 8):
        optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
        cosine = schedules.CosineAnnealingLR(optimizer, 4)
        with guard(folder, {"optimizer": optimizer, "cosine": cosine}) as run:
            steps = range(run.steps, length) if loop == "while" else run.loader([0]).cycle(length)
            for _ in steps:
                optimizer.step()
                cosine.step()
                run.step()
    [warning] = said(folder)
    assert "'cosine' is at its lowest after 4 of its steps, and then climbs back" in warning


def test_a_rate_that_training_has_lowered_is_no_change_and_keeps_its_share(folder):
    def job(directory, lr, patience, **settings):
        optimizer = torch.optim.SGD(network().parameters(), lr)
        plateau = schedules.ReduceLROnPlateau(optimizer, patience=patience, factor=0.5)
        with guard(directory, {"optimizer": optimizer, "plateau": plateau}, **settings) as run:
            while run.steps < 6:
                plateau.step(1.0)
                run.step()
        return optimizer.param_groups[0]["lr"], plateau.patience

    for stop in (2, 3):
        attempt(job, folder, stop, lr=1.0, patience=0)
    assert said(folder) == []
    assert attempt(job, folder, lr=8.0, patience=9, on_change="apply") == (2.0, 9)


@dataclasses.dataclass
class Config:
    dropout: float
    data: dict


@pytest.mark.parametrize("kind", [dict, argparse.Namespace, Config, "OmegaConf"])
def test_a_changed_config_is_named_once(folder, kind):
    def config(dropout, token):
        values = {"dropout": dropout, "data": {"name": "text", "hf_token": token}}
        return omegaconf.OmegaConf.create(values) if kind == "OmegaConf" else kind(**values)

    attempt(train, folder, 2, config=config(0.1, "first-secret"))
    attempt(train, folder, 4, config=config(0.2, "second-secret"))
    attempt(train, folder, config=config(0.2, "second-secret"))
    [warning] = said(folder)
    assert warning.startswith("config 'dropout' was 0.1, and is now 0.2")
    assert not any(b"-secret" in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_rate_that_is_in_config_too_is_named_once(folder):
    attempt(train, folder, 2, config={"rate": 0.1})
    attempt(train, folder, lr=0.2, config={"rate": 0.2})
    [warning] = said(folder)
    assert warning.startswith("the lr of 'optimizer' (config 'rate') was 0.1, and is now 0.2")


def test_strict_refuses_the_folder_of_another_trial_and_loses_nothing(folder):
    expected = attempt(train, folder, config={"width": 1}, strict=True)
    with pytest.raises(ReprieveError, match="config 'width' was 1, and is now 2"):
        attempt(train, folder, config={"width": 2}, strict=True)
    assert attempt(train, folder, config={"width": 1}, strict=True) == expected
    assert attempt(train, folder, config={"width": 2}, strict=True, ignore="width") == expected


def test_another_version_thread_count_or_variable_is_named_once(folder, monkeypatch):
    attempt(train, folder, 2)
    version = torch.__version__
    monkeypatch.setattr(torch, "__version__", "9.9")
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    torch.set_num_threads(2)
    try:
        attempt(train, folder, 4)
        attempt(train, folder)
    finally:
        torch.set_num_threads(1)
    assert [warning.partition(";")[0] for warning in said(folder)] == [
        f"the version of torch was {version}, and is now 9.9",
        "the number of threads was 1, and is now 2",
        "the variable NCCL_ALGO was unset, and is now Ring",
    ]
