"""Real wandb, offline or against a stand-in on loopback, and TensorBoard's own reader."""

import atexit
import contextlib
import gzip
import http.server
import json
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from click.testing import CliRunner
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import training
import with_accelerate
import with_lightning
import with_transformers
from harness import checkpoints, findings, rank
from reprieve import trial
from reprieve.cli import main
from reprieve.plugins import wandb_private
from reprieve.plugins.wandb import AXIS
from reprieve_torch import guard

KEY = "0123456789abcdef" * 2 + "0badc0de"


@pytest.fixture(autouse=True)
def apart(monkeypatch, tmp_path):
    """From the account of whoever runs the tests. Nothing listens at that address."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    own = {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": "http://127.0.0.1:1"}
    own |= dict.fromkeys(["DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"], str(tmp_path))
    own |= {"_DISABLE_STATS": "1", "_DISABLE_META": "1", "_SAVE_REQUIREMENTS": "0"}
    for name, value in own.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))


class Server(http.server.BaseHTTPRequestHandler):
    """As much of the service as it takes to make a run, resume it, and add to its history."""

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw)
        runs, data = self.server.runs, {}
        query, name = body.get("query", ""), (body.get("variables") or {}).get("name")
        if self.path.endswith("file_stream"):
            sent = runs[self.path.split("/")[-2]]
            lines = body.get("files", {}).get("wandb-history.jsonl", {}).get("content", ())
            sent["rows"] += map(json.loads, lines)
            sent["states"] += [key for key in ("preempting", "complete") if body.get(key)]
        elif "upsertBucket" in query and name:
            runs.setdefault(name, {"rows": [], "states": []})
            project = {"name": "tests", "entity": {"name": "nobody"}}
            data = {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        elif "RunResumeStatus" in query and name in runs:
            rows = runs[name]["rows"]
            bucket = {"id": name, "name": name, "historyLineCount": len(rows), "config": "{}"}
            bucket |= {"historyTail": json.dumps([json.dumps(row) for row in rows[-1:]])}
            bucket |= {"summaryMetrics": "{}", "eventsTail": "[]", "wandbConfig": '{"t": 1}'}
            data = {"model": {"bucket": bucket | {"eventsLineCount": 0, "logLineCount": 0}}}
        elif "createRunFiles" in query:
            data = {"createRunFiles": {"runID": "", "uploadHeaders": [], "files": []}}
        answer = json.dumps({"data": data}).encode()
        self.send_response(403 if b"refused" in raw else 200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass


@pytest.fixture
def online(monkeypatch):
    """What the stand-in has of each run."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        server.runs = {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        yield server.runs
        server.shutdown()


class Offline:
    """One process's part of a run, from its file."""

    def __init__(self, path):
        self.id, self.records = path.stem[4:], list(wandb_private.records(path))
        self.rows = [self._values(record.item) for record in self.of("history")]
        self.axes = {each.glob_name or each.name: each.step_metric for each in self.of("metric")}
        self.config = {}
        for record in [*(run.config for run in self.of("run")), *self.of("config")]:
            self.config |= self._values(record.update)
        self.ending = bool(self.of("preempting")), *(each.exit_code for each in self.of("exit"))

    def of(self, kind):
        return [getattr(record, kind) for record in self.records if record.HasField(kind)]

    @staticmethod
    def _values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def offline(pattern="run-*.wandb"):
    """Oldest first. A process that was killed may have written nothing."""
    paths = sorted(Path().rglob(pattern), key=lambda path: path.stat().st_mtime_ns)
    return [Offline(path) for path in paths if "latest-run" not in path.parts]


def column(rows, name=AXIS):
    return [row[name] for row in rows if name in row]


def service():
    return next(child for child in psutil.Process().children() if child.name() == "wandb-core")


def exiting(job, *arguments, **options):
    """With the hooks that run as a script exits, and that a forked job would skip."""
    atexit._clear()
    try:
        return job(*arguments, **options)
    finally:
        atexit._run_exitfuncs()


def logs(folder, where="inside", steps=6, each=lambda step: None, init=(), **settings):
    import wandb

    def start():
        handle = wandb.init(config={"lr": 0.1}, **dict(init))
        if where == "before":
            handle.define_metric("accuracy", step_metric="epoch")
        return handle, handle.log

    handle, log = start() if where == "before" else (None, lambda *_, **__: None)
    try:
        with guard(folder, {"total": torch.zeros(1)}, wandb=True, **settings) as run:
            if where == "inside":
                handle, log = start()
            while (step := run.steps + 1) <= steps:
                log({"loss": 1 / step}, step=step)
                if handle:
                    wandb.log({"rank": rank()}, step=step, commit=True)
                each(step)
                run.step()
    finally:
        if handle:  # neither may raise, or it would take the place of the exit status
            handle.summary["left"] = wandb.config["lr"]
            wandb.log({})
    return handle and handle.id


@pytest.mark.parametrize(("where", "ranks"), [("inside", 2), ("before", 1), ("never", 1)])
def test_three_restarts_use_one_id_on_rank_0_alone(launch, folder, where, ranks):
    def attempt(simulate=None):
        return launch(exiting, logs, folder, where, ranks=ranks, simulate=simulate)

    attempt("KILL@2").expect(-9)
    assert not checkpoints(folder)
    attempt("TERM@3").expect(75)
    attempt("TERM@5").expect(75)
    last = attempt().value
    known = json.loads((folder / "wandb.json").read_text())["id"]
    assert last == (None if where == "never" else known)
    assert [part.id for part in offline()] == [known] * 4
    *_, first, second, third = offline()
    assert [first.ending, second.ending, third.ending] == [(True, 75), (True, 75), (False, 0)]
    facts = third.config["reprieve"]
    assert (facts["attempt"], facts["first_step"], facts["job"]["world_size"]) == (4, 5, ranks)
    assert facts["settings"]["signals"] == ["SIGTERM", "SIGUSR1", "SIGUSR2"]
    if where != "never":
        rows = first.rows + second.rows + third.rows
        assert [(row[AXIS], row["rank"]) for row in rows if "loss" in row] == [
            (step, 0) for step in range(1, 7)
        ]
        assert third.config["lr"] == 0.1
        assert third.axes["loss" if where == "before" else "*"] == AXIS
    if where == "before":
        assert third.axes["accuracy"] == "epoch"
        assert "*" not in third.axes
        assert [column(stray.rows) for stray in offline("*.stray")] == [[]] * 3


def sends_all_at_15(step):
    import wandb

    if step == 15:
        wandb.finish()  # or the test would wait for the service's own timer


def test_steps_that_are_done_again_are_accepted(launch, folder, online):
    options = {"steps": 16, "save_every": 10}
    launch(logs, folder, each=sends_all_at_15, simulate="KILL@15", **options).expect(-9)
    job = launch(exiting, logs, folder, **options)
    assert list(online) == [job.value]
    rows = [row for row in online[job.value]["rows"] if "loss" in row]
    assert column(rows) == [*range(1, 16), *range(11, 17)]
    assert column(rows, "_step") == list(range(21))  # wandb's own, which may not go back
    assert offline()[-1].axes["*"] == AXIS


def mixes_steps(folder, on):
    import wandb

    with guard(folder / str(on), {}, wandb=on):
        wandb.init(id=f"own-{on}")
        for step, commit in [(3, None), (3, None), (None, None), (None, False), (7, False)]:
            wandb.log({f"{step} {commit}": 1}, step=step, commit=commit)
        wandb.log({"last": 1}, step=8)
    wandb.teardown()


def test_rows_are_put_together_as_wandb_would(launch, folder):
    for on in (False, True):
        launch(mixes_steps, folder, on).expect(0)
    plain, moved = (
        [(row[axis], {name for name in row if name[0] != "_"} - {axis}) for row in part.rows]
        for part, axis in zip(offline(), ["_step", AXIS], strict=True)
    )
    assert moved == plain
    assert [step for step, _ in plain] == [3, 4, 7, 8]


@pytest.mark.parametrize("where", ["before", "inside"])
def test_the_scripts_own_id_wins(launch, folder, where):
    folder.mkdir()
    (folder / "wandb.json").write_text('{"id": "older", "project": "", "entity": ""}')
    job = launch(exiting, logs, folder, where, init={"id": "mine"})
    assert [job.value] == [part.id for part in offline()] == ["mine"]
    assert "was older, and the script asks for mine" in job.output


def terminates_all(step):
    """As Slurm does. The step that is under way logs afterwards."""
    import wandb

    if step == 3:
        pid = service().pid
        for each in (pid, os.getpid()):
            os.kill(each, signal.SIGTERM)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        wandb.log({"late": 1}, step=4)


@pytest.mark.parametrize("mode", ["offline", "online"])
def test_a_notice_that_ends_the_service_too(launch, folder, request, mode):
    runs = request.getfixturevalue("online") if mode == "online" else None
    launch(exiting, logs, folder, each=terminates_all).expect(75)
    assert checkpoints(folder) == ["step-00000003"]
    if mode == "online":
        [sent] = runs.values()
        assert column(sent["rows"]) == [1, 2, 3, 4]
        assert sent["states"][-2:] == ["preempting", "complete"]
        files = [path for path in Path().rglob("*") if path.is_file()]
        assert [path for path in files if KEY.encode() in path.read_bytes()] == []
    else:
        first, second = offline()
        assert column(first.rows + second.rows) == [1, 2, 3, 4]
        assert (second.id, second.ending, second.axes["*"]) == (first.id, (True, 75), AXIS)


def logs_long_rows():
    import wandb

    with wandb.init() as handle:
        for size in range(0, 80_000, 4001):
            handle.log({"text": "x" * size})


def test_a_runs_file_is_read_from_either_end(launch):
    launch(exiting, logs_long_rows).expect(0)
    [part] = offline()
    assert list(map(len, column(part.rows, "text"))) == list(range(0, 80_000, 4001))
    [path] = Path("wandb").glob("offline-*/*.wandb")
    head, tail = (list(wandb_private.records(path, 200_000, last=last)) for last in (False, True))
    assert 2 < len(head) < len(part.records) > len(tail) > 2
    assert (head, tail) == (part.records[: len(head)], part.records[-len(tail) :])


def finishes(folder):
    import wandb

    with wandb.init() as handle:
        with guard(folder, {}, wandb=True):
            handle.log({}, step=2, commit=True)
            terminates_all(3)
        handle.log({"late": 2}, step=5)


def test_a_run_that_finishes_in_spite_of_that_goes_on_logging(launch, folder):
    launch(exiting, finishes, folder).expect(0)
    first, second = offline()
    assert column(first.rows + second.rows, "late") == [1, 2]
    assert (second.id, second.ending[1]) == (first.id, 0)


def freezes(step):
    if step == 2:
        Path("service").write_text(str(service().pid))
        service().suspend()
        assert not os.environ.get("CRASH")


@pytest.mark.parametrize(("crash", "status"), [("", 75), ("yes", 1)])
def test_a_frozen_service_does_not_hold_up_the_exit(launch, folder, crash, status):
    options = {"each": freezes, "simulate": "TERM@2", "grace": 4, "env": {"CRASH": crash}}
    try:
        job = launch(exiting, logs, folder, **options).expect(status)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(Path("service").read_text()), signal.SIGKILL)
    assert crash or (checkpoints(folder) and "run: wandb sync" in job.output)


def test_a_server_that_refuses_does_not_stop_the_job(launch, folder, online):
    job = launch(exiting, logs, folder, init={"project": "refused"}).expect(0)
    assert "so it is kept offline" in job.output
    assert column(offline()[-1].rows, "rank") == [0] * 6


def test_without_a_key_it_says_so_and_goes_on(launch, folder, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    launch(exiting, logs, folder).expect(0)
    assert "no API key" in findings(folder)["tracker"]
    assert column(offline()[0].rows, "loss") == [1 / step for step in range(1, 7)]


@pytest.mark.parametrize(
    ("env", "netrc", "problem"),
    [
        ({}, "elsewhere", "no API key"),
        ({}, "127.0.0.1:1", None),
        ({"WANDB_MODE": "offline"}, "elsewhere", None),
        ({"WANDB_API_KEY": KEY}, "elsewhere", None),
        ({"WANDB_API_KEY": KEY, "SBATCH_EXPORT": "NONE"}, "elsewhere", "export keeps"),
        ({"WANDB_API_KEY": KEY, "SBATCH_EXPORT": "NONE"}, "127.0.0.1:1", None),
    ],
)
def test_doctor_looks_for_the_key(env, netrc, problem):
    Path("netrc").write_text(f"machine {netrc} login user password {KEY}\n")
    env = {"WANDB_MODE": None, "REPRIEVE_WANDB": "", **env}
    said = CliRunner().invoke(main, ["doctor", "--wandb", "--json"], env=env).output
    found = [each["problem"] for each in json.loads(said)["findings"] if each["check"] == "tracker"]
    assert [problem in each for each in found] == [True] * bool(problem)
    assert KEY not in said


def test_the_key_is_in_no_script_and_no_manifest():
    def printed(words):
        words = f"submit --print {words} -- python train.py".split()
        return CliRunner().invoke(main, words, env={"WANDB_API_KEY": KEY}).stdout

    pod = "--scheduler kubernetes --image example/train:1"
    script, manifest = printed("--wandb"), printed(f"--wandb {pod}")
    assert "REPRIEVE_WANDB" in script
    assert KEY not in script + manifest
    [container] = list(yaml.safe_load_all(manifest))[1]["spec"]["template"]["spec"]["containers"]
    secret = {"secretKeyRef": {"name": "wandb", "key": "api-key", "optional": True}}
    assert {"name": "WANDB_API_KEY", "valueFrom": secret} in container["env"]
    assert "WANDB" not in printed(pod)


def test_the_launcher_hands_the_id_to_an_init_before_the_guard(run, script, folder, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    code = """
        import torch, wandb
        from reprieve_torch import guard

        wandb.init()
        with guard("run", {"total": torch.zeros(1)}, simulate="KILL@1") as run:
            run.step()
    """
    run("--wandb", "--max-restarts=1", script(code)).expect(0)
    assert len({part.id for part in offline("run-*.wandb*")}) == 1 < len(offline())
    assert "no API key" in findings(folder)["tracker"]
    assert not list(Path("wandb").glob(".reprieve-*"))


def curve(folder, tag):
    reader = EventAccumulator(str(folder), tensor_size_guidance={"scalars": 0}).Reload()
    return [event.step for event in reader.Tensors(tag)]


def boards():
    return sorted({path.parent for path in Path().rglob("*tfevents*")})


def draws(folder, where, **settings):
    def start():
        stamp = time.time_ns()
        return [SummaryWriter(f"boards/{stamp}/{name}") for name in ("train", "val")]

    writers = start() if where == "before" else None
    with guard(folder, {"total": torch.zeros(1)}, tensorboard=True, **settings) as run:
        train, val = writers or start()
        while (step := run.steps + 1) <= 16:
            train.add_scalar("from 0", 1.0, step - 1)
            train.add_scalar("by tokens", 1.0, step * 1000)
            train.add_scalars("pair", {"a": 1.0}, step)
            if step % 5 == 0:
                val.add_scalar("by epoch", 1.0, step // 5)
            train.flush(), val.flush()
            run.step()


@pytest.mark.parametrize("where", ["before", "inside"])
def test_one_folder_and_no_doubled_curve_on_any_axis(launch, folder, where):
    launch(draws, folder, where, save_every=10, simulate="KILL@15").expect(-9)
    launch(draws, folder, where, simulate="TERM@12").expect(75)
    launch(draws, folder, where).expect(0)
    train, pair, val = boards()
    assert curve(train, "from 0") == list(range(16))
    assert curve(train, "by tokens") == list(range(1000, 17000, 1000))
    assert curve(pair, "pair") == list(range(1, 17))
    assert curve(val, "by epoch") == [1, 2, 3]


def test_a_trial_touches_no_real_tracker(launch, folder, tmp_path, online):
    (scratch := tmp_path / "scratch").mkdir()
    env = {trial.VARIABLE: str(scratch)}
    launch(exiting, logs, folder, init={"mode": "online", "dir": "real"}, env=env).expect(0)
    (scratch / trial.RUN).rename(scratch / "first")
    launch(draws, folder, "before", env=env).expect(0)
    assert not online
    assert not list(folder.iterdir())
    written = [*Path().rglob("*.wandb"), *boards()]
    assert {path.parts[0] for path in written} == {"scratch"}


def under_lightning(folder, **settings):
    from lightning.pytorch import loggers

    both = [loggers.TensorBoardLogger("boards"), loggers.WandbLogger()]
    return with_lightning.train(
        folder, trainer={"logger": both, "log_every_n_steps": 1}, **settings
    )


def under_accelerate(folder, **settings):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, log_with=["wandb", "tensorboard"], project_dir="boards")
    accelerator.init_trackers("tests")

    def each(run):
        if accelerator.sync_gradients:  # the first batch of a step
            accelerator.log({"loss": 1.0}, step=run.steps)

    return with_accelerate.train(folder, each=each, **settings)


def under_transformers(folder, **settings):
    arguments = {"report_to": ["wandb", "tensorboard"] * ("wandb" in settings), "logging_steps": 1}
    return with_transformers.train(folder, arguments=arguments, **settings)


@pytest.mark.parametrize(
    ("job", "plain", "tag", "axis", "strays"),
    [
        (under_lightning, with_lightning.train, "loss_step", "trainer/global_step", 0),
        (under_accelerate, with_accelerate.train, "loss", AXIS, 2),
        (under_transformers, under_transformers, "train/loss", "train/global_step", 0),
    ],
    ids=["lightning", "accelerate", "transformers"],
)
def test_a_frameworks_own_trackers(launch, tmp_path, folder, job, plain, tag, axis, strays):
    options = {"wandb": True, "tensorboard": True, "epochs": 2}
    launch(job, folder, save_every=2, simulate="KILL@3", **options).expect(-9)
    launch(job, folder, simulate="TERM@4", **options).expect(75)
    resumed = launch(exiting, job, folder, **options).value
    assert resumed == launch(plain, tmp_path / "alone", epochs=2).value
    *_, second, third = parts = offline()
    assert (len(parts), len({part.id for part in parts})) == (3, 1)
    assert (second.ending, third.axes["*"], len(offline("*.stray"))) == ((True, 75), axis, strays)
    [board] = boards()
    drawn = curve(board, tag)
    assert drawn == list(range(drawn[0], drawn[0] + 6))
    assert [row[axis] for row in second.rows + third.rows if tag in row][-4:] == drawn[-4:]
    assert not list(Path("boards").rglob("version_1"))


def counts_twice(folder):
    import wandb

    handle = wandb.init()
    for simulate in ("TERM@2", None):
        with contextlib.suppress(SystemExit):
            training.count(
                folder, 4, each=lambda run: handle.log({}, run.steps), wandb=True, simulate=simulate
            )


def test_a_process_that_enters_the_guard_again(launch, folder):
    launch(exiting, counts_twice, folder).expect(0)
    first, second = offline()
    assert (first.id, column(first.rows), column(second.rows)) == (second.id, [0, 1], [2, 3])


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], ""),
        (["--export=NONE"], "keeps WANDB_API_KEY from a job"),
        (["--export=ALL,WANDB_API_KEY=hunter2"], "would be written"),
        (["--setup", "export WANDB_API_KEY='hunter2'"], "would be written"),
        (["--setup", "export WANDB_API_KEY=$(cat key)"], ""),
    ],
)
def test_submit_writes_no_key(tmp_path, words, said):
    env = {"WANDB_API_KEY": "hunter2", "WANDB_MODE": None, "NETRC": str(tmp_path / "none")}
    words = "submit", "--print", "--wandb", *words, "--", "python", "train.py"
    result = CliRunner(env=env).invoke(main, words)
    assert (said in result.stderr, bool(result.stderr)) == (True, bool(said))
    assert "hunter2" not in result.output
