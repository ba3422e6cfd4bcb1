"""What can be saved, that it comes back the same, and what is refused."""

import collections
import json
import math
import pickle
import random
import struct
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from harness import rank
from reprieve import ReprieveError
from reprieve.checkpoint.tree import Codec
from reprieve.pytorch.io import buffers
from reprieve_torch import guard
from training import count


def pass_through(folder, state):
    """The first call saves `state`, and later ones restore into it."""
    with guard(folder, state):
        pass


def round_trip(folder, value):
    pass_through(folder, {"box": {"value": value}})
    box = {}
    pass_through(folder, {"box": box})
    return box["value"]


def raw(tensor):
    return tensor.view(torch.uint8).flatten().tolist()


def dense_dtypes():
    for dtype in sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str):
        if "qint" not in str(dtype) and "quint" not in str(dtype):
            yield dtype


def test_every_dtype(folder):
    tensors = {}
    for dtype in dense_dtypes():
        top = 2 if dtype is torch.bool else 256
        tensors[str(dtype)] = torch.randint(top, (3, 32), dtype=torch.uint8).view(dtype)
    assert len(tensors) > 30
    for name, back in round_trip(folder, tensors).items():
        assert (back.dtype, raw(back)) == (tensors[name].dtype, raw(tensors[name])), name


@pytest.mark.parametrize("chunk", [16, 100, 1 << 20])
def test_every_shape_of_view(folder, monkeypatch, chunk):
    monkeypatch.setattr(buffers, "BOUNCE_BYTES", chunk)
    base, wave = torch.randn(6, 5, 4, 3), torch.randn(9, dtype=torch.complex64)
    views = [base, base.mT, base[1:, ::2], base[2, 3, 1, 1], base[:0], torch.ones(1).expand(7, 9)]
    views += [base[:1], wave, wave.conj(), wave.conj().imag, wave[::2], wave[0], wave[:0]]
    views.append(base.contiguous(memory_format=torch.channels_last))
    back = round_trip(folder, views)
    for old, new in zip(views, back, strict=True):
        assert torch.equal(old, new)
    assert back[-1].stride() == views[-1].stride()


def test_sparse_and_quantized_tensors(folder):
    dense = torch.randn(4, 4).relu()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        repeated = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,))
        sparse = [repeated, dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_bsc((2, 2))]
        scales, zeros = torch.rand(4) + 0.1, torch.arange(4)
        quantized = [
            torch.quantize_per_tensor(dense, 0.1, 3, torch.qint8),
            torch.quantize_per_channel(dense, scales, zeros, 1, torch.quint8),
        ]
        new_sparse, new_quantized = round_trip(folder, (sparse, quantized))
    for old, new in zip(sparse, new_sparse, strict=True):
        assert new.layout == old.layout
        assert torch.equal(old.to_dense(), new.to_dense())
    assert not new_sparse[0].is_coalesced()
    assert all(map(torch.equal, quantized, new_quantized))


def test_tied_tensors_are_written_once_and_stay_tied(folder):
    weight = torch.randn(100, 100)
    first, second = round_trip(folder, [weight, weight.detach()])
    assert first is second
    [path] = folder.glob("step-*/*.safetensors")
    assert [name for name in safetensors.torch.load_file(path) if "box" in name] == ["box/value/0"]


def test_python_and_numpy_values(folder):
    ordered = collections.OrderedDict(b=1, a=2)
    ordered._metadata = {"": {"version": 2}}
    values = [
        *({1: "a", (2, 3): None, "$": 4}, {"$": "tensor"}, (1, [2]), {1, 2}, frozenset("a")),
        *(collections.Counter([3, 3]), collections.deque([1], 5), collections.defaultdict(list)),
        *(math.inf, -0.0, 2**5000, 1j, b"\0\xff", "\ud800", range(1, 9, 2), Path("a/b"), ordered),
        *(torch.Size([2]), torch.bfloat16, torch.device("cuda:1")),
        *(np.float32(0.1), np.float64(0.1), np.bool_(True), np.str_("é"), np.datetime64("2020")),
    ]
    back = round_trip(folder / "a", values)
    assert [(type(value), value) for value in back] == [(type(value), value) for value in values]
    assert back[values.index(ordered)]._metadata == ordered._metadata
    arrays = [np.arange(200.0).reshape(10, 20).T, np.zeros((0, 3)), np.array(["ab", "c"] * 20)]
    arrays += [np.arange(99, dtype=">u2"), np.array(5), np.broadcast_to(1.5, (30,))]
    for old, new in zip(arrays, round_trip(folder / "b", arrays), strict=True):
        assert (new.dtype, new.shape, new.tolist()) == (old.dtype, old.shape, old.tolist())
        assert new.flags.writeable


_keys = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.just("$")


@given(
    st.recursive(
        _keys | st.floats(allow_nan=False),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(_keys, inner),
    )
)
def test_any_nest_of_plain_values_survives_strict_json(value):
    text = json.dumps(Codec().encode(value, ()), allow_nan=False)
    assert repr(Codec().decode(json.loads(text))) == repr(value)


def test_a_nan_keeps_its_bits():
    nan = struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0]
    assert struct.pack(">d", Codec().decode(Codec().encode(nan, ()))).hex() == "fff8000000000123"


def test_loading_runs_no_pickle(folder, monkeypatch):
    pass_through(folder, {"model": nn.Linear(2, 2)})
    for module, name in [
        (pickle, "loads"),
        (pickle, "load"),
        (pickle, "Unpickler"),
        (torch, "load"),
    ]:
        monkeypatch.setattr(module, name, None)
    pass_through(folder, {"model": nn.Linear(2, 2)})
    with pytest.raises(ReprieveError, match="unknown kind 'eval'"):
        Codec().decode({"$": "eval"})


def test_values_are_restored_in_place(folder):
    def build(seed):
        generators = [torch.Generator().manual_seed(seed), random.Random(seed)]
        generators += [np.random.default_rng(seed), np.random.RandomState(seed)]
        return {
            "tensor": nn.Parameter(torch.full((2,), float(seed))),
            "array": np.full(2, seed),
            "list": [seed] * seed,
            "dict": {f"key {seed}": 1, "ema": torch.full((2,), seed), "net": nn.Linear(1, 1)},
            "generators": generators,
            "absent": None,
        }

    def draw(state):
        torch_generator, *others = state["generators"]
        return [
            torch.rand(1, generator=torch_generator).item(),
            *(other.random() for other in others),
        ]

    old, new = build(1), build(2)
    ema, net = new["dict"]["ema"], new["dict"]["net"]
    pass_through(folder, old)
    pass_through(folder, new)
    assert (new["tensor"].tolist(), new["array"].tolist(), new["list"]) == ([1, 1], [1, 1], [1])
    assert (list(new["dict"]), ema.tolist()) == (["key 1", "ema", "net", "key 2"], [1, 1])
    assert torch.equal(net.weight, old["dict"]["net"].weight)
    assert draw(new) == draw(old)


def test_entries_that_start_as_one_tensor_can_come_back_as_two(folder):
    pass_through(folder, {"sums": {"a": torch.ones(1), "b": torch.ones(1) * 2}})
    sums = dict.fromkeys("ab", torch.zeros(1))
    pass_through(folder, {"sums": sums})
    assert (sums["a"].item(), sums["b"].item()) == (1, 2)


@pytest.mark.parametrize("copied", [False, True])
def test_an_entry_that_starts_as_a_view_of_the_model_never_overwrites_it(folder, copied):
    for first in (True, False):
        model = nn.Linear(1, 1, bias=False)
        best = {"weights": model.state_dict()}
        with guard(folder, {"best": best, "model": model}), torch.no_grad():
            if first:
                model.weight.fill_(1)
                best["weights"] = {"weight": model.weight.clone()} if copied else best["weights"]
                model.weight.fill_(2)
    assert (model.weight.item(), best["weights"]["weight"].item()) == (2, 1 if copied else 2)
    assert (best["weights"]["weight"].data_ptr() == model.weight.data_ptr()) != copied


class Reordering:
    """Loses its state in a way that keeps the tensor's sum."""

    def __init__(self):
        self.order = torch.arange(5)

    def state_dict(self):
        return {"order": self.order}

    def load_state_dict(self, state):
        self.order = state["order"].flip(0)


def test_an_object_that_reorders_its_state_on_a_load_is_warned_of(folder, caplog):
    for _ in range(2):
        pass_through(folder, {"sampler": Reordering()})
    assert "'sampler/order' is not what was saved" in caplog.text


def test_modes_and_frozen_parameters_come_back(folder):
    old, new = (nn.Sequential(nn.Dropout(), nn.BatchNorm1d(2)) for _ in "ab")
    old[1].eval().bias.requires_grad = new[1].weight.requires_grad = False
    pass_through(folder, {"model": old})
    pass_through(folder, {"model": new.eval()})
    assert [part.training for part in new.modules()] == [True, True, False]
    assert [parameter.requires_grad for parameter in new.parameters()] == [True, False]


def parts(inputs=3, *, bias=True, kind=torch.optim.Adam):
    model = nn.Linear(inputs, 2, bias=bias)
    return {"first": torch.rand(2), "model": model, "optimizer": kind(model.parameters())}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: parts(5), r"'model/weight' was saved with shape \(2, 3\), and has \(2, 5\)"),
        (lambda: parts(bias=False), "'model/bias' is in the checkpoint, but not in the module"),
        (lambda: parts(kind=torch.optim.SGD), "'optimizer' was saved as Adam, and is SGD"),
        (lambda: parts() | {"optimizer": parts(5)["optimizer"]}, r"optimizer/.*\(2, 3\).*\(2, 5\)"),
        (lambda: parts() | {"model": None}, "the checkpoint has 'model', which is not in state"),
        (lambda: parts() | {"model": {}}, "'model' was saved as module"),
    ],
)
def test_state_that_no_longer_fits_is_refused_and_nothing_changes(folder, state, message):
    pass_through(folder, parts())
    state = state()
    before = state["first"].clone()
    with pytest.raises(ReprieveError, match=message):
        pass_through(folder, state)
    assert torch.equal(state["first"], before)
    assert [path.name for path in folder.glob("*step-*")] == ["step-00000000"]


def test_a_changed_dtype_is_said_to_be_inexact(folder, caplog):
    pass_through(folder, {"model": nn.Linear(2, 2)})
    pass_through(folder, {"model": nn.Linear(2, 2).double()})
    assert "not exact" in caplog.text


def endless_list():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"lock": threading.Lock()}, r"state\['lock'\] is a lock.*leave it out"),
        (nn.Linear(1, 1), "state is a Linear; give a dict"),
        ({1: {}}, "the key 1"),
        ({"extra": {"lock": threading.Lock()}}, "'extra/lock' is a lock, which cannot be saved"),
        ({"extra": [np.array([None])]}, "'extra/0' is a NumPy array of objects"),
        ({"model": nn.Linear(1, 1, device="meta")}, "meta device"),
        ({"extra": endless_list()}, "contains itself"),
    ],
)
def test_state_that_cannot_be_saved_fails_before_the_block(folder, state, message):
    with pytest.raises(ReprieveError, match=message), guard(folder, state):
        pytest.fail("the block ran")


def test_state_that_turns_up_in_the_first_step_fails_then(folder):
    extra = {}
    with pytest.raises(ReprieveError, match="'extra/hook' is a builtin"):
        count(
            folder,
            state={"extra": extra},
            each=lambda run: extra.update(hook=print) or (run.steps and 1 / 0),
        )


def draws(directory):
    with guard(directory, {}) as run:
        if not run.resumed:
            for module in (random, np.random):
                module.seed(rank())
            torch.manual_seed(rank())
            random.gauss(0, 1), np.random.normal()  # Each generator now holds a spare value.
    return (
        random.gauss(0, 1),
        random.random(),
        np.random.normal(),
        np.random.rand(),
        torch.rand(1).item(),
    )


def test_each_rank_gets_its_own_random_state_back(launch, folder):
    first = launch(draws, folder, ranks=2).values
    assert launch(draws, folder, ranks=2).values == first
    assert first[0] != first[1]
