"""CUDA and NCCL. These skip without a device."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from harness import checkpoints
from reprieve.backend import memory
from reprieve_torch import guard
from test_background import found, meddling, overlapped
from training import train

pytestmark = pytest.mark.gpu

DETERMINISTIC = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}


def on_cuda(directory, own=None, size=1, **options):
    torch.use_deterministic_algorithms(True, warn_only=True)
    if own is not None:
        torch.cuda.set_device(own)
        dist.init_process_group(
            "nccl", f"file://{directory}.{options.pop('tag')}", rank=own, world_size=size
        )
    return train(directory, device="cuda", **options)


def test_a_resume_on_cuda_is_exact(launch, folder, tmp_path):
    expected = launch(on_cuda, tmp_path / "alone", env=DETERMINISTIC).value
    launch(on_cuda, folder, simulate="TERM@4", env=DETERMINISTIC).expect(75)
    assert launch(on_cuda, folder, env=DETERMINISTIC).value == expected


def test_a_resume_over_nccl_is_exact(launch, folder, tmp_path):
    size = min(3, torch.cuda.device_count())
    if size < 2:
        pytest.skip("needs two CUDA devices")

    def ranks(directory, **options):
        return [
            launch(on_cuda, directory, own, size, env=DETERMINISTIC, **options)
            for own in range(size)
        ]

    expected = [job.value for job in ranks(tmp_path / "alone", tag="a")]
    for job in ranks(folder, tag="b", simulate="TERM@4:1"):
        job.expect(75)
    assert [job.value for job in ranks(folder, tag="c")] == expected


def tensors_and_pinning(directory):
    memory.BOUNCE_BYTES = 1000
    saved = torch.randn(70, 90, device="cuda").T
    box = {}
    for state in ({"value": saved}, box):
        with guard(directory, {"box": state}) as run, torch.no_grad():
            assert all(b.is_pinned() for b in run.loader(DataLoader(range(4), 2, pin_memory=True)))
    return torch.equal(box["value"], saved) and box["value"].is_cuda


def test_a_cuda_tensor_comes_back_on_the_device(launch, folder):
    assert launch(tensors_and_pinning, folder).value


@pytest.mark.parametrize("closure", [False, True])
def test_the_copy_to_the_host_overlaps_the_next_step(launch, folder, closure):
    assert launch(overlapped, folder, closure, "cuda").value == found(folder, 1)


def test_a_write_before_the_copy_has_the_save_made_again(launch, folder):
    results = launch(meddling, folder, "through .data", device="cuda").value
    assert [found(folder, step) for step in (3, 4)] == [results[3], results[4]]
    assert "step-00000002" not in checkpoints(folder)


def pinned(elements):
    buffer = memory.HostBuffer(torch.empty(elements, device="cuda"))
    return buffer.tensor.is_pinned()


@pytest.mark.parametrize("elements", [100, 1 << 20])
def test_host_buffers_are_pinned(launch, elements):
    assert launch(pinned, elements).value
