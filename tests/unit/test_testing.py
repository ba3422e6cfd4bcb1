"""`reprieve.testing.Ranks` behaves as a guard does, and the package refuses bad arguments."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import reprieve.testing
from broadcast_agreement import Broadcast
from command_requeue import Resubmit
from drain_source import Drain
from harness import finish_saving, wait_for
from installed_plugins import install
from queue_scheduler import Queue
from reprieve import Notice, ReprieveError, State, hookimpl
from reprieve.cluster.scheduler import BaseScheduler
from reprieve.runtime import watchdog
from reprieve.testing import Ranks, check_agreement, check_writer
from torch_writer import TorchWriter
from training import count

STOP, SAVE = Notice("stop"), Notice("save", stop=False)


def details(ranks, kind, name):
    return [event.details[name] for event in ranks.events if event.kind == kind]


def test_it_has_three_names_and_needs_neither_torch_nor_pytest():
    assert reprieve.testing.__all__ == ["Ranks", "check_agreement", "check_writer"]
    code = "import sys, reprieve.testing as t\nwith t.Ranks() as ranks: ranks.finish()"
    code += "\nassert ranks.exit_codes == [0, 0] and not {'torch', 'pytest'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


class Observer:
    def __init__(self):
        self.transitions, self.events, self.requeues = [], [], []

    @hookimpl
    def reprieve_on_transition(self, old, new):
        self.transitions.append((old, new))

    @hookimpl
    def reprieve_on_event(self, event):
        varying = ("pid", "age", "bytes", "written", "seconds", "held", "longest_step")
        kept = {name: "any" if name in varying else value for name, value in event.details.items()}
        self.events.append((event.kind, event.attempt, event.step, kept))

    @hookimpl
    def reprieve_requeue(self, job, notice):
        self.requeues.append((job.rank, job.world_size, notice))
        return True


def under_a_guard(directory):
    def each(run):
        if run.steps == 2:
            finish_saving()
            signal.raise_signal(signal.SIGTERM)
            wait_for(lambda: observer.events[-1][0] == "notice")

    observer = Observer()
    with pytest.raises(reprieve.Preempted):
        count(directory, save_every=2, plugins=[observer], each=each)
    count(directory, 3, plugins=[observer])
    return vars(observer)


def test_an_observer_sees_what_it_sees_under_a_guard(launch, folder):
    observer = Observer()
    with Ranks(1, plugins=[observer], save_every=2) as ranks:
        ranks.step(2)
        ranks.notify(Notice("SIGTERM"))
        ranks.step()
        ranks.resume()
        ranks.finish()
    assert vars(observer) == launch(under_a_guard, folder).value


def test_skewed_ranks_stop_after_the_same_step_and_resume_there(tmp_path):
    marker = tmp_path / "drain"
    requeue = Resubmit(["touch", tmp_path / "submitted"])

    def plugins(rank):
        return [requeue, Drain(marker)] if rank == 2 else [requeue]

    with Ranks(3, plugins=plugins) as ranks:
        ranks.step(2)
        ranks.step(4, rank=1)
        marker.touch()
        ranks.advance(0.9)
        assert ranks.states == [State.ARMED] * 3
        ranks.advance(0.1)
        assert ranks.states == [State.SIGNALLED] * 3
        ranks.step()
        assert ranks.states == [State.SIGNALLED, State.AGREED, State.SIGNALLED]
        ranks.step(10)
        assert (ranks.steps, ranks.exit_codes, ranks.now) == ([7] * 3, [75] * 3, 1)
        assert (ranks.saves, ranks.requeues, details(ranks, "notice", "rank")) == ([7], [True], [2])
        assert (tmp_path / "submitted").exists()
        marker.unlink()
        ranks.resume()
        ranks.step(save=True)
        ranks.step()
        ranks.finish()
        assert (ranks.saves, ranks.exit_codes) == ([7, 8, 9], [0] * 3)


class Source:
    def __init__(self, notice):
        self.notice, self.polls = notice, 0

    @hookimpl
    def reprieve_poll_notice(self):
        self.polls += 1
        return self.notice


def test_a_source_is_polled_each_second_and_a_lasting_notice_counts_once():
    source = Source(SAVE)
    with Ranks(1, plugins=[source]) as ranks:
        for _ in range(5):
            ranks.advance(2)
            ranks.step()
        assert (source.polls, ranks.saves) == (11, [1])


def test_a_long_notice_saves_now_and_stops_near_its_end():
    with Ranks(1, plugins=[Source(Notice("maintenance", grace=300))]) as ranks:
        while ranks.exit_codes == [None]:
            ranks.step()
            ranks.advance(2)
        assert ranks.saves == [1, ranks.steps[0]]
        assert 280 < ranks.now < 300


def test_the_time_limit_counts_from_the_start_of_each_attempt():
    with Ranks(1, time_limit=20) as ranks:
        for _ in range(2):
            ranks.advance(13)
            assert ranks.states == [State.ARMED]
            ranks.advance(1)
            ranks.step()
            ranks.resume()
        assert ranks.saves == [1, 2]


def test_a_missed_deadline_cuts_every_rank_short_and_still_requeues():
    observer = Observer()
    with Ranks(plugins=[observer], grace=20) as ranks:
        ranks.step(3)
        ranks.notify(STOP, rank=1)
        ranks.advance(14.9)
        assert ranks.states == [State.SIGNALLED] * 2
        ranks.advance(1)
        assert (ranks.exit_codes, ranks.saves, len(observer.requeues)) == ([75, 75], [], 1)
        assert details(ranks, "end", "outcome") == ["cut short"]
        assert details(ranks, "end", "steps_lost") == [3]


def test_survivors_of_a_killed_rank_exit_in_time_and_the_same_calls_give_the_same_history():
    def history():
        observer = Observer()
        with Ranks(3, plugins=[observer], max_requeues=1) as ranks:
            for _ in range(2):
                ranks.step(save=True)
                ranks.kill(0)
                ranks.notify(STOP, rank=2)
                ranks.advance(30)
                assert ranks.exit_codes == [-9, 75, 75]
                ranks.resume()
            assert (ranks.steps, ranks.requeues) == ([2] * 3, [True, False])
        return vars(observer), [event.time for event in ranks.events]

    assert history() == history()


def test_the_example_scheduler_gives_its_limit_and_its_cause(command, monkeypatch, tmp_path):
    script = "case $1 in left) cat left;; state) echo cancelled;; esac"
    for name, value in (command("queue", script) | {"QUEUE_JOB": "7"}).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "left").write_text("40")
    with Ranks(plugins=[Queue()]) as ranks:
        ranks.advance(10)
        assert ranks.states == [State.ARMED] * 2
        (tmp_path / "left").write_text("3")
        ranks.advance(8)
        ranks.step()
        assert details(ranks, "notice", "reason") == ["time limit"]
        assert (details(ranks, "requeue", "cause"), ranks.requeues) == (["cancellation"], [False])


def test_the_ranks_know_nothing_of_the_job_around_them_and_leave_nothing(tmp_path, monkeypatch):
    install(tmp_path, "no_such_module")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "localhost")
    monkeypatch.setenv("WORLD_SIZE", "64")
    monkeypatch.setenv("REPRIEVE_EXIT_CODE", "9")
    monkeypatch.setenv("_REPRIEVE_VERDICT", str(tmp_path / "verdict"))
    before = set(threading.enumerate()), len(os.listdir("/proc/self/fd"))
    with Ranks() as stopped, Ranks() as running:
        stopped.notify(STOP)
        stopped.step()
        running.advance(5)
        assert watchdog.time.monotonic is time.monotonic
    assert (stopped.exit_codes, stopped.now, running.exit_codes) == ([75, 75], 0, [-9, -9])
    assert details(stopped, "attempt", "scheduler") == [None]
    assert not details(stopped, "finding", "check")
    assert not (tmp_path / "verdict").exists()
    assert watchdog.time is time
    wait_for(lambda: set(threading.enumerate()) <= before[0], "the threads to end")
    assert len(os.listdir("/proc/self/fd")) <= before[1]


def test_a_plugin_that_hangs_fails_the_test_and_is_shown(never):
    class Stuck:
        @hookimpl
        def reprieve_requeue(self):
            never.wait()

    with Ranks(plugins=[Stuck()], patience_s=2) as ranks:
        ranks.notify(STOP)
        with pytest.raises(AssertionError, match=r"(?s)within 2 s.*in reprieve_requeue"):
            ranks.step()


class NoAgreement:
    @hookimpl
    def reprieve_agreement(self):
        return "soon"


def using(action, **options):
    with Ranks(**options) as ranks:
        action(ranks)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Ranks(0), "world_size=0 .* 1 or more"),
        (lambda: Ranks(directory="runs/x"), "directory='runs/x' .* temporary folder"),
        (lambda: Ranks(grase=3), "did you mean grace"),
        (lambda: Ranks(plugins=Observer), "give a list of plugins"),
        (lambda: Ranks().step(), "with Ranks"),
        (lambda: using(print, plugins=lambda rank: Observer()), "return a list of plugins"),
        (lambda: using(print, plugins=[Observer]), "pass an instance"),
        (lambda: using(print, plugins=[NoAgreement()]), "which has no request"),
        (lambda: using(lambda ranks: ranks.step(rank=2)), "rank=2 .* from 0 to 1"),
        (lambda: using(lambda ranks: ranks.advance(-1)), "seconds=-1 .* positive"),
        (lambda: using(lambda ranks: ranks.notify("stop")), "give a reprieve.Notice"),
        (lambda: using(Ranks.resume), "rank 0 is still running"),
        (lambda: using(Ranks.__enter__), "have been used"),
        (lambda: check_writer(TorchWriter()), r"as in check_writer\(MyWriter\)"),
        (lambda: check_writer(TorchWriter, patience_s=0), "patience_s=0"),
        (lambda: check_agreement(Broadcast()), "plugin.reprieve_agreement"),
        (lambda: check_agreement(print, world_size="3"), "world_size='3'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ReprieveError, match=message):
        call()
    assert watchdog.time is time


def test_only_rank_0_asks_the_scheduler_for_its_kill_timer(monkeypatch):
    asked = []
    monkeypatch.setattr(BaseScheduler, "kill_timer", lambda scheduler: asked.append(scheduler))
    with Ranks(3):
        assert len(asked) == 1
