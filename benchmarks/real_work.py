"""distilgpt2 on a real Slurm, through a crash, a hang, a preemption and a time limit.

Usage, as root: real_work.py [ADAPTER:stream|map ...]
`examples/finetune.py` is submitted to two nodes, exported, loaded with transformers, and compared
with the same job left alone.
"""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "tests/support"), str(ROOT / "tests")]

import conftest  # noqa: E402, F401  # for the tests' environment
import psutil  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

from harness import events, wait_for  # noqa: E402
from reprieve.checkpoint.disk import Disk  # noqa: E402
from reprieve.checkpoint.lock import read_progress  # noqa: E402
from slurm_cluster import Cluster  # noqa: E402

MODEL, STEPS = "distilbert/distilgpt2", 20
ADAPTERS = ("torch", "lightning", "accelerate", "transformers")


def submit(cluster, folder, adapter, data):
    script = [ROOT / "examples/finetune.py", folder, f"--adapter={adapter}", f"--steps={STEPS}"]
    run = ["reprieve", "run", "--step-timeout=40", *script, *["--stream"] * (data == "stream")]
    options = "--parsable", "--nodes=2", "--time=1h", "--lead=10m", "--exclusive"
    return cluster.run("reprieve", "submit", *options, "--", *run, cwd=folder.parent)


def rank_zero(folder, attempt):
    """Once that attempt has taken three steps, the last of them maybe after a save."""

    def is_training():
        starts = [event for event in events(folder, "start") if event.attempt == attempt]
        now = read_progress(Disk(folder)) or {}
        return starts and now.get("attempt") == attempt and now["step"] >= starts[0].step + 3

    wait_for(is_training, f"attempt {attempt}", 600, 0.2)
    return psutil.Process(events(folder, "attempt")[-1].details["pid"])


def weights(cluster, job, folder, adapter):
    assert cluster.end_of(job)["JobState"] == "COMPLETED"
    home, key = folder.with_suffix(".model"), ["--key=model/net"] * (adapter == "lightning")
    cluster.run("reprieve", "export", folder, home / "model.safetensors", *key)
    transformers.AutoConfig.from_pretrained(MODEL).save_pretrained(home)
    model, notes = transformers.AutoModelForCausalLM.from_pretrained(home, output_loading_info=True)
    assert not any(notes.values()), notes
    return model.state_dict()


def trial(cluster, place, adapter, data):
    alone, folder = place / "alone", place / "run"
    expected = weights(cluster, submit(cluster, alone, adapter, data), alone, adapter)
    began, job = time.monotonic(), submit(cluster, folder, adapter, data)
    rank_zero(folder, 1).kill()
    rank_zero(folder, 2).send_signal(signal.SIGSTOP)
    rank_zero(folder, 3)
    cluster.submit("-phigh", "-N2", "--wrap=true", cwd=place)
    rank_zero(folder, 4)
    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=9")
    wait_for(lambda: cluster.show(job)["Restarts"] == "2", "the requeue", 600, 0.5)
    wait_for(lambda: cluster.show(job)["JobState"] != "COMPLETING", "the attempt to end")
    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    found = weights(cluster, job, folder, adapter)
    met = [
        event.details.get("cause", event.kind)
        for event in events(folder)
        if event.kind in ("crash", "hang", "requeue")
    ]
    resumed = [event.step for event in events(folder, "start")[1:]]
    same = all(torch.equal(found[name], expected[name]) for name in expected)
    print(f"| {adapter} | {data} | {met} | {resumed} | {same} | {time.monotonic() - began:.0f} s |")
    return same


def main(words):
    chosen = [word.split(":") for word in words]
    results = []
    for adapter, data in chosen or [(a, d) for a in ADAPTERS for d in ("stream", "map")]:
        with Cluster() as cluster, tempfile.TemporaryDirectory() as name:
            del cluster.environ["MASTER_ADDR"], cluster.environ["MASTER_PORT"]
            cluster.environ |= {"REPRIEVE_SAVE_EVERY": "2", "REPRIEVE_KEEP": "1"}
            try:
                results.append(trial(cluster, Path(name), adapter, data))
            except BaseException:
                for log in Path(name).glob("slurm-*.out"):
                    print(log.read_text()[-4000:], file=sys.stderr)
                raise
    return not all(results)


if __name__ == "__main__":
    os.environ.setdefault("PYTEST_XDIST_WORKER", f"gw{20 + os.getpid() % 100}")  # its own ports
    sys.exit(main(sys.argv[1:]))
