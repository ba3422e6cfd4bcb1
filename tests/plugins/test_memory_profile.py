"""Memory profiles: a real one of the CPU, and one of CUDA with its calls mocked."""

import pickle
from unittest import mock

import pytest
import torch

from profiled import by_hand, profiles, read
from reprieve.plugins.profiling import memory, private_api
from training import count

KEPT = []


def greedy(run):
    KEPT.append(torch.ones(1000 * (run.steps + 1)))
    if run.steps == 4:
        try:
            torch.empty(1 << 60, dtype=torch.uint8)
        except RuntimeError as error:
            raise ValueError("in the model") from error


@pytest.mark.parametrize(
    ("steps", "name", "sizes"),
    [
        ("4-6", "4-5", [16000, 20000]),
        (None, "1-5", [4000, 8000, 12000, 16000, 20000]),
        ("6-6", "5-5", []),
        ("1-1", "5-5", []),
    ],
    ids=["inside", "no window", "before", "after"],
)
def test_out_of_memory(launch, folder, steps, name, sizes):
    launch(count, folder, each=greedy, profile_steps=steps, profile_with="memory").expect(1)
    profile = read(folder, f"steps-{name}.attempt-1.memory.json")
    ones = [event for event in profile["traceEvents"] if "aten::ones" in event["ops"]]
    assert [event["bytes"] for event in ones] == sizes
    assert not ones or ones[-1]["args"]["allocated"] >= sum(sizes)
    assert profile["largest_tensors"][0]["shape"] == [5000]


def test_with_no_window_a_preemption_leaves_the_newest_memory_profile(launch, folder):
    launch(count, folder, 200, profile_with="memory", simulate="TERM@120").expect(75)
    assert profiles(folder) == ["rank-00000.steps-51-120.attempt-1.memory.json"]
    assert read(folder, "json")["traceEvents"]


def with_cudas_history(folder):
    folder.mkdir()
    kept = [0]
    with (
        mock.patch.object(torch.cuda, "is_initialized", return_value=True),
        mock.patch.multiple(
            private_api,
            has_cuda_history=lambda: kept[-1] > 0,
            keep_cuda_history=kept.append,
            cuda_memory_profile=lambda: {"entries": kept[-1]},
        ),
    ):
        by_hand(memory, folder, profile_with="memory")
    return kept


def test_cudas_history_is_kept_from_the_start_and_anew_in_the_window(launch, folder):
    assert launch(with_cudas_history, folder).value == [0, 100_000, 0, 1_000_000, 0]
    [path] = folder.glob("profiles/*steps-2-3.attempt-1.memory.pickle")
    assert pickle.loads(path.read_bytes()) == {"entries": 1_000_000}
