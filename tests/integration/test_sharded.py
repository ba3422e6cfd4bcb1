"""State that is sharded over the ranks: DTensors, and that of ZeRO."""

import json
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from harness import rank
from reprieve.checkpoint import manifest
from reprieve_torch import guard
from sharding import ADAPTERS, plain
from training import world_size

CASES = [
    *((adapter, how, 3) for adapter in ADAPTERS for how in ("FSDP2", "ZeRO")),
    ("torch", "tensor parallel", 3),
    ("lightning", "tensor parallel", 2),
    ("torch", "HSDP", 4),
    ("torch", "2D", 4),
]


@pytest.mark.parametrize(("adapter", "how", "ranks"), CASES)
def test_a_resume_is_exact(same_as_alone, adapter, how, ranks):
    check = same_as_alone(ADAPTERS[adapter], ranks=ranks, how=how, save_every=2)
    check({"simulate": "TERM@3:1"}, {"simulate": "TERM@9"})


def stored(folder):
    """Return the tensors that each rank has written, by their stored names."""
    listing = json.loads((folder / "manifest.json").read_text())
    return [
        {
            name: t
            for file in files
            for name, t in safetensors.torch.load_file(folder / file).items()
        }
        for files in listing["files"]
    ]


def test_each_shard_is_written_once_under_a_name_that_places_it(launch, folder):
    launch(plain, folder, "HSDP", ranks=4, simulate="TERM@1").expect(75)
    ranks = stored(folder / "step-00000001")
    parts = [
        name for tensors in ranks for name in tensors if name.startswith("model/state/down.weight")
    ]
    assert sorted(parts) == [
        "model/state/down.weight[0:4,0:24]",
        "model/state/down.weight[4:7,0:24]",
    ]
    assert all(
        any(name.startswith("optimizer") and "[" in name for name in tensors) for tensors in ranks
    )


def test_zero_is_not_gathered_and_its_model_is_still_shared(launch, folder):
    launch(plain, folder, "ZeRO", ranks=3, simulate="TERM@1").expect(75)
    ranks = stored(folder / "step-00000001")
    moments = [[name for name in tensors if name.endswith("exp_avg")] for tensors in ranks]
    assert all(moments)
    assert sum(map(len, moments)) == 8
    assert sum("model/state/up.weight" in tensors for tensors in ranks) == 1


def reads_manifests(directory, how):
    """Return whether this rank has read a whole manifest."""
    with mock.patch.object(manifest, "decode", wraps=manifest.decode) as decode:
        plain(directory, how, 1)
    return decode.called


@pytest.mark.parametrize("how", ["FSDP2", "HSDP", "ZeRO"])
def test_only_rank_0_reads_the_manifest(launch, folder, how):
    launch(plain, folder, how, 1, ranks=4, simulate="TERM@2").expect(75)
    assert launch(reads_manifests, folder, how, ranks=4).values == [True, False, False, False]


def with_bare_dtensors(directory, placements, value):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (world_size(),))
    whole = torch.randn(5, 7, dtype=torch.complex64)
    local = distribute_tensor(whole.real * value, mesh, placements)
    state = {
        "real": local,
        "box": {"half": distribute_tensor(whole.imag.half() * value, mesh, placements)},
    }
    with guard(directory, state):
        pass
    assert local.placements == state["box"]["half"].placements == tuple(placements)
    assert torch.equal(local.full_tensor(), whole.real)
    assert torch.equal(state["box"]["half"].full_tensor(), whole.imag.half())


def test_any_placement_loads_onto_any_other(launch, folder):
    launch(with_bare_dtensors, folder, [Shard(1)], 1, ranks=3).expect(0)
    for placement, ranks in [(Shard(0), 3), (Shard(0), 4), (Replicate(), 2)]:
        launch(with_bare_dtensors, folder, [placement], 0, ranks=ranks).expect(0)


def unsaveable(directory, kind):
    mesh = init_device_mesh("cpu", (2,))
    tensor = DTensor.from_local(
        torch.ones(2), mesh, [Partial() if kind == "partial" else Replicate()]
    )
    with guard(directory, {"box": {"sum": tensor} if kind == "partial" or rank() else {}}):
        pass


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("partial", "'box/sum' is a partial sum"),
        ("on one rank", "mesh with 'box/sum' have different"),
    ],
)
def test_what_cannot_be_saved_fails_at_start_up(launch, folder, kind, message):
    assert message in launch(unsaveable, folder, kind, ranks=2).expect(1).output
