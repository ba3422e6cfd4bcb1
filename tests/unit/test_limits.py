"""A save that is reported can be loaded, and its size is the true one."""

import collections
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from harness import checkpoints, events, finish_saving
from reprieve import ReprieveError
from reprieve.checkpoint import manifest, tensor_header
from reprieve_torch import guard
from user_input import command


def nested(value, depth):
    for _ in range(depth):
        value = {0: value}
    return value


def tensor_of(dimensions):
    return torch.ones([1] * dimensions)


_keys = st.text(max_size=40) | st.integers() | st.sampled_from(["$", "a]", "\ud800", "é" * 300])
_leaves = (
    _keys
    | st.floats(allow_nan=False)
    | st.binary(max_size=20)
    | st.sampled_from([0, 1, 63, 64, 65, 70]).map(tensor_of)
    | st.integers(0, 40).map(np.arange)
    | st.integers(0, 60).map(lambda count: [torch.tensor(n) for n in range(count)])
    | st.integers(0, 5000).map(lambda count: [0.123456789] * count)
)
_values = st.recursive(
    _leaves,
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(collections.deque)
        | st.dictionaries(_keys, inner, max_size=4)
        | st.builds(nested, inner, st.sampled_from([1, 30, 60, 62, 63]))
    ),
    max_leaves=8,
)


def plain(value):
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return type(value), value.shape, value.reshape(-1).tolist()
    if isinstance(value, dict):
        return [(key, plain(item)) for key, item in value.items()]
    return list(map(plain, value)) if isinstance(value, (list, collections.deque)) else value


@settings(max_examples=40)
@given(_values)
@example({str(number): torch.tensor(number) for number in range(100)})
@example({"k" * 3000: torch.ones(1)})
@example(tensor_of(65))
@example([0.123456789] * 5000)
def test_a_save_can_be_loaded_or_fails_and_prunes_nothing(value):
    """The limits are lowered, so that small states pass them."""
    with tempfile.TemporaryDirectory() as place, pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifest, "LARGEST", 50_000)
        patch.setattr(tensor_header, "LARGEST", 2000)
        folder, box = Path(place, "run"), {"value": None}
        with pytest.raises(SystemExit), guard(folder, {"box": box}, keep=1, save_every=None) as run:  # noqa: PT012
            run.step(save=True)
            box["value"] = value
            run.step(save=True)
            finish_saving()
            raise SystemExit
        saved = events(folder, "save")
        assert len(saved) + len(events(folder, "save_failed")) == 2
        [name] = checkpoints(folder)
        size = sum(path.stat().st_size for path in (folder / name).iterdir())
        assert (name, size) == (saved[-1].details["checkpoint"], saved[-1].details["bytes"])
        assert json.loads(command("verify", folder, "--json"))[0]["bytes"] == size
        back = {"value": None}
        with pytest.raises(SystemExit), guard(folder, {"box": back}, save_every=None):
            raise SystemExit
        assert plain(back["value"]) == plain(value if len(saved) == 2 else None)


def test_tensors_that_one_header_cannot_list_go_into_more_files(folder, monkeypatch):
    monkeypatch.setattr(tensor_header, "LARGEST", 2000)
    with guard(folder, {"losses": {f"{n}.jpeg": torch.tensor(n) for n in range(300)}}):
        pass
    assert len(list(folder.glob("step-*/*.safetensors"))) > 10
    back = {}
    with guard(folder, {"losses": back}):
        assert [each.item() for each in back.values()] == list(range(300))


class Average:
    def __init__(self, model):
        self.shadow = {each: each.detach().clone() for each in model.parameters()}

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


def test_tensors_as_keys_are_refused_in_the_state_and_named_in_an_object(folder, caplog):
    model = torch.nn.Linear(2, 1)
    average = Average(model)
    state = {"model": model, "more": {"average": average.shadow}}
    with pytest.raises(ReprieveError, match=r"'more/average' has tensors as keys.*named_param"):  # noqa: SIM117
        with guard(folder, state):
            pass
    with guard(folder, {"model": model, "average": average}) as run:
        run.step()
    assert "the state_dict of Average has tensors as keys" in caplog.text


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"], ids=["CRLF", "and a byte order mark"])
def test_a_manifest_that_was_copied_as_text_still_loads(folder, start):
    with guard(folder, {"text": ["a\r\nb"]}):
        pass
    [path] = folder.glob("step-*/manifest.json")
    path.write_bytes(start + path.read_bytes().replace(b"\n", b"\r\n"))
    back = []
    with guard(folder, {"text": back}):
        assert back == ["a\r\nb"]


@pytest.mark.parametrize("name", ["report", "status"])
def test_a_garbled_journal_is_not_called_missing(tmp_path, name):
    (tmp_path / "journal.jsonl").write_bytes(b"\0\xff garbled\n")
    assert "is damaged" in command(name, tmp_path, status=2)


@pytest.mark.parametrize("bad", [0, 57, 299])
def test_among_many_small_parameters_the_one_that_is_not_finite_is_found(folder, bad):
    model = torch.nn.ParameterList(torch.ones(1000) for _ in range(300))
    model[56].requires_grad_(False).fill_(torch.inf)
    with guard(folder, {"model": model}, save_every=None) as run:
        run.step(save=True)
        finish_saving()
        model[bad].data[-1] = torch.nan
        run.step(save=True)
        finish_saving()
        model[bad].data[-1] = 1
    assert [each.details["finite"] for each in events(folder, "save")[:2]] == [True, False]
    assert f"state/{bad}'" in events(folder, "divergence")[0].details["reason"]
