"""Goodput: an undisturbed, unguarded run's time, over the time to the same step under SIGKILLs.

Usage: goodput.py [calm] [faults] [SECONDS]
A transformer of 3.3M parameters trains on two ranks, for about SECONDS (300) when left alone.
Every contender gets the same gaps between kills, which are exponential with a mean of 60 s. A peer
saves at the interval that Young's formula gives for the cost of its save, as measured beforehand.
"""

import contextlib
import itertools
import math
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

MEAN_GAP_S, SETTLED_S = 60, 45
JOB = Path(__file__).with_name("goodput_job.py")
TORCHRUN = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
LAUNCHERS = {"reprieve": ["-m", "reprieve", "run"]}
NAMES = {
    "bare": "Undisturbed and unguarded",
    "reprieve": "`reprieve run`",
    "guard": "A guard under torchrun",
    "save": "torchrun, `torch.save`",
    "async": "torchrun, `async_save`",
}


def gaps(seconds):
    """Evenly spread quantiles, shuffled: with so few, a random draw would decide the result."""
    count = max(1, round(seconds / MEAN_GAP_S))
    found = [-math.log(1 - (index + 0.5) / count) for index in range(count)]
    random.Random(0).shuffle(found)
    found = [gap * MEAN_GAP_S * count / sum(found) for gap in found]
    # From the middle of the first, so that all kills fall within the run.
    return [found[0] / 2, *found[1:]]


def read(place):
    """Rank 1's steps: each one's number, end and duration."""
    path = place / "steps"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [tuple(map(float, line.split())) for line in lines]


@contextlib.contextmanager
def started(kind, steps, every=0):
    flags = ["--standalone", "--nproc-per-node=2", "--max-restarts=99"]
    command = [sys.executable, *LAUNCHERS.get(kind, TORCHRUN), *flags, JOB, kind, steps, every]
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile() as log:
        with subprocess.Popen(list(map(str, command)), cwd=name, stdout=log, stderr=log) as process:
            yield process, Path(name)
        log.seek(0)
        assert not process.returncode, log.read().decode()[-3000:]


def run(kind, steps, every=0, kills=()):
    """Returns the time from the command to the last step, the steps, and the number of kills."""
    due = began = time.monotonic()
    killed = 0
    with started(kind, steps, every) as (process, place):
        for gap in kills:
            due += gap
            try:
                process.wait(max(0, due - time.monotonic()))
                break
            except subprocess.TimeoutExpired:
                pass
            # A kill that falls in a restart waits for there to be a rank.
            while process.poll() is None:
                try:
                    os.kill(int((place / "pid").read_text()), signal.SIGKILL)
                    (place / "pid").unlink()
                    killed += 1
                    break
                except (OSError, ValueError):
                    time.sleep(0.05)
        process.wait()
        done = read(place)
    return done[-1][1] - began, done, killed


def median_step(done):
    return statistics.median(row[2] for row in done)


def redone(done):
    return [round(a[0] - b[0] + 1) for a, b in itertools.pairwise(done) if b[0] <= a[0]]


def best_interval(kind, step_s):
    """In steps."""
    _, done, _ = run(kind, 70, 10)
    durations = [row[2] for row in done[10:]]
    quiet = statistics.median(d for index, d in enumerate(durations) if index % 10 in (6, 7, 8))
    cost = max(0.01, (sum(durations) - quiet * len(durations)) / 6)
    return cost, max(1, round(math.sqrt(2 * cost * MEAN_GAP_S) / step_s))


def faults(seconds, step_s):
    steps = round(seconds / step_s)
    results = {"bare": run("bare", steps)}
    for kind in ("reprieve", "save", "async"):
        cost, every = (0, 0) if kind == "reprieve" else best_interval(kind, step_s)
        if every:
            print(f"{NAMES[kind]}: a save costs {cost:.2f} s, so it comes every {every} steps")
        results[kind] = run(kind, steps, every, gaps(seconds))
        print(f"{NAMES[kind]}: steps done twice after each kill: {redone(results[kind][1])}")
    alone, done, _ = results["bare"]
    beside_steps = alone - steps * median_step(done)
    print("| | Seconds | Kills | Steps done twice | Median step, ms | Goodput | Lost, s |")
    for kind, (took, done, killed) in results.items():
        # At each run's own pace, since the machine's drifts from one to the next.
        lost = took - steps * median_step(done) - beside_steps
        cells = [f"{took:.1f}", killed, len(done) - steps, f"{median_step(done) * 1000:.0f}"]
        print(
            f"| {NAMES[kind]} | {' | '.join(map(str, cells))} | {alone / took:.1%} | {lost:.0f} |"
        )


def pin(process, core):
    with contextlib.suppress(psutil.Error):
        top = psutil.Process(process.pid)
        for each in (top, *top.children(recursive=True)):
            with contextlib.suppress(psutil.Error, OSError):
                for thread in each.threads():
                    os.sched_setaffinity(thread.id, {core})


def calm(seconds, step_s):
    """Both jobs at once, each on one core, and the two change cores every other second.

    From run to run a machine's speed drifts by more than is to be measured.
    """
    steps, cores = round(seconds / step_s / 2), sorted(os.sched_getaffinity(0))[:2]
    for kind in ("guard", "reprieve"):
        began = time.monotonic()
        with started("bare", steps) as bare, started(kind, steps) as ours:
            while all(process.poll() is None for process, _ in (bare, ours)):
                pin(bare[0], cores[0])
                pin(ours[0], cores[1])
                time.sleep(2)
                cores.reverse()
            # Up to the last step that both took while the other was still at work.
            rows = [read(place) for _, place in (bare, ours)]
        end = min(own[-1][1] for own in rows)
        last = min(sum(row[1] <= end for row in own) for own in rows) - 1
        first = sum(row[1] < began + SETTLED_S for row in rows[0])
        (a0, a1), (b0, b1) = ((own[first][1] - began, own[last][1] - began) for own in rows)
        cells = f"{a1:.1f} | {b1:.1f} | {a1 / b1:.2%} | {b0 - a0:.1f} | {(a1 - a0) / (b1 - b0):.2%}"
        print("| | Unguarded, s | Guarded, s | Goodput | Lost at the start, s | From then on |")
        print(f"| {NAMES[kind]} | {cells} |", flush=True)


def main(words):
    seconds = next((float(word) for word in words if word[0].isdigit()), 300)
    step_s = median_step(run("bare", 40)[1])
    for part in [part for part in (calm, faults) if part.__name__ in words] or (calm, faults):
        part(seconds, step_s)


if __name__ == "__main__":
    main(sys.argv[1:])
