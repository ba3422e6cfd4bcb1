"""The jobs that wrote the run folders in `fixtures/mid-epoch`.

Each folder was written by a release, with SIGTERM at step `STOP_AT`, in the middle of the second
epoch. The `expected.json` beside it holds what that release recorded when it went on to finish the
run. Neither file may be regenerated, so a job here may not change either: add a new one instead.

Every draw is an integer and every factor is a power of two, so the results are the same on any
processor. The jobs use only public names.
"""

import logging
import random
import warnings

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data
from torch.utils.data import DataLoader, get_worker_info

from reprieve_torch import guard

EPOCHS, BATCH, BATCHES_PER_EPOCH, STOP_AT = 3, 2, 4, 6
SIZE = BATCH * BATCHES_PER_EPOCH


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def seed():
    for seed_with in (torch.manual_seed, random.seed, np.random.seed):
        seed_with(5 + rank())


def noise():
    """Draws from each of the three global generators."""
    return torch.randint(4, ()).item() + 4 * random.randrange(4) + 16 * int(np.random.randint(4))


def sample(index):
    return torch.tensor([index, noise()], dtype=torch.float64)


class Items(data.Dataset):
    def __init__(self, size=SIZE):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return sample(index)


def workers_share(size):
    worker = get_worker_info()
    return range(size)[worker.id :: worker.num_workers] if worker else range(size)


class Stream(data.IterableDataset):
    """Has no state, so a resume replays it."""

    def __init__(self, size=SIZE):
        self.size = size

    def __iter__(self):
        indices = list(workers_share(self.size))
        random.shuffle(indices)
        return map(sample, indices)


class StatefulStream(data.IterableDataset):
    position = 0

    def __iter__(self):
        indices = workers_share(SIZE)
        while self.position < len(indices):
            self.position += 1
            yield sample(indices[self.position - 1])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class ShuffledInPlace:
    """A batch sampler whose every pass depends on the passes before it."""

    def __init__(self):
        self.batches = [[start, start + 1] for start in range(0, SIZE, BATCH)]

    def __iter__(self):
        random.shuffle(self.batches)
        return iter(self.batches)


def from_torchdata():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(StatefulStream(), BATCH, num_workers=2)


def distributed(ranks=None):
    items = Items(SIZE * (ranks or world_size()))
    return DataLoader(items, BATCH, sampler=data.DistributedSampler(items))


LOADERS = {
    "shuffled": lambda: DataLoader(Items(), BATCH, shuffle=True),
    "shuffled-workers": lambda: DataLoader(Items(), BATCH, shuffle=True, num_workers=2),
    "own-generator": lambda: DataLoader(Items(), BATCH, True, generator=torch.Generator()),
    "own-sampler": lambda: DataLoader(Items(), batch_sampler=ShuffledInPlace()),
    "stream": lambda: DataLoader(Stream(), BATCH),
    "stream-workers": lambda: DataLoader(Stream(), BATCH, num_workers=2),
    "stateful-stream": lambda: DataLoader(StatefulStream(), BATCH),
    "stateful-stream-workers": lambda: DataLoader(StatefulStream(), BATCH, num_workers=2),
    "torchdata": from_torchdata,
    "list": lambda: [torch.full((BATCH, 2), index, dtype=torch.float64) for index in range(4)],
    "distributed": distributed,
    "of-two-ranks": lambda: distributed(ranks=2),
}


class Model(torch.nn.Module):
    """Its loss is linear in its weights. It records each batch that this attempt trains on."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2, dtype=torch.float64))
        self.records = []

    def forward(self, x):
        # DDP divides the gradients by the world size, which this factor keeps exact.
        factor = (1 + noise()) * world_size()
        self.records.append([x.tolist(), factor])
        return (x * self.weight).sum() * factor


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5)


def outcome(model):
    return {"batches": model.records, "weight": model.weight.tolist()}


def plain(directory, loader, **settings):
    seed()
    model = wrapped = Model()
    if world_size() > 1:
        wrapped = DistributedDataParallel(model)
    optimizer = sgd(model)
    with guard(directory, {"model": wrapped, "optimizer": optimizer}, **settings) as run:
        batches = run.loader(LOADERS[loader]())
        for _ in run.epochs(EPOCHS):
            for x in batches:
                wrapped(x).backward()
                optimizer.step()
                optimizer.zero_grad()
                run.step()
    return outcome(model)


def framework_loader(stream, size=SIZE):
    if stream:
        return DataLoader(Stream(size), BATCH)
    return DataLoader(Items(SIZE * world_size()), BATCH, shuffle=True)


def with_fabric(directory, stream, **settings):
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu", devices=world_size(), precision="64-true")
    fabric.launch()
    seed()
    model = Model()
    wrapped, optimizer = fabric.setup(model, sgd(model))
    loader = fabric.setup_dataloaders(framework_loader(stream))
    with guard(directory, {"model": wrapped, "optimizer": optimizer}, **settings) as run:
        batches = run.loader(loader)
        for _ in run.epochs(EPOCHS):
            for x in batches:
                fabric.backward(wrapped(x))
                optimizer.step()
                optimizer.zero_grad()
                run.step()
    return outcome(model)


def with_accelerate(directory, stream, **settings):
    from accelerate import Accelerator

    import reprieve_accelerate

    accelerator = Accelerator(cpu=True)
    seed()
    model = Model()
    wrapped, optimizer, loader = accelerator.prepare(
        model, sgd(model), framework_loader(stream, SIZE * world_size())
    )
    with reprieve_accelerate.guard(directory, accelerator=accelerator, **settings) as run:
        batches = run.loader(loader)
        for _ in run.epochs(EPOCHS):
            for x in batches:
                accelerator.backward(wrapped(x))
                optimizer.step()
                optimizer.zero_grad()
                run.step()
    return outcome(model)


def with_lightning(directory, stream, **settings):
    import lightning

    from reprieve_lightning import ReprieveCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()
            self.batches_seen = 0

        def on_fit_start(self):
            seed()

        def training_step(self, x):
            self.batches_seen += 1
            return self.model(x) * self.batches_seen

        def configure_optimizers(self):
            return sgd(self)

    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    lightning.seed_everything(5, verbose=False)
    module = Module()
    lightning.Trainer(
        accelerator="cpu",
        devices=world_size(),
        strategy="ddp" if world_size() > 1 else "auto",
        max_epochs=EPOCHS,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[ReprieveCallback(directory, **settings)],
    ).fit(module, framework_loader(stream))
    return outcome(module.model)


def with_transformers(directory, stream, **settings):
    import transformers

    from reprieve_transformers import attach

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["x"])

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    model = Model()
    optimizer = sgd(model)
    arguments = transformers.TrainingArguments(
        "output",
        use_cpu=True,
        per_device_train_batch_size=BATCH,
        max_steps=EPOCHS * BATCHES_PER_EPOCH,
        max_grad_norm=0,
        save_strategy="no",
        remove_unused_columns=False,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=(Stream if stream else Items)(SIZE * world_size()),
        data_collator=lambda samples: {"x": torch.stack(samples)},
        optimizers=(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)),
    )
    attach(trainer, directory, **settings).train()
    return outcome(model)


# For each folder: the job, its argument, the ranks that wrote it, and the ranks that resume it.
RUNS = {
    **{
        f"torch-{name}": (plain, name, 1, 1)
        for name in LOADERS
        if name not in ("distributed", "of-two-ranks")
    },
    "torch-three-ranks": (plain, "distributed", 3, 3),
    "torch-two-ranks-to-three": (plain, "of-two-ranks", 2, 3),
    **{
        f"{framework}-{name}": (job, stream, ranks, ranks)
        for framework, job in {
            "fabric": with_fabric,
            "accelerate": with_accelerate,
            "lightning": with_lightning,
            "transformers": with_transformers,
        }.items()
        for name, stream, ranks in [
            ("shuffled", False, 1),
            ("stream", True, 1),
            ("three-ranks", False, 3),
        ]
    },
}
