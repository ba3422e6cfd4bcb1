import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprieve import Notice
from reprieve.machine import TABLE, UNWIND_S, IllegalInput, Input, Machine, Outcome, State

SAVE = (Input.AGREE, Input.COMMIT)


NOTICE = Notice("SIGTERM")


def fed(machine, input):
    if input is Input.STOP:
        return machine.on_stop(NOTICE, grace=math.inf, now=0)
    return machine.feed(input)


def after(*inputs):
    machine = Machine()
    for input in inputs:
        machine = fed(machine, input)
    return machine


def test_a_preemption_visits_every_state_in_order():
    inputs = (Input.STOP, *SAVE, Input.LEAVE)
    assert [after(*inputs[:count]).state for count in range(5)] == list(State)
    assert after(*inputs).outcome is Outcome.PREEMPTED


@pytest.mark.parametrize(
    ("inputs", "state", "outcome"),
    [
        ((Input.SAVE, *SAVE, Input.CONTINUE), State.ARMED, None),
        ((Input.SAVE, Input.AGREE, Input.HAND_OVER, Input.CONTINUE), State.ARMED, None),
        ((Input.SAVE, Input.AGREE, Input.SKIP), State.ARMED, None),
        ((Input.SAVE, Input.AGREE, Input.STOP, Input.SKIP), State.SIGNALLED, None),
        ((Input.SAVE, *SAVE, Input.STOP, Input.CONTINUE), State.SIGNALLED, None),
        ((Input.SAVE, *SAVE, Input.STOP, Input.LEAVE), State.EXITED, Outcome.PREEMPTED),
        ((Input.END, Input.COMMIT, Input.FINISH), State.EXITED, Outcome.FINISHED),
        ((Input.STOP, Input.END, Input.COMMIT, Input.FINISH), State.EXITED, Outcome.FINISHED),
        ((Input.END, Input.UNCHANGED, Input.FINISH), State.EXITED, Outcome.FINISHED),
        ((Input.STOP, Input.AGREE, Input.UNCHANGED, Input.LEAVE), State.EXITED, Outcome.PREEMPTED),
        ((Input.END, Input.ERROR), State.EXITED, Outcome.FAILED),
        ((Input.ERROR, Input.STOP), State.EXITED, Outcome.FAILED),
        ((Input.STOP, Input.DEADLINE), State.EXITED, Outcome.CUT_SHORT),
        ((Input.STOP, Input.AGREE, Input.ERROR), State.EXITED, Outcome.CUT_SHORT),
        ((Input.STOP, *SAVE, Input.DEADLINE), State.EXITED, Outcome.PREEMPTED),
    ],
)
def test_other_paths(inputs, state, outcome):
    assert (after(*inputs).state, after(*inputs).outcome) == (state, outcome)


def test_a_deadline_only_moves_earlier():
    machine = Machine().on_stop(NOTICE, grace=60, now=0)
    assert machine.on_stop(NOTICE, grace=90, now=0) == machine
    assert machine.on_stop(NOTICE, grace=10, now=0).deadline == 10
    assert machine.feed(Input.SAVE).deadline == 60


def test_a_stop_without_a_requeue_replaces_one_with():
    by_a_person = Notice("STOP file", requeue=False)
    machine = Machine().on_stop(NOTICE, grace=60, now=0).on_stop(by_a_person, grace=3600, now=1)
    assert (machine.stop, machine.deadline) == (by_a_person, 60)
    assert machine.on_stop(NOTICE, grace=10, now=2).stop is by_a_person


def test_a_signal_after_a_failure_is_no_preemption():
    failed = Machine().on_failure("rank 1 has left", patience=30, now=0)
    assert failed.abort_at == 30
    signalled = failed.on_stop(NOTICE, grace=30, now=1)
    assert (signalled.stop, signalled.abort_at) == (None, 1 + UNWIND_S)
    assert signalled.feed(Input.ERROR).outcome is Outcome.FAILED


def test_a_failure_after_a_stop_keeps_its_first_reason_and_leaves_at_once():
    machine = Machine().on_stop(NOTICE, grace=60, now=0)
    machine = machine.on_failure("first", patience=30, now=5).on_failure("next", patience=30, now=6)
    assert (machine.failure, machine.abort_at) == ("first", 5 + UNWIND_S)


def test_a_save_may_use_half_of_the_margin_and_the_clean_up_all_of_it():
    machine, times = Machine().on_stop(NOTICE, grace=60, now=0), []
    for input in (*SAVE, Input.LEAVE):
        times.append(machine.abort_at)
        machine = machine.feed(input)
    assert [*times, machine.abort_at] == [55, 57.5, 57.5, 60]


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
            machine = fed(machine, input)
        except IllegalInput:
            continue
        assert (machine.outcome is not None) == (machine.state is State.EXITED)
        assert not (machine.stop and machine.state is State.ARMED)
        assert fed(machine, Input.STOP).deadline == math.inf
        assert machine.feed(Input.ERROR).state is machine.feed(Input.DEADLINE).state is State.EXITED
