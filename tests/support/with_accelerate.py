"""The noisy job of `training.py`, under Accelerate."""

import random

import torch
from accelerate import Accelerator, DataLoaderConfiguration, DistributedDataParallelKwargs
from torch import nn
from torch.utils.data import DataLoader

from reprieve_accelerate import guard
from training import EPOCHS, Flow, Noisy, digest, network, note, seed_apart, trap


class BatchCounter:
    """An object for `register_for_checkpointing`."""

    batches = 0

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


def train(
    directory,
    *,
    workers=0,
    stop_in=None,
    to_group=None,
    epochs=EPOCHS,
    each=lambda run: None,
    loading=None,
    precision="no",
    stream=False,
    cpu=True,
    **settings,
):
    """Train, and return a digest of the result. `loading` configures the prepared loaders."""
    accelerator = Accelerator(
        cpu=cpu,
        gradient_accumulation_steps=2,
        mixed_precision=precision,
        dataloader_config=DataLoaderConfiguration(**(loading or {})),
        kwargs_handlers=[DistributedDataParallelKwargs(bucket_cap_mb=0.0002)],
    )
    ranks = accelerator.num_processes
    seed_apart()
    model = network()
    counter = BatchCounter()
    passing = trap(stop_in, to_group)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
    # An epoch has five batches, and the last is one sample short of filling all ranks.
    size = 20 * ranks - 1
    batch_size = 4 * ranks if accelerator.split_batches else 4
    data = Flow(size) if stream else Noisy(size)
    prepared = DataLoader(data, batch_size, shuffle=not stream, num_workers=workers)
    model, optimizer, scheduler, prepared, held_out = accelerator.prepare(
        model, optimizer, scheduler, prepared, DataLoader(range(7 * ranks + 1), batch_size)
    )
    accelerator.register_for_checkpointing(counter)
    extra = {"epochs": []}

    with guard(directory, {"extra": extra}, accelerator=accelerator, **settings) as run:
        loader, held_out = run.loader(prepared), run.loader(held_out, name="held out")
        for epoch in run.epochs(epochs):
            for index, (indices, x, y) in loader.enumerate():
                each(run)
                counter.batches += 1
                passing("batch", counter.batches)
                with accelerator.accumulate(model):
                    loss = nn.functional.cross_entropy(model(x), y)
                    accelerator.backward(loss * (1 + random.random() / 10))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                synced, rate = accelerator.sync_gradients, scheduler.get_last_lr()
                note(directory, index, indices.tolist(), digest(x), synced, rate)
                run.step()
            passing("epoch end", epoch)
            with torch.no_grad():
                gathered = torch.cat([accelerator.gather_for_metrics(part) for part in held_out])
            assert gathered.tolist() == list(range(7 * ranks + 1))
            extra["epochs"].append(epoch)
    return digest(model.state_dict(), optimizer.state_dict(), extra, counter.batches, run.steps)
