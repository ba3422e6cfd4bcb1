"""Each adapter saves what training changes through the one mechanism of the core."""

import collections
import copy
import logging
import warnings

import accelerate
import lightning as pl
import pytest
import torch
import torchmetrics
import transformers
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import reprieve_accelerate
from harness import rank
from reprieve import ReprieveError
from reprieve_lightning import ReprieveCallback
from reprieve_torch import guard
from reprieve_transformers import attach
from resuming import descend, network, said, seed, weights
from training import world_size


def stops(*steps):
    return [{"simulate": f"TERM@{step}"} for step in steps]


class Rows(torch.utils.data.Dataset):
    noise = 1.0

    def __len__(self):
        return 8 * world_size()

    def __getitem__(self, index):
        return {"x": torch.full((3,), index / 8) + self.noise * torch.randn(3)}


class Helper:
    def __init__(self):
        self.recent, self.count = collections.deque(maxlen=3), 0

    def add(self, loss):
        self.recent.append(loss.item())
        self.count += 1
        return sum(self.recent) / self.count


class Module(pl.LightningModule):
    def __init__(self, data, state, lr=0.05, dtype=torch.float32):
        super().__init__()
        self.net, self.record = network().to(dtype), torchmetrics.MaxMetric()
        self._data, self._state, self._lr = [data], lambda: state, lr

    def on_train_start(self):
        self.record.reset()
        self.net[2].reset_parameters()
        self._state()["losses"].clear()
        self.average = copy.deepcopy(self.net).requires_grad_(False)

    def on_train_epoch_start(self):
        self._data[0].noise = 1.0 / (1 + self.current_epoch)
        if self.current_epoch == 1:
            self.trainer.optimizers[0].add_param_group({"params": self.net[0].parameters()})

    def training_step(self, batch):
        state = self._state()
        loss = self.net(batch["x"].to(self.net[0].weight.dtype)).pow(2).mean()
        self.record.update(-self.global_step)
        self.average[0].weight.lerp_(self.net[0].weight.detach(), 0.5)
        state["losses"].append(loss.item())
        state["last"] = loss.detach()
        return loss * state["helper"].add(loss)

    def configure_optimizers(self):
        return torch.optim.Adam(self.net[2].parameters(), self._lr)


class Counting(pl.Callback):
    """Its start-up hook resets both what its `state_dict` has and what it lacks."""

    def on_train_start(self, trainer, module):
        self.saved, self.forgotten = torch.zeros(1), []

    def on_train_batch_end(self, trainer, *_):
        self.saved += 1
        self.forgotten.append(trainer.global_step)

    def state_dict(self):
        return {"saved": getattr(self, "saved", None)}

    def load_state_dict(self, state):
        self.saved = state["saved"]


def fit(directory, module, data, *callbacks, epochs=3, **settings):
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[*callbacks, ReprieveCallback(directory, **settings)],
    )
    trainer.fit(module, DataLoader(data, batch_size=2, shuffle=True))
    return trainer


def with_lightning(directory, lr=0.05, **settings):
    seed()
    data, state, counting = Rows(), {"helper": Helper(), "losses": []}, Counting()
    module = Module(data, state, lr)
    trainer = fit(directory, module, data, counting, state=state, **settings)
    counted = counting.saved.item(), counting.forgotten, module.record.compute().item()
    rate = trainer.optimizers[0].param_groups[0]["lr"]
    return rate, weights(module), counted, state["losses"], state["last"].item()


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.calls = network(), 0

    def forward(self, x):
        self.calls += 1
        return {"loss": self.net(x).pow(2).mean() / self.calls}


def with_transformers(directory, lr=0.05, epochs=3, **settings):
    seed()
    data, state = Rows(), {"helper": Helper(), "losses": []}

    class Subclass(transformers.Trainer):
        _tokens = 0

        def compute_loss(self, model, inputs, **_):
            loss = model(**inputs)["loss"]
            self._tokens += len(inputs["x"])
            state["losses"].append(loss.item())
            return loss * state["helper"].add(loss)

    class Switch(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.epochs = 0
            state["losses"].clear()

        def on_epoch_begin(self, *_, **__):
            self.epochs += 1
            data.noise = 0.5 / self.epochs

    arguments = transformers.TrainingArguments(
        directory.with_name("output"),
        num_train_epochs=epochs,
        per_device_train_batch_size=2,
        learning_rate=lr,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = Subclass(Regressor(), arguments, train_dataset=data, callbacks=[Switch()])
    attach(trainer, directory, state=state, **settings).train()
    rate = trainer.optimizer.param_groups[0]["initial_lr"]
    return rate, weights(trainer.model), trainer._tokens, state["losses"]


def with_accelerate(directory, lr=0.05, epochs=3, **settings):
    seed()
    accelerator, model, state = accelerate.Accelerator(cpu=True), Regressor(), {"helper": Helper()}
    model, first = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr))
    with reprieve_accelerate.guard(directory, state, accelerator=accelerator, **settings) as run:
        loader = run.loader(accelerator.prepare(DataLoader(Rows(), batch_size=2, shuffle=True)))

        def train(optimizer, length, name):
            for _ in run.epochs(length, name=name):
                for batch in loader:
                    loss = model(**batch)["loss"]
                    descend(optimizer, loss * state["helper"].add(loss))
                    state["last"] = loss.item()
                    run.step()

        train(first, 1, "first")
        train(accelerator.prepare(torch.optim.Adam(model.parameters(), 0.01)), epochs - 1, "second")
    return first.param_groups[0]["lr"], weights(model), state["last"]


def with_fabric(directory, lr=0.05, epochs=3, **settings):
    seed()
    fabric, model, helper = pl.Fabric(accelerator="cpu"), Regressor(), Helper()
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.net[2].parameters(), lr))
    state = {"model": model, "optimizer": optimizer, "helper": helper}
    with guard(directory, state, **settings) as run:
        loader = run.loader(fabric.setup_dataloaders(DataLoader(Rows(), 2, shuffle=True)))
        for epoch in run.epochs(epochs):
            if epoch == 1:
                optimizer.add_param_group({"params": model.net[0].parameters()})
            for batch in loader:
                loss = model(**batch)["loss"]
                descend(optimizer, loss * helper.add(loss))
                run.step()
    return optimizer.param_groups[0]["lr"], weights(model)


JOBS = [with_lightning, with_transformers, with_accelerate, with_fabric]
each_adapter = pytest.mark.parametrize("job", JOBS, ids=lambda job: job.__name__)


@each_adapter
def test_all_that_can_be_reached_comes_back(same_as_alone, job):
    warnings = said(same_as_alone(job)(*stops(2, 4, 6, 11)))
    assert not warnings, warnings[0]


@each_adapter
def test_a_new_rate_and_length_are_named_and_applied_on_request(launch, folder, job):
    launch(job, folder, simulate="TERM@5").expect(75)
    launch(job, folder, lr=0.01, simulate="TERM@6").expect(75)
    [kept] = said(folder)
    assert "was 0.05, and is now 0.01; the saved value is kept" in kept
    assert launch(job, folder, lr=0.01, epochs=4, on_change="apply").value[0] == 0.01
    assert "was 0.05, and is now 0.01; the new value is applied" in said(folder)[1]
    assert "the run goes on to the new end" in said(folder)[-1]


class MixedPrecision(torch.optim.Optimizer):
    """It keeps fp32 state for bf16 weights, which torch's own load would round."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure=None):
        closure and closure()
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master", parameter.detach().float())
            parameter.data.copy_(master.add_(parameter.grad, alpha=-1e-3))


def with_fp32_state(directory, framework, **settings):
    seed()
    net = network().bfloat16()
    optimizer = MixedPrecision(net.parameters())
    if framework == "Fabric":
        model, wrapped = pl.Fabric(accelerator="cpu").setup(net, optimizer)
        with guard(directory, {"model": model, "optimizer": wrapped}, **settings) as run:
            for batch in run.loader(DataLoader(Rows(), batch_size=2)).cycle(steps=8):
                descend(wrapped, net(batch["x"].bfloat16()))
                run.step()
    else:

        class Small(pl.LightningModule):
            def training_step(self, batch):
                return self.net(batch["x"].bfloat16()).pow(2).mean()

            def configure_optimizers(self):
                return optimizer

        module = Small()
        module.net = net
        fit(directory, module, Rows(), epochs=2, **settings)
    return [entry["master"].tolist() for entry in optimizer.state.values()]


@pytest.mark.parametrize("framework", ["Lightning", "Fabric"])
def test_an_optimizer_keeps_the_dtype_of_its_state(same_as_alone, framework):
    same_as_alone(with_fp32_state, framework=framework)(*stops(3))


def test_a_variable_that_a_hook_assigns_is_named(folder):
    steps = 0

    class Counter(pl.Callback):
        def on_train_batch_end(self, *_):
            nonlocal steps
            steps += 1

    data, state = Rows(), {"helper": Helper(), "losses": []}
    fit(folder, Module(data, state), data, Counter(), state=state, epochs=1)
    [warning] = said(folder)
    assert "a resume resets `steps`, which" in warning
    assert "Counter.on_train_batch_end assigns" in warning


def test_a_key_of_the_frameworks_own_is_refused(folder):
    with pytest.raises(ReprieveError, match=r"the key 'trainer'.*another key"):
        fit(folder, Module(Rows(), {}), Rows(), state={"trainer": {}})


def on_three_ranks(directory, **settings):
    seed()
    inner = Regressor()
    model = DistributedDataParallel(inner)
    torch.manual_seed(rank())
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    with guard(directory, state, **settings) as run:
        loader = run.loader(DataLoader(Rows(), batch_size=6, shuffle=True))
        state["helper"] = Helper()
        for name in ("first", "second"):
            if name == "second":
                state["optimizer"] = torch.optim.Adam(model.parameters(), 0.01)
            for _ in run.epochs(1, name=name):
                for batch in loader:
                    inner.calls += rank()
                    loss = model(**batch)["loss"]
                    descend(state["optimizer"], loss * state["helper"].add(loss))
                    run.step()
    return weights(model), inner.calls


def test_each_rank_gets_its_own_attributes_and_late_objects_back(same_as_alone):
    assert said(same_as_alone(on_three_ranks, ranks=3)(*stops(2, 4, 6))) == []
