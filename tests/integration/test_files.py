"""Large state: its files, each rank's share, reading in place, and reuse of unchanged files."""

import errno
import gc
import json
import os
import shutil
import signal
import subprocess

import pytest
import safetensors.torch
import torch
import xxhash
from torch import nn

import sharding as sharding_jobs
from checkpoint_files import flip, large_files, tuning, wide, written
from harness import checkpoints, events, wait_for
from reprieve.checkpoint.interfaces import StateMetadata
from reprieve.pytorch.io import safetensors_reader
from reprieve.pytorch.io.writers import SafetensorsWriter
from reprieve.runtime import deduplication
from reprieve.util import progress_log
from reprieve_torch import guard
from training import digest


@pytest.mark.parametrize("ranks", [1, 2])
def test_unchanged_tensors_are_written_once_over_all_attempts(launch, folder, tmp_path, ranks):
    launch(tuning, folder, ranks=ranks, simulate="TERM@2").expect(75)
    # The resumed job starts from other weights, so that the frozen ones have to be read.
    value = launch(tuning, folder, ranks=ranks, seed=5).value
    assert value == launch(tuning, tmp_path / "alone", ranks=ranks).value
    assert written(folder) == [4, 0, 0, 0, 0]


def test_a_pruned_original_and_a_plain_copy_leave_it_whole(launch, folder, tmp_path):
    value = launch(tuning, folder, keep=1).value
    (tmp_path / "copy").mkdir()
    subprocess.run(["cp", "-r", *folder.glob("step-*"), tmp_path / "copy"], check=True)
    shutil.rmtree(folder)
    assert launch(tuning, tmp_path / "copy", seed=5).value == value


def one_bit(run, model):
    if run.steps == 2:
        model[2].weight.data.view(torch.int32)[511, 511] ^= 1


def test_a_change_of_one_bit_keeps_a_file_from_being_reused(launch, folder):
    value = launch(tuning, folder, each=one_bit).value
    assert written(folder) == [4, 0, 1, 0, 0]
    assert launch(tuning, folder, seed=5).value == value


def going_bad(directory, damage):
    def each(run, model):
        if run.steps == 2:
            path = large_files(directory / "step-00000002")[0]
            if damage == "flipped":
                flip(path)
            else:
                path.unlink()

    return tuning(directory, each=each)


@pytest.mark.parametrize("damage", ["flipped", "removed"])
def test_a_copy_that_has_gone_bad_is_not_built_on(launch, folder, damage):
    job = launch(going_bad, folder, damage)
    assert job.value == launch(tuning, folder, seed=5).value
    assert ("has gone bad" in job.output, events(folder, "damaged")) == (damage == "flipped", [])


def test_damage_to_the_one_copy_is_survived_if_the_script_has_those_weights(launch, folder):
    value = launch(tuning, folder).value
    flip(large_files(folder / checkpoints(folder)[-1])[0])
    assert "none can be loaded" in launch(tuning, folder, seed=5).expect(1).output
    assert launch(tuning, folder).value == value


def without_links(directory):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links here")

    os.link = refuse
    return tuning(directory, 2)


def test_without_hard_links_everything_is_written(launch, folder):
    assert "gone bad" not in launch(without_links, folder).expect(0).output
    assert written(folder) == [4, 4, 4]


def test_one_large_tensor_is_split_over_the_ranks(launch, folder):
    value = launch(wide, folder, 1, ranks=4).value
    listing = json.loads((folder / "step-00000001/manifest.json").read_text())
    shares = [sum(entry["bytes"] for entry in files.values()) for files in listing["files"]]
    assert max(shares) < 1.2 * min(shares)
    names = [
        name
        for path in folder.glob("*/*.safetensors")
        for name in safetensors.torch.load_file(path)
    ]
    assert any(name.startswith("model/state/0.weight[0:") for name in names)
    assert launch(wide, folder, 1, ranks=4).value == launch(wide, folder, 1).value == value


@pytest.mark.parametrize("index", [0, -1])
def test_damage_found_after_reading_into_live_tensors_leaves_no_trace(
    launch, folder, tmp_path, index
):
    launch(wide, folder, 2, ranks=2, save_every=1, simulate="TERM@2").expect(75)
    flip(large_files(folder / "step-00000002")[index])
    expected = launch(wide, tmp_path / "alone", 1, ranks=2).values
    assert launch(wide, folder, 1, ranks=2).values == expected
    assert "does not match its checksum" in events(folder, "damaged")[0].details["reason"]


def resume_with_a_new_optimizer(folder, steps):
    """Returns the number of tensors like the weight, and the collector's state, in the load."""
    model, seen = nn.Linear(599, 601), []
    optimizer = torch.optim.Adam(model.parameters())

    def look(*_):
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        alike = [each for each in tensors if each.shape == (601, 599) and each.is_contiguous()]
        seen.append((len({each.data_ptr() for each in [*alike, model.weight]}), gc.isenabled()))

    optimizer.register_load_state_dict_pre_hook(look)
    gc.set_threshold(0)  # Only an explicit collection frees a cycle now.
    with guard(folder, {"model": model, "optimizer": optimizer}) as run:
        while run.steps < steps:
            model(torch.ones(599)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            run.step(save=True)
    return list(seen[0]) if seen else None


def test_a_fallback_frees_the_tensors_of_the_damaged_checkpoint(launch, folder):
    launch(resume_with_a_new_optimizer, folder, 2).expect(0)
    # The last two checkpoints may share a file, which two flips would mend.
    newest = [large_files(each)[-1] for each in folder.glob("step-00000002*")]
    for path in {each.stat().st_ino: each for each in newest}.values():
        flip(path)
    assert launch(resume_with_a_new_optimizer, folder, 1).value == [3, True]
    assert events(folder, "damaged")


def test_weights_that_were_apart_and_are_tied_now_are_no_damage(folder):
    apart, tied = (nn.Sequential(nn.Linear(600, 600), nn.Linear(600, 600)) for _ in range(2))
    tied[1].weight = tied[0].weight
    for model in (apart, tied):
        with guard(folder, {"model": model}):
            pass
    assert torch.equal(tied[0].weight, apart[1].weight)


def test_shares_are_even_among_many_ranks():
    sizes = {f"small {index}": 1 << 20 for index in range(300)} | {"large": 4 << 30}
    metadata = StateMetadata(
        trees={},
        sizes=sizes,
        replicated=dict.fromkeys(sizes, 4096),
        idle=set(),
        boxes={},
        meshes={},
    )
    shared = deduplication.assign(metadata, 64)
    loads = [
        sum(
            sizes[name] * (box[0][1] - box[0][0]) // 4096 if box else sizes[name]
            for name, box in deduplication.parts_of(metadata, shared, rank).values()
        )
        for rank in range(64)
    ]
    assert sum(loads) == sum(sizes.values())
    assert max(loads) < 1.25 * sum(loads) / 64


def test_a_long_load_shows_its_progress(folder, monkeypatch, caplog):
    with guard(folder, {"a": torch.ones(9)}):
        pass
    original = safetensors_reader._read_file
    monkeypatch.setattr(progress_log, "PROGRESS_EVERY_S", 0.01)
    monkeypatch.setattr(
        safetensors_reader,
        "_read_file",
        lambda *a: (wait_for(lambda: "loading step-00000000: 0%" in caplog.text), original(*a)),
    )
    with guard(folder, {"a": torch.zeros(9)}) as run:
        assert run.resumed


def test_a_plugin_can_call_the_default_writer(tmp_path):
    writer, tensors = SafetensorsWriter(), {"a": torch.ones(2, 3).T, "b": torch.arange(3)}
    ((name, checksum),) = writer.write(tmp_path, "rank-00000", tensors).items()
    assert checksum == xxhash.xxh3_128_hexdigest((tmp_path / name).read_bytes())
    assert digest(writer.read(tmp_path, "rank-00000", ["a"])) == digest({"a": tensors["a"]})


class Resetting(nn.BatchNorm1d):
    def _load_from_state_dict(self, *arguments):
        self.reset_running_stats()
        super()._load_from_state_dict(*arguments)


@pytest.mark.parametrize("by_hook", [False, True])
def test_load_hooks_are_not_given_the_live_tensors(folder, by_hook):
    for _ in range(2):
        norm = nn.BatchNorm1d(4) if by_hook else Resetting(4)
        if by_hook:
            norm.register_load_state_dict_pre_hook(lambda module, *_: module.reset_running_stats())
        with guard(folder, {"model": nn.Sequential(norm)}) as run:
            if not run.resumed:
                norm.running_mean += 5
    assert norm.running_mean.tolist() == [5] * 4


def stopped_in_set_up(directory, **settings):
    sharding_jobs.Module.on_fit_start = lambda _: signal.raise_signal(signal.SIGTERM)
    sharding_jobs.Module.val_dataloader = lambda _: torch.utils.data.DataLoader(range(4))
    sharding_jobs.Module.validation_step = lambda *_: None
    sharding_jobs.under_lightning(directory, "DDP", **settings)


def test_a_fallback_that_would_leave_damaged_weights_in_place_is_refused(launch, folder):
    launch(stopped_in_set_up, folder).expect(75)
    launch(sharding_jobs.under_lightning, folder, "DDP", simulate="TERM@5").expect(75)
    assert checkpoints(folder) == ["step-00000000", "step-00000005"]
    flip(folder / "step-00000005/rank-00000.safetensors")
    job = launch(sharding_jobs.under_lightning, folder, "DDP").expect(1)
    assert "damaged checkpoint was read into" in job.output
