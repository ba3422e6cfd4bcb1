"""The one decision on a requeue, for a guard and for `reprieve run` alike."""

import signal

import pytest

from reprieve import Event, Job, Notice, Settings, hookimpl
from reprieve.checkpoint.history import History
from reprieve.cluster import requeue
from reprieve.cluster.detect import detect
from reprieve.cluster.scheduler import BaseScheduler
from reprieve.notice import TIME_LIMIT, Origin, signal_notice, with_origin
from reprieve.testing import Ranks

TERM = signal_notice(signal.SIGTERM)
CRASH = with_origin(Notice("rank 0 failed with status 1"), Origin.FAILURE)
SPOT = with_origin(Notice("AWS spot interruption"), Origin.CLOUD)


def history(*kinds):
    events, attempt = [], 0
    for kind in kinds:
        attempt += kind == "attempt"
        details = {"done": True, "cause": "preemption"} if kind == "requeue" else {}
        events.append(Event(kind=kind, time=0, attempt=attempt, step=0, details=details))
    return History(events=events)


def decide(notice, *kinds, scheduler=None, signals_seen=(), **settings):
    return requeue.decide(
        notice,
        settings=Settings(directory="unused", **settings),
        scheduler=scheduler or BaseScheduler(Job(scheduler="queue")),
        has_backend=True,
        history=history("attempt", *kinds),
        saved_step=0,
        signals_seen=signals_seen,
        max_retries=2,
    )


@pytest.mark.parametrize("notice", [TERM, CRASH])
@pytest.mark.parametrize("earlier", ["requeue", "retry"])
def test_max_requeues_counts_stops_and_failures_alike(notice, earlier):
    assert "max_requeues" in decide(notice, max_requeues=0).refusal
    assert "max_requeues" in decide(notice, earlier, max_requeues=1).refusal
    assert decide(notice, earlier, max_requeues=2).again


def test_a_failure_is_retried_until_its_retries_are_used():
    assert [decide(CRASH, *["retry"] * used).retry for used in range(3)] == [1, 2, None]
    assert decide(CRASH, max_preemptions=0, max_stalled_attempts=1).again


def test_only_a_clouds_own_notice_is_exempt_from_the_count_of_stalls():
    assert decide(SPOT, max_stalled_attempts=1).again
    assert "saved no new step" in decide(Notice(SPOT.reason), max_stalled_attempts=1).refusal


def test_the_cause_comes_from_the_origin_and_not_from_the_text():
    assert decide(TIME_LIMIT).cause == "timeout"
    assert decide(Notice("SIGNAL lost")).cause == "preemption"


@pytest.mark.parametrize("notice", [signal_notice(signal.SIGUSR2), CRASH])
def test_a_cancellation_during_another_ending_wins(notice, command, monkeypatch):
    monkeypatch.setenv("PATH", command("bjobs", "echo 60.0 10")["PATH"])
    lsf = detect({"LSB_JOBID": "9"})[1]
    assert decide(notice, scheduler=lsf).again
    assert decide(notice, scheduler=lsf, signals_seen={"SIGTERM"}).cause == "cancellation"


def test_an_answer_that_cannot_be_read_costs_no_requeue(command, monkeypatch, caplog):
    answer = "echo 'JobId=7'; echo '   JobState=RUNNING Requeue=1 Restarts=many BatchFlag=1'"
    monkeypatch.setenv("PATH", command("scontrol", answer)["PATH"])
    slurm = detect({"SLURM_JOB_ID": "7"})[1]
    assert decide(TERM, scheduler=slurm) == requeue.Decision(cause="preemption")


def test_an_error_of_the_leader_is_logged(monkeypatch, caplog):
    class Backend:
        @hookimpl
        def reprieve_requeue(self):
            return True

    monkeypatch.setattr(requeue, "decide", lambda *_, **__: int("many"))
    with Ranks(1, plugins=[Backend()]) as ranks:
        ranks.notify(Notice("stop"))
        ranks.step()
        ranks.advance(5)
        assert ranks.exit_codes == [75]
    assert "ValueError: invalid literal" in caplog.text
