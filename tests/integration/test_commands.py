"""`reprieve export` and `reprieve verify`, and checkpoints in the format of torch's DCP."""

import json
import pickle
import resource
import shutil

import lightning
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import sharding
from checkpoint_files import flip, wide
from harness import checkpoints, contents, events
from reprieve_torch import guard
from sharding import ADAPTERS, Net, plain
from training import count, digest, train
from user_input import command


def weights_of(job, directory, *arguments, **options):
    """Run a job from `sharding`, and return the digest of its final weights."""
    digests = []
    sharding.state_digest = lambda net, _: digests.append(digest(dict(net.state_dict())))
    job(directory, *arguments, **options)
    return digests[0]


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_sharded_model_becomes_one_file(launch, folder, tmp_path, adapter):
    expected = launch(weights_of, ADAPTERS[adapter], folder, "FSDP2", 1, ranks=3).value
    for name, load in [("a.safetensors", safetensors.torch.load_file), ("b/c.PT", torch.load)]:
        command("export", folder, tmp_path / name)
        net = Net(None)
        net.load_state_dict({k.removeprefix("net."): v for k, v in load(tmp_path / name).items()})
        assert digest(dict(net.state_dict())) == expected


def test_a_scattered_optimizer_is_exported_whole(launch, folder, tmp_path):
    launch(plain, folder, "ZeRO", 1, ranks=3).expect(0)
    command("export", folder, tmp_path / "adam.pt", "--key", "optimizer")
    optimizer = torch.optim.AdamW(Net(None).parameters())
    optimizer.load_state_dict(torch.load(tmp_path / "adam.pt"))
    assert [int(entry["step"]) for entry in optimizer.state.values()] == [8] * 8


def lightning_on_its_own(path):
    module = sharding.Module.load_from_checkpoint(path, how="DDP")
    loaded = digest(dict(module.net.state_dict()))
    trainer = lightning.Trainer(
        max_epochs=2, logger=False, enable_checkpointing=False, accelerator="cpu"
    )
    trainer.fit(module, torch.utils.data.DataLoader(sharding.Samples(), 4), ckpt_path=path)
    steps = {int(entry["step"]) for entry in trainer.optimizers[0].state.values()}
    return loaded, trainer.global_step, steps


def test_lightning_loads_and_continues_an_exported_checkpoint(launch, folder, tmp_path):
    expected = launch(weights_of, ADAPTERS["lightning"], folder, "FSDP2", 1, ranks=2).value
    command("export", folder, tmp_path / "model.ckpt")
    assert launch(lightning_on_its_own, tmp_path / "model.ckpt").value == (expected, 24, {24})


def test_export_of_tied_weights_and_what_it_refuses(folder, tmp_path):
    tied = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    tied[1].weight = tied[0].weight
    with guard(folder, {"student": tied, "teacher": nn.Linear(1, 1), "notes": {"a": "text"}}):
        pass
    output = tmp_path / "model.safetensors"
    assert "--key: student, teacher" in command("export", folder, output, status=1)
    assert "did you mean student" in command("export", folder, output, "--key", "studnet", status=1)
    assert "to .pt instead" in command("export", folder, output, "--key", "notes", status=1)
    assert "no Lightning fit" in command("export", folder, tmp_path / "a.ckpt", status=1)
    assert "ends in .safetensors" in command("export", folder, tmp_path / "model", status=2)
    assert "has no checkpoint" in command("export", tmp_path, output, status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    command("export", folder / "step-00000000", output, "--key", "student")
    tied.load_state_dict(safetensors.torch.load_file(output))
    assert "--force" in command("export", folder, output, "--key", "teacher", status=2)
    command("export", folder, output, "--key", "teacher", "--force")
    assert set(safetensors.torch.load_file(output)) == {"weight", "bias"}


def test_verify_names_the_damage_and_changes_nothing(launch, folder, tmp_path):
    launch(count, folder, 3, save_every=2, ranks=2).expect(0)
    assert command("verify", folder).count("good") == 2
    flip(folder / "step-00000003/rank-00000.safetensors")
    before = contents(folder / "step-00000003")
    results = json.loads(command("verify", folder, "--json", status=1))
    assert [each["fault"] for each in results] == [
        "rank-00000.safetensors does not match its checksum",
        None,
    ]
    assert "good" in command("verify", folder / "step-00000002")
    assert contents(folder / "step-00000003") == before
    refusal = command("export", folder, tmp_path / "a.pt", "--key", "total", status=1)
    assert f"try {folder}/step-00000002" in refusal
    shutil.copytree(folder / "step-00000003", tmp_path / "best")
    assert "best  damaged" in command("verify", tmp_path / "best", status=1)
    assert "does not exist" in command("verify", tmp_path / "nowhere", status=2)


def test_the_dcp_writer_resumes_exactly(same_as_alone):
    same_as_alone(train, ranks=3, writer="DCP", save_every=2)({"simulate": "TERM@3:1"})


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_loads_what_the_dcp_writer_wrote(launch, folder):
    expected = launch(weights_of, plain, folder, "2D", 1, ranks=4, writer="dcp").value
    state = {"model": Net(None).state_dict()}
    dcp.load(state, checkpoint_id=folder / checkpoints(folder)[-1])
    assert digest(dict(state["model"])) == expected


def without_pickle(*arguments, **options):
    pickle.load = pickle.loads = None
    return wide(*arguments, **options)


def test_a_run_can_change_its_writer_and_reads_no_pickle(launch, folder):
    value = launch(wide, folder, 1, ranks=2, writer="dcp", save_every=1).value
    flip(folder / "step-00000001-1/rank-00001-0.distcp")
    assert launch(without_pickle, folder, 1).value == value
    assert len(events(folder, "damaged")) == 1


def dcp_on_a_full_disk(directory, large):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))
    arrays = [np.zeros(1 << 18 if index == large else 1 << 16) for index in range(2)]
    with guard(directory, {"arrays": arrays}, writer="dcp"):
        pass


@pytest.mark.parametrize("large", [0, 1])
def test_a_failure_in_one_of_torchs_threads_commits_nothing(launch, folder, large):
    launch(dcp_on_a_full_disk, folder, large).expect(1)
    assert not checkpoints(folder)


@pytest.mark.parametrize("name", ["status", "verify", "stop", "report", "doctor"])
def test_the_home_of_an_unknown_user_is_named(name):
    output = " ".join(command(name, "~nobody_x/run", status=2).split())
    assert "~nobody_x is not the home folder of any user" in output
