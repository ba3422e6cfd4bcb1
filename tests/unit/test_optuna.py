"""A study that is started again comes to the same trials, and credits each with its own result."""

import contextlib

import pytest
import torch

import reprieve
from harness import events
from reprieve_torch import guard
from resuming import batches, descend, network, said

optuna = pytest.importorskip("optuna")


def sweep(directory, *, stop_in=None, seed=0, **settings):
    """Return the study's trials, and the steps that this call took."""
    steps = []

    def objective(trial):
        torch.manual_seed(trial.number)
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        target = trial.suggest_float("target", 0, 5)
        state = {"model": model, "optimizer": optimizer}
        options = {"simulate": "TERM@6" if trial.number == stop_in else None, "ignore": ["steps"]}
        with guard(directory / str(trial.number), state, **settings, **options) as run:
            loader = run.loader(batches())
            for epoch in run.epochs(3):
                for x in loader:
                    descend(optimizer, model(x) - target)
                    steps.append(trial.number)
                    run.step()
                state["loss"] = model(torch.ones(3)).item()
                trial.report(state["loss"], epoch)
                if trial.should_prune():
                    raise optuna.TrialPruned
        return state["loss"]

    sampler = optuna.samplers.RandomSampler(seed)
    study = optuna.create_study(sampler=sampler, pruner=optuna.pruners.MedianPruner(1))
    with contextlib.suppress(reprieve.Preempted):
        study.optimize(objective, n_trials=5)
    return [(t.state.name, t.value, t.intermediate_values) for t in study.trials], len(steps)


def test_a_study_that_is_stopped_or_repeated_has_the_same_trials(tmp_path, caplog):
    expected, total = sweep(tmp_path / "alone")
    states = [state for state, _, _ in expected]
    assert "PRUNED" in states
    assert sweep(tmp_path / "alone") == (expected, 0)
    last_complete = max(i for i, state in enumerate(states) if state == "COMPLETE")
    taken = sum(sweep(tmp_path / "run", stop_in=number)[1] for number in (0, last_complete))
    assert sweep(tmp_path / "run") == (expected, total - taken)
    pruned = tmp_path / "run" / str(states.index("PRUNED"))
    assert {event.details["outcome"] for event in events(pruned, "end")} == {"finished"}
    assert "the run failed" not in caplog.text


def test_the_folder_of_a_trial_with_other_parameters_is_named(tmp_path):
    sweep(tmp_path)
    with pytest.raises(reprieve.ReprieveError, match="holds another trial"):
        sweep(tmp_path, seed=1, strict=True)
    sweep(tmp_path, seed=1)
    [warning] = said(tmp_path / "0")
    assert "the trial's parameter 'target' was" in warning


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_result_that_a_rerun_would_lack_is_named_in_the_first_run(folder, is_kept):
    def objective(trial):
        with guard(folder, {}) as run:
            for epoch in run.epochs(2):
                run.step()
                score = epoch
        return score

    def mended(trial):
        state = {}
        with guard(folder, state) as run:
            for epoch in run.epochs(2):
                run.step()
                state["score"] = score = epoch
            score = state["score"]
        return float(score)

    optuna.create_study().optimize(mended if is_kept else objective, n_trials=1)
    assert ["nothing sets `score`" in each for each in said(folder)] == ([] if is_kept else [True])
