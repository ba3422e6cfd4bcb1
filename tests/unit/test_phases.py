"""Training in phases, and the keys, objects and parameter groups that come along the way."""

import collections
import copy
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim import SGD, Adam, lr_scheduler
from torch.optim.swa_utils import AveragedModel

from harness import events
from reprieve import ReprieveError
from reprieve_torch import guard
from resuming import assert_exact, attempt, batches, descend, network, resumed, said, weights

EVERY_STEP = range(1, 12)


def in_phases(directory, between, lengths=(2, 1), **settings):
    """`between` is the script's code between its two loops, which every attempt runs."""
    model = network()
    state = {"model": model, "optimizer": Adam(model[2].parameters(), 0.1), "epochs": []}
    with guard(directory, state, **settings) as run:
        loader = run.loader(batches())
        for name, length in zip(("head", "all"), lengths, strict=True):
            if name == "all":
                between(state, model)
            for epoch in run.epochs(length, name=name):
                for x in loader:
                    descend(state["optimizer"], model(x))
                    if "scheduler" in state:
                        state["scheduler"].step()
                    run.step()
                state["epochs"].append((name, epoch))
    return weights(model), state["epochs"]


def nothing(state, model):
    pass


def lower_the_rate(state, model):
    state["optimizer"].param_groups[0]["lr"] *= 0.1


def shrink_and_perturb(state, model):
    for parameter in model.parameters():
        parameter.data.mul_(0.5).add_(torch.randn_like(parameter))


def add_a_group(state, model):
    state["optimizer"].add_param_group({"params": model[0].parameters(), "lr": 0.01})


def same_optimizer(state, model):
    state["optimizer"] = Adam(model.parameters(), 0.01)


def other_optimizer(state, model):
    state["optimizer"] = SGD(model.parameters(), 0.01, momentum=0.9)
    state["scheduler"] = lr_scheduler.LinearLR(state["optimizer"], 0.1, total_iters=4)


def new_head(state, model):
    model[2] = nn.Linear(4, 1)
    same_optimizer(state, model)


def wider_head(state, model):
    model[2] = nn.Linear(4, 2)
    model.append(nn.Linear(2, 1))
    other_optimizer(state, model)


BETWEEN = [nothing, lower_the_rate, shrink_and_perturb, add_a_group, same_optimizer]
BETWEEN += [other_optimizer, new_head, wider_head]


@pytest.mark.parametrize("between", BETWEEN, ids=lambda function: function.__name__)
def test_named_loops_resume_from_any_step(tmp_path, between):
    _, epochs = assert_exact(in_phases, tmp_path, EVERY_STEP, [10], between=between)
    assert epochs == [("head", 0), ("head", 1), ("all", 0)]
    assert sys.getprofile() is None


def test_only_the_last_phase_can_be_extended(folder):
    attempt(in_phases, folder, 10, between=nothing)
    _, epochs = attempt(in_phases, folder, between=nothing, lengths=(3, 2))
    assert epochs == [("head", 0), ("head", 1), ("all", 0), ("all", 1)]
    head, last = said(folder)
    assert "epochs of 'head' was 2, and is now 3; that loop is over" in head
    assert "epochs of 'all' was 1, and is now 2; the run goes on" in last


def test_loops_inside_a_loop(tmp_path):
    def job(directory, **settings):
        seen = []
        with guard(directory, {"seen": seen}, **settings) as run:
            loader = run.loader(range(2))
            for outer in run.epochs(2, name="round"):
                for inner in run.epochs(2, name=f"round {outer}"):
                    for item in loader:
                        seen.append((outer, inner, item, torch.rand(1).item()))
                        run.step()
        return seen

    assert len(assert_exact(job, tmp_path, range(1, 8), [6])) == 8


def test_phases_that_count_steps(tmp_path):
    def job(directory, **settings):
        model = network()
        optimizer = SGD(model.parameters(), 0.1)
        with guard(directory, {"model": model, "optimizer": optimizer}, **settings) as run:
            loader = run.loader(batches())
            for last in (3, 6):
                for x in loader.cycle(steps=last):
                    descend(optimizer, model(x))
                    run.step()
                optimizer.param_groups[0]["lr"] *= torch.rand(1).item()
            for _ in run.epochs(1, name="last"):
                for x in loader:
                    descend(optimizer, model(x))
                    run.step()
        return weights(model)

    assert_exact(job, tmp_path, range(1, 8), [5], [7])


def two_loops(directory, names, **settings):
    ran = [0, 0]
    with guard(directory, {"ran": ran}, **settings) as run:
        loader = run.loader(range(2))
        for index, length in enumerate((2, 3)):
            for _ in run.epochs(length, name=names[index]):
                for _ in loader:
                    run.step()
                ran[index] += 1
    return ran


@pytest.mark.parametrize("name", [None, "same"])
def test_loops_with_one_name_share_a_count_and_get_a_warning(tmp_path, name):
    assert attempt(two_loops, tmp_path / "alone", names=[name] * 2) == [2, 1]
    [warning] = said(tmp_path / "alone")
    assert "share one count" in warning
    assert "name=" in warning
    assert resumed(two_loops, tmp_path / "stopped", range(1, 6), names=[name] * 2) == [2, 1]


def test_a_run_goes_on_when_its_loops_are_given_names(folder):
    attempt(two_loops, folder, 3, names=[None, None])
    assert attempt(two_loops, folder, names=["first", "second"]) == [2, 3]
    assert "the named loop goes on with its count" in said(folder)[0]


def along_the_way(directory, change, **settings):
    model = network()
    state = {"model": model, "optimizer": Adam(model[2].parameters(), 0.1)}
    with guard(directory, state, **settings) as run:
        loader = run.loader(batches())
        for epoch in run.epochs(3):
            change(state, run, epoch)
            for x in loader:
                descend(state["optimizer"], model(x))
                if "ema" in state:
                    state["ema"].update_parameters(model)
                run.step()
    return weights(*(each for each in state.values() if isinstance(each, nn.Module)))


def group_once(state, run, epoch):
    if epoch == 1 and not run.mid_epoch:
        add_a_group(state, state["model"])


def group_again(state, run, epoch):
    if epoch == 1:
        add_a_group(state, state["model"])


def optimizer_once(state, run, epoch):
    if epoch == 1 and not run.mid_epoch:
        same_optimizer(state, state["model"])


def optimizer_in_each_epoch(state, run, epoch):
    same_optimizer(state, state["model"])


def average_when_missing(state, run, epoch):
    if epoch >= 1 and "ema" not in state:
        state["ema"] = AveragedModel(network())


@pytest.mark.parametrize(
    "change",
    [group_once, group_again, optimizer_once, optimizer_in_each_epoch, average_when_missing],
    ids=lambda function: function.__name__,
)
def test_what_is_added_inside_the_loop_survives(tmp_path, change):
    if change is average_when_missing:
        # A finished run does not come to the line, so its result lacks the average.
        expected = attempt(along_the_way, tmp_path / "alone", change=change)
        assert resumed(along_the_way, tmp_path / "run", EVERY_STEP, change=change) == expected
        assert said(tmp_path / "run") == []
    else:
        assert_exact(along_the_way, tmp_path, EVERY_STEP, [10], change=change)


def teacher_once(state, run, epoch):
    if epoch == 1 and not run.mid_epoch:
        state["teacher"] = copy.deepcopy(state["model"])


def teacher_when_missing(state, run, epoch):
    if epoch >= 1 and "teacher" not in state:
        state.update({"teacher": copy.deepcopy(state["model"])})


def test_an_object_that_a_resume_would_not_make_is_named_when_it_comes(folder, tmp_path, caplog):
    attempt(along_the_way, folder, 7, change=teacher_once)
    [warning] = said(folder)
    assert "state['teacher'] is a Sequential that was not there at start-up" in warning
    assert events(folder, "finding")[0].step == 5
    # Its state is passed on by an attempt that lacks it, and the remedy then brings it back.
    attempt(along_the_way, folder, 9, change=teacher_once)
    assert "the checkpoint has 'teacher', but the script has not put it there" in said(folder)[1]
    expected = attempt(along_the_way, tmp_path / "alone", change=teacher_once)
    assert attempt(along_the_way, folder, change=teacher_when_missing) == expected


def test_pruning_is_named_when_it_happens_and_its_remedy_works(folder, tmp_path):
    def job(directory, prepared, **settings):
        model = network()
        optimizer = Adam(model.parameters(), 0.1)
        if prepared:
            prune.identity(model[0], "weight")
        with guard(directory, {"model": model, "optimizer": optimizer}, **settings) as run:
            loader = run.loader(batches())
            for epoch in run.epochs(3):
                if epoch == 1 and not run.mid_epoch:
                    prune.l1_unstructured(model[0], "weight", 0.5)
                for x in loader:
                    descend(optimizer, model(x))
                    run.step()
        return weights(model)

    attempt(job, folder, 7, prepared=False)
    [warning] = said(folder)
    assert "has changed its structure" in warning
    assert "prune.identity" in warning
    with pytest.raises(ReprieveError, match=r"does not fit this job.*'model/0.weight'"):
        attempt(job, folder, prepared=False)
    assert_exact(job, tmp_path, [2, 4, 7], prepared=True)
    assert attempt(job, folder, prepared=True) == attempt(job, tmp_path / "whole", prepared=False)


def test_entries_may_be_numbers_and_may_be_rebound_added_and_removed(tmp_path):
    def job(directory, **settings):
        first = torch.zeros(2)
        queue, seen = collections.deque(maxlen=3), set()
        state = {"count": 0, "hidden": first, "nested": {"queue": queue, "seen": seen, "warm": 1}}
        with guard(directory, state, **settings) as run:
            while run.steps < 7:
                if run.steps % 3 == 0:
                    state["hidden"] = first
                state["hidden"] = torch.cat([state["hidden"][-2:] + 1, torch.rand(run.steps)])
                state["count"] += 1
                queue.append(state["hidden"].sum().item())
                seen.add(run.steps)
                if run.steps == 2:
                    state["late"] = (1, "two")
                    del state["nested"]["warm"]
                run.step()
        return state["count"], list(queue), seen, state["late"], list(state["nested"])

    assert_exact(job, tmp_path, range(1, 7), [5])


def test_an_added_entry_that_cannot_be_saved_does_not_cost_the_checkpoint(folder):
    state = {"count": 1}
    with guard(folder, state):
        state["print"] = print
    assert "'print' is a builtin_function_or_method" in said(folder)[0]
    state = {"count": 0}
    with guard(folder, state):
        assert state == {"count": 1}


@pytest.mark.parametrize("nest", [lambda entries: entries, lambda entries: {"inner": entries}])
def test_an_edited_state_follows_one_rule_at_every_depth(folder, nest):
    saved = {"wider": torch.ones(1), "double": torch.ones(1), "half": torch.tensor([7e4])}
    with guard(folder, nest(saved)):
        pass
    double = torch.zeros(1).double()
    entries = {"wider": torch.zeros(2), "double": double, "half": torch.zeros(1).half(), "new": 5}
    with guard(folder, nest(entries)):
        assert {key: float(value) for key, value in entries.items()} == {
            "wider": 1,
            "double": 1,
            "half": 7e4,
            "new": 5,
        }
        assert entries["double"] is double
    for key in entries:
        assert sum(f"{key}'" in warning for warning in said(folder)) == 1


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    "wrap", [lambda module: torch.compile(module, backend="eager"), nn.DataParallel]
)
def test_a_wrapper_may_come_or_go_at_any_depth(folder, wrap, first):
    def build(is_wrapped):
        inner = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2))
        return inner, nn.Sequential(wrap(inner) if is_wrapped else inner)

    old, model = build(first)
    with guard(folder, {"model": model}):
        old[0].eval().momentum = 0.5
        old[1].bias.requires_grad = False
    new, model = build(not first)
    with guard(folder, {"model": model}):
        assert weights(new) == weights(old)
        assert (new[0].training, new[0].momentum, new[1].bias.requires_grad) == (False, 0.5, False)


def test_a_run_from_another_tool_starts_at_its_own_step_and_epoch(tmp_path):
    def job(directory, **settings):
        seen = []
        with guard(directory, {"seen": seen}, **settings) as run:
            loader = run.loader(torch.utils.data.DataLoader(range(4), batch_size=2, shuffle=True))
            for epoch in run.epochs(5):
                for batch in loader:
                    seen.append((epoch, run.steps, batch.tolist()))
                    run.step()
        return seen

    later = assert_exact(job, tmp_path, [7, 8], start_step=6, start_epoch=3)
    assert later == attempt(job, tmp_path / "whole")[6:]


@pytest.mark.parametrize("window", [1, 3])
def test_gradients_are_saved_only_while_they_accumulate(tmp_path, window):
    def job(directory, **settings):
        model = network()
        optimizer = SGD(model.parameters(), 0.1)
        with guard(directory, {"model": model, "optimizer": optimizer}, **settings) as run:
            loader = run.loader(batches(5))
            for _ in run.epochs(2):
                optimizer.zero_grad()
                for index, x in loader.enumerate():
                    if index % window == 0:
                        optimizer.zero_grad()
                    model(x).pow(2).mean().backward()
                    if index % window == window - 1:
                        optimizer.step()
                    run.step()
                if window > 1:
                    optimizer.step()
        return weights(model)

    assert_exact(job, tmp_path, range(1, 10))
    attempt(job, tmp_path / "one", 2)
    manifest = (tmp_path / "one/step-00000002/manifest.json").read_text()
    assert (".gradients/pending/model/0.weight" in manifest) == (window > 1)


def test_a_hook_that_is_registered_inside_the_loop_is_named(folder):
    def mask(module, inputs, output):
        return output / 2

    def change(state, run, epoch):
        if epoch == 1 and not run.mid_epoch:
            state["model"][0].register_forward_hook(mask)

    attempt(along_the_way, folder, 7, change=change)
    [warning] = said(folder)
    assert "the hook mask was registered on 'model' or removed inside the loop" in warning


def test_an_object_that_is_bound_after_a_compiled_step_survives(tmp_path):
    def job(directory, **settings):
        torch.compiler.reset()
        inner = network()
        model, optimizer = torch.compile(inner, backend="aot_eager"), Adam(inner.parameters(), 0.1)
        state = {"model": model, "optimizer": optimizer}
        with guard(directory, state, **settings) as run:
            for x in run.loader(batches()).cycle(steps=6):
                descend(optimizer, model(x))
                if run.steps >= 2 and "ema" not in state:
                    state["ema"] = AveragedModel(network())
                if "ema" in state:
                    state["ema"].update_parameters(inner)
                run.step()
        return weights(inner, state["ema"])

    assert resumed(job, tmp_path / "run", [4]) == attempt(job, tmp_path / "alone")
    assert said(tmp_path / "run") == []
