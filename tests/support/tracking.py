"""What the tests of the trackers share: a stand-in for wandb's server, jobs, and readers."""

import atexit
import gzip
import http.server
import json
import os
import threading
import time
from pathlib import Path

import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from harness import rank
from reprieve.plugins.wandb import transaction_log
from reprieve.plugins.wandb.step_axis import AXIS
from reprieve_torch import guard

KEY = "0123456789abcdef" * 2 + "0badc0de"


def isolated(monkeypatch, tmp_path):
    """Keep wandb offline, and away from the account of whoever runs the tests."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    # Nothing listens at this address.
    variables = {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": "http://127.0.0.1:1"}
    variables |= dict.fromkeys(["DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"], str(tmp_path))
    variables |= {"_DISABLE_STATS": "1", "_DISABLE_META": "1", "_SAVE_REQUIREMENTS": "0"}
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))


class Server(http.server.BaseHTTPRequestHandler):
    """Just enough of wandb's server to make a run, resume it, and add to its history."""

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


def online(monkeypatch):
    """Point wandb at the stand-in server, and yield what that server receives, by run id."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        server.runs = {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        yield server.runs
        server.shutdown()


class Offline:
    """The part of a run that one process has written to its `.wandb` file."""

    def __init__(self, path):
        self.id, self.records = path.stem[4:], list(transaction_log.read_head(path))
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
    """Read the files of all runs, oldest first. The file of a killed process may be empty."""
    paths = sorted(Path().rglob(pattern), key=lambda path: path.stat().st_mtime_ns)
    return [Offline(path) for path in paths if "latest-run" not in path.parts]


def column(rows, name=AXIS):
    return [row[name] for row in rows if name in row]


def exiting(job, *arguments, **options):
    """Run `job` and then its atexit hooks, which a forked process would skip."""
    atexit._clear()
    try:
        return job(*arguments, **options)
    finally:
        atexit._run_exitfuncs()


def logs(folder, where="inside", steps=6, each=lambda step: None, init=(), **settings):
    """A job that logs to wandb. It calls init "before" the guard, "inside" it, or "never"."""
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
        if handle:
            # If either of these raised, the error would replace the job's exit status.
            handle.summary["left"] = wandb.config["lr"]
            wandb.log({})
    return handle and handle.id


def curve(folder, tag):
    """Return the steps of the points that TensorBoard would draw."""
    reader = EventAccumulator(str(folder), tensor_size_guidance={"scalars": 0}).Reload()
    return [event.step for event in reader.Tensors(tag)]


def boards():
    """Return the folders that hold TensorBoard's files."""
    return sorted({path.parent for path in Path().rglob("*tfevents*")})


def draws(folder, where, **settings):
    """A job that writes to TensorBoard, in folders that are named after the time."""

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
            train.flush()
            val.flush()
            run.step()
