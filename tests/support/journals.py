"""Journals that are written by hand, for histories too long or too broken to be run."""

import json
import random

from reprieve.checkpoint import journal

EPOCH = 1.8e9


def event(kind, at, attempt, step, **details):
    return {"kind": kind, "time": EPOCH + at, "attempt": attempt, "step": step, **details}


def save(at, attempt, step, seconds, held=None, reason="periodic"):
    sizes = {"bytes": 10**9, "written": 10**9}
    return event("save", at, attempt, step, seconds=seconds, held=held, reason=reason, **sizes)


def write(folder, lines):
    folder.mkdir(exist_ok=True)
    (folder / journal.FILE).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def known():
    """A step takes a second. Preempted, killed, hung with a snapshot, and finished."""
    hang = {"reason": "no progress for 60 s, the limit of --step-timeout", "rank": 1}
    hang["limit"] = 60
    beat = {"attempt": 2, "step": 190, "time": EPOCH + 1214}
    return [
        event("attempt", 8, 1, 0, age=8),
        event("start", 10, 1, 0, seconds=0),
        event("notice", 109, 1, 99, reason="SIGTERM", grace=30),
        save(120, 1, 100, 10, reason="SIGTERM"),
        event("end", 120, 1, 100, outcome="preempted", reason="SIGTERM", steps_lost=0),
        event("requeue", 120, 1, 100, done=True, cause="preemption"),
        event("attempt", 1115, 2, 0, age=5),
        event("start", 1122, 2, 100, seconds=7),
        save(1182, 2, 150, 10, held=2),
        event("attempt", 1250, 3, 0, age=6, previous=beat),
        event("start", 1254, 3, 150, seconds=4),
        event("hang", 1414, 3, 250, **hang, stacks=[[[1], ["in load"]], [[0, 2], ["in wait"]]]),
        save(1417, 3, 230, 3, reason="snapshot"),
        event("attempt", 1418, 4, 0, age=174),
        event("start", 1420, 4, 230, seconds=2),
        save(1500, 4, 300, 10, reason="finished"),
        event("end", 1500, 4, 300, outcome="finished", steps_lost=0),
    ]


def long(attempts):
    rng, lines, at, step = random.Random(0), [], 0.0, 0
    for number in range(1, attempts + 1):
        at += rng.expovariate(1 / 900) + 40
        lines.append(event("attempt", at, number, 0, age=40, host=f"node{number % 7}"))
        lines.append(event("start", at := at + 20, number, step, seconds=20))
        for _ in range(rng.randint(1, 6)):
            lines.append(save(at := at + 600, number, step := step + 600, rng.uniform(9, 14), 0.5))
        at += (more := rng.randint(20, 580))
        if rng.random() < 0.2:
            why = f"RuntimeError: fault {number % 20}"
            lines.append(event("crash", at, number, step + more, reason=why, traceback=[why]))
            continue
        lines.append(event("notice", at, number, step := step + more, reason="SIGTERM", grace=30))
        lines.append(save(at := at + 13, number, step, 12, reason="SIGTERM"))
        lines.append(event("end", at, number, step, outcome="preempted", steps_lost=0))
        lines.append(event("requeue", at, number, step, done=True, cause="preemption"))
    return lines
