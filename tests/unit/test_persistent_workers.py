"""Persistent workers that run.loader does not seed are named, and each remedy is exact."""

import contextlib

import pytest
import torch
from torch.utils.data import DataLoader

from reprieve_torch import guard
from resuming import assert_exact, attempt, descend, network, resumed, said, weights

ROWS = torch.arange(12.0).view(4, 3).sin()


def with_workers(*, persistent=True, **options):
    return DataLoader(
        ROWS,
        2,
        num_workers=1,
        persistent_workers=persistent,
        multiprocessing_context="fork",
        **options,
    )


def noisy(rows):
    return torch.stack(rows) + torch.rand(())


class Doubled:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        for batch in self.loader:
            yield batch * 2


@contextlib.contextmanager
def ending_workers(loader):
    """Workers that are left to the garbage collector take seconds to end."""
    try:
        yield
    finally:
        if loader._iterator is not None:
            loader._iterator._shutdown_workers()


def train(directory, how, persistent=True, **settings):
    model = network().train(how != "no dropout")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    training, validation = DataLoader(ROWS, 2), with_workers(persistent=persistent)
    if how == "hidden":
        training, validation = Doubled(with_workers(persistent=persistent, collate_fn=noisy)), []
    state = {"model": model, "optimizer": optimizer}
    owner = training.loader if how == "hidden" else validation
    with ending_workers(owner), guard(directory, state, **settings) as run:
        loader = run.loader(training)
        if how == "wrapped":
            validation = run.loader(validation, name="validation")
        if how == "read in set-up":
            list(validation)
        for _ in run.epochs(3):
            for x in loader:
                descend(optimizer, model(x))
                run.step()
            with torch.no_grad():
                list(with_workers() if how == "built each time" else validation)
    return weights(model)


@pytest.mark.parametrize(
    ("how", "text"), [("unwrapped", "once in each process"), ("hidden", "is hidden inside")]
)
def test_they_are_named_before_the_first_stop_and_the_remedy_is_exact(tmp_path, folder, how, text):
    attempt(train, folder, 4, how=how)
    [warning] = said(folder)
    assert text in warning
    assert "test_persistent_workers.py:" in warning
    ignored = attempt(train, tmp_path / "ignored", how=how, ignore=["persistent_workers"])
    assert said(tmp_path / "ignored") == []
    assert resumed(train, folder, [], how=how) != ignored
    assert_exact(train, tmp_path, [3], how=how, persistent=False)


@pytest.mark.parametrize("how", ["wrapped", "built each time", "read in set-up", "no dropout"])
def test_those_that_do_no_harm_are_not_named(tmp_path, how):
    assert_exact(train, tmp_path, [3], how=how)
