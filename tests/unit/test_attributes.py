"""Whatever training changes, and the state can reach, comes back in place. The rest is named."""

import argparse
import collections
import copy
import dataclasses
import enum
import itertools
import os
import random
import threading
import time
import types

import gymnasium
import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

from harness import rank
from reprieve import ReprieveError
from reprieve_torch import guard
from resuming import assert_exact, attempt, batches, descend, network, resumed, said, weights

Transition = collections.namedtuple("Transition", "state reward")


class Phase(enum.Enum):
    WARM = 1
    HOT = 2


@dataclasses.dataclass
class Meter:
    total: float = 0.0
    phase: Phase = Phase.WARM


def train(directory, kind, **settings):
    """`kind` makes an object, whose result in each step goes into the loss."""
    model, thing = network(), kind()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    state = {"model": model, "optimizer": optimizer, "thing": thing, "seen": []}
    with guard(directory, state, **settings) as run:
        loader = run.loader(batches())
        for _ in run.epochs(2):
            for x in loader:
                state["seen"].append(float(thing.step(run.steps, model)))
                descend(optimizer, model(x) - state["seen"][-1])
                run.step()
    return weights(model), state["seen"]


class Counters(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Dropout(0.5))
        self.register_buffer("scale", torch.ones(2), persistent=False)
        self._private = 0

    def step(self, step, model):
        self.calls += 1
        self._private += 2
        self.inner[0].p *= 0.9
        self.scale.data.mul_(1.5)
        if step == 2:
            self.register_buffer("late", torch.ones(1), persistent=False)
        late = self.late.add_(1) if step >= 2 else 0
        assert set(self.state_dict()) == set()
        return self.calls + self._private + self.inner[0].p + self.scale.sum() + late


class ReplayBuffer:
    def __init__(self):
        self.memory = collections.deque(maxlen=5)
        self.array, self.position = np.zeros((4, 30)), 0
        self.source = np.random.default_rng()
        self.source.bit_generator.state = np.random.default_rng(1).bit_generator.state

    def step(self, step, model):
        self.memory.append(Transition(torch.rand(2), float(step)))
        self.array[self.position % 4] = self.source.random(30)
        self.position += 1
        return random.choice(self.memory).state.sum() + self.array.sum()


class Average:
    def __init__(self):
        self.shadow, self.best, self.updates = {}, None, 0

    def step(self, step, model):
        self.updates += 1
        for name, value in model.state_dict().items():
            self.shadow.setdefault(name, value.clone()).lerp_(value, 1 / self.updates)
        if step % 3 == 0:
            self.best = copy.deepcopy(model.state_dict())
        return sum(each.sum() for each in (*self.shadow.values(), *self.best.values()))


class Agent:
    """It has a model, an optimizer and a scheduler of its own, and copies the model anew."""

    def __init__(self):
        self.net, self.alpha = network(), torch.zeros(1, requires_grad=True)
        self.target = copy.deepcopy(self.net)
        self.optimizer = torch.optim.Adam([*self.net.parameters(), self.alpha], 0.1)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)

    def step(self, step, model):
        descend(self.optimizer, self.net(torch.ones(3)) + self.alpha - 1)
        self.scheduler.step()
        if step % 3 == 1:
            self.target = copy.deepcopy(self.net).eval()
        return self.target(torch.ones(3)).item() + self.alpha.item()


class PartlySaved:
    def __init__(self):
        self.saved = self.forgotten = 0

    def state_dict(self):
        return {"saved": self.saved}

    def load_state_dict(self, state):
        self.saved = state["saved"]

    def step(self, step, model):
        self.saved += 1
        self.forgotten += 2
        return self.saved * self.forgotten


class Slotted:
    __slots__ = ("count", "later")

    def __init__(self):
        self.count = 0

    def step(self, step, model):
        self.count += 1
        self.later = getattr(self, "later", 1) * 2
        return self.count + self.later


class Records:
    def __init__(self):
        self.meter = self.alias = Meter()
        self.options = argparse.Namespace(rate=1.0)
        self.past, self.doomed = [], 5

    def step(self, step, model):
        self.alias.total += 1
        self.meter.phase = Phase.HOT if step >= 2 else Phase.WARM
        self.options.rate /= 2
        self.past.append(types.SimpleNamespace(meter=dataclasses.replace(self.meter)))
        if step == 1:
            del self.doomed
        totals = sum(each.meter.total * each.meter.phase.value for each in self.past)
        return totals + self.options.rate + getattr(self, "doomed", 0)


class Table:
    def __init__(self):
        self.values = collections.defaultdict(lambda: np.ones(2))

    def step(self, step, model):
        self.values[step % 3, "left"] += step
        return sum(each.sum() for each in self.values.values())


class SharedLater:
    def __init__(self):
        self.first = self.second = None

    def step(self, step, model):
        if step == 1:
            self.first = self.second = [0]
            self.source = random.Random(3)
        if step >= 1:
            self.first.append(self.source.random())
        return sum(self.second or [])


class Switch:
    def __init__(self):
        self.choices = [torch.sin, lambda x: x * 2]
        self.function = self.choices[0]

    def step(self, step, model):
        if step == 2:
            self.function = self.choices[1]
        return self.function(torch.ones(()))


class Environment:
    def __init__(self):
        self.env = gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))
        self.env.reset(seed=1)
        self.env.action_space.seed(2)

    def step(self, step, model):
        for _ in range(10):
            observation, _, ended, cut, _ = self.env.step(self.env.action_space.sample())
            if ended or cut:
                self.env.reset()
        return observation.sum()


class Metrics(nn.Module):
    def __init__(self):
        super().__init__()
        self.extremes = torchmetrics.wrappers.MinMaxMetric(torchmetrics.MeanMetric())
        self.both = torchmetrics.MetricCollection(
            [torchmetrics.Precision("binary"), torchmetrics.Recall("binary")]
        )
        self.all = torchmetrics.CatMetric()

    def step(self, step, model):
        self.extremes.update(5.0 - step)
        self.both.update(torch.rand(8), torch.arange(8) % 2)
        self.all.update(step)
        scores = sum(self.both.compute().values()) + self.all.compute().sum()
        return self.extremes.compute()["max"] + scores


class Caches(nn.Module):
    """Nothing here is state. Each part would break if only some of it were restored."""

    def __init__(self):
        super().__init__()
        self.is_ready, self.length, self.cached_function = False, 0, None

    def step(self, step, model):
        if not self.is_ready:
            self.lock = threading.Lock()
            self.is_ready = True
        if self.length < 4:
            self.cached_function = lambda: 4
            self.length = 4
        with self.lock:
            return self.cached_function()


KINDS = [Counters, ReplayBuffer, Average, Agent, PartlySaved, Slotted, Records, Table]
KINDS += [SharedLater, Switch, Environment, Metrics, Caches]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_an_object_in_state_comes_back(tmp_path, kind):
    assert_exact(train, tmp_path, [1, 3, 4, 6], [5], kind=kind)


def test_an_attribute_of_a_class_comes_back(tmp_path):
    def job(directory, **settings):
        class Shared:
            history = []  # noqa: RUF012

            def step(self, step, model):
                self.history.append(step)
                return sum(self.history)

        return train(directory, Shared, **settings)

    assert_exact(job, tmp_path, [3])


class Lookahead(torch.optim.Optimizer):
    """Its `state_dict` leaves out the optimizer inside it, with which it shares its groups."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.param_groups, self.count = inner, inner.param_groups, 0

    def step(self):
        self.inner.step()
        self.count += 1
        self.param_groups[0]["lr"] /= 1 + self.count / 10


def test_the_optimizer_inside_a_wrapper_comes_back(tmp_path):
    def job(directory, **settings):
        model = network()
        optimizer = Lookahead(torch.optim.Adam(model.parameters(), 0.1))
        with guard(directory, {"model": model, "optimizer": optimizer}, **settings) as run:
            for x in run.loader(batches()).cycle(steps=6):
                descend(optimizer, model(x))
                run.step()
        return weights(model)

    assert_exact(job, tmp_path, [2, 3])


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.noise, self.source = 1.0, np.random.default_rng(0)
        self.rows = [{"x": float(index)} for index in range(100_000)]
        self.shard, self.table = None, None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index // 4 != self.shard:
            self.table = torch.full((100_000,), float(index // 4))
            self.shard = index // 4
        return self.table[:3] + self.noise * self.source.random()


def test_the_small_attributes_of_a_dataset_come_back(tmp_path):
    def job(directory, **settings):
        model, data = network(), Noisy()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        with guard(directory, {"model": model, "optimizer": optimizer}, **settings) as run:
            loader = run.loader(torch.utils.data.DataLoader(data, batch_size=2))
            for epoch in run.epochs(3):
                if epoch == 1 and not run.mid_epoch:
                    data.noise = 0.5
                for x in loader:
                    descend(optimizer, model(x))
                    run.step()
        return weights(model)

    assert_exact(job, tmp_path, [3, 5, 9])
    assert sum(path.stat().st_size for path in tmp_path.glob("alone/step*/*")) < 100_000


@pytest.mark.parametrize("loop", ["epochs", "while"])
@pytest.mark.parametrize("always", [False, True])
def test_set_up_code_in_the_block_does_not_undo_the_restore(tmp_path, loop, always):
    def job(directory, **settings):
        env, helper = gymnasium.make("CartPole-v1"), types.SimpleNamespace(layers=[])
        state = {"env": env, "helper": helper, "observation": None, "seen": []}

        def step():
            state["observation"], *_ = env.step(int(state["observation"][2] > 0))
            helper.meter.total += len(helper.layers)
            state["seen"].append([*state["observation"].tolist(), helper.meter.total])
            run.step()

        with guard(directory, state, **settings) as run:
            if always or not run.resumed:
                state["observation"], _ = env.reset(seed=0)
                helper.layers.append(torch.ones(1))
                helper.meter = Meter()
            if loop == "while":
                while run.steps < 6:
                    step()
            else:
                for _ in run.loader(range(4)).cycle(steps=6):
                    step()
        return state["seen"]

    assert_exact(job, tmp_path, [2, 3, 5])


def test_a_list_that_moves_from_state_into_an_object_keeps_its_contents(tmp_path):
    def job(directory, **settings):
        replay = Helper()
        replay.episodes = []
        state = {"replay": replay, "episode": []}
        with guard(directory, state, **settings) as run:
            while run.steps < 7:
                state["episode"].append(run.steps)
                if run.steps % 3 == 2:
                    replay.episodes.append(state["episode"])
                    state["episode"] = []
                run.step()
        return replay.episodes, state["episode"]

    assert_exact(job, tmp_path, [1, 4, 5], [3])


def test_an_edit_to_what_training_leaves_alone_counts(folder):
    def job(directory, value, **settings):
        model = network()
        model.built, model.table, model.count = value, {"rate": value, "count": 0}, 0
        with guard(directory, {"model": model}, **settings) as run:
            model.set_up = value
            for _ in run.loader(range(4)).cycle(steps=4):
                model.count += 1
                model.table["count"] += 1
                run.step()
        return model.built, model.set_up, model.table, model.count

    attempt(job, folder, 2, value=1)
    assert attempt(job, folder, value=2) == (2, 2, {"rate": 2, "count": 4}, 4)
    assert said(folder) == []


class Unseeded(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = torch.tensor(random.SystemRandom().random())

    def step(self, step, model):
        return self.projection


def test_an_untouched_tensor_that_differs_is_named(folder):
    resumed(train, folder, [2], kind=Unseeded)
    [warning] = said(folder)
    assert "'thing/projection' is not what it was" in warning


class OfTheProcess:
    def __init__(self):
        self.began, self.pid, self.api_key, self.device = time.time(), None, None, None
        self.log_dir, self.best_path = "first", None

    def step(self, step, model):
        if step == 0:
            self.began = self.epoch_began = time.time()
            self.pid, self.api_key, self.device = (
                os.getpid(),
                "hunter2-hunter2",
                torch.device("meta"),
            )
            self.log_dir, self.best_path = "second", "best.pt"
            self.headers = {"authorization": "hunter2-hunter2", "count": 1}
        return 0


def test_what_belongs_to_the_process_is_not_restored(folder):
    attempt(train, folder, 2, kind=OfTheProcess)
    thing, restarted = OfTheProcess(), time.time()
    began = thing.began
    attempt(train, folder, kind=lambda: thing)
    assert (thing.began, thing.pid, thing.api_key, thing.device) == (began, None, None, None)
    assert (thing.log_dir, thing.best_path, thing.headers) == ("first", "best.pt", {"count": 1})
    assert thing.epoch_began >= restarted
    assert not any(b"hunter2" in path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert said(folder) == []


class Helper:
    pass


class MakesAnObject:
    def step(self, step, model):
        if step == 2:
            self.helper = Helper()
        return 0


class SwitchesAFunction:
    def __init__(self):
        self.function = abs

    def step(self, step, model):
        if step == 2:
            self.function = lambda x: step
        return 0


class HoldsAnIterator:
    def __init__(self):
        self.rates = itertools.count()

    def step(self, step, model):
        return next(self.rates)


class Crowded(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = [[] for _ in range(20_000)]

    def step(self, step, model):
        return 0


@pytest.mark.parametrize(
    ("kind", "path", "text"),
    [
        (MakesAnObject, "thing/helper", "has changed, and holds a new Helper"),
        (SwitchesAFunction, "thing/function", "has changed, and holds a function"),
        (HoldsAnIterator, "thing/rates", "is an iterator"),
        (Crowded, "thing/rows", "has more than 10,000 objects"),
    ],
)
def test_what_cannot_be_saved_is_named_once_and_before_the_resume(tmp_path, kind, path, text):
    attempt(train, tmp_path / "named", 6, kind=kind, save_every=2)
    [warning] = said(tmp_path / "named")
    assert f"{path!r} {text}" in warning
    assert f"ignore=[{path!r}]" in warning
    assert resumed(train, tmp_path / "ignored", [6], kind=kind, ignore=[path], strict=True)
    with pytest.raises(ReprieveError, match="strict=True refuses"):
        attempt(train, tmp_path / "strict", kind=kind, strict=True, save_every=2)


class Loud:
    """Each way of building or filling one leaves a trace."""

    calls = 0

    def __setstate__(self, state):
        type(self).calls += 1

    def __reduce__(self):
        raise AssertionError


@dataclasses.dataclass
class LoudRecord(Loud):
    value: int

    def __post_init__(self):
        type(self).calls += 1


def test_a_record_comes_back_without_any_of_its_code_running(folder):
    with guard(folder, {"records": [LoudRecord(3)]}):
        pass
    records, calls = [], LoudRecord.calls
    with guard(folder, {"records": records}):
        assert ([type(each) for each in records], records[0].value) == ([LoudRecord], 3)
    assert LoudRecord.calls == calls


def test_a_class_that_is_not_defined_is_not_imported(folder):
    Gone = collections.namedtuple("Gone", "a b")
    with guard(folder, {"records": [Gone(1, 2)]}):
        pass
    Gone.__qualname__, records = "Renamed", []
    with guard(folder, {"records": records}):
        assert (type(records[0]), records[0]) == (tuple, (1, 2))
    assert "the class Gone, which the script has not defined" in said(folder)[0]


def on_ranks(directory, **settings):
    model = nn.Identity()
    model.count = 0
    state = {"model": model}
    with guard(directory, state, **settings) as run:
        while run.steps < 4:
            model.count += 1 + rank()
            state["last"] = torch.tensor(rank())
            run.step()
    return model.count


def test_attributes_that_differ_between_ranks_are_no_reason_to_refuse_a_resize(launch, folder):
    launch(on_ranks, folder, ranks=2, simulate="TERM@2").expect(75)
    assert launch(on_ranks, folder).value == 4
    assert "'last', 'model/count' differed between the ranks" in said(folder)[0]
