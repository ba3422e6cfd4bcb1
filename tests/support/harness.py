"""Runs functions as real jobs: processes with their own signals, ranks and exit statuses.

Importing torch takes seconds, so jobs are forked from a server that has done it.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from reprieve.checkpoint import journal
from reprieve.checkpoint.locate import storage_at
from reprieve.util.location import location

ROOT = Path(__file__).parents[2]
PATIENCE_S = 120

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["preload"])


def wait_for(condition, what="the condition", patience_s=PATIENCE_S, pause_s=0.01):
    give_up = time.monotonic() + patience_s
    while not (result := condition()):
        assert time.monotonic() < give_up, f"gave up waiting for {what}"
        time.sleep(pause_s)
    return result


def slow(*cases):
    """For `parametrize`: cases that CI has no time for."""
    import pytest

    values = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*each, marks=pytest.mark.slow) for each in values]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def events(directory, kind=None):
    found = journal.read(storage_at(location(directory)))
    return [event for event in found if kind in (None, event.kind)]


def findings(directory):
    """The checks that have tripped, with what they said."""
    found = {}
    for event in events(directory, "finding"):
        said = "{problem}; {remedy}\n".format(**event.details)
        found[event.details["check"]] = found.get(event.details["check"], "") + said
    return found


def causes(directory):
    return [event.details["cause"] for event in events(directory, "requeue")]


def requeued(directory):
    return [event.details["done"] for event in events(directory, "requeue")]


def checkpoints(directory):
    return sorted(path.name for path in Path(directory).glob("step-*"))


def contents(folder):
    return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}


def waiting(directory, ranks=1):
    """The process ids of a `scripted.py` job, once every rank is waiting for a notice."""
    paths = [Path(f"{directory}.waiting-{rank}") for rank in range(ranks)]
    wait_for(lambda: all(path.exists() and path.read_text() for path in paths), "the job to wait")
    return [int(path.read_text()) for path in paths]


def results(directory, ranks=1):
    return [Path(f"{directory}.result-{rank}").read_text() for rank in range(ranks)]


def finish_saving():
    """In a job: wait for the save that is in the background, if there is one."""
    for thread in threading.enumerate():
        if thread.name == "reprieve-save":
            thread.join()


def hang():
    """Block this thread in C, where no Python signal handler can run."""
    import ctypes

    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def _join_group(folder, rank, ranks, port):
    """Without a `port`, rank 0 hosts the store, as it does under srun and `mp.spawn`."""
    timeout = timedelta(seconds=PATIENCE_S)
    hosting = port is None and rank == 0
    if port is None and not hosting:
        wait_for((folder / "port").exists)
        port = int((folder / "port").read_text())
    store = dist.TCPStore("127.0.0.1", port or 0, None, hosting, timeout, wait_for_workers=False)
    if hosting:
        (folder / "draft").write_text(str(store.port))
        (folder / "draft").rename(folder / "port")
    # As a launcher would set them. Frameworks read these.
    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
    os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks))
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    store = dist.PrefixStore(folder.name, store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)


def _main(folder, rank, ranks, port, environ, function, args, kwargs):
    os.setsid()
    log = os.open(folder / f"output-{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.clear()
    os.environ.update(environ)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    torch.seed()  # as in a new process
    if ranks > 1:
        _join_group(folder, rank, ranks, port)
    value = function(*args, **kwargs)
    sys.stdout.flush()
    (folder / f"value-{rank}").write_bytes(pickle.dumps(value))


class Job:
    def __init__(self, folder, function, args, kwargs, *, ranks, env, port):
        self.folder = folder
        folder.mkdir()
        environ = os.environ | (env or {})
        self.processes = [
            _context.Process(
                target=_main, args=(folder, rank, ranks, port, environ, function, args, kwargs)
            )
            for rank in range(ranks)
        ]
        for process in self.processes:
            process.start()

    def signal(self, number, rank=0):
        os.kill(self.processes[rank].pid, number)

    def wait(self, *ranks):
        for rank in ranks or range(len(self.processes)):
            self.processes[rank].join(PATIENCE_S)
            assert self.processes[rank].exitcode is not None, f"rank {rank} hangs:\n{self.output}"
        return self

    def expect(self, *codes):
        """Wait, and check the exit statuses: one for all ranks, or one each."""
        self.wait()
        wanted = list(codes) * (len(self.processes) if len(codes) == 1 else 1)
        assert self.codes == wanted, f"exit statuses {self.codes}, not {wanted}:\n{self.output}"
        return self

    @property
    def codes(self):
        return [process.exitcode for process in self.processes]

    @property
    def output(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("output-*")))

    def output_of(self, rank):
        return (self.folder / f"output-{rank}").read_text()

    @property
    def values(self):
        self.expect(0)
        ranks = range(len(self.processes))
        return [pickle.loads((self.folder / f"value-{rank}").read_bytes()) for rank in ranks]

    @property
    def value(self):
        return self.values[0]

    def kill(self):
        for process in self.processes:
            if process.exitcode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.join()
