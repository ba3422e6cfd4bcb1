"""Containers of many numbers, and journals of many events."""

import collections
import json
import math
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

import reprieve_torch
from reprieve.checkpoint import routine_lines
from reprieve.checkpoint.disk import Disk
from reprieve.checkpoint.history import History
from reprieve.checkpoint.journal import Journal
from reprieve.checkpoint.timing import PastTimings
from reprieve.pytorch.drill import digests
from reprieve_torch import guard
from user_input import command

MANY = 1200
ODD_NAN = struct.unpack("<d", bytes.fromhex("010000000000f87f"))[0]
FLOATS = [ODD_NAN, -0.0, math.inf, *(1 / n for n in range(1, MANY))]
PACKED = {
    "floats": FLOATS,
    "small integers": list(range(-5, MANY)),
    "large integers": [2**63 - 1, *range(MANY)],
    "bytes": [n % 256 - 128 for n in range(MANY)],
    "booleans": [n % 3 == 0 for n in range(MANY)],
    "deque": collections.deque(FLOATS, maxlen=5000),
    "by name": {"$": 1.0} | {str(index): value for index, value in enumerate(FLOATS)},
    "by number": dict(enumerate(FLOATS)),
    "by pair": {(n, "a"): n for n in range(MANY)},
    "counter": collections.Counter({n: n for n in range(MANY)}),
    "ordered": collections.OrderedDict((-n, n) for n in range(MANY)),
    "default": collections.defaultdict(float, enumerate(FLOATS)),
}
NOT_PACKED = {
    "an integer among floats": [*FLOATS, 1],
    "a boolean among integers": [*range(MANY), True],
    "too large": [*range(MANY), 2**64],
    "None among the values": dict(enumerate([*FLOATS, None])),
}


def exactly(value):
    items = list(value.items() if isinstance(value, dict) else enumerate(value))
    bits = [(k, struct.pack("d", v) if type(v) is float else repr(v)) for k, v in items]
    extras = getattr(value, "maxlen", None), getattr(value, "default_factory", None)
    return type(value), bits, extras


@pytest.mark.parametrize("name", PACKED | NOT_PACKED)
def test_many_numbers_come_back_exactly_and_in_place(folder, name):
    value = (PACKED | NOT_PACKED)[name]
    with guard(folder, {"value": value}):
        pass
    [path] = folder.glob("step-*/manifest.json")
    tree = json.dumps(json.loads(path.read_bytes())["state"]["value"])
    assert ('"numbers"' in tree) == (name in PACKED)
    live = value.copy()
    live.clear()
    with guard(folder, {"value": live}):
        assert exactly(live) == exactly(value)
    assert exactly(reprieve_torch.load(folder).state["value"]) == exactly(value)


def test_a_long_table_keeps_a_key_that_the_script_has_gained(folder, caplog):
    with guard(folder, {"table": dict.fromkeys(range(MANY), 1)}):
        pass
    live = dict.fromkeys(range(MANY + 1), 0)
    with guard(folder, {"table": live}):
        assert list(live.values()) == [1] * MANY + [0]
    assert "not in the checkpoint" in caplog.text


@pytest.mark.parametrize("name", ["floats", "by name", "deque"])
def test_the_drill_sees_a_change_among_many_numbers(name):
    changed = PACKED[name].copy()
    changed["7" if name == "by name" else 7] = 0.5
    assert digests.of_value("value", changed) != digests.of_value("value", PACKED[name])


@given(
    st.lists(st.tuples(st.sampled_from(["save", "metrics", "end"]), st.integers(1, 30))),
    st.integers(1, 3000),
)
def test_thinning_keeps_every_other_line_and_the_latest_whole(repeats, chunk_bytes):
    kinds = [kind for kind, count in repeats for _ in range(count)]
    lines = [json.dumps({"kind": kind, "step": n}).encode() for n, kind in enumerate(kinds)]
    text = b"".join(line + b"\n" for line in lines)
    chunks = (text[at : at + chunk_bytes] for at in range(0, len(text), chunk_bytes))
    kept = list(filter(None, b"\n".join(routine_lines.thinned(chunks)).splitlines()))
    assert kept == [line for line in lines if line in set(kept)]
    for index, kind in enumerate(kinds):
        later = [*kinds[index + 1 :], "end"]
        if kind == "end" or later[: later.index("end")].count(kind) < routine_lines.KEPT:
            assert lines[index] in kept


def test_a_torn_line_costs_only_itself_in_a_long_journal(tmp_path):
    lines = [json.dumps({"kind": "k", "time": 1, "attempt": 1, "step": n}) for n in range(3000)]
    torn = {5: lines[5][:9], 1023: '{"a": [1', 2000: "1, 2", 2999: "\0"}
    (tmp_path / "journal.jsonl").write_text("\n".join((dict(enumerate(lines)) | torn).values()))
    steps = [event.step for event in History.read(Disk(tmp_path)).events]
    assert steps == [n for n in range(3000) if n not in torn]


def test_a_brief_history_gives_the_same_answers(tmp_path):
    storage = Disk(tmp_path)
    for attempt in (1, 2):
        journal = Journal(storage, attempt)
        journal.record("attempt", 0)
        journal.record("start", 100 * attempt)
        for step in range(100 * attempt, 100 * attempt + 90):
            journal.record("save", step, seconds=step, held=step / 2, bytes=step, longest_step=step)
            journal.record("metrics", step, values={"loss": [[step, 1.0]]})
    whole, brief = History.read(storage), History.read(storage, brief=True)
    assert len(brief.events) < len(whole.events) / 5
    assert PastTimings.of(brief) == PastTimings.of(whole)
    for question in ("last_saved_step", "last_checkpoint_bytes", "metric_names", "last_attempt"):
        assert getattr(brief, question) == getattr(whole, question)
    assert "steps 200 to 289" in command("status", tmp_path)
    assert json.loads(command("status", tmp_path, "--json"))["attempts"][0]["saves"] == 90
