"""Every guard warns of an optimizer, a scheduler or a scaler that is not in its state."""

import pytest
import torch
from torch.optim import lr_scheduler as schedules

from conformance import JOBS
from harness import events
from reprieve.util.instances import find_instances
from reprieve_torch import guard


class Holder:
    def __init__(self, **parts):
        self.parts = parts

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


def train(directory, without=(), held=False):
    model = torch.nn.Linear(2, 2)
    earlier = torch.optim.SGD(model.parameters())
    others = torch.optim.SGD(torch.nn.Linear(2, 2).parameters())
    unused = earlier, schedules.StepLR(earlier, 1), schedules.StepLR(others, 1)
    unused += (torch.amp.GradScaler("cpu", enabled=False),)
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
    parts = [schedules.LinearLR(optimizer), schedules.StepLR(optimizer, 1)]
    scheduler = schedules.SequentialLR(optimizer, parts, [2])
    state = {"optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    state = {key: value for key, value in state.items() if key not in without}
    with guard(directory, {"model": model, **({"all": Holder(**state)} if held else state)}) as run:
        while run.steps < 3:
            scaler.scale(model(torch.ones(2)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            run.step()


def warnings(folder):
    return [
        event.details["problem"].partition(" is in use")[0] for event in events(folder, "finding")
    ]


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize(
    ("without", "expected"),
    [
        ("", []),
        ("optimizer", ["the optimizer Adam"]),
        ("scheduler", ["the scheduler SequentialLR"]),
        ("scaler", ["the scaler GradScaler"]),
    ],
)
def test_each_draws_one_warning(launch, folder, without, expected, held):
    output = launch(train, folder, [without], held).expect(0).output
    assert (warnings(folder), output.count("is not in state")) == (expected, len(expected))


@pytest.mark.parametrize("job", JOBS)
def test_an_adapter_knows_of_all_that_its_framework_has(launch, folder, job):
    launch(JOBS[job], folder, epochs=1).expect(0)
    assert warnings(folder) == []


def test_the_search_finds_subclasses_and_wakes_no_proxy():
    class Base:
        pass

    class Derived(Base):
        __slots__ = ()

    class Proxy:
        def __init__(self, target_class):
            self.target_class = target_class

        @property
        def __class__(self):
            raise AssertionError("the proxy was asked for its class")

    base, derived, _proxy = Base(), Derived(), Proxy(Base)
    assert set(find_instances(Base)) == {base, derived}
    assert find_instances(Derived) == [derived]
