"""Lightning and transformers resume at another batch size or accumulation."""

import itertools
import warnings

import lightning.pytorch as pl
import pytest
import torch
import transformers
from torch.utils.data import DataLoader, IterableDataset

from harness import events
from reprieve_lightning import ReprieveCallback
from reprieve_transformers import attach
from samplers import Prioritized
from training import note, trace, world_size

SIZE = 48
EPOCHS = 2


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(SIZE))


def under_lightning(
    directory, size, accumulate, *, stream=False, learns=False, trainer=None, **more
):
    warnings.simplefilter("ignore")
    sampler = Prioritized() if learns else None

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch, index):
            note(directory, "batch", self.current_epoch, batch.tolist(), index)
            if learns:
                sampler.learn(batch.tolist())
            return self.weight * batch.sum()

        def validation_step(self, batch, index):
            note(directory, "validation", self.current_epoch)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            schedules = [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)}]
            if not stream:
                steps = self.trainer.estimated_stepping_batches
                cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, steps)
                schedules.append({"scheduler": cycle, "interval": "step"})
            return [optimizer], schedules

        def train_dataloader(self):
            data = Counting() if stream else range(SIZE)
            return DataLoader(data, size, shuffle=not (stream or learns), sampler=sampler)

    fitter = pl.Trainer(
        accelerator="cpu",
        devices=world_size(),
        max_epochs=EPOCHS,
        accumulate_grad_batches=accumulate,
        callbacks=[ReprieveCallback(directory, seed=0, **more)],
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **trainer or {},
    )
    fitter.fit(Module(), val_dataloaders=DataLoader([0]))
    assert fitter.lr_scheduler_configs[0].scheduler.last_epoch == EPOCHS
    assert fitter.fit_loop.epoch_loop._batches_that_stepped == fitter.global_step
    return fitter.global_step


def under_transformers(directory, size, accumulate, *, stream=False, stop_at=None, **more):
    class Model(torch.nn.Linear):
        def forward(self, index):
            note(directory, "batch", None, index.tolist())
            return {"loss": self.weight.sum() * index.sum()}

    class Witness(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == stop_at

    arguments = transformers.TrainingArguments(
        f"{directory}.output",
        per_device_train_batch_size=size,
        gradient_accumulation_steps=accumulate,
        num_train_epochs=EPOCHS,
        max_steps=8 if stream else -1,
        remove_unused_columns=False,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    trainer = transformers.Trainer(
        Model(1, 1),
        arguments,
        lambda rows: {"index": torch.tensor(rows)},
        Counting() if stream else range(SIZE),
        callbacks=[Witness()],
    )
    attach(trainer, directory, **more).train()
    return trainer.state.global_step, trainer.lr_scheduler.get_last_lr()[0]


def run(launch, folder, job, attempts, **options):
    """Each attempt is a batch size, an accumulation, and the step to stop at."""
    for size, accumulate, stop in attempts:
        settings = {"simulate": f"TERM@{stop}"} if stop else {}
        ended = launch(job, folder, size, accumulate, **options, **settings)
        assert "not exact" not in ended.expect(75 if stop else 0).output
    return ended.value


def samples(folder, rank=0):
    return [index for row in trace(folder, rank) if row[0] == "batch" for index in row[2]]


def assert_whole_epochs(folder):
    seen = samples(folder)
    assert sorted(seen[:SIZE]) == sorted(seen[SIZE:]) == list(range(SIZE))


def changes(folder):
    findings = (each.details for each in events(folder, "finding"))
    return [each["problem"] for each in findings if each["check"] == "changed"]


def validations(folder):
    return [row[1] for row in trace(folder) if row[0] == "validation"]


# Each has the attempts, and the steps that they take in all.
CHANGES = {
    "traded": ([(8, 1, 2), (2, 4, 3), (2, 4, None)], 12),
    "smaller, between epochs": ([(8, 1, 6), (4, 1, None)], 6 + 12),
    "accumulation alone": ([(4, 4, 1), (4, 1, None)], 1 + 8 + 12),
    "out of line": ([(3, 1, 3), (5, 3, 4), (5, 3, None)], None),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("job", [under_lightning, under_transformers])
def test_each_sample_comes_once_in_each_epoch(launch, folder, job, change):
    attempts, expected_steps = CHANGES[change]
    result = run(launch, folder, job, attempts)
    assert_whole_epochs(folder)
    if job is under_lightning:
        assert validations(folder) == [0, 1]
        assert expected_steps in (None, result)
    else:
        assert expected_steps in (None, result[0])
        assert result[1] == 0, "the schedule ends with the run"
    named = [
        problem.rpartition(" was ")[2]
        for problem in changes(folder)
        if "batch" in problem or "accum" in problem
    ]
    differences = zip(attempts[0][:2], attempts[1][:2], strict=True)
    assert named == [f"{old}, and is now {new}" for old, new in differences if old != new]


@pytest.mark.parametrize("job", [under_lightning, under_transformers])
def test_another_world_size_together_with_both_changes(launch, folder, job):
    launch(job, folder, 2, 2, ranks=3, simulate="TERM@1").expect(75)
    launch(job, folder, 3, 1, ranks=2).expect(0)
    seen = [index for each in range(3) for index in samples(folder, each)]
    assert sorted(seen) == sorted(2 * list(range(SIZE)))


def test_lightning_counts_the_batches_of_a_stream(launch, folder):
    run(launch, folder, under_lightning, [(8, 1, 2), (4, 2, None)], stream=True)
    assert_whole_epochs(folder)
    indices = [row[3] for row in trace(folder) if row[:2] == ["batch", 0]]
    assert indices == [0, 1, *range(4, 12)]
    assert validations(folder) == [0, 1]


@pytest.mark.parametrize(
    ("attempts", "options", "sizes", "validated"),
    [
        ([(4, 1, 2), (2, 1, None)], {"limit_train_batches": 0.5}, [24, 24], [0, 1]),
        ([(4, 1, 3), (2, 1, None)], {"limit_train_batches": 5}, [12, 10], [0, 1]),
        ([(2, 1, 5), (4, 1, None)], {"limit_train_batches": 5}, [10, 20], [0, 1]),
        ([(4, 1, 6), (8, 1, None)], {"val_check_interval": 0.5}, [48, 48], [0, 0, 1, 1]),
    ],
    ids=["share", "past the limit", "at the limit", "validation"],
)
def test_lightnings_limits_and_intervals(launch, folder, attempts, options, sizes, validated):
    run(launch, folder, under_lightning, attempts, trainer=options)
    for epoch, size in enumerate(sizes):
        rows = (row[2] for row in trace(folder) if row[:2] == ["batch", epoch])
        seen = list(itertools.chain(*rows))
        assert len(seen) == len(set(seen)) == size
    assert validations(folder) == validated


def test_lightning_uses_the_state_of_a_sampler(launch, tmp_path):
    run(launch, tmp_path / "alone", under_lightning, [(3, 1, None)], learns=True)
    attempts = [(3, 1, 2), (3, 1, 4), (3, 1, None)]
    run(launch, tmp_path / "stopped", under_lightning, attempts, learns=True)
    assert samples(tmp_path / "stopped") == samples(tmp_path / "alone")


def test_transformers_stays_in_the_pass_of_a_stream(launch, folder):
    run(launch, folder, under_transformers, [(8, 1, 3), (2, 1, None)], stream=True)
    assert samples(folder) == list(range(3 * 8 + 5 * 2))


def test_smaller_batches_do_not_undo_an_early_stop_of_transformers(launch, folder):
    steps, _ = run(launch, folder, under_transformers, [(8, 1, None), (2, 1, None)], stop_at=3)
    assert steps == 3
