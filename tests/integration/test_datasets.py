"""Streams of Hugging Face's `datasets`, and the example that fine-tunes on one."""

import contextlib
import multiprocessing
import os
import runpy
import threading

import datasets
import pytest
import torch
import transformers
from click.testing import CliRunner
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, IterableDataset

import drilling
from harness import ROOT
from reprieve.cli import main
from reprieve.pytorch.data.hugging_face import has_shuffle_buffer
from reprieve_torch import guard
from training import digest, note


def rows(files):
    return ({"x": 10 * file + row} for file in files for row in range(7))


def plain():
    return datasets.IterableDataset.from_generator(rows, gen_kwargs={"files": [0, 1, 2, 3]})


STREAMS = {
    "plain": plain,
    "from a table": lambda: datasets.Dataset.from_list([*rows(range(4))]).to_iterable_dataset(4),
    "mapped in batches": lambda: plain().map(
        lambda b: {"x": b["x"] * 2}, batched=True, batch_size=5
    ),
    "filtered, as tensors": lambda: plain().filter(lambda row: row["x"] % 5).with_format("torch"),
    "one node's": lambda: split_dataset_by_node(plain(), 1, 3),
    "shuffled": lambda: plain().shuffle(seed=0, buffer_size=6).with_format("torch"),
    "shuffled, then mixed": lambda: datasets.interleave_datasets(
        [plain(), plain().shuffle(seed=0, buffer_size=6)], [0.5, 0.5], seed=0
    ),
}


def read(directory, name, workers, **settings):
    with guard(directory, {}, **settings) as run:
        loader = run.loader(DataLoader(STREAMS[name](), 3, num_workers=workers))
        for batch in loader.cycle(steps=14):
            note(directory, batch["x"].tolist())
            run.step()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_resumes_exactly(same_as_alone, name, workers):
    check = same_as_alone(read, name=name, workers=workers)
    check(*({"simulate": f"TERM@{step}"} for step in (2, 3, 12)))


class SharedEpoch(IterableDataset):
    """Sets its epoch as `datasets` does, but gives the other worker time to get in between."""

    def __init__(self):
        self.epoch, self.both = torch.tensor(0).share_memory_(), multiprocessing.Barrier(2)

    def set_epoch(self, epoch):
        if difference := epoch - int(self.epoch):
            with contextlib.suppress(threading.BrokenBarrierError):
                self.both.wait(2)
            self.epoch += difference

    def __iter__(self):
        yield int(self.epoch)


def read_epochs(directory, persistent):
    stream, seen = SharedEpoch(), []
    with guard(directory, {"seen": seen}) as run:
        loader = run.loader(DataLoader(stream, None, num_workers=2, persistent_workers=persistent))
        for _ in run.epochs(2):
            for epoch in loader:
                seen.append(epoch)
                run.step()
    return seen


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_that_share_an_epoch_do_not_both_advance_it(launch, folder, persistent):
    assert launch(read_epochs, folder, persistent).value == [0, 0, 1, 1]


@pytest.mark.parametrize("name", STREAMS)
def test_a_shuffle_buffer_is_recognised(name):
    assert has_shuffle_buffer(STREAMS[name]()) == ("shuffled" in name)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A very small stand-in for distilgpt2, whose tokens are bytes."""
    home = tmp_path_factory.mktemp("model")
    sizes = {"vocab_size": 384, "n_positions": 64, "n_embd": 8, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(home)
    letters = {chr(code): code for code in range(256)} | {"<|endoftext|>": 256}
    transformers.GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(home)
    return home


def finetune(directory, *arguments):
    os.chdir(directory.parent)
    runpy.run_path(str(ROOT / "examples/finetune.py"))["main"](
        [directory.name, *map(str, arguments)]
    )


@pytest.mark.parametrize(
    ("adapter", "data"),
    [
        ("torch", "--steps=6"),
        ("lightning", "--stream"),
        ("accelerate", "--stream"),
        ("transformers", "--stream"),
    ],
)
def test_the_example_resumes_and_its_export_loads(launch, tmp_path, model, adapter, data):
    def weights(name):
        launch(finetune, tmp_path / name, *arguments, ranks=2).expect(0)
        home = tmp_path / f"{name}-model"
        key = ["--key=model/net"] if adapter == "lightning" else []
        export = ["export", str(tmp_path / name), f"{home}/model.safetensors"]
        misspelt = CliRunner().invoke(main, [*export, "--key=model/nett"])
        assert "no submodule 'nett'" in misspelt.output
        result = CliRunner().invoke(main, export + key)
        assert result.exit_code == 0, result.output
        transformers.AutoConfig.from_pretrained(model).save_pretrained(home)
        loaded, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
            home, output_loading_info=True
        )
        assert not any(loading_info.values()), loading_info
        return digest(loaded.state_dict())

    arguments = f"--adapter={adapter}", f"--model={model}", "--steps=6", data
    env = {"REPRIEVE_SIMULATE": "TERM@3:1"}
    launch(finetune, tmp_path / "stopped", *arguments, ranks=2, env=env).expect(75)
    untrained = digest(transformers.AutoModelForCausalLM.from_pretrained(model).state_dict())
    assert weights("stopped") == weights("alone") != untrained


def test_the_example_passes_the_drill(launch, tmp_path, model):
    command = "python", ROOT / "examples/finetune.py", "real", f"--model={model}", "--stream"
    job = launch(
        drilling.drill, tmp_path, "--json", "--steps=8", "--faults=one,kill", "--", *command
    )
    result = drilling.json_output(job, 0)
    assert ([row["result"] for row in result["faults"]], result["notes"]) == (["passed"] * 2, [])
