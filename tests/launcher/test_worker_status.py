"""What a guard reports reaches the launcher, and the other nodes, as the same typed value."""

import json
import math
import os
import signal

import attrs
import pytest

from reprieve.checkpoint.timing import PastTimings
from reprieve.cluster import worker_status
from reprieve.cluster.worker_status import GuardStatus, LauncherInfo, StatusReader, StatusWriter
from reprieve.launcher.messages import Alarm, Diagnosis, Hang, NodeReport, RankReport, Stop
from reprieve.machine import Outcome
from reprieve.notice import CTRL_C, TIME_LIMIT, Origin, origin_of
from reprieve.util import typed_json


@pytest.fixture
def ends(tmp_path, monkeypatch):
    """Yield the launcher's end, and a function that makes a new guard's end."""
    monkeypatch.setattr(worker_status, "register_stack_dump", lambda path: None)
    with (tmp_path / "status").open("w+b") as file:
        reader = StatusReader(file.fileno())
        launcher = LauncherInfo(
            pid=os.getpid(),
            share=0,
            began=0,
            deadline=None,
            kill_after=None,
            token=reader.counters[worker_status.TOKEN],
            status_file=file.name,
        )
        environ = {worker_status.VARIABLE: json.dumps(attrs.asdict(launcher))}
        yield reader, lambda: StatusWriter(environ)


def test_every_report_arrives_and_the_next_guard_starts_afresh(ends):
    reader, new_writer = ends
    writer = new_writer()
    writer.report_start(signals=[signal.SIGTERM], grace=30)
    writer.report_run(
        directory="run",
        attempt=2,
        session="abc",
        requeue_settings={"max_requeues": None},
        past=PastTimings(longest={"step": 1.5}, hung_at=7),
    )
    writer.report_save(0.5)
    writer.report_stop(CTRL_C, math.inf)
    writer.report_exit(Outcome.FAILED, "ValueError", 1, secondary=False)
    writer.report_requeue_decided(130)
    writer.report_closed()
    reader.poll()
    guard = reader.guard
    assert (guard.run.attempt, guard.run.longest, guard.run.hung_at) == (2, {"step": 1.5}, 7)
    assert (origin_of(guard.stop), guard.stop_grace) == (Origin.CTRL_C, math.inf)
    assert (guard.last_save_s, guard.stop_exit_code, guard.closed) == (0.5, 130, True)
    assert (guard.has_raised, guard.failure.error) == (True, "ValueError")

    new_writer().report_start(signals=[], grace=5)
    reader.poll()
    assert (reader.guard, reader.guards_started) == (GuardStatus(signals=[], grace=5), 2)


def test_a_stop_that_comes_just_before_a_guards_start_is_kept(ends):
    reader, new_writer = ends
    writer = new_writer()
    writer.report_stop(TIME_LIMIT, 10)
    reader.poll()
    assert reader.guard is None
    writer.report_start(signals=[], grace=30)
    reader.poll()
    assert reader.guard == GuardStatus(signals=[], grace=30, stop=TIME_LIMIT, stop_grace=10)


def test_a_nodes_report_survives_json():
    rank = RankReport(
        rank=3,
        returncode=-9,
        terminated=True,
        ended_at=1.5,
        uses_guard=True,
        steps=4,
        guard=GuardStatus(signals=[15], grace=30, stop=TIME_LIMIT, stop_grace=math.inf),
        log="rank-3.log",
        log_tail=["the end"],
        diagnosis=Diagnosis(raised=False, stopped=True, silent=True, collectives=2, stack=["a"]),
    )
    alarm = Alarm(hang=Hang(flag="step-timeout", limit=60))
    report = NodeReport(ranks=[rank], stop=Stop.of_signal(signal.SIGTERM), alarm=alarm)
    received = typed_json.decode(NodeReport, json.loads(json.dumps(typed_json.encode(report))))
    assert received == report
    assert origin_of(received.stop.notice) is Origin.SIGNAL
