"""A guard on a system that lacks `/proc`, or POSIX signals, says so and resumes all the same."""

import subprocess
import sys

import pytest

from harness import events

JOB = """
import pathlib, sys, torch
from torch.utils.data import DataLoader
{prepare}
from reprieve_torch import guard

total = torch.zeros(1 << 20)
for stop_at in (3, None):
    total.zero_()
    try:
        with guard(sys.argv[1], {{"total": total}}, save_every=2) as run:
            loader = run.loader(DataLoader(range(4), shuffle=True))
            for batch in loader.cycle(steps=10**9 if stop_at else (run.steps // 4 + 1) * 4):
                total += batch
                if run.steps == stop_at:
                    pathlib.Path(sys.argv[1], "STOP").touch()
                run.step()
    except SystemExit as stop:
        assert stop.code == 75
assert total[-1] == run.steps / 4 * 6

from reprieve.cli import main
main(["run", "job.py"])
"""
# What Python lacks on Windows. torch has been imported by then, as it would be for that system.
AS_ON_WINDOWS = """
import enum, mmap, os, signal, torch._dynamo
there = {"SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM"}
kept = {each.name: each.value for each in signal.Signals if each.name in there}
gone = [name for name in signal.Signals.__members__ if name not in there]
signal.Signals = enum.IntEnum("Signals", kept)
for module, names in (
    (signal, [*gone, "pthread_sigmask", "sigwait", "SIG_BLOCK"]),
    (os, ["fork", "register_at_fork", "pread", "pwrite", "killpg", "getuid", "uname", "sysconf"]),
    (mmap, ["MAP_PRIVATE", "MAP_ANONYMOUS", "MADV_HUGEPAGE"]),
):
    for name in names:
        delattr(module, name)
sys.modules["fcntl"] = sys.modules["termios"] = None
"""
HIDE_PROC = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh"]


@pytest.mark.parametrize("lack", ["/proc", "POSIX signals"])
def test_a_guard_degrades_and_the_launcher_refuses(folder, lack):
    before = HIDE_PROC if lack == "/proc" else []
    if subprocess.run([*before, "true"], capture_output=True).returncode:
        pytest.skip("hiding /proc needs root")
    if before and subprocess.run([*before, sys.executable, "-c", "import torch"]).returncode:
        pytest.skip("this build of torch needs /proc itself")
    code = JOB.format(prepare="" if before else AS_ON_WINDOWS)
    done = subprocess.run([*before, sys.executable, "-c", code, folder], stderr=-1, text=True)
    assert f"warning: this system has no {lack}, so" in done.stderr
    assert done.stderr.endswith(f"Error: this system has no {lack}; use torchrun there\n"), (
        done.stderr
    )
    assert [event.details["outcome"] for event in events(folder, "end")] == [
        "preempted",
        "finished",
    ]
