"""`reprieve stop` and `reprieve save`, and whether a run is alive, from here and from elsewhere."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import checkpoints, events, wait_for
from reprieve import hookimpl
from reprieve.checkpoint import lock
from reprieve.checkpoint.claim import ClaimFile
from reprieve.checkpoint.disk import Disk
from reprieve.checkpoint.locate import storage_at
from reprieve.cli.stop_save import Request
from reprieve.errors import ReprieveError
from reprieve.runtime import request_files
from stopping import endless, started
from training import count
from user_input import command


def elsewhere(job, *arguments, skew=0, **options):
    """Run a job as if on another machine, whose clock is `skew` seconds ahead."""
    clock, touch = time.time, os.utime
    time.time = lambda: clock() + skew
    os.utime = lambda path: touch(path, (time.time(), time.time()))
    ClaimFile.machine_id = lambda _: "another"
    lock.BEAT_S = 0.05
    request_files._POLLS_BETWEEN_LOOKS = 0
    return job(*arguments, **options)


def ignoring_requests(job, *arguments, **options):
    request_files.RequestFiles.reprieve_poll_notice = hookimpl(lambda self: None)
    return job(*arguments, **options)


def state(folder):
    return json.loads(command("status", folder, "--json"))["state"]


def short_lease(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_S", 0.05)
    monkeypatch.setattr(lock, "LEASE_S", 0.5)


def test_save_and_stop_say_what_came_of_them(launch, folder):
    job = launch(endless, folder)
    started(folder)
    for saves in (1, 2):
        output = command("save", folder)
        assert len(events(folder, "save")) == saves
        assert output.endswith(f"saved {checkpoints(folder)[-1]}\n")
    output = command("stop", folder)
    assert f"stopped, and saved at step {events(folder, 'end')[0].step}" in output
    job.expect(75)
    for word in ("stop", "save"):
        assert "no run is alive" in command(word, folder, status=1)
    assert not {"STOP", "SAVE"} & set(os.listdir(folder))
    assert "give a duration" in command("stop", folder, "--timeout", "soon", status=2)


@pytest.mark.parametrize("skew", [-120, 120])
def test_a_run_on_another_machine_is_alive_while_it_beats(launch, folder, skew, monkeypatch):
    job = launch(elsewhere, endless, folder, skew=skew)
    started(folder)
    wait_for(lambda: lock.read_progress(Disk(folder)))
    assert state(folder) == "running"
    assert "saved step-" in command("save", folder)
    job.signal(signal.SIGKILL)
    job.wait()
    short_lease(monkeypatch)
    assert state(folder) == "killed"
    assert "no run is alive" in command("stop", folder, "--no-wait", status=1)
    assert not (folder / "STOP").exists()


def test_a_request_does_not_outlive_its_attempt(launch, folder):
    job = launch(ignoring_requests, endless, folder)
    started(folder)
    assert command("save", folder, "--no-wait") == "asked the run to save\n"
    assert "has not yet seen" in command("stop", folder, "--timeout", "0.1", status=1)
    assert {"STOP", "SAVE"} <= set(os.listdir(folder))
    job.kill()
    job = launch(ignoring_requests, count, folder)
    job.expect(0)
    assert not {"STOP", "SAVE"} & set(os.listdir(folder))
    (folder / "STOP").touch()
    launch(endless, folder).expect(75)


def test_a_request_is_taken_back_if_the_run_dies(launch, folder):
    job = launch(ignoring_requests, endless, folder)
    started(folder)
    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(Request.send(Disk(folder), "STOP").wait, 100)
        job.kill()
        with pytest.raises(ReprieveError, match=r"\(it was killed\); it saved nothing"):
            outcome.result()
    assert not (folder / "STOP").exists()


class Unsavable:
    def __init__(self, directory):
        self.flag = Path(f"{directory}.break")

    def state_dict(self):
        if self.flag.exists():
            raise ValueError("not now")
        return {}

    def load_state_dict(self, state):
        pass


def test_a_save_that_fails_is_reported(launch, folder):
    job = launch(elsewhere, endless, folder, state={"odd": Unsavable(folder)})
    wait_for(
        lambda: folder.exists() and (lock.read_progress(Disk(folder)) or {}).get("step", 0) > 1
    )
    Path(f"{folder}.break").touch()
    assert "not now" in command("save", folder, status=1)
    assert job.codes == [None]


@pytest.mark.xdist_group("s3")
def test_in_a_bucket(launch, s3, monkeypatch):
    url = s3.new_run()
    storage = storage_at(url)
    # A new server may stall on its first write, so that write must not be the job's claim.
    storage.retry(lambda: storage.put("first", b"x" * 200))
    job = launch(elsewhere, endless, url)
    wait_for(lambda: lock.read_progress(storage), pause_s=0.2)
    assert "saved step-" in command("save", url)
    assert "stopped, and saved" in command("stop", url)
    job.expect(75)
    job = launch(elsewhere, ignoring_requests, endless, url)
    saved = events(url, "end")[0].step
    wait_for(lambda: (lock.read_progress(storage) or {}).get("step", 0) > saved, pause_s=0.1)
    job.kill()
    short_lease(monkeypatch)
    assert "no run is alive" in command("stop", url, status=1)
    assert "STOP" not in storage.names()
    last = json.loads(command("report", url, "--json"))["attempts"][-1]
    assert (last["outcome"], last["steps_lost"] > 0) == ("killed", True)
