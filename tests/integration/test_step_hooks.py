"""The hooks of an attempt's start, of the steps that a plugin asks for, and of its end."""

import contextlib
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

import reprieve
from conformance import JOBS
from harness import checkpoints, findings, rank, wait_for
from profiled import profiles, read, saved, steps_in
from training import count, note, trace


class Asking:
    """Asks for every third step, and saves at step 3."""

    def __init__(self, folder):
        self.name = f"{folder}-calls"

    @reprieve.hookimpl
    def reprieve_on_start(self, attempt, step):
        note(self.name, "start", attempt, step)

    @reprieve.hookimpl
    def reprieve_on_step(self, step, save):
        if step == 3:
            save()
        note(self.name, step, len(checkpoints(self.name.removesuffix("-calls"))))
        return step + 3 - step % 3 if step < 6 else None

    @reprieve.hookimpl
    def reprieve_on_end(self, outcome, error, step):
        note(self.name, outcome, type(error).__name__, step)


@pytest.mark.parametrize("job", JOBS.values(), ids=list(JOBS))
def test_hooks_and_a_window_with_a_notice_inside(job, launch, folder, tmp_path):
    options = {"profile_steps": "4-7", "profile_with": "torch, memory", "plugins": Asking(folder)}
    launch(job, folder, simulate="TERM@5", **options).expect(75)
    assert launch(job, folder, **options).value == launch(job, tmp_path / "plain").value
    assert trace(folder) == trace(tmp_path / "plain")
    assert trace(f"{folder}-calls") == [
        *(["start", 1, 0], [0, 0], [3, 1], ["preempted", "Preempted", 5]),
        *(["start", 2, 5], [5, 2], [6, 2], ["finished", "NoneType", 9]),
    ]
    assert saved(folder) == [3, 5, 7, 9]
    assert steps_in(read(folder, "4-5.attempt-1.pt.trace.json")) == [4, 5]
    second = read(folder, "6-7.attempt-2.pt.trace.json")
    assert steps_in(second) == [6, 7]
    assert any(event["name"] == "aten::addmm" for event in second["traceEvents"])
    allocations = read(folder, "6-7.attempt-2.memory.json")["traceEvents"]
    assert {event["step"] for event in allocations} >= {6, 7}
    assert len(profiles(folder)) == 4
    assert "profile" not in findings(folder)


class Faulty:
    @reprieve.hookimpl
    def reprieve_on_start(self):
        raise KeyError("at the start")

    @reprieve.hookimpl
    def reprieve_on_step(self, step):
        return 2 // (2 - step) + 1

    @reprieve.hookimpl
    def reprieve_on_end(self):
        sys.exit("at the end")


class Backward:
    @reprieve.hookimpl
    def reprieve_on_step(self, step, save):
        self.save = save
        return 1


def with_faulty_plugins(folder):
    late = Backward()
    count(folder, plugins=[Faulty(), late], each=lambda _: late.save())


def test_a_plugins_mistakes_only_warn(launch, folder):
    output = launch(with_faulty_plugins, folder).expect(0).output
    for words in ("KeyError", "ZeroDivisionError", "at the end", "returned 1 at step 1"):
        assert words in output
    assert saved(folder) == [6]


class Swallowing:
    @reprieve.hookimpl
    def reprieve_on_step(self, step, save):
        if step == 2:
            signal.raise_signal(signal.SIGTERM)
            with contextlib.suppress(BaseException):
                save()
        return step + 2


def test_a_stop_inside_a_plugins_save_cannot_be_swallowed(launch, folder):
    launch(count, folder, plugins=Swallowing()).expect(75)
    assert saved(folder) == [2]


def test_nothing_is_even_imported_when_off(launch, folder):
    # The job is given as text. To find a function, it would import this module and its imports.
    code = f"from training import *; import sys; count({str(folder)!r}); print(sys.modules.keys())"
    output = launch(exec, code, {}).expect(0).output
    assert "reprieve.plugins.registry" in output
    assert "reprieve.plugins.profiling" not in output


class Lingering:
    def __init__(self, folder):
        self.folder = folder

    @reprieve.hookimpl
    def reprieve_on_end(self):
        if rank() == 0:
            Path(f"{self.folder}.ended").touch()
        else:
            wait_for(Path(f"{self.folder}.ended").exists)
            time.sleep(0.5)
            Path(f"{self.folder}.written").touch()


def leaving(folder):
    # Rank 0 waits a little for the other ranks in any case, as it may host their store.
    with mock.patch("reprieve.runtime.rank_sync.RankSync.close"), pytest.raises(reprieve.Preempted):
        count(folder, plugins=Lingering(folder), simulate="TERM@2")
    written = Path(f"{folder}.written").exists()
    torch.distributed.barrier()
    return written


def test_no_rank_leaves_while_another_writes(launch, folder):
    assert launch(leaving, folder, ranks=2).values == [True, True]


SLOW = """
    import os, time, torch, reprieve
    from pathlib import Path
    from reprieve_torch import guard

    class Slow:
        @reprieve.hookimpl
        def reprieve_on_step(self, step):
            time.sleep(2.5 if step == 2 else 0)
            return {0: 2, 2: 4}.get(step)

        @reprieve.hookimpl
        def reprieve_on_end(self, outcome):
            time.sleep(1)
            Path("written").write_text(outcome)

    torch.distributed.init_process_group("gloo")
    first = torch.distributed.get_rank() == 0
    with guard("run", {"x": torch.zeros(1)}, plugins=[Slow()] if first else []) as run:
        while True:
            torch.distributed.barrier()
            if run.steps == 4 and not first:
                os._exit(7)
            if run.steps == 4:
                torch.distributed.barrier()
            run.step()
"""


def test_the_launcher_allows_for_a_plugin_and_lets_it_write_after_a_crash(run, script, tmp_path):
    flags = ["--nproc-per-node=2", "--step-timeout=1.5s", "--max-restarts=0", "--no-standby"]
    run(*flags, script(SLOW)).expect(7)
    assert (tmp_path / "written").read_text() == "failed"
