"""Two launchers as two nodes, each in a network namespace of its own, with a cable between."""

import ctypes
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

import training
from harness import events, results, wait_for
from reprieve.cli import main
from reprieve.launcher.worker_group import WorkerGroup
from supervised import all_go, family, job, reasons, reprieve_run

_NEW_NETWORK = 0x40000000
QUICK = "--rdzv-conf=keep_alive_interval=2,last_call_timeout=3,read_timeout=20"


def on_a_node(place, number, *words):
    assert ctypes.CDLL(None).unshare(_NEW_NETWORK) == 0
    (place / f"node-{number}").touch()
    wait_for((place / "cable").exists)
    steps = f"link set lo up\naddr add 10.0.0.{number + 1}/24 dev cable\nlink set cable up\n"
    subprocess.run(["ip", "-batch", "-"], input=steps, text=True, check=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "cable"
    wait_for(lambda: not (place / f"hold-{number}").exists())
    if (place / f"slow-{number}").exists():
        diagnose = WorkerGroup._diagnose

        def diagnose_late(group, hang):
            time.sleep(2)
            diagnose(group, hang)

        WorkerGroup._diagnose = diagnose_late
    reprieve_run(place, f"--local-addr=10.0.0.{number + 1}", *words)


@pytest.fixture
def nodes(launch, tmp_path):
    if subprocess.run("unshare --net ip link add type veth", shell=True).returncode:
        pytest.skip("no right to make a network namespace, or no `ip`")

    namespaces = []

    def nodes(*words, elastic=False):
        started = []
        for number in (0, 1):
            place = ["--nnodes=2", f"--node-rank={number}", "--master-addr=10.0.0.1", QUICK]
            if elastic:
                place = ["--nnodes=1:2", "--rdzv-endpoint=10.0.0.1:29400"]
                place.append(f"{QUICK},is_host={number == 0}")
            started.append(launch(on_a_node, tmp_path, number, *place, *words))
            wait_for((tmp_path / f"node-{number}").exists)
        a, b = (node.processes[0].pid for node in started)
        # A namespace would go with its last process, and take the cable along.
        namespaces.extend(os.open(f"/proc/{pid}/ns/net", os.O_RDONLY) for pid in (a, b))
        cable = f"ip link add name cable netns {a} type veth peer name cable netns {b}"
        subprocess.run(cable.split(), check=True)
        (tmp_path / "cable").touch()
        return started

    yield nodes
    for namespace in namespaces:
        os.close(namespace)


def passes_verify(folder):
    return CliRunner().invoke(main, ["verify", str(folder)]).exit_code == 0


def test_a_killed_and_a_hung_rank_restart_both_nodes(nodes, launch, folder, tmp_path):
    faults = [("kill", 0, "snapshot"), ("sleep", 1, 3), ("raise", 1, 4)]
    words = job(folder, *faults, epochs=25, pause=0.04)
    flags = ["--step-timeout=8", "--eval-timeout=8", "--snapshot-share=100%", "--max-restarts=9"]
    # Node 0 is slow to look at its rank, which must then still be waiting for the other rank.
    (tmp_path / "slow-0").touch()
    both = nodes(*flags, *words)
    assert [node.wait().codes for node in both] == [[0], [0]], both[0].output + both[1].output
    assert reasons(folder, "save")[0] == "snapshot"
    assert [event.details["rank"] for event in events(folder, "crash")] == [0, 1]
    assert events(folder, "hang")[-1].details["rank"] == 1
    assert "ValueError: a bad batch" in both[0].output
    assert results(folder, 2) == launch(training.train, tmp_path / "a", ranks=2, epochs=25).values


def test_a_notice_to_one_launcher_ends_both_with_75(nodes, folder):
    first, second = nodes(*job(folder, ("wait", 1, 3), job="count", steps=99))
    wait_for(Path(f"{folder}.waiting-1").exists)
    second.signal(signal.SIGUSR2)
    first.expect(75)
    second.expect(75)
    assert [event.details["steps_lost"] for event in events(folder, "end")] == [0]


def test_a_failure_ends_both_with_its_code(nodes, script):
    code = "import os, time; time.sleep(1000 if os.environ['RANK'] == '0' else 0); exit(9)"
    for node in nodes("--max-restarts=1", script(code)):
        assert "rank 1 failed with status 9; restart 1 of 1" in node.expect(9).output


def test_a_failed_set_up_on_one_node_stops_both(nodes, script):
    for node in nodes("--setup", "! ip address | grep -q 10.0.0.2", script("exit(3)")):
        assert "--setup failed with status 1 on node 1" in node.expect(1).output


@pytest.mark.parametrize("fault", ["launcher 0", "launcher 1", "cable"])
def test_a_lost_node_is_a_clear_failure_with_a_whole_checkpoint(nodes, folder, fault):
    both = nodes(*job(folder, job="count", steps=10**9, pause=0.01, save_every=5))
    wait_for(lambda: events(folder, "save"))
    members = [pid for node in both for pid in family(node)]
    if fault == "cable":
        inside = ["nsenter", f"--net=/proc/{both[1].processes[0].pid}/ns/net"]
        subprocess.run([*inside, "ip", "link", "set", "cable", "down"], check=True)
    else:
        both.pop(int(fault[-1])).signal(signal.SIGKILL)
    for node in both:
        assert "out of reach" in node.expect(1).output
    all_go(members)
    assert passes_verify(folder)


def test_an_elastic_job_grows_and_goes_on_without_a_lost_node(nodes, folder, tmp_path):
    def sizes():
        started = {event.attempt for event in events(folder, "start")}
        return [e.details["world_size"] for e in events(folder, "attempt") if e.attempt in started]

    (tmp_path / "hold-1").touch()
    words = job(folder, job="count", steps=10**9, pause=0.01, save_every=20)
    first, second = nodes("--max-restarts=0", *words, elastic=True)
    wait_for(lambda: sizes() == [1], "the first node")
    (tmp_path / "hold-1").unlink()
    wait_for(lambda: sizes() == [1, 2], "the second node")
    assert events(folder, "start")[1].step == events(folder, "end")[0].step
    second.signal(signal.SIGKILL)
    wait_for(lambda: sizes() == [1, 2, 1], "the first node to go on alone")
    first.signal(signal.SIGTERM)
    first.expect(75)
    assert passes_verify(folder)
