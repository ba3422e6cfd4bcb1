import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprieve.machine import TABLE, IllegalInput, Input, Machine, Outcome, State

SAVE = (Input.TARGET, Input.COMMIT)


def after(*inputs):
    machine = Machine()
    for input in inputs:
        machine = machine.feed(input)
    return machine


def test_a_preemption_visits_every_state_in_order():
    inputs = (Input.STOP, *SAVE, Input.LEAVE)
    assert [after(*inputs[:count]).state for count in range(5)] == list(State)
    assert after(*inputs).outcome is Outcome.PREEMPTED


@pytest.mark.parametrize(
    ("inputs", "state", "outcome"),
    [
        ((Input.SAVE, *SAVE, Input.GO_ON), State.ARMED, None),
        ((Input.SAVE, Input.TARGET, Input.HAND_OVER, Input.GO_ON), State.ARMED, None),
        ((Input.SAVE, Input.TARGET, Input.GIVE_UP), State.ARMED, None),
        ((Input.SAVE, Input.TARGET, Input.STOP, Input.GIVE_UP), State.SIGNALLED, None),
        ((Input.SAVE, *SAVE, Input.STOP, Input.GO_ON), State.SIGNALLED, None),
        ((Input.SAVE, *SAVE, Input.STOP, Input.LEAVE), State.EXITED, Outcome.PREEMPTED),
        ((Input.END, Input.COMMIT, Input.FINISH), State.EXITED, Outcome.FINISHED),
        ((Input.STOP, Input.END, Input.COMMIT, Input.FINISH), State.EXITED, Outcome.FINISHED),
        ((Input.END, Input.ERROR), State.EXITED, Outcome.FAILED),
        ((Input.ERROR, Input.STOP), State.EXITED, Outcome.FAILED),
        ((Input.STOP, Input.DEADLINE), State.EXITED, Outcome.CUT_SHORT),
        ((Input.STOP, Input.TARGET, Input.ERROR), State.EXITED, Outcome.CUT_SHORT),
        ((Input.STOP, *SAVE, Input.DEADLINE), State.EXITED, Outcome.PREEMPTED),
    ],
)
def test_other_paths(inputs, state, outcome):
    assert (after(*inputs).state, after(*inputs).outcome) == (state, outcome)


def test_a_deadline_only_moves_earlier():
    machine = Machine().feed(Input.STOP, deadline=60)
    assert machine.feed(Input.STOP, deadline=90) == machine
    assert machine.feed(Input.STOP, deadline=10).deadline == 10
    assert machine.feed(Input.SAVE).deadline == 60


def test_no_two_rows_overlap():
    for state, input, stopping in itertools.product(State, Input, (False, True)):
        rows = [r for r in TABLE if (r.state, r.input) == (state, input)]
        assert len([row for row in rows if row.stopping in (None, stopping)]) <= 1


def test_an_input_without_a_row_is_named():
    with pytest.raises(IllegalInput, match="COMMIT"):
        after(Input.COMMIT)


@given(st.lists(st.sampled_from(Input), max_size=30))
def test_whatever_has_happened_other_threads_can_still_stop_or_end_it(inputs):
    machine = Machine()
    for input in inputs:
        try:
            machine = machine.feed(input)
        except IllegalInput:
            continue
        assert (machine.outcome is not None) == (machine.state is State.EXITED)
        assert not (machine.stopping and machine.state is State.ARMED)
        assert machine.feed(Input.STOP).deadline == math.inf
        assert machine.feed(Input.ERROR).state is machine.feed(Input.DEADLINE).state is State.EXITED
