"""What rank 0, the store and the filesystem do in a job of many ranks.

Usage: ranks.py [RANKS ...]
Every rank runs the real runtime, with connections of its own to one real TCPStore. Rank 0 has a
process to itself, and the others are threads. The state has the names and shapes of a 70B model
with Adam under FSDP, but no data: each file that the writer would make has one byte.
"""

import collections
import contextlib
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from reprieve.checkpoint import manifest, tree
from reprieve.checkpoint.disk import Disk
from reprieve.checkpoint.interfaces import StateMetadata
from reprieve.checkpoint.shards import stored_name
from reprieve.pytorch import rng
from reprieve.pytorch.distributed import TorchStore
from reprieve.pytorch.io import safetensors_writer
from reprieve.pytorch.state.encode import Encoder
from reprieve.runtime import startup
from reprieve.runtime.counter import StepCounter
from reprieve.runtime.environment import Environment
from reprieve.runtime.interfaces import Backend
from reprieve.settings import resolve
from reprieve.testing.rank import _Loop, _NoTensors
from scale import measured

HELPERS = 4
WIDE, INNER, VOCABULARY, LAYERS = 8192, 28672, 32768, 80
LAYER = [[WIDE, WIDE], [1024, WIDE], [1024, WIDE], [WIDE, WIDE], [INNER, WIDE], [INNER, WIDE]]
LAYER += [[WIDE, INNER], [WIDE], [WIDE]]
SHAPES = [[VOCABULARY, WIDE], *LAYER * LAYERS, [WIDE], [VOCABULARY, WIDE]]
FORK = multiprocessing.get_context("fork")


def sharded(name, shape):
    about = {"layout": "x".join(map(str, shape)).zfill(16), "copy": 0, "mesh": "0" * 16}
    node = {"$": "tensor", "name": name, "dtype": "float32", "shape": shape}
    return node | about | {"placements": ["shard 0"]}


def moments(index, shape):
    path = f"optimizer/state/state/{index}"
    step = {"$": "tensor", "name": f"{path}/step", "dtype": "float32", "shape": []}
    return {"step": step} | {key: sharded(f"{path}/{key}", shape) for key in ("avg", "avg_sq")}


TREES = {
    "model": [sharded(f"model/state/layers.{n}.weight", shape) for n, shape in enumerate(SHAPES)],
    "optimizer": [moments(index, shape) for index, shape in enumerate(SHAPES)],
}
NODES = list(tree.tensor_nodes(TREES))
LAYOUTS = {node["layout"]: node for node in NODES if "layout" in node}
RANDOM = Encoder().encode(rng.capture(), (".random",))


def box_of(shape, rank, ranks):
    rows = shape[0] // ranks
    return ((rank * rows, (rank + 1) * rows), *((0, size) for size in shape[1:]))


def count_files(ranks):
    """Ask the real writer how many files a rank's shards would take."""
    shards = {
        node["name"]: torch.empty(node["shape"], device="meta").reshape(-1).chunk(ranks)[0]
        for node in NODES
    }
    kinds = {name: name.partition("/")[0] for name in shards}
    return 1 + len(safetensors_writer._group_into_files(shards, kinds)[1])


class State(_NoTensors):
    def __init__(self, rank, ranks, files):
        self._rank, self._files = rank, files
        self._boxes = {name: box_of(node["shape"], rank, ranks) for name, node in LAYOUTS.items()}
        # These are as large as a plain loop's, and differ between the ranks.
        own = {key: RANDOM | {"rank": rank} for key in (".random", ".entry", ".progress")}
        self.metadata = StateMetadata(
            trees=TREES | own,
            sizes={},
            replicated={},
            idle=set(),
            boxes=self._boxes,
            meshes={"0" * 16: (ranks, "digest", "a name")},
        )

    def write(self, plan):
        names = [f"{plan.stem}-{number:016x}.safetensors" for number in range(self._files)]
        for name in names:
            (plan.storage.path / plan.folder / name).write_bytes(b"\0")
        return {name: {"bytes": 1, "xxh3_128": "0" * 32} for name in names}

    def read(self, *arguments):
        """This is both the state's method, which plans, and the writer's, which reads."""
        if not callable(arguments[1]):
            checkpoint, _ = arguments
            assert len(checkpoint.manifest.files[self._rank]) == self._files
            return None
        view, fetch = arguments
        assert view.trees[".random"]["rank"] == self._rank
        for layout, node in LAYOUTS.items():
            [piece] = view.pieces(node, self._boxes[layout])
            assert (piece.rank, piece.name) == (self._rank, stored_name(node["name"], piece.box))
        fetch({self._rank: {}})
        return lambda: None


class Counted:
    """A connection that counts the bytes of the values that it sends and receives."""

    def __init__(self, store, counts):
        self._store, self._counts = store, counts

    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(self._store, name)(*arguments)
            if name in ("put", "claim"):
                self._counts["in"] += len(arguments[1])
            for value in result if name == "fetch" else [result]:
                self._counts["out"] += len(value) if isinstance(value, str) else 0
            return result

        return call


class Simulated(Environment):
    has_signal_handlers = False

    def __init__(self, rank):
        super().__init__()
        # Two cores could not serve the polls of a thousand ranks.
        self._least_pause_s = 0.5 if rank else 0.05

    def installed_plugins(self):
        return []

    def check_machine(self, *_):
        return []

    def kill_timer(self):
        return None

    def pause_between_polls(self, seconds):
        time.sleep(max(seconds, self._least_pause_s))


def run_rank(rank, ranks, files, port, folder, saves, results):
    counts = threading.current_thread().counts = collections.Counter()
    state, loop = State(rank, ranks, files), _Loop()
    loop.state = state

    def connect():
        store = dist.TCPStore("127.0.0.1", port, wait_for_workers=False)
        return Counted(TorchStore(store), counts)

    backend = Backend(
        rank=rank,
        world_size=ranks,
        connect=connect,
        count_collectives=lambda: 0,
        may_be_in_collective=lambda: False,
        waits_for_peers=lambda: False,
        on_gpu=lambda: False,
        built_in_writers=[type("Writer", (_NoTensors,), {"name": "safetensors"})()],
        tensor_io=lambda *_: state,
    )
    settings, _ = resolve({"directory": folder, "cloud": None, "save_every": None}, {})

    @contextlib.contextmanager
    def phase(name):
        usage, began = {}, time.process_time()
        with measured(usage, name) if rank == 0 else contextlib.nullcontext():
            yield
        if rank == 0:
            counts.update(cpu_s=time.process_time() - began, memory=usage[name][1])
        results.put((name, dict(counts)))
        counts.clear()

    with phase("A start" if saves else "A resume"):
        driver = startup.start(settings, backend, loop, StepCounter(), Simulated(rank))
    if saves:
        with phase("A save"):
            driver.step(save=True)
            driver.checkpointer.wait()
    assert driver.attempt.counter.saved_step == 1
    results.put(("done", {}))
    threading.Event().wait()


def run_process(own_ranks, *arguments):
    read = Disk.read

    def counting(self, name, most=None):
        data = read(self, name, most)
        if name.endswith(manifest.FILE):
            counts = getattr(threading.current_thread(), "counts", collections.Counter())
            counts["read"] += len(data)
        return data

    def main(rank):
        try:
            run_rank(rank, *arguments)
        except BaseException:
            arguments[-1].put(("failed", traceback.format_exc()))

    Disk.read = counting
    if own_ranks != [0]:
        # Each of the hundreds of threads that wait for the GIL would wake up every 5 ms.
        sys.setswitchinterval(10)
    for rank in own_ranks:
        threading.Thread(target=main, args=(rank,)).start()
    threading.Event().wait()


def attempt(ranks, folder, *, saves):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    results, totals = FORK.Queue(), collections.defaultdict(collections.Counter)
    shares = [[0], *(range(1 + first, ranks, HELPERS) for first in range(HELPERS))]
    arguments = ranks, count_files(ranks), server.port, folder, saves, results
    processes = [FORK.Process(target=run_process, args=(own, *arguments)) for own in shares]
    try:
        for process in processes:
            process.start()
        while totals["done"]["ranks"] < ranks:
            name, counts = results.get(timeout=300)
            if name == "failed":
                sys.exit(counts)
            totals[name].update(counts, ranks=1)
    finally:
        for process in processes:
            process.kill()
            process.join()
    del totals["done"]
    return totals


def measure(ranks):
    with tempfile.TemporaryDirectory() as place:
        folder = f"{place}/run"
        totals = attempt(ranks, folder, saves=True) | attempt(ranks, folder, saves=False)
        [path] = Path(folder).glob(f"step-*/{manifest.FILE}")
        assert json.loads(path.read_bytes())["world_size"] == ranks
        return totals, len(os.listdir(path.parent)), path.stat().st_size


def main(sizes):
    # Torch asks DNS for the name of each connection's peer, and a resolver drops such a burst.
    os.environ["RES_OPTIONS"] = "attempts:0"
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    headings = ["Ranks", "Work", "Rank 0's CPU, s", "Its extra memory, MB", "Into the store, MB"]
    headings += ["Out of it, MB", "Manifests read, MB", "Files", "The manifest, MB"]
    print(f"| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    for ranks in sizes:
        totals, files, size = measure(ranks)
        for name, counts in totals.items():
            megabytes = [f"{counts[key] / 1e6:.3g}" for key in ("memory", "in", "out", "read")]
            stored = [f"{files:,}", f"{size / 1e6:.3g}"] if name == "A save" else ["", ""]
            cells = [f"{ranks:,}", name, f"{counts['cpu_s']:.2f}", *megabytes, *stored]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or [64, 256, 1024])
