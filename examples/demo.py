"""Trains on two ranks, sends SIGTERM to one of them, and resumes the run.

The demo then checks that the result equals that of a run which was never interrupted.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

TRAIN = Path(__file__).with_name("train.py")


def launch(title, directory, *, preempt=False):
    """Run both ranks until they exit. Return their exit statuses, and rank 0's last line."""
    print(f"\n== {title}", flush=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [sys.executable, TRAIN, directory],
            env=os.environ | shared | {"RANK": str(rank), "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE if rank == 0 else None,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in (0, 1)
    ]
    line = ""
    for line in ranks[0].stdout:
        print(line, end="", flush=True)
        if preempt and line.startswith("epoch 0"):
            print("-- sending SIGTERM to rank 1 only", flush=True)
            ranks[1].send_signal(signal.SIGTERM)
    codes = [rank.wait() for rank in ranks]
    print("-- exit statuses:", codes)
    return codes, line


def main():
    with tempfile.TemporaryDirectory() as scratch:
        alone = launch("A run left alone", f"{scratch}/alone")
        stopped = launch("The same run, preempted", f"{scratch}/preempted", preempt=True)
        resumed = launch("The same command again", f"{scratch}/preempted")
    if (alone[0], stopped[0]) != ([0, 0], [75, 75]) or resumed != alone:
        sys.exit("\nThe demo failed: the runs did not end as they should. See above.")
    print("\nThe resumed run ended with the same weights, bit for bit.")


if __name__ == "__main__":
    main()
