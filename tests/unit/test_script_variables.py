"""The guard names what the script's loop carries and a resume would lose, and nothing else."""

import itertools
import json
import re
import weakref

import pytest
import torch

import reprieve
from loop_shapes import IMPORTS, SHAPES, in_function
from reprieve.pytorch.script import survey
from reprieve_torch import guard
from resuming import assert_exact, attempt, said


@pytest.fixture
def run_script(folder, caplog):
    """Return a function that runs some code as a script, and returns the guard's warnings."""

    def run_script(code, folder=folder, names=None, **settings):
        torch.manual_seed(0)
        model, kept = torch.nn.Linear(2, 2), {}
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        names = {} if names is None else names
        names |= {"__name__": "__main__", "torch": torch, "guard": guard, "folder": folder}
        names |= {"model": model, "optimizer": optimizer, "kept": kept, "settings": settings}
        names["state"] = {"model": model, "optimizer": optimizer, "kept": kept}
        caplog.clear()
        try:
            exec(compile(IMPORTS + code, "train.py", "exec"), names)
        except reprieve.Preempted:
            assert settings["simulate"]
        said = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
        return [line for line in said if re.search("ignore=|could not be checked|NameError", line)]

    return run_script


def named(warning):
    return json.loads(re.search(r"ignore=(\[.*?\])", warning)[1])


@pytest.mark.parametrize("wrap", [str, in_function], ids=["globals", "locals"])
@pytest.mark.parametrize("title", SHAPES)
def test_one_warning_names_what_a_resume_would_lose(run_script, title, wrap):
    code, expected = SHAPES[title]
    warnings = run_script(wrap(code))
    assert [set(named(each)) for each in warnings] == ([expected] if expected else []), warnings


COUNTED = SHAPES["counters and a best loss"][0]


def test_objects_come_first_and_the_line_to_add_is_given(run_script):
    [warning] = run_script(
        "n, rows = 0, []\n"
        "with guard(folder, state) as run:\n"
        "    while run.steps < 3:\n"
        "        n += 12345; rows.append(n); run.step()\n"
    )
    assert named(warning) == ["rows", "n"]
    assert "`state.update(rows=rows, n=n)`" in warning
    assert '`state["n"]` for `n`' in warning
    assert "12345" not in warning


@pytest.mark.parametrize("title", [title for title, (_, names) in SHAPES.items() if names])
def test_the_names_in_the_warning_silence_it(run_script, title):
    code, names = SHAPES[title]
    assert run_script(code, ignore=sorted(names)) == []


def test_a_stop_in_the_first_step_is_warned_too(run_script):
    [warning] = run_script(SHAPES["containers and generators"][0], simulate="TERM@1")
    assert {"window", "rng"} <= set(named(warning))


@pytest.mark.parametrize("title", [title for title, (_, names) in SHAPES.items() if not names])
def test_a_stop_in_the_first_step_raises_no_false_alarm(run_script, title):
    assert run_script(SHAPES[title][0], simulate="TERM@1") == []


def test_strict_makes_it_an_error(run_script):
    with pytest.raises(reprieve.ReprieveError, match="`updates`"):
        run_script(COUNTED, strict=True)


def test_an_object_that_first_changes_late_is_named_at_a_save(run_script):
    [warning] = run_script(
        "rng = random.Random(0)\n"
        "with guard(folder, state) as run:\n"
        "    while run.steps < 6:\n"
        "        if run.steps == 3: rng.random()\n"
        "        run.step(save=run.steps == 4)\n"
    )
    assert named(warning) == ["rng"]


@pytest.mark.parametrize(
    ("loop", "remedy", "mended"),
    [
        (
            "for index, x in enumerate(loader, 1):",
            "`loader.enumerate(1)`",
            "for index, x in loader.enumerate(1):",
        ),
        (
            "for index, x in zip(range(4), loader):",
            "`if index >= 4: break`",
            "for index, x in loader.enumerate():\n            if index >= 4: break",
        ),
    ],
)
@pytest.mark.parametrize("stop", [2, 4])
def test_the_remedy_for_a_count_is_exact(run_script, tmp_path, loop, remedy, mended, stop):
    code = (
        "with guard(folder, state, **settings) as run:\n"
        "    loader = run.loader(range(6))\n"
        "    for epoch in run.epochs(2):\n"
        "        {}\n"
        "            kept.setdefault('seen', []).append([epoch, index, x])\n"
        "            run.step()\n"
    )
    assert remedy in run_script(code.format(loop), tmp_path / "naive", expected := {})[0]
    assert run_script(code.format(mended), simulate=f"TERM@{stop}") == []
    assert run_script(code.format(mended), names=(resumed := {})) == []
    assert resumed["kept"] == expected["kept"]


FINISHED = """
with guard(folder, state) as run:
    for epoch in run.epochs(2):
        run.step()
        metric = epoch
"""


@pytest.mark.parametrize("wrap", [str, in_function], ids=["globals", "locals"])
@pytest.mark.parametrize("after", ["print(metric)", "def show(): print(metric)\nshow()"])
def test_a_finished_run_explains_the_variable_that_is_missing(run_script, caplog, wrap, after):
    assert run_script(wrap(FINISHED + after)) == []
    with pytest.raises(NameError):
        run_script(wrap(FINISHED + after))
    assert "had already finished, so its loop has not set `metric`" in caplog.text


def test_the_remedy_for_a_finished_run_works(run_script):
    code = FINISHED + '        state["metric"] = metric\nassert state["metric"] == 1'
    assert run_script(code) == run_script(code) == []


@pytest.mark.parametrize(
    "after", ["if not run.finished: print(metric)", "metric = 1; print(metric)"]
)
def test_a_finished_run_that_needs_no_such_variable_is_quiet(run_script, after):
    assert run_script(FINISHED + after) == run_script(FINISHED + after) == []


def test_no_code_of_the_scripts_is_run(run_script):
    code = """
class Touchy:
    def __getattribute__(self, name): touched(name)
    def __eq__(self, other): touched("eq")
    def __len__(self): touched("len")
    def __iter__(self): touched("iter")
class Lazy:
    @property
    def value(self): touched("property")
touchy, lazy = [Touchy()], Lazy()
with guard(folder, state) as run:
    while run.steps < 3:
        if run.steps < 0: print(touchy, touchy[0].part, lazy.value, touchy[0]())
        run.step(save=True)
"""
    touched = []
    assert run_script(code, names={"touched": touched.append}) == []
    # The search for optimizers that are left out asks every object for its class.
    assert set(touched) <= {"__class__"}


def test_a_look_keeps_no_tensor_alive(folder):
    with guard(folder, {}) as run:
        while run.steps < 3:
            activations = torch.zeros(2)
            reference = weakref.ref(activations)
            run.step()
            del activations
            assert reference() is None


def test_a_fault_in_the_analysis_does_not_end_the_training(run_script, monkeypatch):
    monkeypatch.setattr(survey, "Place", None)
    [warning] = run_script(COUNTED)
    assert "could not be checked" in warning


NAIVE = """
hidden, noise = torch.zeros(2), random.Random(0)
with guard(folder, state, **settings) as run:
    loader = run.loader(range(4))
    for epoch in run.epochs(2):
        total = 0.0
        for x in loader:
            hidden = model(hidden.detach() + noise.random())
            total += hidden.sum().item()
            run.step()
        kept[epoch] = total
"""
MENDED = """
hidden, noise = torch.zeros(2), random.Random(0)
total = 0.0
state.update(hidden=hidden, noise=noise, total=total)
with guard(folder, state, **settings) as run:
    loader = run.loader(range(4))
    for epoch in run.epochs(2):
        if not run.mid_epoch:
            state["total"] = 0.0
        for x in loader:
            state["hidden"] = model(state["hidden"].detach() + noise.random())
            state["total"] += state["hidden"].sum().item()
            run.step()
        kept[epoch] = state["total"]
"""


@pytest.mark.parametrize("stop", [2, 4, 5])
def test_the_remedy_for_variables_is_exact(run_script, tmp_path, stop):
    [warning] = run_script(NAIVE, tmp_path / "naive", expected := {})
    assert (
        "give `total` a first value before the guard; add `state.update(hidden=hidden, "
        "noise=noise, total=total)` before the guard; from there on write "
        '`state["hidden"]` for `hidden` and `state["total"]` for `total`; at the top of an epoch, '
        "reset `total` only `if not run.mid_epoch:`"
    ) in warning
    assert run_script(MENDED, simulate=f"TERM@{stop}") == []
    assert run_script(MENDED, names=(resumed := {})) == []
    assert resumed["kept"] == expected["kept"]


def test_the_scripts_dict_counts_as_saved_when_an_adapter_adds_to_it(run_script):
    code = """
state["count"] = 0
with guard(folder, collections.ChainMap(state, {"more": {}})) as run:
    while run.steps < 3:
        state["count"] += 1
        run.step()
"""
    assert run_script(code) == []


def with_alias(directory, case, **settings):
    x = [0.0] if case == "list" else torch.zeros(2)
    state = {"x": x, "seen": []}
    first = x if case == "first one kept" else None
    with guard(directory, state, **settings) as run:
        while run.steps < 5:
            state["seen"].append(float(sum(x)))
            size = 3 if case == "other shape" and run.steps >= 2 else 2
            x = state["x"] = torch.rand(size).tolist() if case == "list" else torch.rand(size)
            run.step()
    return state["seen"], first is None


@pytest.mark.parametrize("case", ["tensor", "list"])
def test_a_variable_that_began_as_an_entry_and_follows_it_is_not_named(tmp_path, case):
    assert_exact(with_alias, tmp_path, [1, 3], case=case)


@pytest.mark.parametrize("case", ["other shape", "first one kept"])
def test_such_a_variable_is_named_if_the_entry_would_be_replaced(folder, case):
    attempt(with_alias, folder, 4, case=case)
    [warning] = said(folder)
    assert "a resume resets `x`" in warning
    assert warning.endswith('`ignore=["x"]` to the guard')


def test_the_remedy_for_a_count_inside_an_episode_is_exact(tmp_path, folder):
    def job(directory, is_mended, **settings):
        state = {"lengths": []}
        with guard(directory, state, **settings) as run:
            batches = run.loader(range(10**9), name="batches")
            for _ in run.epochs(3):
                if is_mended:
                    for t in batches:
                        if t > 1 and torch.rand(()) < 0.5:
                            state["lengths"].append(t)
                            break
                        run.step()
                else:
                    for t in itertools.count():
                        if t > 1:
                            break
                        run.step()
        return state["lengths"]

    attempt(job, folder, is_mended=False)
    assert '`batches = run.loader(range(10**9), name="batches")`' in said(folder)[0]
    assert_exact(job, tmp_path, [1, 2, 5], is_mended=True)


def test_an_episode_that_finds_its_own_place_needs_no_loader(tmp_path):
    def job(directory, **settings):
        state = {"left": 0, "seen": []}
        with guard(directory, state, **settings) as run:
            for episode in run.epochs(2):
                if not run.mid_epoch:
                    state["left"] = 4
                while state["left"]:
                    state["left"] -= 1
                    state["seen"].append((episode, torch.rand(()).item()))
                    run.step()
        return state["seen"]

    assert_exact(job, tmp_path, [2, 4, 7], strict=True)
