import sys
import threading

import pytest
import torch.distributed as dist

from broadcast_agreement import Broadcast
from checkpoint_files import flip
from command_requeue import Resubmit
from drain_source import Drain
from harness import checkpoints, events, hang, wait_for
from installed_plugins import install
from reprieve import Notice, ReprieveError, hookimpl
from reprieve.hooks import Plugins
from reprieve.runtime.startup import _BuiltIn
from stopping import Recorder, endless, started
from torch_writer import TorchFiles, TorchWriter
from training import count, note, trace, train


def test_the_example_source(launch, folder, tmp_path):
    job = launch(endless, folder, ranks=2, plugins=[Drain(tmp_path / "drain")])
    started(folder)
    (tmp_path / "drain").touch()
    job.expect(75)
    [notice] = events(folder, "notice")
    assert (notice.details["reason"], notice.details["grace"]) == ("node is draining", 60)


@pytest.mark.parametrize("signalled", [0, 2])
def test_the_example_agreement(launch, folder, tmp_path, signalled):
    options = {"ranks": 3, "plugins": [Broadcast()], "epochs": 20}
    launch(train, folder, simulate=f"TERM@2:{signalled}", **options).expect(75)
    alone = launch(train, tmp_path / "alone", ranks=3, epochs=20)
    assert launch(train, folder, **options).values == alone.values


def test_the_example_writer_gets_retention_and_fallback_from_the_core(launch, folder, tmp_path):
    options = {"plugins": [TorchFiles()], "save_every": 1, "keep": 2, "ranks": 2}
    launch(train, folder, simulate="TERM@4", **options).expect(75)
    assert checkpoints(folder) == ["step-00000003", "step-00000004"]
    assert "the writer 'torch.save'" in launch(train, folder, ranks=2).expect(1).output
    flip(folder / "step-00000004/rank-00001.pt")
    alone = launch(train, tmp_path / "alone", ranks=2)
    assert launch(train, folder, **options).values == alone.values
    assert events(folder, "start")[-1].step == 3


def test_a_run_can_move_to_another_writer(launch, folder):
    launch(count, folder, simulate="TERM@2").expect(75)
    assert launch(count, folder, plugins=[TorchFiles()]).value == 2


def test_the_example_backend_wins_over_later_ones(launch, folder, tmp_path):
    plugins = [Resubmit(["touch", tmp_path / "submitted"]), Recorder(folder)]
    assert (
        "; requeued" in launch(count, folder, simulate="TERM@2", plugins=plugins).expect(75).output
    )
    assert (tmp_path / "submitted").exists()
    assert not trace(folder)


class WithBarrier(TorchWriter):
    @hookimpl
    def reprieve_checkpoint_writer(self):
        return self

    def write(self, folder, stem, tensors):
        dist.barrier()
        return super().write(folder, stem, tensors)

    def state_dict(self):
        dist.barrier()
        return {}

    def load_state_dict(self, state):
        dist.barrier()


def test_a_save_may_hold_a_barrier_since_every_rank_calls_it(launch, folder):
    options = {"ranks": 3, "plugins": [WithBarrier()], "state": {"x": WithBarrier()}}
    launch(count, folder, simulate="TERM@2", **options).expect(75)
    launch(count, folder, **options).expect(0)


class Broken:
    @hookimpl
    def reprieve_poll_notice(self):
        raise OSError("no route")

    @hookimpl
    def reprieve_on_transition(self):
        sys.exit(0)

    @hookimpl
    def reprieve_on_event(self, event):
        raise KeyError(event.kind)

    @hookimpl
    def reprieve_requeue(self):
        raise RuntimeError("the queue is down")


class Stuck:
    @hookimpl
    def reprieve_poll_notice(self):
        hang()


def test_broken_and_slow_plugins_cost_nothing(launch, folder, tmp_path):
    job = launch(endless, folder, plugins=[Stuck(), Broken(), Drain(tmp_path / "drain")])
    wait_for(lambda: "no route" in job.output)
    (tmp_path / "drain").touch()
    job.expect(75)
    assert events(folder, "end")[0].details["outcome"] == "preempted"
    assert job.output.count("Broken.reprieve_on_event raised") == 1
    assert "not requeued: RuntimeError: the queue is down" in job.output


class StuckRequeue:
    @hookimpl
    def reprieve_requeue(self):
        hang()


def test_a_requeue_that_hangs_does_not_hold_the_exit(launch, folder):
    launch(count, folder, ranks=2, simulate="TERM@2", grace=5, plugins=[StuckRequeue()]).expect(75)


class Rebalance:
    polls = 0

    @hookimpl
    def reprieve_poll_notice(self):
        assert threading.current_thread() is not threading.main_thread()
        self.polls += 1
        return Notice("rebalance", stop=False) if self.polls <= 3 else Notice("enough")


def test_a_lasting_request_to_save_is_one_request(launch, folder):
    launch(endless, folder, plugins=[Rebalance()]).expect(75)
    assert [event.details["reason"] for event in events(folder, "save")] == ["rebalance", "enough"]


class Diary:
    def __init__(self, directory):
        self.directory = directory

    @hookimpl
    def reprieve_on_event(self, event):
        note(self.directory, event.kind, event.step)


def test_an_observer_sees_what_the_journal_gets_and_nothing_on_quiet_steps(launch, folder):
    launch(count, folder, 50, plugins=[Diary(folder)]).expect(0)
    assert trace(folder) == [["attempt", 0], ["start", 0], ["save", 50], ["end", 50]]
    assert trace(folder) == [[event.kind, event.step] for event in events(folder)]


class Misspelt:
    @hookimpl
    def reprieve_pol_notice(self): ...


class Unmarked:
    def reprieve_requeue(self): ...


class WrongArgument:
    @hookimpl
    def reprieve_requeue(self, jobs): ...


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        (Misspelt(), "Misspelt has reprieve_pol_notice.*did you mean reprieve_poll_notice"),
        (Unmarked(), "add @reprieve.hookimpl"),
        (WrongArgument(), "(?s)WrongArgument.*jobs"),
        (Drain, "pass an instance"),
        (object(), "has no hooks"),
    ],
)
def test_a_bad_plugin_is_refused_by_name(plugin, message):
    with pytest.raises(ReprieveError, match=message):
        Plugins([plugin])


class NoWriter:
    @hookimpl
    def reprieve_checkpoint_writer(self):
        return "safetensors"


def test_a_hook_that_returns_the_wrong_thing_fails_at_start_up(launch, folder):
    assert "which has no name" in launch(count, folder, plugins=[NoWriter()]).expect(1).output


def test_installed_plugins_come_between_the_users_and_the_built_ins(tmp_path, monkeypatch):
    class Answers:
        @hookimpl
        def reprieve_checkpoint_writer(self):
            return self

    built_in = _BuiltIn(None, None, None)

    def writer(given):
        plugins = Plugins(given)
        plugins.add(built_in)
        return plugins.hook.reprieve_checkpoint_writer(settings=None)

    install(tmp_path, "torch_writer:TorchFiles")
    monkeypatch.syspath_prepend(tmp_path)
    assert isinstance(writer([]), TorchWriter)
    assert isinstance(writer([Answers()]), Answers)


def test_an_installed_plugin_that_cannot_load_is_named(tmp_path, monkeypatch):
    install(tmp_path, "no_such_module")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ReprieveError, match=r"'site' \(no_such_module\) cannot be loaded"):
        Plugins([])


@pytest.mark.parametrize("style", ["wrapper", "hookwrapper"])
def test_a_wrapper_that_would_never_run_is_refused(style):
    class Observer:
        @hookimpl(**{style: True})
        def reprieve_on_event(self, event):
            return (yield)

    with pytest.raises(ReprieveError, match=r"Observer\.reprieve_on_event is a wrapper"):
        Plugins([Observer()])
