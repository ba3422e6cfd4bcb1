"""What a framework's hooks change in a sampler or a stream survives a resume."""

import random
import signal
import warnings

import lightning.pytorch as pl
import pytest
import torch
import transformers
from accelerate import Accelerator
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import reprieve_accelerate
from reprieve_lightning import ReprieveCallback
from reprieve_transformers import attach
from samplers import SIZE, Eager
from training import note, trace


class Drifting(IterableDataset):
    def __init__(self):
        self.source, self.offset = random.Random(0), 0

    def __iter__(self):
        return (index + self.offset for index in self.source.sample(range(SIZE), SIZE))

    def learn(self, index):
        self.offset += 100


class Weighted(WeightedRandomSampler):
    def __init__(self):
        super().__init__([1] * SIZE, SIZE)

    def learn(self, index):
        self.weights[index] += 50


def under_lightning(directory, kind, reloads, **settings):
    warnings.simplefilter("ignore")
    part = kind()

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def on_train_start(self):
            part.learn(5)

        def on_train_epoch_start(self):
            part.learn(self.current_epoch)

        def training_step(self, batch):
            note(directory, batch.tolist())
            return self.weight * batch.sum()

        def on_train_epoch_end(self):
            if self.current_epoch == stop_after:
                signal.raise_signal(signal.SIGTERM)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def train_dataloader(self):
            if kind is Drifting:
                return DataLoader(part, 4)
            return DataLoader(range(SIZE), 4, sampler=part)

    stop_after = settings.pop("stop_after", None)
    pl.Trainer(
        accelerator="cpu",
        max_epochs=4,
        reload_dataloaders_every_n_epochs=reloads,
        callbacks=[ReprieveCallback(directory, seed=0, strict=True, **settings)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module())


def under_transformers(directory, kind, **settings):
    part = kind()

    class Model(torch.nn.Linear):
        def forward(self, index):
            note(directory, index.tolist())
            return {"loss": self.weight.sum() * index.sum()}

    class Hook(transformers.TrainerCallback):
        def on_epoch_begin(self, args, state, control, **_):
            part.learn(state.global_step % SIZE)

    class Trainer(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return part

    arguments = transformers.TrainingArguments(
        f"{directory}.output",
        per_device_train_batch_size=4,
        max_steps=9,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    trainer = Trainer(
        Model(1, 1),
        arguments,
        data_collator=lambda indices: {"index": torch.tensor(indices)},
        train_dataset=part if kind is Drifting else range(SIZE),
        callbacks=[Hook()],
    )
    attach(trainer, directory, seed=0, strict=True, **settings)
    trainer.train()


def check(launch, folder, job, arguments, stops):
    alone = folder.with_name("alone")
    launch(job, alone, *arguments).expect(0)
    for stop in stops:
        launch(job, folder, *arguments, **stop).expect(75)
    launch(job, folder, *arguments).expect(0)
    assert trace(folder) == trace(alone)


@pytest.mark.parametrize(
    ("kind", "reloads"), [(Drifting, 0), (Drifting, 1), (Weighted, 1), (Eager, 1)]
)
def test_under_lightning(launch, folder, kind, reloads):
    stops = [{"simulate": "TERM@2"}, {"stop_after": 1}, {"simulate": "TERM@7"}]
    check(launch, folder, under_lightning, (kind, reloads), stops)


@pytest.mark.parametrize("kind", [Drifting, Weighted])
def test_under_transformers(launch, folder, kind):
    stops = [{"simulate": "TERM@1"}, {"simulate": "TERM@5"}]
    check(launch, folder, under_transformers, (kind,), stops)


def accumulating(directory, size, window, **settings):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=window)
    loader = DataLoader(range(48), size, shuffle=True)
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1), loader)
    with reprieve_accelerate.guard(directory, accelerator=accelerator, **settings) as run:
        for batch in run.loader(loader):
            with accelerator.accumulate(model):
                note(directory, run.steps, batch.tolist())
                run.step()


@pytest.mark.parametrize(("size", "window"), [(4, 3), (2, 4)])
def test_accelerate_names_another_accumulation(launch, folder, size, window):
    launch(accumulating, folder, 4, 2, simulate="TERM@1").expect(75)
    launch(accumulating, folder, size, window).expect(0)
    rows = trace(folder)
    assert sorted(index for _, batch in rows for index in batch) == list(range(48))
    assert [step for step, _ in rows].count(1) == window
    journal = (folder / "journal.jsonl").read_text()
    assert f"gradient_accumulation_steps was 2, and is now {window}" in journal
