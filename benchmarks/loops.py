"""One small job under each framework, with its stock way to resume and with Reprieve.

Each function trains `model`, which maps a batch to its loss, and takes up where it left off.
"""

import contextlib
import logging
import signal
import sys
import warnings
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import reprieve_accelerate
import reprieve_torch
from reprieve_lightning import ReprieveCallback
from reprieve_transformers import attach

BATCH = 4


def quiet():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    logging.disable(logging.WARNING)


def plain(model, data, folder, *, way, epochs, window):
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(data, BATCH, shuffle=True)
    state = {"model": model, "optimizer": optimizer}
    with (
        reprieve_torch.guard(folder, state)
        if way == "reprieve"
        else contextlib.nullcontext() as run
    ):
        loader = run.loader(loader) if run else loader
        for _ in run.epochs(epochs) if run else range(epochs):
            for index, batch in loader.enumerate() if run else enumerate(loader):
                model(**batch)["loss"].backward()
                if (index + 1) % window == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                    if run:
                        run.step()


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def with_lightning(model, data, folder, *, way, epochs, window, devices=1):
    callbacks = [ReprieveCallback(folder)] if way == "reprieve" else []
    if way in ("on exception", "stateful"):
        callbacks = [lightning.pytorch.callbacks.OnExceptionCheckpoint(folder)]
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        max_epochs=epochs,
        accumulate_grad_batches=window,
        callbacks=callbacks,
        default_root_dir=folder,
        enable_checkpointing=way in ("on exception", "stateful"),
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    )
    kind = StatefulDataLoader if way == "stateful" else DataLoader
    saved = Path(folder, "on_exception.ckpt")
    start = saved if saved.exists() else None
    trainer.fit(Module(model), kind(data, BATCH, shuffle=True), ckpt_path=start, weights_only=False)


def with_accelerate(model, data, folder, *, way, epochs, window):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=window)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(data, BATCH, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    def learn(batch):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()

    if way == "reprieve":
        with reprieve_accelerate.guard(folder, accelerator=accelerator) as run:
            loader = run.loader(loader)
            for _ in run.epochs(epochs):
                for batch in loader:
                    learn(batch)
                    run.step()
        return

    # The recipe of Accelerate's own examples, with a handler added.
    signalled, done, counter = [], 0, Path(folder, "batches")
    signal.signal(signal.SIGTERM, lambda *_: signalled.append(True))
    if counter.exists():
        accelerator.load_state(folder)
        done = int(counter.read_text())
    for _ in range(done // len(loader), epochs):
        skip = done % len(loader)
        for batch in accelerate.skip_first_batches(loader, skip) if skip else loader:
            learn(batch)
            done += 1
            if signalled and accelerator.sync_gradients:
                accelerator.save_state(folder)
                counter.write_text(str(done))
                sys.exit(75)


def with_transformers(model, data, folder, *, way, epochs, window):
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=window,
        num_train_epochs=epochs,
        enable_jit_checkpoint=way == "jit",
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.remove_callback(transformers.PrinterCallback)
    if way == "reprieve":
        attach(trainer, folder)
    trainer.train(resume_from_checkpoint=any(Path(folder).glob("checkpoint-*")))
