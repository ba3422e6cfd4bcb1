import asyncio
import ctypes
import json
import logging
import multiprocessing
import os
import signal
import threading
import time

import pytest
import torch

import reprieve
from harness import checkpoints, events, hang, wait_for
from reprieve_torch import guard
from stopping import Recorder, SignalsWhile, at, endless, started, stuck
from torch_writer import TorchFiles
from training import count, note, trace


def raising(directory, number, step=3, **settings):
    return count(directory, each=at(step, signal.raise_signal, number), **settings)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2])
@pytest.mark.fast
def test_one_command_starts_resumes_and_then_does_nothing(launch, folder, number):
    job = launch(raising, folder, number).expect(75)
    assert f"{number.name}: saving and stopping within 30 s" in job.output
    assert launch(count, folder).value == 3
    before = checkpoints(folder)
    job = launch(count, folder)
    assert job.value == 6
    assert "already finished" in job.output
    assert checkpoints(folder) == before == ["step-00000003", "step-00000006"]
    assert [e.details["outcome"] for e in events(folder, "end")] == ["preempted", *["finished"] * 2]


def test_signals_and_exit_code_are_configurable(launch, folder, tmp_path):
    launch(raising, folder, signal.SIGHUP, signals="hup", exit_code=143).expect(143)
    launch(raising, tmp_path / "b", signal.SIGUSR1, signals="hup").expect(-signal.SIGUSR1)


def test_a_signal_from_outside(launch, folder):
    job = launch(endless, folder)
    started(folder)
    job.signal(signal.SIGTERM)
    job.expect(75)
    kinds = [event.kind for event in events(folder)]
    assert [kind for kind in kinds if kind != "save"] == [
        "attempt",
        "start",
        "notice",
        "end",
        "requeue",
    ]


def test_simulate_fires_once_per_run(launch, folder):
    env = {"REPRIEVE_SIMULATE": "SIGKILL@2, SIGTERM@4"}
    launch(count, folder, env=env).expect(-signal.SIGKILL)
    launch(count, folder, env=env).expect(75)
    assert launch(count, folder, env=env).value == 4


def test_simulate_refuses_a_rank_that_does_not_exist(launch, folder):
    assert "names rank 1" in launch(count, folder, simulate="TERM@1:1").expect(1).output


def late_signal(directory):
    with guard(directory, {}) as run:
        run.step()
        signal.raise_signal(signal.SIGTERM)
    return "went on"


def test_finishing_beats_a_notice(launch, folder):
    assert launch(late_signal, folder).value == "went on"
    assert not events(folder, "requeue")


def with_own_handler(directory):
    def own(number, frame):
        note(directory, number, checkpoints(directory))
        raise SystemExit(0)

    signal.signal(signal.SIGTERM, own)
    try:
        count(directory, each=at(2, lambda: [signal.raise_signal(signal.SIGTERM) for _ in "ab"]))
    finally:
        note(directory, signal.getsignal(signal.SIGTERM) is own)


def test_an_earlier_handler_runs_once_after_the_commit_and_is_put_back(launch, folder):
    launch(with_own_handler, folder).expect(75)
    assert trace(folder) == [[signal.SIGTERM, ["step-00000002"]], [True]]


def borrowed(directory, fail):
    def census():
        handlers = [signal.getsignal(number) for number in (2, 10, 12, 15)]
        start = multiprocessing.process.BaseProcess.start
        wait_for(lambda: threading.active_count() == 1, "threads to end", 10)
        return handlers, start, signal.set_wakeup_fd(-1), len(os.listdir("/proc/self/fd"))

    before = census()
    try:
        count(directory, each=at(2, lambda: 1 / 0) if fail else None)
    except ZeroDivisionError:
        assert fail
    return census() == before


@pytest.mark.parametrize("fail", [False, True])
def test_everything_borrowed_is_given_back(launch, folder, fail):
    assert launch(borrowed, folder, fail).value


def replaced(directory, from_c):
    from reprieve.util.log import log

    warned = threading.Event()
    log.addFilter(lambda record: "something replaced" not in record.msg or not warned.set())

    def each(run):
        if run.steps == 1:
            if from_c:
                ctypes.CDLL(None).signal(signal.SIGUSR1, ctypes.c_void_p(1))
            else:
                signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            assert warned.wait(60)
        if run.steps == 3:
            signal.raise_signal(signal.SIGUSR1)

    count(directory, each=each)


@pytest.mark.parametrize("from_c", [False, True])
def test_a_replaced_handler_is_noticed_and_taken_back(launch, folder, from_c):
    job = launch(replaced, folder, from_c).expect(75)
    assert job.output.count("something replaced the handler of SIGUSR1") == 1


def beside_asyncio(directory, first):
    loop = asyncio.new_event_loop()
    heard = loop.create_future()

    def listen():
        loop.add_signal_handler(signal.SIGHUP, heard.set_result, None)

    def each(run):
        if run.steps == 1:
            if not first:
                listen()  # this takes the wakeup fd away
            signal.raise_signal(signal.SIGHUP)
            loop.run_until_complete(asyncio.wait_for(heard, 60))
            signal.raise_signal(signal.SIGTERM)

    if first:
        listen()
    count(directory, each=each)


@pytest.mark.parametrize("first", [False, True])
def test_asyncio_and_the_guard_both_keep_their_signals(launch, folder, first):
    launch(beside_asyncio, folder, first).expect(75)
    assert checkpoints(folder) == ["step-00000002"]


def terminating_children(directory):
    def each(run):
        child = multiprocessing.Process(target=hang)
        child.start()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM

    return count(directory, 20, each=each)


def test_a_signal_to_a_forked_child_does_not_preempt_the_parent(launch, folder):
    launch(terminating_children, folder).expect(0)
    assert not events(folder, "notice")


@pytest.mark.fast
def test_ctrl_c_saves_and_stops_without_a_requeue(launch, folder):
    launch(raising, folder, signal.SIGINT, plugins=[Recorder(folder)]).expect(130)
    assert checkpoints(folder) == ["step-00000003"]
    assert not trace(folder)


@pytest.mark.parametrize("in_c", [False, True])
def test_a_second_ctrl_c_aborts(launch, folder, in_c):
    job = launch(stuck, folder, in_c)
    wait_for(lambda: trace(folder))
    # A press that follows within a tenth of a second counts as an echo, so keep pressing.
    wait_for(lambda: job.codes != [None] or job.signal(signal.SIGINT) or time.sleep(0.3))
    job.expect(130)
    assert checkpoints(folder) == ["step-00000002"]
    assert events(folder, "end")[0].details["outcome"] == "cut short"


def ignoring_ctrl_c(directory):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    return raising(directory, signal.SIGINT)


def test_a_background_job_goes_on_ignoring_ctrl_c(launch, folder):
    launch(ignoring_ctrl_c, folder).expect(0)


def signalled_again(directory, answer):
    try:
        raising(directory, signal.SIGUSR1, plugins=[Recorder(directory, answer)])
    finally:
        signal.raise_signal(signal.SIGTERM)


def test_the_sigterm_that_follows_a_requeue_is_ignored(launch, folder, tmp_path):
    launch(signalled_again, folder, True).expect(75)
    assert trace(folder) == [["requeue", "SIGUSR1", ["step-00000003"]]]
    launch(signalled_again, tmp_path / "declined", False).expect(-signal.SIGTERM)


@pytest.mark.parametrize("name", ["STOP", "stop"])
def test_save_and_stop_files(launch, folder, name):
    job = launch(endless, folder, plugins=[Recorder(folder)])
    started(folder)
    (folder / "save").write_text("the user's own file")
    for saves in (1, 2):
        (folder / "SAVE").touch()
        wait_for(lambda saves=saves: len(events(folder, "save")) == saves)
    (folder / name).touch()
    job.expect(75)
    assert {"STOP", "stop", "SAVE", "save"} & set(os.listdir(folder)) == {"save"}
    assert "STOP file asks for no further attempt" in job.output
    assert not trace(folder)


def in_a_thread(directory):
    thread = threading.Thread(target=endless, args=[directory])
    thread.start()
    thread.join()


def test_off_the_main_thread_a_stop_still_ends_the_process(launch, folder):
    job = launch(in_a_thread, folder)
    started(folder)
    (folder / "STOP").touch()
    assert job.expect(75).output.count("not on the main thread") == 1


def test_a_notice_while_loading_leaves_at_once_and_writes_nothing(launch, folder):
    launch(raising, folder, signal.SIGTERM, state={"x": SignalsWhile(None)}).expect(75)
    state = {"x": SignalsWhile("load_state_dict")}
    launch(count, folder, state=state, plugins=[Recorder(folder)]).expect(75)
    assert trace(folder) == [["requeue", "SIGTERM", ["step-00000003"]]]
    assert events(folder, "end")[-1].step == 3


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_notice_during_a_save_that_holds_training_needs_no_second_save(launch, folder, ranks):
    # The first two calls are the checks at start-up and after the first step.
    state = {"x": SignalsWhile("state_dict", after=2)}
    plugins = [Recorder(folder), TorchFiles()]
    launch(count, folder, ranks=ranks, state=state, save_every=2, plugins=plugins).expect(75)
    assert trace(folder) == [["requeue", "SIGTERM", ["step-00000002"]]]


def signalled_inside(directory, place):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def twice(*_):
        if run.steps == 2:
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGUSR1)

    class OnPrint:
        def __str__(self):
            return str(twice())

    if place == "backward":
        model.weight.register_hook(twice)
    if place == "optimizer":
        optimizer.register_step_pre_hook(twice)
    with guard(directory, {"model": model}, plugins=[Recorder(directory)]) as run:
        while run.steps < 5:
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            logging.getLogger("reprieve").info("%s", OnPrint() if place == "logging" else "")
            run.step()


@pytest.mark.parametrize("place", ["backward", "optimizer", "logging"])
def test_signals_at_a_bad_moment_give_one_checkpoint_and_one_requeue(launch, folder, place):
    launch(signalled_inside, folder, place).expect(75)
    [(_, _, saved)] = trace(folder)
    assert saved == ["step-00000003"]


def nested(directory):
    with guard(directory / "a", {}), guard(directory / "b", {}):
        pass


def test_guards_cannot_be_nested(launch, folder):
    assert "cannot be nested" in launch(nested, folder).expect(1).output


def without_a_terminal(directory):
    reading, writing = os.pipe()
    os.close(reading)
    os.dup2(writing, 2)
    try:
        raising(directory, signal.SIGTERM)
    except reprieve.Preempted as preempted:
        os._exit(preempted.code)


def test_a_closed_log_pipe_does_not_cost_the_checkpoint(launch, folder):
    launch(without_a_terminal, folder).expect(75)
    assert checkpoints(folder) == ["step-00000003"]


class ForksWhileLoading:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        if (child := os.fork()) == 0:
            raise SystemExit(0)
        os.waitpid(child, 0)


def holding_the_folder(directory):
    def each(run):
        assert not json.loads((directory / ".owner").read_text()).get("released")

    count(directory, state={"forks": ForksWhileLoading()}, each=each, simulate="TERM@2")


def test_a_child_that_is_forked_during_the_start_leaves_the_attempt_alone(launch, folder):
    launch(holding_the_folder, folder).expect(75)
    launch(holding_the_folder, folder).expect(0)
    assert [end.details["outcome"] for end in events(folder, "end")] == ["preempted", "finished"]
