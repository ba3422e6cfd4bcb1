"""Long lists of tuples, records, small tensors and arrays, such as replay buffers."""

import collections
import dataclasses
import enum
import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reprieve_torch
from reprieve import ReprieveError
from reprieve.checkpoint import tree
from reprieve.checkpoint.manifest import Damaged
from reprieve.pytorch.drill import digests
from reprieve.pytorch.state.decode import Decoder, PlaceholderDecoder
from reprieve.pytorch.state.encode import Encoder
from reprieve_torch import guard
from resuming import assert_exact, descend, network, weights

MANY = 1100
Transition = collections.namedtuple("Transition", "before action after")


@dataclasses.dataclass
class Outcome:
    reward: float
    info: dict


class Colour(enum.Enum):
    RED = 1


def many(make):
    return [make(n) for n in range(MANY)]


COLLATED = {
    "tuples": many(lambda n: (np.full(4, n, np.float32), n % 3, n / 7, n % 5 == 0, str(n), None)),
    "named tuples": collections.deque(
        many(lambda n: Transition(torch.ones(1, 3) * n, torch.tensor(n), n % 9 and torch.eye(2))),
        maxlen=5000,
    ),
    "dataclasses": many(lambda n: Outcome(n / 3, {"$": n} if n % 2 else {})),
    "dicts in two orders": many(lambda n: {"a": n, "b": -n} if n % 2 else {"b": n, "a": 2**70}),
    "ragged": many(lambda n: [(n, Colour.RED if n < 9 else "")] * (n % 4)),
    "arrays of several shapes": many(lambda n: np.full([20] * (n % 3), n, ">i4")),
    "arrays in Fortran order": many(lambda n: np.arange(n, n + 6).reshape(2, 3).T),
    "NumPy scalars": many(lambda n: np.float32(n / 3) if n % 2 else np.bool_(n % 3)),
    "half precision": many(lambda n: torch.tensor([n, -0.0], dtype=torch.bfloat16)),
}
ONE_BY_ONE = {
    "tensors in another memory order": many(lambda n: torch.arange(n, n + 4).view(2, 2).T),
    "empty tensors": many(lambda n: torch.empty(0)),
    "keys that are equal but not the same": many(lambda n: {1.0 if n % 2 else True: n}),
    "too many shapes": many(lambda n: np.zeros(n + 1, np.uint8)),
    "paths, which a run that moves has to find": many(lambda n: (n, f"/runs/a/{n}.pt")),
    "sets": many(lambda n: {n}),
}


def exactly(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride(), repr(value.tolist())
    if isinstance(value, (np.ndarray, np.generic)):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, (dict, Outcome)):
        return type(value), exactly(list((value if type(value) is dict else vars(value)).items()))
    if isinstance(value, (list, tuple, collections.deque)):
        return type(value), list(map(exactly, value))
    return repr(value)


def encoded(value):
    encoder = Encoder()
    return json.loads(json.dumps(encoder.encode(value, ("value",)))), encoder.tensors


def round_trip(value):
    node, tensors = encoded(value)
    assert tree.find_fault(node) is None
    PlaceholderDecoder().decode(node)
    return Decoder({name: tensor.clone() for name, tensor in tensors.items()}).decode(node)


@pytest.mark.parametrize("name", COLLATED | ONE_BY_ONE)
def test_a_long_list_comes_back_exactly_and_in_place(folder, name):
    value = (COLLATED | ONE_BY_ONE)[name]
    assert isinstance(encoded(list(value))[0], dict) == (name in COLLATED)
    with guard(folder, {"value": value}):
        pass
    live = value.copy()
    live.clear()
    with guard(folder, {"value": live}):
        assert exactly(live) == exactly(value)
    assert exactly(reprieve_torch.load(folder).state["value"]) == exactly(value)


_items = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=3)
    | st.integers(0, 30).map(np.arange)
    | st.integers(0, 3).map(torch.arange)
    | st.floats(width=32).map(np.float32),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.sampled_from(["a", "$", 0]), inner, max_size=2)
        | st.builds(Transition, inner, inner, inner)
    ),
    max_leaves=8,
)


@settings(max_examples=60)
@given(st.lists(_items, min_size=1, max_size=4))
def test_any_mixture_comes_back(kinds):
    value = many(lambda n: kinds[n * n % 7 % len(kinds)])
    assert exactly(round_trip(value)) == exactly(value)


@pytest.mark.parametrize("make", [torch.zeros, np.zeros])
def test_an_item_stays_tied_to_its_other_places_and_to_no_more(make):
    frames = many(lambda n: make(100))
    pairs = list(itertools.pairwise(frames))
    state = {"first": frames[0], "pairs": pairs, "last": frames[-1], "again": frames}
    back = round_trip(round_trip(state))
    for marker, frame in enumerate([back["first"], back["pairs"][5][0], back["last"]], 1):
        frame += marker
    expected = [1, 0, 0, 0, 0, 2, *[0] * (MANY - 7), 3]
    assert [before[0] for before, _ in back["pairs"]] == expected[:-1]
    assert [after[0] for _, after in back["pairs"]] == expected[1:]
    assert [frame[0] for frame in back["again"]] == expected


def test_each_item_gets_memory_of_its_own():
    tensors, arrays = round_trip([many(lambda n: torch.ones(2)), many(lambda n: np.ones(2))])
    assert tensors[7].untyped_storage().nbytes() == 8
    assert arrays[7].base is None


def test_weights_that_are_in_a_long_list_too_are_still_the_models(folder):
    model = torch.nn.ParameterList(many(lambda n: torch.full([2], float(n))))
    with guard(folder, {"views": [each.detach() for each in model], "model": model}):
        pass
    fresh = torch.nn.ParameterList(many(lambda n: torch.zeros(2)))
    reprieve_torch.load(folder, {"model": fresh})
    assert weights(fresh) == weights(model)


def test_tensors_keep_their_dtype_under_autocast():
    value = many(lambda n: torch.full([2], n / 3, dtype=torch.float16))
    with torch.autocast("cpu"):
        assert exactly(round_trip(value)) == exactly(value)


@pytest.mark.parametrize(
    ("item", "message"),
    [((0, lambda: 0), "'value/700/1' is a function"), ({torch.ones(1): 0}, "'value/700' has tens")],
)
def test_a_refusal_names_the_item(folder, item, message):
    value = many(lambda n: item if n == 700 else (n, n))
    with pytest.raises(ReprieveError, match=message), guard(folder, {"value": value}):
        pass


def test_a_long_list_that_contains_itself_is_refused():
    value = []
    value += [value] * MANY
    with pytest.raises(ReprieveError, match="contains itself"):
        encoded(value)


@pytest.mark.parametrize("change", [{"count": MANY + 1}, {"length": 1}, {"count": 2**40}])
def test_rows_that_do_not_add_up_are_damage(change):
    node, _ = encoded(many(lambda n: (n, 0.5)))
    with pytest.raises(Damaged):
        Decoder({}).decode_all({"value": node | change})


def test_the_drill_sees_a_changed_item_but_not_a_lost_tie():
    frames = many(lambda n: np.full(4, n))
    tied = [(frames[n // 2],) for n in range(MANY)]
    apart = [(frame.copy(),) for (frame,) in tied]
    assert digests.of_value("value", tied) == digests.of_value("value", apart)
    apart[9][0][3] += 1
    assert digests.of_value("value", tied) != digests.of_value("value", apart)


class Memory:
    def __init__(self):
        self.transitions = collections.deque(maxlen=MANY + 500)


@pytest.mark.parametrize("as_attribute", [False, True])
def test_an_agent_with_a_replay_buffer_resumes_exactly(tmp_path, as_attribute):
    def job(folder, **options):
        model, memory = network(), Memory()
        optimizer, replay = torch.optim.Adam(model.parameters()), memory.transitions
        state = {"model": model, "optimizer": optimizer, "seen": torch.randn(3)}
        state["memory"] = memory if as_attribute else replay
        with guard(folder, state, save_every=2, **options) as run:
            while run.steps < 6:
                for _ in range(400):
                    before, state["seen"] = state["seen"], torch.randn(3)
                    replay.append(Transition(before, len(replay), state["seen"]))
                drawn = [replay[index] for index in torch.randint(len(replay), [32]).tolist()]
                descend(optimizer, model(torch.stack([t.before + t.after for t in drawn])))
                run.step()
        return weights(model), exactly(replay)

    assert_exact(job, tmp_path, [3, 5])
