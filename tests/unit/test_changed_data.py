"""A resume notices a replayed stream that gives other samples, and another dataset or split."""

import dataclasses
import logging
import random
import uuid

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils import data
from torch.utils.data import DataLoader

from harness import events
from loaders import WORKERS, attempt, draw, three_epochs, tracker_for
from reprieve import ReprieveError
from reprieve.pytorch.data.content import content_digest


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Opaque:
    def __init__(self, value):
        self.value, self.itself, self.log = value, self, logging.getLogger(uuid.uuid4().hex)


SAMPLES = {
    "number": lambda n: n,
    "text": lambda n: f"text {n}",
    "file": lambda n: f"/{uuid.uuid4()}/{n}.png",
    "bytes": lambda n: bytes([n]) * 100_000,
    "tensor": lambda n: torch.full((40, 40), n, dtype=torch.bfloat16).T,
    "scalar tensor": lambda n: torch.tensor(n),
    "array": lambda n: np.full((40, 40), n),
    "array of objects": lambda n: np.array([Opaque(n)]),
    "dict": lambda n: {"__url__": uuid.uuid4().hex, "x": [np.int64(n)], "tags": {"a", "b"}},
    "image": lambda n: Image.new("RGB", (50, 50), (n, 0, 0)),
    "object": Opaque,
    "slots": Slotted,
    "frame": lambda n: pd.DataFrame({"x": [n], "y": ["a"]}),
}


class Shuffled(data.IterableDataset):
    def __init__(self, seed, sample=int):
        self.seed, self.sample = seed, sample

    def __iter__(self):
        return map(self.sample, random.Random(self.seed).sample(range(64), 64))


def replay(first, second, count=3):
    tracker = tracker_for(first)
    draw(tracker, count)
    state = tracker.state_dict()
    tracker.close()
    draw(tracker_for(second, state))


@pytest.mark.parametrize("seed", [0, 1], ids=["same", "other"])
@pytest.mark.parametrize("kind", SAMPLES)
def test_a_replay_is_checked_by_content(caplog, kind, seed):
    replay(*(DataLoader(Shuffled(each, SAMPLES[kind]), 4, collate_fn=list) for each in (0, seed)))
    assert ("not exact: samples may be skipped or seen twice" in caplog.text) == bool(seed)


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: DataLoader(Shuffled(seed), 4, **WORKERS),
        lambda seed: DataLoader(Shuffled(seed), 4 + seed),
        lambda seed: iter(Shuffled(seed)),
        lambda seed: DataLoader(table().to_iterable_dataset().shuffle(seed, buffer_size=8), 4),
    ],
    ids=["workers", "another batch size", "iterator", "shuffle buffer"],
)
def test_each_kind_of_replay_is_checked(caplog, make):
    replay(make(0), make(0))
    assert "not exact" not in caplog.text
    replay(make(0), make(1))
    assert "did not give the samples that it gave before" in caplog.text


def test_a_difference_late_in_a_long_pass_is_noticed(caplog):
    replay(iter(range(3000)), (n + (n > 2900) for n in range(3000)), count=2970)
    assert "not exact" in caplog.text


def test_a_batch_that_training_changes_in_place_raises_no_alarm(caplog):
    tracker = tracker_for(Shuffled(0, SAMPLES["tensor"]))
    for _ in range(3):
        tracker.draw()[0].zero_()
    draw(tracker_for(Shuffled(0, SAMPLES["tensor"]), tracker.state_dict()))
    assert "not exact" not in caplog.text


def test_digests_are_those_that_checkpoints_hold():
    samples = [make(1) for make in SAMPLES.values()]
    assert content_digest(samples, read_devices=False) == 2638766233839633255


def table():
    return datasets.Dataset.from_dict({"x": range(100)})


def chosen(seed):
    return random.Random(seed).sample(range(100), 80)


class Holder(data.Dataset):
    def __init__(self, rows):
        self.rows, self.cache = rows, torch.rand(80)

    def __len__(self):
        return 80

    def __getitem__(self, index):
        raise AssertionError("no sample may be loaded")


SPLITS = {
    "subset": lambda keys: DataLoader(data.Subset(Holder(None), keys)),
    "nested": lambda keys: DataLoader(data.Subset(data.Subset(range(100), keys), range(9))),
    "concatenated": lambda keys: DataLoader(
        data.ConcatDataset([range(5), data.Subset(range(100), torch.tensor(keys))])
    ),
    "wrapped": lambda keys: DataLoader(Holder(data.Subset(range(100), np.array(keys)))),
    "sampler": lambda keys: DataLoader(range(100), sampler=data.SubsetRandomSampler(keys)),
    "list as sampler": lambda keys: DataLoader(range(100), 4, sampler=keys),
    "tensors": lambda keys: DataLoader(data.TensorDataset(torch.tensor(keys))),
    "rows": lambda keys: DataLoader([(key, str(key)) for key in keys]),
    "array": lambda keys: DataLoader(Holder(np.array(keys))),
    "columns": lambda keys: DataLoader(Holder({"input_ids": [[key] for key in keys]})),
    "frame": lambda keys: DataLoader(Holder(pd.DataFrame({"x": keys}))),
    "table": lambda keys: DataLoader(table().select(keys)),
    "flattened table": lambda keys: DataLoader(table().select(keys).flatten_indices()),
}


@pytest.mark.parametrize("kind", SPLITS)
def test_another_split_is_named_once(caplog, kind):
    tracker = tracker_for(SPLITS[kind](chosen(0)))
    for seed, count in (0, 0), (1, 1), (1, 1):
        tracker = tracker_for(SPLITS[kind](chosen(seed)), tracker.state_dict())
        assert caplog.text.count("the split or content of the data of the loader") == count
    assert "seed the split" in caplog.text


def test_one_other_index_among_many_is_noticed(caplog):
    keys = list(range(10_000))
    state = tracker_for(SPLITS["subset"](keys)).state_dict()
    tracker_for(SPLITS["subset"](torch.tensor(keys)), state)
    assert not caplog.text
    keys[1234] = 0
    tracker_for(SPLITS["subset"](keys), state)
    assert "dataset.indices" in caplog.text


def test_data_that_training_changes_and_the_resume_restores_raises_no_alarm(caplog):
    rows = [1, 2]
    tracker = tracker_for(DataLoader(rows))
    rows.append(3)
    tracker_for(DataLoader([1, 2, 3]), tracker.state_dict())
    assert not caplog.text


def test_another_length_is_named_and_strict_refuses_it(tmp_path):
    attempt(tmp_path, lambda: DataLoader(range(10), 2), three_epochs, simulate="TERM@2")
    with pytest.raises(ReprieveError, match="length of the dataset of the loader was 10, and is"):
        attempt(tmp_path, lambda: DataLoader(range(12), 2), three_epochs, strict=True)
    attempt(tmp_path, lambda: DataLoader(range(12), 2), three_epochs)
    assert "is now 12" in events(tmp_path, "finding")[-1].details["problem"]
