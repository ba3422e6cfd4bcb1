"""Loader workers survive a notice to the whole group, and still exit when they should."""

import multiprocessing
import os
import signal
import subprocess
import sys

import psutil
import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from harness import checkpoints, hang, is_gone, wait_for
from reprieve.pytorch import private_api
from reprieve_torch import guard
from training import note, trace, train


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_group_signal_gives_one_checkpoint(launch, folder, tmp_path, number, persistent):
    options = {"workers": 2, "persistent": persistent}
    job = launch(train, folder, stop_in=("batch", 1), to_group=number, **options)
    job.expect(130 if number == signal.SIGINT else 75)
    assert checkpoints(folder) == ["step-00000001"]
    assert "Traceback" not in job.output
    assert launch(train, folder, **options).value == launch(train, tmp_path / "alone").value


def unwrapped(directory, kind, *, then, protected=True):
    """Start two workers outside `run.loader`, and then hang, or signal them and take a step."""
    if not protected:
        private_api.is_worker_loop = lambda target: False
    with guard(directory, {}) as run:
        batches = iter(kind(range(100), num_workers=2))
        next(batches), next(batches)
        note(directory, *(child.pid for child in multiprocessing.active_children()))
        if then == "hang":
            hang()
        for child in psutil.Process().children():
            child.terminate()  # Slurm signals the processes one by one.
        os.killpg(0, signal.SIGTERM)
        if then == "drain":
            assert len(list(batches)) == 98
        run.step()


@pytest.mark.parametrize("then", ["drain", "leave the iterator open"])
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_loader_that_is_not_wrapped_is_protected_too(launch, folder, kind, then):
    launch(unwrapped, folder, kind, then=then).expect(75)
    assert checkpoints(folder) == ["step-00000001"]
    wait_for(lambda: all(map(is_gone, trace(folder)[0])), "the workers to exit")


def test_without_blocked_signals_that_checkpoint_is_lost(launch, folder):
    launch(unwrapped, folder, DataLoader, then="drain", protected=False).wait()
    assert trace(folder), "the job failed before its workers were signalled"
    assert not checkpoints(folder)


def test_workers_die_with_their_parent(launch, folder):
    job = launch(unwrapped, folder, DataLoader, then="hang")
    [workers] = wait_for(lambda: trace(folder))
    job.signal(signal.SIGKILL)
    assert len(workers) == 2
    wait_for(lambda: all(map(is_gone, workers)), "the workers to exit")


OTHER_CHILDREN = """
import multiprocessing, signal, sys
from torch.utils.data import DataLoader
from reprieve_torch import guard

context = multiprocessing.get_context("forkserver")
with guard(sys.argv[1], {}):
    assert len(list(DataLoader(range(3), num_workers=1, multiprocessing_context=context))) == 3
child = context.Process(target=signal.pause)
child.start()
child.terminate()
child.join()
assert child.exitcode == -signal.SIGTERM
"""


def test_other_children_of_a_protected_fork_server_can_be_terminated(folder):
    subprocess.run([sys.executable, "-c", OTHER_CHILDREN, folder], check=True, timeout=120)
