"""Training loops of every common shape continue from the right place after a resume."""

import itertools
import signal

import pytest
import torch

from loaders import LOADERS, as_lists, attempt, check_every_stop
from reprieve_torch import guard


def two_loaders(run, make, seen):
    first, second = run.loader(make()), run.loader(make(), name="second")
    for _ in run.epochs(2):
        for batch in itertools.chain(first, second):
            seen.append(as_lists(batch))
            run.step()


def with_set_up_code(run, make, seen):
    loader = run.loader(make())
    sample = as_lists(next(iter(loader))), torch.rand(1).item()
    for _ in run.epochs(2):
        for batch in loader:
            seen.append((sample, as_lists(batch), torch.rand(1).item()))
            run.step()


def while_loop(run, make, seen):
    loader = run.loader(make())
    while run.steps < 12:
        for batch in loader:
            seen.append(as_lists(batch))
            run.step()


def one_pass(run, make, seen):
    for batch in run.loader(make()):
        seen.append(as_lists(batch))
        run.step()


def cycles_in_epochs(run, make, seen):
    loader = run.loader(make())
    for epoch in run.epochs(3):
        for batch in loader.cycle(steps=2 * (epoch + 1)):
            seen.append((epoch, as_lists(batch)))
            run.step()


def full_batch(run, make, seen):
    for epoch in run.epochs(4):
        seen.append((epoch, torch.rand(1).item()))
        run.step()


def flush_after_the_loop(run, make, seen):
    loader = run.loader(make())
    for epoch in run.epochs(2):
        for batch in loader:
            seen.append(as_lists(batch))
            run.step()
        seen.append(epoch)
        run.step()


def side_loader(run, make, seen):
    loader, side = run.loader(make()), run.loader([1], name="side")
    extra = iter(side)
    for _ in run.epochs(2):
        for batch in loader:
            if (item := next(extra, None)) is None:
                extra = iter(side)
                item = next(extra)
            seen.append((as_lists(batch), item))
            run.step()


def early_stopping(run, make, seen):
    loader = run.loader(make())
    for epoch in run.epochs(9):
        for batch in loader:
            seen.append(as_lists(batch))
            run.step()
        if epoch == 1:
            break


def validation_before_the_step(run, make, seen):
    loader, validation = run.loader(make()), run.loader(make(), name="validation")
    for batch in loader.cycle(steps=7):
        with torch.no_grad():
            seen.append((as_lists(batch), as_lists(list(validation)) if run.steps % 2 else None))
        run.step()


@pytest.mark.parametrize("name", ["shuffled", "seeded sampler"])
@pytest.mark.parametrize(
    "body",
    [
        two_loaders,
        with_set_up_code,
        while_loop,
        one_pass,
        cycles_in_epochs,
        full_batch,
        flush_after_the_loop,
        side_loader,
        early_stopping,
        validation_before_the_step,
    ],
)
def test_other_shapes_of_loop(tmp_path, body, name):
    assert len(check_every_stop(tmp_path, LOADERS[name], body)) >= 3


def test_a_run_that_ended_by_a_break_continues_only_when_n_has_grown(tmp_path):
    def epochs(n):
        with guard(tmp_path, {}) as run:
            return run.resumed, run.finished, list(itertools.islice(run.epochs(n), 2))

    assert epochs(5) == (False, False, [0, 1])
    assert epochs(5) == (True, True, [])
    assert epochs(6) == (True, True, [2, 3])


def test_an_epoch_end_is_no_safe_point_while_gradients_may_be_pending(tmp_path):
    def body(run, make, seen):
        loader = run.loader(make())
        for epoch in run.epochs(2):
            for index, _ in loader.enumerate():
                if (epoch, index) == (0, 2):
                    signal.raise_signal(signal.SIGTERM)
                if (epoch * 3 + index) % 2:
                    seen.append((epoch, index))
                    run.step()

    assert attempt(tmp_path, LOADERS["list"], body) == [(0, 1), (1, 0)]


def test_a_loop_that_cannot_find_its_place_is_warned_of(tmp_path, caplog):
    def unwrapped(run, make, seen):
        for _ in run.epochs(2):
            for _ in make():
                run.step()

    attempt(tmp_path, LOADERS["list"], unwrapped, simulate="TERM@2")
    attempt(tmp_path, LOADERS["list"], unwrapped)
    assert "no loader went through run.loader" in caplog.text


def test_a_value_that_an_empty_pass_leaves_unset_gets_a_hint(tmp_path, caplog):
    def body(run, make, seen):
        loader = run.loader(make())
        for _ in run.epochs(2):
            for batch in loader:
                last = batch
                run.step()
            seen.append(last)

    attempt(tmp_path, LOADERS["list"], body, simulate="TERM@3")
    with pytest.raises(NameError):
        attempt(tmp_path, LOADERS["list"], body)
    assert "keep that in state" in caplog.text
