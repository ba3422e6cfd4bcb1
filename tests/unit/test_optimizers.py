"""Optimizers, schedules, the scaler and compiled models resume exactly."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedules

from reprieve_torch import guard
from training import digest


class FullPrecision(torch.optim.Optimizer):
    """Keeps fp32 state for bf16 weights, as mixed-precision optimizers do."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            master = self.state[p].setdefault("master", p.float())
            p.copy_(master.sub_(p.grad * self.param_groups[0]["lr"]))


def fit(directory, optimizer=torch.optim.AdamW, schedule=None, *, stop=8, wrap=None, lazy=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.LazyLinear(4) if lazy else nn.Linear(4, 4), nn.Linear(4, 4))
    if not lazy:
        model[1].weight = model[0].weight
    dtype = torch.bfloat16 if optimizer is FullPrecision else torch.float32
    model = model if lazy else model.to(dtype)
    optimizer = optimizer(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", growth_interval=3, enabled=schedule is not None)
    schedule = schedule and schedule(optimizer)
    wrapped = wrap(model) if wrap else model
    state = {"model": wrapped, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}
    with guard(directory, state) as run:
        while run.steps < stop:
            loss = wrapped(torch.randn(3, 4).to(dtype)).pow(2).mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if isinstance(schedule, schedules.ReduceLROnPlateau):
                schedule.step(1.0)
            elif schedule:
                schedule.step()
            run.step()
    return digest(model.state_dict(), optimizer.state_dict(), scaler.state_dict())


OPTIMIZERS = ["Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam"]
OPTIMIZERS += ["RMSprop", "Rprop", "SGD"]
SCHEDULES = {
    "lambda": lambda o: schedules.LambdaLR(o, lambda step: 0.9**step),
    "multistep": lambda o: schedules.MultiStepLR(o, [2, 5]),
    "one cycle": lambda o: schedules.OneCycleLR(o, 0.1, total_steps=10),
    "cyclic": lambda o: schedules.CyclicLR(o, 0.01, 0.1, step_size_up=2),
    "restarts": lambda o: schedules.CosineAnnealingWarmRestarts(o, 3),
    "plateau": lambda o: schedules.ReduceLROnPlateau(o, patience=3),
    "sequential": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o), schedules.CosineAnnealingLR(o, 5)], [4]
    ),
}


@pytest.mark.parametrize(
    "options",
    [
        *[pytest.param({"optimizer": getattr(torch.optim, name)}, id=name) for name in OPTIMIZERS],
        *[pytest.param({"schedule": make}, id=name) for name, make in SCHEDULES.items()],
        pytest.param({"lazy": True}, id="lazy module"),
    ],
)
def test_stock_optimizers_schedules_and_the_scaler(folder, options):
    fit(folder / "a", stop=3, **options)
    assert fit(folder / "a", **options) == fit(folder / "b", **options)


def test_optimizer_state_keeps_a_wider_dtype_than_its_weights(folder):
    def masters(directory, stop):
        weight = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
        optimizer = FullPrecision([weight], lr=1e-4)
        with guard(directory, {"weight": weight, "optimizer": optimizer}) as run:
            while run.steps < stop:
                weight.grad = torch.ones_like(weight)
                optimizer.step()
                run.step()
        return optimizer.state[weight]["master"].tolist()

    masters(folder / "a", 3)
    assert masters(folder / "a", 6) == masters(folder / "b", 6)


def test_compile_can_come_and_go_between_attempts(folder):
    fit(folder / "a", stop=2, wrap=lambda model: torch.compile(model, backend="eager"))
    fit(folder / "a", stop=5)
    compiled = fit(folder / "a", wrap=lambda model: torch.compile(model, backend="eager"))
    assert compiled == fit(folder / "b")
