"""One small job, which can be parallelised in each way and run by each adapter.

Every job notes the samples of each batch, and returns a digest of its whole state.
"""

import logging
import warnings

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import reprieve_accelerate
import reprieve_torch
import reprieve_transformers
from reprieve_lightning import ReprieveCallback
from training import digest, note, world_size

SAMPLES, BATCH = 48, 2


class Samples(Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return {"index": index, "x": torch.arange(6.0) * index / 50 + torch.randn(6) / 10}


class Net(nn.Module):
    """Its sizes divide unevenly, and some ranks get no part of the last layer."""

    def __init__(self, directory):
        super().__init__()
        torch.manual_seed(0)
        self.directory = directory
        self.up, self.down, self.norm = nn.Linear(6, 24), nn.Linear(24, 7), nn.LayerNorm(7)
        self.head = nn.Linear(7, 2)

    def forward(self, index, x):
        note(self.directory, *index.tolist())
        hidden = nn.functional.dropout(self.norm(self.down(self.up(x).relu())), 0.1)
        return {"loss": self.head(hidden).pow(2).mean()}


def parallelize(net, how):
    """Shard `net` in place. Returns the number of shares of the data, and this rank's share."""
    ranks = world_size()
    if ranks == 1:
        return 1, 0
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    if how == "tensor parallel":
        parallelize_module(net, init_device_mesh("cpu", (ranks,)), plan)
        return 1, 0
    if how == "2D":
        mesh = init_device_mesh("cpu", (ranks // 2, 2), mesh_dim_names=("data", "tensor"))
        parallelize_module(net, mesh["tensor"], plan)
        fully_shard(net, mesh=mesh["data"])
        return ranks // 2, mesh["data"].get_local_rank()
    if how in ("FSDP2", "HSDP"):
        shape, names = ((ranks,), ("a",)) if how == "FSDP2" else ((2, ranks // 2), ("a", "b"))
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        for part in (net.up, net):
            fully_shard(part, mesh=mesh)
    return ranks, dist.get_rank()


def optimizer_for(net, how):
    if how == "ZeRO":
        return ZeroRedundancyOptimizer(net.parameters(), torch.optim.AdamW, lr=0.01)
    return torch.optim.AdamW(net.parameters(), lr=0.01, foreach=False)


def state_digest(net, optimizer):
    """Return a digest that depends on the values alone, and not on how they are sharded."""
    optimizer = getattr(optimizer, "optimizer", optimizer)
    weights = digest(list(net.state_dict().values()))
    if isinstance(optimizer, ZeroRedundancyOptimizer):
        local_state = optimizer.optim.state
        shares = [None] * world_size()
        parameters = list(net.parameters())
        share = {i: local_state[p] for i, p in enumerate(parameters) if p in local_state}
        dist.all_gather_object(shares, share)
        state = dict(sorted(item for share in shares for item in share.items()))
    else:
        state = optimizer.state_dict()["state"]
    return digest(weights, [[entry[key] for key in sorted(entry)] for entry in state.values()])


class Average:
    """A user's stateful object. Its tensors are DTensors whenever the model's weights are."""

    def __init__(self, net):
        self.net, self.shadow = net, {k: v.clone() for k, v in net.state_dict().items()}

    def update(self):
        for key, value in self.net.state_dict().items():
            self.shadow[key].lerp_(value, 0.1)

    def state_dict(self):
        return self.shadow

    def load_state_dict(self, state):
        self.shadow = state


def plain(directory, how, epochs=2, batch=BATCH, workers=0, **settings):
    net = Net(directory)
    shares, share = parallelize(net, how)
    wrapped = net
    if how in ("DDP", "ZeRO") and shares > 1:
        wrapped = nn.parallel.DistributedDataParallel(net)
    optimizer = optimizer_for(net, how)
    average, best = Average(net), {}
    data = Samples()
    order = (
        {"sampler": DistributedSampler(data, shares, share)} if shares > 1 else {"shuffle": True}
    )
    state = {"model": net, "optimizer": optimizer, "average": average, "best": best}
    with reprieve_torch.guard(directory, state, **settings) as run:
        loader = run.loader(DataLoader(data, batch, num_workers=workers, **order))
        for _ in run.epochs(epochs):
            for index, inputs in loader.enumerate():
                wrapped(**inputs)["loss"].backward()
                optimizer.step()
                optimizer.zero_grad()
                average.update()
                best["up"] = net.state_dict()["up.weight"].clone()
                run.step()
                assert index < len(loader)
    return digest(state_digest(net, optimizer), average.shadow, best)


def under_accelerate(directory, how, epochs=2, loading=None, **settings):
    configuration = accelerate.DataLoaderConfiguration(**(loading or {}))
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
    net = Net(directory)
    parallelize(net, how)
    # Accelerate's own FSDP2 needs a GPU. This keeps it from wrapping a sharded model in DDP.
    wrapped = accelerator.prepare_model(net, evaluation_mode=how == "FSDP2")
    # To place an optimizer, Accelerate asks for its state_dict(), which ZeRO refuses.
    optimizer = accelerator.prepare_optimizer(optimizer_for(net, how), device_placement=False)
    loader = accelerator.prepare(DataLoader(Samples(), BATCH, shuffle=True))
    with reprieve_accelerate.guard(directory, accelerator=accelerator, **settings) as run:
        loader = run.loader(loader)
        for _ in run.epochs(epochs):
            for inputs in loader:
                accelerator.backward(wrapped(**inputs)["loss"])
                optimizer.step()
                optimizer.zero_grad()
                run.step()
    return state_digest(net, optimizer)


class Module(lightning.LightningModule):
    def __init__(self, directory, how):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = Net(directory)

    def configure_model(self):
        if self.hparams.how in ("FSDP2", "tensor parallel"):
            parallelize(self.net, self.hparams.how)

    def training_step(self, batch):
        loss = self.net(**batch)["loss"]
        self.log("loss", loss, on_epoch=True, batch_size=BATCH)
        return loss

    def configure_optimizers(self):
        return optimizer_for(self.net, self.hparams.how)


def under_lightning(directory, how, epochs=2, accumulate=1, **settings):
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    ranks, strategy = world_size(), "ddp" if world_size() > 1 else "auto"
    if how in ("FSDP2", "tensor parallel") and ranks > 1:
        sizes = (ranks, 1) if how == "FSDP2" else (1, ranks)
        strategy = lightning.pytorch.strategies.ModelParallelStrategy(*sizes)
    module = Module(str(directory), how)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=strategy,
        max_epochs=epochs,
        accumulate_grad_batches=accumulate,
        callbacks=[ReprieveCallback(directory, **settings)],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    )
    trainer.fit(module, DataLoader(Samples(), BATCH, shuffle=True))
    return state_digest(module.net, trainer.optimizers[0])


def under_transformers(directory, how, epochs=2, accumulate=1, max_steps=-1, **settings):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    arguments = transformers.TrainingArguments(
        f"{directory}.output",
        use_cpu=True,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=accumulate,
        num_train_epochs=epochs,
        max_steps=max_steps,
        max_grad_norm=0,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    net = Net(directory)
    parallelize(net, how)
    optimizer = optimizer_for(net, how)
    trainer = transformers.Trainer(
        net, arguments, train_dataset=Samples(), optimizers=(optimizer, None)
    )
    trainer.remove_callback(transformers.PrinterCallback)
    # These are the same two workarounds as in `under_accelerate`.
    if how == "ZeRO":
        place = trainer.accelerator.prepare_optimizer
        trainer.accelerator.prepare_optimizer = lambda it, **_: place(it, device_placement=False)
    if how == "FSDP2":
        prepare = trainer.accelerator.prepare_model
        trainer.accelerator.prepare_model = lambda model, **_: prepare(model, evaluation_mode=True)
    reprieve_transformers.attach(trainer, directory, **settings).train()
    assert optimizer.param_groups[0]["lr"] == 0, "the schedule did not end with the run"
    return state_digest(net, optimizer)


ADAPTERS = {
    "torch": plain,
    "accelerate": under_accelerate,
    "lightning": under_lightning,
    "transformers": under_transformers,
}
