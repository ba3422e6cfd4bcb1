"""The journal of real runs, and what `reprieve status` makes of it."""

import json
import signal

from click.testing import CliRunner

import supervised
from harness import events
from reprieve.checkpoint import journal
from reprieve.cli import main
from stopping import endless, started
from training import count
from user_input import command


def status(*arguments, code=0):
    result = CliRunner().invoke(main, ["status", *map(str, arguments)])
    assert result.exit_code == code, result.output
    return result.output


def test_a_torn_last_line_is_harmless(launch, folder):
    launch(count, folder, simulate="TERM@2").expect(75)
    before = events(folder)
    with (folder / journal.FILE).open("ab") as file:
        file.write(b'[]\n\xff\0\n{"kind": "sa')
    assert events(folder) == before
    launch(count, folder).expect(0)
    assert [event.attempt for event in events(folder, "attempt")] == [1, 2]


def test_the_terminal_gets_one_line_for_each_thing(launch, folder):
    launch(count, folder, simulate="TERM@2").expect(75)
    lines = launch(count, folder, simulate="USR1@4").expect(75).output.splitlines()
    expected = ["resumed from", "SIGUSR1: saving", "saved step-00000004", "stopped at step 4"]
    assert len(lines) == len(expected)
    assert all(
        line.startswith(f"reprieve: {start}") for line, start in zip(lines, expected, strict=True)
    )


def test_status_tells_every_ending_apart(launch, folder):
    launch(count, folder, simulate="TERM@2").expect(75)
    launch(count, folder, simulate="KILL@3").expect(-signal.SIGKILL)
    launch(count, folder, each=chr).expect(1)
    launch(count, folder).expect(0)
    summary = json.loads(status(folder, "--json"))
    outcomes = [(attempt["outcome"], attempt["exit_code"]) for attempt in summary["attempts"]]
    assert outcomes == [("preempted", 75), ("killed", None), ("failed", 1), ("finished", 0)]
    assert (summary["state"], summary["step"]) == ("finished", 6)
    assert [each["name"] for each in summary["checkpoints"]] == ["step-00000006", "step-00000002"]
    text = status(folder)
    for phrase in ("finished, saved at step 6", "steps 0 to 2, preempted (SIGTERM)", "TypeError"):
        assert phrase in text


def test_status_and_report_agree_on_what_the_launcher_recorded(run, folder):
    faults = ["kill", 0, 2], ["sleep", 0, 4], ["raise", 0, 5]
    words = supervised.job(folder, *faults, job="count")
    run("--step-timeout=2", "--snapshot-share=off", "--max-restarts=3", *words).expect(0)
    assert events(folder, "crash")[0].details["exit_code"] == 128 + signal.SIGKILL

    def outcomes(name):
        attempts = json.loads(command(name, folder, "--json"))["attempts"]
        return [attempt["outcome"] for attempt in attempts]

    # Only an exception that the guard has recorded is worded differently by the two commands.
    assert outcomes("status") == ["crashed", "hung", "failed", "finished"]
    assert outcomes("report") == ["crashed", "hung", "crashed", "finished"]
    text = status(folder)
    assert ", crashed\n      crash at step" in text
    assert ", hung\n      hang at step" in text
    assert "killed\n" not in text


def test_status_tells_a_live_run_from_a_killed_one(launch, folder):
    job = launch(endless, folder)
    started(folder)
    assert "running, nothing saved" in status(folder)
    job.signal(signal.SIGKILL)
    job.wait()
    assert "killed, nothing saved" in status(folder)


def test_status_shows_damage_and_keeps_text_as_text(launch, folder):
    launch(count, folder).expect(0)
    (folder / "step-00000006/manifest.json").unlink()
    with (folder / journal.FILE).open("a") as file:
        line = {"kind": "end", "time": 1e99, "attempt": 2, "step": 0, "reason": "\x1b[2Jx"}
        file.write(json.dumps(line))
    text = status(folder)
    assert "damaged: manifest.json is missing" in text
    assert "( [2Jx)" in text


def test_status_of_something_that_is_no_run_is_bad_usage(tmp_path):
    assert "no journal and no checkpoint" in status(tmp_path, code=2)
    assert "does not exist" in status(tmp_path / "nowhere", code=2)


def test_status_of_several_folders(launch, tmp_path):
    live, dead, done = (tmp_path / name for name in ("live", "dead", "done"))
    launch(endless, live)
    launch(count, dead, simulate="KILL@3").expect(-signal.SIGKILL)
    launch(count, done).expect(0)
    started(live)
    rows = [row.split() for row in status(live, dead, done).splitlines()[1:]]
    assert rows[0][:2] == [str(live), "running"]
    assert [row[1:5] for row in rows[1:]] == [
        ["killed", "3", "-", "1"],
        ["finished", "6", "6", "1"],
    ]
    summary = json.loads(status(done, tmp_path, "s3://me:hunter2@bucket/run", "--json", code=1))
    assert summary[0] == json.loads(status(done, "--json"))
    assert "no journal" in summary[1]["error"]
    assert "hunter2" not in str(summary)
    assert "does not exist" in status(done, tmp_path / "nowhere", code=1)
