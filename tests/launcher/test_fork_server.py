"""A worker that is forked from the standby is quick to start, and otherwise like a new one."""

import json

import pytest

FRESH = """
import json, os, pathlib, random, sys, time

warm = "numpy" in sys.modules
import numpy, datasets as own
sys.stdout.reconfigure(encoding="utf-8")
said = [warm, own.PID == os.getpid(), random.random(), numpy.random.rand()]
with open("said", "a") as file:
    print(json.dumps(said), file=file)
if len(pathlib.Path("said").read_text().splitlines()) < 3:
    while "mtrand" not in pathlib.Path(f"/proc/{os.getppid()}/maps").read_text():
        time.sleep(0.05)
    exit(1)
"""
OWN = """
import os
PID = os.getpid()
"""


def test_a_restarted_worker_has_its_libraries_and_is_otherwise_new(run, script, tmp_path):
    script(OWN, "datasets.py")
    run(script(FRESH)).expect(0)
    warm, own, *drawn = zip(
        *map(json.loads, (tmp_path / "said").read_text().splitlines()), strict=True
    )
    assert (warm, own) == ((False, True, True), (True, True, True))
    assert [len(set(values)) for values in drawn] == [3, 3]


LIBRARY = """
import logging, multiprocessing, os, threading, time
SEEN = os.environ.get("CHOICE"), os.environ["RANK"], logging.root.hasHandlers()
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
if os.environ.get("THREAD"):
    threading.Thread(target=time.sleep, args=(1000,), daemon=True).start()
with open(f"imported-{os.environ['RANK']}", "a") as file:
    print(os.getpid(), file=file)
"""
USES = """
import logging, os, pathlib, sys, time
logging.basicConfig(filename="log")
rank, warm, leaked = os.environ["RANK"], "timm" in sys.modules, "CHOICE" in os.environ
os.environ["CHOICE"] = "early"
import timm
os.environ["CHOICE"] = "late"
assert sys.modules["__mp_main__"] is sys.modules["__main__"] and os.path.exists("log")
assert os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] and len(logging.root.handlers) == 1
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    while sum(len(p.read_text().split()) for p in pathlib.Path().glob("imported-*")) < 4:
        time.sleep(0.05)
    exit(1)
pathlib.Path(f"said-{rank}").write_text(str([warm, leaked, *timm.SEEN]))
"""


@pytest.mark.parametrize("thread", ["", "1"])
def test_a_library_is_imported_with_the_environment_that_the_script_gave_it(
    run, script, tmp_path, thread
):
    (tmp_path / "site-packages").mkdir()
    script(LIBRARY, "site-packages/timm.py")
    run(
        "--nproc-per-node=2", script(USES), env={"THREAD": thread, "PYTHONPATH": "site-packages"}
    ).expect(0)
    for rank in "01":
        # A process that has a thread cannot be forked.
        assert (tmp_path / f"said-{rank}").read_text() == str(
            [not thread, False, "early", rank, True]
        )
