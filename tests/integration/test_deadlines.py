"""Stops before a time limit, long notices, and the timings of steps and saves."""

import math
import time
from pathlib import Path

import pytest
import torch

import reprieve
from harness import causes, checkpoints, events, findings, wait_for
from reprieve import Event, Job, Notice
from reprieve.checkpoint import timing
from reprieve.checkpoint.history import History
from reprieve.checkpoint.timing import PastTimings, Timings
from reprieve.cluster.preflight import time_budget
from reprieve.runtime import time_limit
from reprieve.runtime.time_limit import Countdown
from timing import after_a_look, remember, unhurried
from training import count, trace, train


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


def new_countdown(clock, **past):
    return Countdown(Timings(PastTimings(**past), clock), 30, clock)


def time_until_due(countdown, clock):
    began = clock.now
    while not countdown.due():
        clock.now += 1
    return clock.now - began


@pytest.mark.parametrize(("step", "save"), [(0, 0), (2, 1), (600, 3), (1, 120)])
def test_the_stop_leaves_room_for_a_step_and_two_saves_and_little_more(clock, step, save):
    countdown = new_countdown(clock, longest_step=step, saves=[save / 2, save])
    countdown.set_limit("test", 14400)
    left = 14400 - time_until_due(countdown, clock)
    assert step + 2 * save < left <= 1.5 * step + 2 * save + 6
    assert countdown.due() == Notice("time limit", grace=left)


def test_the_first_limit_counts_and_each_can_be_changed(clock):
    countdown = new_countdown(clock)
    countdown.set_limit("a", 100)
    countdown.set_limit("b", 200, overtime=30)
    assert countdown.time_to_train() == 94
    countdown.set_limit("a", None)
    assert time_until_due(countdown, clock) == 194
    assert countdown.due().grace == 6 + 30


def test_a_short_limit_still_leaves_half_for_training(clock):
    countdown = new_countdown(clock, longest_step=600)
    countdown.set_limit("test", 800)
    assert time_until_due(countdown, clock) == 400


def test_a_limit_that_has_passed_still_gets_a_save(clock):
    countdown = new_countdown(clock, saves=[4])
    countdown.set_limit("test", -100)
    assert countdown.due().grace == 14


def test_a_suspension_stops_the_schedulers_clock_and_no_other(clock):
    timings = Timings(PastTimings(), clock)
    countdown = Countdown(timings, 30, clock)
    countdown.set_limit("scheduler", 100, pauses=True)
    countdown.set_limit("setting", 2000)
    clock.now += 1000
    timings.sample(0)
    assert countdown.time_to_train() == 94
    countdown.set_limit("scheduler", None)
    assert countdown.time_to_train() == 994


def test_which_notices_are_long(clock):
    countdown = new_countdown(clock)
    for notice in (Notice("a"), Notice("b", grace=120), Notice("c", grace=3600, requeue=False)):
        assert not countdown.postpone(notice)
    assert not new_countdown(clock, saves=[100]).postpone(Notice("slow saves", grace=400))
    assert countdown.postpone(Notice("d", grace=3600))
    # A repeat of a long notice can bring its deadline forward, but cannot put it off.
    assert countdown.postpone(Notice("d", grace=200))
    assert countdown.postpone(Notice("d", grace=3600))
    assert time_until_due(countdown, clock) == 194
    assert countdown.withdraw("d")
    assert countdown.due() is None


def test_a_step_is_timed_without_the_first_saves_or_suspensions(clock):
    timings = Timings(PastTimings(), clock)

    def stay(point, seconds):
        for _ in range(seconds):
            timings.sample(point)
            clock.now += 1

    stay(0, 500)
    stay(1, 1)
    stay(2, 7)
    stay(3, 60)
    timings.restart_step()
    stay(3, 2)
    stay(4, 2)
    clock.now += 900  # The process uses no CPU time meanwhile, as if it were suspended.
    stay(4, 2)
    stay(5, 1)
    assert timings.step_s == 7


def attempts(*outcomes, hours=1, **save):
    """Return a history with one attempt for each outcome. None stands for a killed attempt."""
    lines = []
    for number, outcome in enumerate(outcomes, 1):
        head = {"attempt": number, "step": 0}
        lines.append(Event(kind="start", time=0, **head))
        lines.append(Event(kind="save", time=hours * 3600, details=save, **head))
        if outcome:
            lines.append(Event(kind="end", time=hours * 3600, details={"outcome": outcome}, **head))
    return History(events=lines)


def test_the_interval_follows_the_cost_of_a_save_and_the_rate_of_failures(clock):
    def interval(*outcomes, held=8):
        return Timings(
            PastTimings.of(attempts(*outcomes, held=held, seconds=held)), clock
        ).save_interval

    failing = ("failed", None, "cut short")
    assert interval(*failing) == math.sqrt(2 * 8 * 3600) - 8
    assert interval(*failing, held=2) == math.sqrt(2 * 2 * 3600) - 2
    # A preemption with a save loses nothing.
    assert interval(*["preempted"] * 3) == math.sqrt(2 * 8 * 4 * 3600) - 8
    assert interval() == 60
    assert Timings(PastTimings(holds=[0.01], saves=[20]), clock).save_interval == 200


def test_snapshots_pass_their_share_only_where_failures_cost_more(clock):
    def interval(*outcomes, hours=1):
        return Timings(PastTimings.of(attempts(*outcomes, hours=hours)), clock).snapshot_interval(
            2, 0.01
        )

    assert interval() == interval("preempted") == interval("failed", hours=100) == 200
    assert interval("failed", None) == math.sqrt(2 * 2 * 3600)
    assert interval("failed", hours=0) == 20
    handed_over = Timings(PastTimings(runtime_s=600, recoveries=10), clock)
    assert handed_over.snapshot_interval(2, 0.01) == math.sqrt(2 * 2 * 600)


@pytest.mark.parametrize(
    "value",
    ["long", None, -1, math.nan, math.inf, [1], True, 10**400],
    ids=lambda value: repr(value)[:8],
)
def test_nonsense_in_the_journal_is_not_remembered(value):
    past = PastTimings.of(attempts("preempted", seconds=value, held=value, longest_step=value))
    assert past == PastTimings(runtime_s=3600, saves=[], holds=[])


def slow_step(run):
    time.sleep(0.2)


def test_a_time_limit_stops_all_ranks_and_the_run_goes_on_exactly(launch, folder, tmp_path):
    def train_in(place, **settings):
        return launch(train, place, ranks=2, epochs=60, **settings)

    train_in(folder, time_limit="2s", each=slow_step).expect(75)
    assert events(folder, "notice")[0].details["reason"] == "time limit"
    assert events(folder, "end")[0].details["outcome"] == "preempted"
    assert train_in(folder).values == train_in(tmp_path / "alone").values
    assert trace(folder, 1) == trace(tmp_path / "alone", 1)


def slow_second_step(run):
    time.sleep(3.2 if run.steps == 1 else 0.01)


def until_warned(directory, save_every):
    def each(run):
        slow_second_step(run)
        if run.steps > 1 and findings(directory):
            (directory / "STOP").touch()

    count(directory, 10**9, each=each, grace=1, save_every=save_every)


@pytest.mark.parametrize("save_every", [None, 1])
def test_a_step_that_does_not_fit_is_reported_once_and_remembered(launch, folder, save_every):
    job = launch(until_warned, folder, save_every).expect(75)
    assert job.output.count("but grace is 1 s") == 1
    assert PastTimings.of(History(events=events(folder))).longest_step >= 2


@pytest.mark.parametrize(("grace", "warned"), [(30, True), (60, False)])
def test_the_timings_of_earlier_attempts_are_compared_with_the_grace(launch, folder, grace, warned):
    remember(folder, longest_step=10, seconds=20)
    launch(count, folder, grace=grace, each=after_a_look).expect(0)
    assert ("a step takes up to 10 s and a save 20 s" in findings(folder).get("fit", "")) == warned


def test_a_guess_is_no_ground_for_a_warning():
    guessed = Timings(PastTimings())
    guessed.checkpoint_bytes = 10**12
    assert guessed.stop_lead_s > 3600
    assert time_budget.check(guessed, 30) is None


def until_saved(directory, saves, **settings):
    def each(run):
        time.sleep(0.01)
        if len(events(directory, "save")) >= saves:
            (directory / "STOP").touch()

    timing._GUESSED_BYTES_PER_S = 1000
    timing._FIRST_SAVE_S = timing._LEAST_INTERVAL_S = 0.1
    timing._PRIOR_S = 0.001
    count(directory, 10**9, each=each, **settings)


def test_a_save_that_may_not_fit_is_timed_early(launch, folder):
    launch(until_saved, folder, 1, state={"large": torch.zeros(10_000)}).expect(75)
    assert events(folder, "save")[0].details["reason"] == "to time a save"


def test_auto_saves_and_records_what_a_save_costs(launch, folder):
    launch(until_saved, folder, 2, save_every=" Auto", grace="1h").expect(75)
    *periodic, last = (event.details for event in events(folder, "save"))
    assert [each["reason"] for each in periodic[:2]] == ["timer 1", "timer 2"]
    assert all(0 <= each["held"] <= each["seconds"] for each in periodic)
    assert last["held"] is None


class Maintenance:
    """A source whose long notice becomes a short one once the test has made the file `path`."""

    def __init__(self, path):
        self.path = path

    @reprieve.hookimpl
    def reprieve_poll_notice(self):
        return Notice("maintenance", grace=8 if self.path.exists() else 3600)


def test_a_long_notice_saves_once_trains_on_and_stops_before_its_end(launch, folder, tmp_path):
    plugins = [Maintenance(tmp_path / "soon")]
    job = launch(count, folder, 10**9, each=unhurried, ranks=2, plugins=plugins)
    [first] = wait_for(lambda: events(folder, "save"))
    (tmp_path / "soon").touch()
    job.expect(75)
    kinds = [event.kind for event in events(folder)][2:]
    assert kinds == ["deadline", "save", "notice", "save", "end", "requeue"]
    assert events(folder, "end")[0].step > first.step
    assert events(folder, "notice")[0].details["reason"] == "maintenance"
    assert len(checkpoints(folder)) == 2


class Queue:
    """A scheduler that reads the time left from a file, and logs each reading to another."""

    job = Job(scheduler="queue", job_id="7")

    def __init__(self, path):
        self.path = path

    @reprieve.hookimpl
    def reprieve_scheduler(self):
        return self

    def time_left(self):
        text = self.path.read_text()
        with Path(f"{self.path}.asked").open("a") as file:
            file.write(f"{text}\n")
        return float(text)  # This raises if the file is empty.

    def cause(self, notice):
        return None

    @reprieve.hookimpl
    def reprieve_requeue(self):
        return True


def asking_often(directory, path):
    from reprieve.runtime import sources

    sources._RAREST_ASK_S = 0
    count(directory, 10**9, each=unhurried, plugins=[Queue(path)])


def test_a_limit_that_is_changed_while_the_job_runs_counts(launch, folder, tmp_path):
    limit, asked = tmp_path / "limit", tmp_path / "limit.asked"
    limit.write_text(str(time_limit.LONG_S * 10))
    job = launch(asking_often, folder, limit)
    wait_for(asked.exists)
    limit.write_text("")
    wait_for(lambda: "\n\n" in asked.read_text(), "a question that fails")
    assert not events(folder, "notice")
    limit.write_text("0")
    job.expect(75)
    assert causes(folder) == ["timeout"]
    assert events(folder, "attempt")[0].details["scheduler"] == "queue"
