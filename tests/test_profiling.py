"""The profiling plugins, and the hooks that they stand on. A script stands in for nsys."""

import contextlib
import inspect
import json
import os
import pickle
import shutil
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from click.testing import CliRunner

import reprieve
import supervised
from harness import checkpoints, events, findings, hang, rank, wait_for, waiting
from reprieve.cli import main
from reprieve.plugins import memory, nsys, private, recording
from reprieve.storage.disk import Disk
from reprieve.storage.places import storage_at
from test_conformance import JOBS
from training import count, note, trace, train


def profiles(folder):
    return sorted(path.name for path in Path(folder).glob("profiles/*"))


def read(folder, pattern):
    [path] = Path(folder).glob(f"profiles/*{pattern}")
    return json.loads(path.read_text())


def steps_in(record):
    names = (event["name"] for event in record["traceEvents"])
    return sorted({int(name.split("#")[1]) for name in names if name.startswith("ProfilerStep#")})


def saved(folder):
    return [event.step for event in events(folder, "save")]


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
    said = launch(with_faulty_plugins, folder).expect(0).output
    for words in ("KeyError", "ZeroDivisionError", "at the end", "returned 1 at step 1"):
        assert words in said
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
    # As text: to find a function, the job would import this module and its imports.
    code = f"from training import *; import sys; count({str(folder)!r}); print(sys.modules.keys())"
    said = launch(exec, code, {}).expect(0).output
    assert "reprieve.plugins.choice" in said
    assert "reprieve.plugins.window" not in said


def test_chosen_ranks_shapes_and_one_save(launch, folder):
    options = {"profile_steps": 2, "profile_ranks": "1,5", "profile_with": "shapes"}
    launch(train, folder, ranks=2, epochs=1, save_every=2, **options).expect(0)
    assert profiles(folder) == ["rank-00001.steps-2-2.attempt-1.pt.trace.json"]
    assert any("Input Dims" in e.get("args", {}) for e in read(folder, "json")["traceEvents"])
    assert saved(folder) == [2, 3]
    assert "has rank 5, and the job's last is 1" in findings(folder)["profile"]


def exporting(folder, export, **options):
    with mock.patch.object(torch.profiler.profile, "export_chrome_trace", export):
        count(folder, profile_steps="2-3", **options)


def stuck(_, path):
    Path(path).write_text("{")
    signal.raise_signal(signal.SIGTERM)
    hang()


def test_a_notice_during_an_export_that_never_ends_loses_no_step(launch, folder):
    launch(exporting, folder, stuck, grace=1).expect(75)
    assert events(folder, "end")[0].details["steps_lost"] == 0
    assert launch(count, folder).value == 3
    assert not profiles(folder)
    assert not list(folder.glob(".work-*"))


def broken(*_):
    raise RuntimeError("no CUPTI")


def failing_to_start(folder):
    with mock.patch.object(torch.profiler.profile, "start", broken):
        count(folder, profile_steps="2-3", profile_with="torch, memory")


def test_a_failing_profiler_only_warns(launch, tmp_path):
    assert "no CUPTI" in launch(exporting, tmp_path / "a", broken).expect(0).output
    assert "no CUPTI" in launch(failing_to_start, tmp_path / "b").expect(0).output


def on_a_full_disk(folder):
    def export(_, path):
        Path(path).write_text("{}")
        Disk.free_bytes = lambda _: 10 if Path(path).exists() else 1 << 30

    exporting(folder, export)


def test_a_profile_does_not_take_a_checkpoints_room(launch, folder):
    assert "the room for a checkpoint" in launch(on_a_full_disk, folder).expect(0).output
    assert (profiles(folder), saved(folder)) == ([], [3, 6])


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
    # Rank 0 waits a little for its peers in any case, as it may host their store.
    with mock.patch("reprieve.peers.Peers.close"), pytest.raises(reprieve.Preempted):
        count(folder, plugins=Lingering(folder), simulate="TERM@2")
    written = Path(f"{folder}.written").exists()
    torch.distributed.barrier()
    return written


def test_no_rank_leaves_while_another_writes(launch, folder):
    assert launch(leaving, folder, ranks=2).values == [True, True]


def beside_its_own(folder, begin, end, warmup=0):
    schedule = torch.profiler.schedule(wait=0, warmup=warmup, active=9) if warmup else None
    own = torch.profiler.profile(schedule=schedule)

    def each(run):
        if run.steps + 1 == begin:
            own.start()
        torch.ones(2).sum()
        if run.steps + 1 == end:
            own.stop()
            own.export_chrome_trace(f"{folder}.json")
        elif begin <= run.steps + 1 < end:
            own.step()

    count(folder, each=each, profile_steps="2-4")
    return "aten::sum" in Path(f"{folder}.json").read_text()


@pytest.mark.parametrize(
    ("own", "left"), [((3, 3), [2, 3]), ((3, 5), [2, 3]), ((1, 5), []), ((1, 6, 3), [])]
)
def test_the_scripts_own_profiler_has_the_right_of_way(launch, folder, own, left):
    job = launch(beside_its_own, folder, *own)
    assert job.value
    assert "turn one off" in job.output
    assert steps_in(read(folder, "2-3.*")) == left if left else not profiles(folder)


def from_a_thread(run):
    def profile():
        with torch.profiler.profile():
            torch.ones(2)

    if run.steps == 2:
        thread = threading.Thread(target=profile)
        thread.start()
        thread.join()


def test_a_profiler_on_another_thread_costs_only_the_profile(launch, folder):
    job = launch(count, folder, each=from_a_thread, profile_steps="2-4").expect(0)
    assert "the profile is lost in step 3" in job.output


KEPT = []


def greedy(run):
    KEPT.append(torch.ones(1000 * (run.steps + 1)))
    if run.steps == 4:
        try:
            torch.empty(1 << 60, dtype=torch.uint8)
        except RuntimeError as error:
            raise ValueError("in the model") from error


@pytest.mark.parametrize(
    ("steps", "name", "sizes"),
    [
        ("4-6", "4-5", [16000, 20000]),
        (None, "1-5", [4000, 8000, 12000, 16000, 20000]),
        ("6-6", "5-5", []),
        ("1-1", "5-5", []),
    ],
    ids=["inside", "no window", "before", "after"],
)
def test_out_of_memory(launch, folder, steps, name, sizes):
    launch(count, folder, each=greedy, profile_steps=steps, profile_with="memory").expect(1)
    record = read(folder, f"steps-{name}.attempt-1.memory.json")
    ones = [event for event in record["traceEvents"] if "aten::ones" in event["ops"]]
    assert [event["bytes"] for event in ones] == sizes
    assert not ones or ones[-1]["args"]["allocated"] >= sum(sizes)
    assert record["largest_tensors"][0]["shape"] == [5000]


def test_with_no_window_a_preemption_leaves_the_newest_memory_record(launch, folder):
    launch(count, folder, 200, profile_with="memory", simulate="TERM@120").expect(75)
    assert profiles(folder) == ["rank-00000.steps-51-120.attempt-1.memory.json"]
    assert read(folder, "json")["traceEvents"]


def test_a_profile_goes_to_an_object_store(launch):
    names, text = launch(in_a_bucket, "memory://bucket/run").value
    assert names == ["rank-00000.steps-2-3.attempt-1.pt.trace.json"]
    assert steps_in(json.loads(text)) == [2, 3]


def in_a_bucket(url):
    count(url, profile_steps="2-3")
    names = storage_at(url).names("profiles")
    return names, storage_at(url).read(f"profiles/{names[0]}")


def by_hand(module, folder, **settings):
    """The calls of an attempt of four steps, for the parts that would need a GPU."""
    plugin = module.Plugin(reprieve.Settings(directory=folder, profile_steps="2-3", **settings))
    plugin.reprieve_on_start(reprieve.Job(), 1)
    step = 0
    while step is not None:
        step = plugin.reprieve_on_step(step, lambda: None)
    plugin.reprieve_on_end("finished", None, 4)


def under_nsys(folder):
    folder.mkdir()
    calls = mock.Mock()
    with (
        mock.patch.dict(os.environ, _REPRIEVE_NSYS_REPORT="/logs/report"),
        mock.patch.multiple(torch.cuda, is_available=lambda: True, synchronize=lambda: None),
        mock.patch.multiple(torch.cuda.profiler, start=calls.start, stop=calls.stop),
        mock.patch.object(torch.autograd.profiler, "emit_nvtx", mock.MagicMock()) as emit,
    ):
        by_hand(nsys, folder, profile_with="nsys, shapes")
    emit.assert_called_once_with(record_shapes=True)
    emit.return_value.__exit__.assert_called_once()
    return [call[0] for call in calls.mock_calls]


def test_the_window_drives_the_capture_range(launch, folder):
    assert launch(under_nsys, folder).value == ["start", "stop"]
    assert (folder / "profiles" / profiles(folder)[0]).read_text() == "/logs/report\n"


def with_cudas_history(folder):
    folder.mkdir()
    kept = [0]
    with (
        mock.patch.object(torch.cuda, "is_initialized", return_value=True),
        mock.patch.multiple(
            private,
            has_cuda_history=lambda: kept[-1] > 0,
            keep_cuda_history=kept.append,
            cuda_snapshot=lambda: {"entries": kept[-1]},
        ),
    ):
        by_hand(memory, folder, profile_with="memory")
    return kept


def test_cudas_history_is_kept_from_the_start_and_anew_in_the_window(launch, folder):
    assert launch(with_cudas_history, folder).value == [0, 100_000, 0, 1_000_000, 0]
    [path] = folder.glob("profiles/*steps-2-3.attempt-1.memory.pickle")
    assert pickle.loads(path.read_bytes()) == {"entries": 1_000_000}


def uses_private_parts():
    assert not private.is_profiling()
    started = []
    profiler = recording.kineto(memory=True)
    with private.before_any_profiler(lambda: started.append(1)), profiler:
        assert private.is_profiling()
        torch.empty(7, dtype=torch.uint8)
    assert len(started) == 2
    assert not private.is_profiling()
    assert ("[memory]", 7) in [event[2:] for event in private.events(profiler)]


def test_torchs_private_parts_are_as_they_were(launch):
    launch(uses_private_parts).expect(0)
    taken = inspect.signature(torch.cuda.memory._record_memory_history_impl).parameters
    assert {"enabled", "stacks", "max_entries"} <= taken.keys()
    inspect.signature(torch.cuda.memory._snapshot).bind()
    # A build for the CPU lacks the function itself.
    assert (
        "def _cuda_isHistoryEnabled("
        in Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
    )


@pytest.mark.parametrize(
    ("job", "options", "total"),
    [
        (train, {}, "about 9"),
        (train, {"loop": "cycle"}, "9"),
        (JOBS["accelerate"], {}, "about 9"),
        (JOBS["lightning"], {}, "about 9"),
        (JOBS["transformers"], {}, "about 9"),
    ],
    ids=["epochs", "cycle", "accelerate", "lightning", "transformers"],
)
def test_a_starting_guard_finds_a_window_past_the_end(launch, folder, job, options, total):
    launch(job, folder, profile_steps="10-12", simulate="TERM@1", **options).expect(75)
    assert f"begins after the run's last step, which is {total};" in findings(folder)["profile"]


def test_a_window_at_the_very_end_is_fine_after_a_resume(launch, folder):
    launch(train, folder, profile_steps="9", simulate="TERM@1").expect(75)
    launch(train, folder, profile_steps="9").expect(0)
    launch(train, folder, profile_steps="9").expect(0)
    assert profiles(folder) == ["rank-00000.steps-9-9.attempt-2.pt.trace.json"]
    assert "profile" not in findings(folder)


def doctor(*words, env=None):
    with mock.patch.dict(os.environ, env or {}), mock.patch("reprieve.checks.folder._BLOCKS", 1):
        result = CliRunner().invoke(main, ["doctor", "--json", *map(str, words)])
    found = json.loads(result.stdout)["findings"]
    return "\n".join(each["problem"] for each in found if each["check"] == "profile")


def test_a_window_that_a_run_missed(launch, folder):
    launch(count, folder, profile_steps="5-8").expect(0)
    assert steps_in(read(folder, "steps-5-6.*"))[:2] == [5, 6]
    assert "5-8 ends after the run's last step, which is 6" in findings(folder)["profile"]
    assert "1-2 is behind the run" in launch(count, folder, profile_steps="1-2").expect(0).output
    launch(count, folder).expect(0)
    assert "7-9 begins after the run's last step" in doctor(folder, "--profile-steps", "7-9")
    assert "is behind the run, which is at step 6" in doctor(folder, "--profile-steps", "3-4")
    assert not doctor(folder, "--profile-steps", "5-6")


def test_doctor_runs_a_command_to_find_its_last_step(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = """
        from reprieve_torch import guard
        with guard("run", {"history": {}}) as run:
            for _ in run.loader(range(3)).cycle(steps=30):
                run.step()
    """
    said = doctor("--profile-steps=40-50", "--", sys.executable, script(code))
    assert "40-50 begins after the run's last step, which is 30" in said


def test_doctor_checks_each_tool_that_is_on(tmp_path):
    nowhere = {"PATH": str(tmp_path), "PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    assert not doctor("--profile-steps", "1-5", env=nowhere)
    assert "not on PATH" in doctor("--profile-with", "nsys", env=nowhere)
    assert "cudaMallocAsync" in doctor("--profile-with", "memory", env=nowhere)
    assert "5000 steps" in doctor("--profile-steps", "1-5000")
    assert "has shapes" in doctor("--profile-steps", "1", "--profile-with", "memory,shapes")


# Like the real one, it gives the command a session of its own and no umask. A SIGTERM that is not
# blocked ends it with 0 and no report. It writes once the command has ended, and has its status.
STAND_IN = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
flags = [word for word in sys.argv[2:11] if word.startswith("--")]
if any("nonsense" in flag for flag in flags):
    sys.exit("Illegal --trace option-argument")
command = sys.argv[2 + len(flags) :]
status = subprocess.call(command, start_new_session=True, umask=0)
if command != ["true"]:
    time.sleep(0.3)
    with open(flags[-1].removeprefix("--output=") + ".nsys-rep", "x") as report:
        report.write(" ".join(flags))
sys.exit(128 - status if status < 0 else status)
"""


@pytest.fixture
def stand_in(command, script, tmp_path):
    return command("nsys", f'exec {sys.executable} -S {script(STAND_IN, "nsys.py")} "$@"')


def reports(tmp_path):
    return sorted(tmp_path.rglob("*.nsys-rep"))


def test_nsys_asked_for_in_the_script_alone(launch, folder, stand_in):
    launch(count, folder, profile_with="nsys", env=stand_in).expect(0)
    assert "reprieve run --profile-with nsys" in findings(folder)["profile"]
    assert "no window" in findings(folder)["profile"]


def test_a_signal_to_every_process_leaves_status_and_report(run, folder, stand_in, tmp_path):
    real = shutil.which("nsys")  # which writes no report without a GPU
    words = supervised.job(folder, ["wait", 0, 3], job="count")
    job = run("--profile-steps=2-5", "--profile-with=nsys", *words, env=None if real else stand_in)
    waiting(folder)
    family = supervised.family(job)
    for pid in [*family, job.processes[0].pid]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    job.expect(75)
    supervised.all_go(family)
    assert saved(folder) == [3]
    assert "profile" not in findings(folder)
    if not real:
        [report] = reports(tmp_path)
        assert "--trace=nvtx,cuda --capture-range=cudaProfilerApi" in report.read_text()


WAITS = """
    import os, signal, sys, time
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(print("told") or 75))
    rank, again = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
    open(f"ready-{rank}-{again}", "w").close()
    while not (rank == again == "0" and os.path.exists("ready-1-0")):
        time.sleep(0.01)
    sys.exit(3)
"""


def test_reports_outlive_a_crash_and_a_restart(run, script, stand_in, tmp_path):
    flags = ["--profile-with=nsys", "--profile-ranks=1", "--nsys-traces=cuda,cublas"]
    job = run("--nproc-per-node=2", "--log-dir=/dev/null", *flags, script(WAITS), env=stand_in)
    wait_for(lambda: len(list(tmp_path.glob("ready-?-1"))) == 2, "the restart")
    job.signal(signal.SIGUSR1)
    assert job.expect(75).output.count("told") == 2
    assert "rank 0 failed with status 3" in job.output
    stem = f"job-{job.processes[0].pid}_{socket.gethostname().replace('.', '-')}_rank-1"
    assert [path.stem for path in reports(tmp_path)] == [stem, f"{stem}_2"]
    assert (tmp_path / "ready-1-1").stat().st_mode == (tmp_path / "ready-0-1").stat().st_mode
    assert "--trace=cuda,cublas " in reports(tmp_path)[0].read_text()


@pytest.mark.parametrize("why", ["Illegal --trace", "not on PATH"])
def test_a_rank_runs_without_an_nsys_that_cannot(run, script, stand_in, tmp_path, why):
    env = stand_in if "Illegal" in why else {"PATH": str(tmp_path)}
    job = run("--profile-with=nsys", "--nsys-traces=nonsense", script("print('ran')"), env=env)
    assert why in job.expect(0).output
    assert "ran\n" in job.output


SLOW = """
    import os, time, torch, reprieve
    from pathlib import Path
    from reprieve_torch import guard

    class Slow:
        @reprieve.hookimpl
        def reprieve_on_step(self, step):
            time.sleep(2.5 * (step == 2))
            return {0: 2, 2: 4}.get(step)

        @reprieve.hookimpl
        def reprieve_on_end(self, outcome):
            time.sleep(1)
            Path("written").write_text(outcome)

    torch.distributed.init_process_group("gloo")
    first = torch.distributed.get_rank() == 0
    with guard("run", {"x": torch.zeros(1)}, plugins=[Slow()] * first) as run:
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
