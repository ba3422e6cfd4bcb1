"""An interrupted run ends with the same bits, and has seen the same batches, as one left alone."""

import signal

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from harness import checkpoints, events, rank
from reprieve.pytorch import ddp
from reprieve_torch import guard
from training import EPOCHS, STEPS, digest, trace, train

WORKERS = [{}, {"workers": 2}, {"workers": 2, "persistent": True}]
each_worker_setting = pytest.mark.parametrize("workers", WORKERS, ids=["0", "2", "2-persistent"])


@pytest.fixture
def alone(launch, tmp_path):
    """A function that runs the job undisturbed, and returns its results and each rank's trace."""

    def alone(ranks=1, **options):
        values = launch(train, tmp_path / "alone", ranks=ranks, **options).values
        return values, [trace(tmp_path / "alone", rank) for rank in range(ranks)]

    return alone


def finish(launch, folder, ranks=1, warnings=0, **options):
    job = launch(train, folder, ranks=ranks, **options)
    values = job.values
    assert job.output.count("reprieve: warning") == warnings
    assert "lr_scheduler.step()" not in job.output
    return values, [trace(folder, rank) for rank in range(ranks)]


@each_worker_setting
@pytest.mark.parametrize("loop", ["epochs", "cycle"])
def test_a_stop_at_every_step(launch, alone, tmp_path, loop, workers):
    expected = alone(loop=loop, **workers)
    for step in range(1, STEPS + 1):
        folder = tmp_path / f"at-{step}"
        launch(train, folder, loop=loop, simulate=f"TERM@{step}", **workers).expect(75)
        assert checkpoints(folder) == [f"step-{step:08d}"]
        assert finish(launch, folder, loop=loop, **workers) == expected, step


@each_worker_setting
def test_a_stop_at_every_epoch_end(launch, alone, tmp_path, workers):
    expected = alone(**workers)
    for epoch in range(EPOCHS):
        folder = tmp_path / f"after-{epoch}"
        launch(train, folder, stop_in=("epoch end", epoch), **workers).expect(75)
        assert trace(folder)[-1][0] == "validation"
        assert finish(launch, folder, **workers) == expected, epoch


def test_a_signal_inside_an_accumulation_window_waits_for_its_end(launch, alone, folder):
    launch(train, folder, stop_in=("batch", 3)).expect(75)
    assert checkpoints(folder) == ["step-00000002"]
    assert finish(launch, folder) == alone()


@pytest.mark.parametrize("loop", ["epochs", "cycle"])
def test_a_stop_after_each_step_with_a_changing_worker_count(launch, alone, folder, loop):
    for step in range(1, STEPS + 1):
        launch(train, folder, loop=loop, simulate=f"USR1@{step}", **WORKERS[step % 3]).expect(75)
    assert finish(launch, folder, loop=loop) == alone(loop=loop)


def test_a_crash_goes_back_to_the_last_periodic_save(launch, alone, folder):
    options = {"save_every": 2, "simulate": "SIGKILL@6"}
    launch(train, folder, **options).expect(-signal.SIGKILL)
    assert checkpoints(folder) == ["step-00000002", "step-00000004"]
    assert launch(train, folder, **options).values == alone()[0]


@pytest.mark.parametrize("loop", ["epochs", "cycle"])
def test_a_finished_run_can_be_extended(launch, alone, folder, loop):
    launch(train, folder, loop=loop, epochs=2).expect(0)
    assert finish(launch, folder, loop=loop, warnings=1) == alone(loop=loop)
    assert "goes on to the new end" in events(folder, "finding")[0].details["remedy"]


def test_the_job_depends_on_its_seed(launch, alone, folder):
    assert launch(train, folder, seed=1).values != alone()[0]


@pytest.mark.parametrize("signalled", [0, 1, 2])
def test_three_ranks_with_one_signalled(launch, alone, tmp_path, signalled):
    expected = alone(ranks=3)
    for step in range(1 + signalled, STEPS, 3):
        folder = tmp_path / f"at-{step}"
        launch(train, folder, ranks=3, simulate=f"TERM@{step}:{signalled}").expect(75)
        assert len(checkpoints(folder)) == 1
        assert finish(launch, folder, ranks=3) == expected, step


@pytest.mark.parametrize(
    "options",
    [
        {"workers": 2},
        {"loop": "cycle"},
        {"ddp": {"gradient_as_bucket_view": True}},
        {"ddp": {"find_unused_parameters": True}},
        {"ddp": {"bucket_cap_mb": 25}},
    ],
    ids=str,
)
def test_three_ranks_stopped_several_times(launch, alone, folder, options):
    for simulate in ("TERM@1:2", "TERM@4", "USR2@6:0"):
        launch(train, folder, ranks=3, simulate=simulate, **options).expect(75)
    assert finish(launch, folder, ranks=3, **options) == alone(ranks=3, **options)


@pytest.mark.fast
def test_three_ranks_stopped_after_a_validation(launch, alone, folder):
    launch(train, folder, ranks=3, stop_in=("epoch end", 0)).expect(75)
    assert finish(launch, folder, ranks=3) == alone(ranks=3)


def train_with_moving_buckets(directory, **options):
    ddp.fix_bucket_layout = lambda wrapper: None
    return train(directory, **options)


def test_three_ranks_would_differ_if_the_buckets_were_left_alone(launch, tmp_path, folder):
    """This is the control for the tests above. It shows that DDP's layout does change in them."""
    expected = launch(train_with_moving_buckets, tmp_path / "alone", ranks=3).values
    launch(train_with_moving_buckets, folder, ranks=3, simulate="TERM@4").expect(75)
    assert launch(train_with_moving_buckets, folder, ranks=3).values != expected


def test_a_static_graph_is_said_to_be_inexact(launch, folder):
    job = launch(train, folder, ranks=3, ddp={"static_graph": True}).expect(0)
    assert "static_graph=True" in job.output_of(0)
    assert len(events(folder, "inexact")) == 1


def unusual_ddp(directory, variant, **settings):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    torch.manual_seed(rank())
    model = nn.Sequential(
        nn.Embedding(10, 40, sparse=variant == "sparse"), nn.Linear(40, 40), nn.Linear(40, 1)
    )
    model[1].bias.requires_grad = variant != "frozen"
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    hook_calls = []
    model[2].weight.register_post_accumulate_grad_hook(hook_calls.append)

    def wrap():
        return DistributedDataParallel(model, bucket_cap_mb=0.002)

    wrapped = None if variant == "late" else wrap()
    if variant == "hook":
        wrapped.register_comm_hook(None, fp16_compress_hook)
    if variant == "warmed":
        wrapped(torch.tensor([1])).sum().backward()
        optimizer.zero_grad()
        hook_calls.clear()
    # The guard is given the bare model, and must find the wrapper itself.
    with guard(directory, {"model": model, "optimizer": optimizer}, **settings) as run:
        assert not hook_calls
        assert all(parameter.grad is None for parameter in model.parameters())
        wrapped = wrapped or wrap()
        while run.steps < 6:
            wrapped(torch.randint(10, (5,))).pow(2).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            assert hook_calls
            run.step()
    return digest(model.state_dict())


@pytest.mark.parametrize("variant", ["bare", "hook", "sparse", "frozen", "warmed"])
def test_unusual_ddp_models(launch, tmp_path, folder, variant):
    expected = launch(unusual_ddp, tmp_path / "alone", variant, ranks=3).values
    launch(unusual_ddp, folder, variant, ranks=3, simulate="TERM@3").expect(75)
    assert launch(unusual_ddp, folder, variant, ranks=3).values == expected
    assert not events(folder, "inexact")


def test_ddp_made_inside_the_guard_is_said_to_be_inexact(launch, folder):
    job = launch(unusual_ddp, folder, "late", ranks=3).expect(0)
    assert "wrapped in DDP inside the guard" in job.output_of(0)
