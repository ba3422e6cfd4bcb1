"""A notice knows its origin, and plugins see only its four fields."""

import pickle

import attrs

from reprieve import Notice
from reprieve.machine import Machine
from reprieve.notice import CTRL_C, Origin, decode_notice, encode_notice, origin_of


def test_the_origin_is_no_part_of_the_public_value():
    fields = attrs.asdict(CTRL_C)
    assert list(fields) == ["reason", "grace", "stop", "requeue"]
    assert Notice(**fields) == CTRL_C
    assert origin_of(Notice(**fields)) is Origin.OTHER


def test_the_origin_reaches_another_process():
    assert origin_of(decode_notice(encode_notice(CTRL_C))) is Origin.CTRL_C
    assert origin_of(pickle.loads(pickle.dumps(CTRL_C))) is Origin.CTRL_C


def test_a_copy_that_has_lost_the_origin_gives_way_to_the_original():
    copy = Notice(**attrs.asdict(CTRL_C))
    machine = Machine().on_stop(copy, grace=9, now=0).on_stop(CTRL_C, grace=9, now=0)
    assert origin_of(machine.stop) is Origin.CTRL_C
    assert origin_of(machine.on_stop(copy, grace=9, now=0).stop) is Origin.CTRL_C
