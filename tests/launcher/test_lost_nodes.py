"""Real launchers on loopback, of which one is killed with all that its node has in memory."""

import contextlib
import os
import signal
import socket
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import node_loss
from harness import checkpoints, events, results, slow, wait_for
from reprieve.checkpoint import publication, shared_memory
from reprieve.checkpoint.publication import Publication
from supervised import job, reasons, reprieve_run

QUICK = "--rdzv-conf=keep_alive_interval=2,last_call_timeout=1"
FLAGS = ["--snapshot-share=100%", "--no-standby", "--max-restarts=0"]


@contextlib.contextmanager
def files_of(launcher, prefix):
    """Open those of a launcher's unnamed files that are in /dev/shm, or else are memfds."""
    assert launcher.codes == [None], launcher.output
    descriptors = []
    with contextlib.ExitStack() as stack:
        for path in Path(f"/proc/{launcher.processes[0].pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if os.readlink(path).startswith(prefix):
                    descriptors.append(stack.enter_context(path.open()).fileno())
        yield descriptors


def snapshots_of_two_ranks(launcher):
    with files_of(launcher, str(shared_memory.MOUNT)) as slots:
        return {
            label
            for label, files in shared_memory.contents(slots).items()
            if len({name[:10] for name in files if name.startswith("rank-")}) == 2
        }


def has_last_step_of_two_ranks(launcher):
    with files_of(launcher, "/memfd:") as slots:
        found = map(Publication.decode, filter(None, map(publication.read_slot, slots)))
        return len({each.rank for each in found if each.step == node_loss.PAUSED_AT}) == 2


def wait_for_copies(launchers, how):
    def have_copies():
        if how == "DDP":
            return all(map(has_last_step_of_two_ranks, launchers))
        # A second snapshot is copied only once the first is whole.
        return len(set.intersection(*map(snapshots_of_two_ranks, launchers))) > 1

    wait_for(have_copies, "the copies", pause_s=0.05)


def lose(launcher, folder):
    launcher.signal(signal.SIGKILL)
    launcher.wait()
    Path(f"{folder}.go").touch()


@pytest.fixture
def elastic(run):
    """`elastic(number, *words)` starts a launcher. The nodes are ordered by these numbers."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def start(number, *words):
        place = [f"--rdzv-endpoint=127.0.0.1:{store.port}", f"--local-addr=127.0.0.{number}"]
        place += ["--rdzv-backend=c10d", "--rdzv-id=job", f"{QUICK},is_host=false"]
        return run(*place, *FLAGS, *words)

    return start


@pytest.mark.parametrize(
    ("how", "victim"), [("FSDP2", 0), ("DDP", 0), *slow(("FSDP2", 1), ("DDP", 1))]
)
def test_a_new_node_0_goes_on_from_the_copies_with_the_same_bits(
    elastic, launch, folder, tmp_path, how, victim
):
    if how == "FSDP2" and torch.__version__ < (2, 7):
        pytest.skip("this torch's FSDP2 does not run on a CPU")
    words = ["--nnodes=3", node_loss.__file__, folder, how]
    launchers = [elastic(number, *words) for number in (2, 3, 4)]
    wait_for_copies(launchers, how)
    assert not checkpoints(folder)
    lose(launchers.pop(victim), folder)
    launchers.append(elastic(1, *words))
    output = "".join(launcher.expect(0).output for launcher in launchers)
    assert "could not be copied" not in output
    resumed_from = events(folder, "start")[1].step
    if how == "DDP":
        assert reasons(folder, "save") == ["handover", "finished"]
        assert resumed_from == node_loss.PAUSED_AT
    else:
        assert reasons(folder, "save") == ["snapshot", "finished"]
        assert resumed_from > 0
        assert "came from copies" in output
        assert len(events(folder, "declined")) == 1
    assert not list(folder.glob(".work*"))
    assert results(folder, 3) == launch(node_loss.train, tmp_path / "a", how, ranks=3).values


def two_static_nodes():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return ["--nnodes=2", f"--master-port={unused.getsockname()[1]}", QUICK, *FLAGS]


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_job_that_ends_with_a_lost_node_leaves_the_snapshot_for_its_retry(
    run, launch, folder, tmp_path, victim
):
    words = [*two_static_nodes(), node_loss.__file__, folder, "FSDP2"]
    launchers = [run(f"--node-rank={number}", *words) for number in (0, 1)]
    wait_for_copies(launchers, "FSDP2")
    lose(launchers.pop(victim), folder)
    assert "came from copies" in launchers[0].expect(1).output
    assert reasons(folder, "save") == ["snapshot"]
    resumed, alone = (
        launch(node_loss.train, each, "FSDP2", ranks=2).values for each in (folder, tmp_path / "a")
    )
    assert resumed == alone
    assert events(folder, "start")[1].step > 0


@pytest.mark.parametrize("nodes", [2, *slow(3)])
def test_nodes_that_wait_in_vain_for_a_new_node_0_keep_their_state_or_say_why_not(
    elastic, folder, nodes
):
    words = [f"--nnodes={nodes}", node_loss.__file__, folder, "FSDP2" if nodes > 2 else "DDP"]
    launchers = [elastic(number + 2, *words) for number in range(nodes)]
    wait_for_copies(launchers, words[-1])
    lose(launchers.pop(0), folder)
    wait_for(lambda: all("the nodes meet again" in each.output for each in launchers))
    for launcher in launchers:
        launcher.signal(signal.SIGTERM)
    output = "".join(launcher.expect(75).output for launcher in launchers)
    assert ("the newest snapshot cannot be kept" in output) == (nodes > 2)
    assert len(checkpoints(folder)) == (nodes == 2)


def with_full_shared_memory(directory, *words):
    shared_memory.free_shared_memory = lambda: 100  # This holds for the launcher alone.
    reprieve_run(directory, *words)


@pytest.mark.slow
def test_a_lack_of_room_for_copies_is_said_once(launch, folder, tmp_path):
    words = [*two_static_nodes(), *job(folder, job="count", steps=10**9, pause=0.01)]
    both = [launch(with_full_shared_memory, tmp_path, f"--node-rank={n}", *words) for n in (0, 1)]
    labels = set()

    def has_taken_four_snapshots():
        with files_of(both[0], str(shared_memory.MOUNT)) as slots:
            labels.update(shared_memory.contents(slots))
        return len(labels) >= 4

    wait_for(has_taken_four_snapshots)
    both[0].signal(signal.SIGTERM)
    output = "".join(launcher.expect(75).output for launcher in both)
    assert output.count("could not be copied") == 1
    assert "of /dev/shm to be free for the copies, and only 100 B is free" in output
