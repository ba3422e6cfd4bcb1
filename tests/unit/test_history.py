"""`History` on made-up journals, and the words that `status` and `report` give for an outcome."""

import json
import subprocess
import sys

import pytest

import journals
from journals import event, save, write
from reprieve.checkpoint.disk import Disk
from reprieve.checkpoint.history import AttemptOutcome, History, LastHeartbeat
from reprieve.checkpoint.timing import PastTimings
from reprieve.cli.common import table
from reprieve.util import redact
from user_input import command


def read(folder, lines):
    return History.read(Disk(write(folder, lines)))


def test_events_are_grouped_into_attempts(folder):
    history = History.read_live(Disk(write(folder, journals.known())))
    assert [(record.number, record.outcome, record.last_step) for record in history.attempts] == [
        (1, AttemptOutcome.PREEMPTED, 100),
        (2, AttemptOutcome.KILLED, 190),
        (3, AttemptOutcome.HUNG, 250),
        (4, AttemptOutcome.FINISHED, 300),
    ]
    assert history.attempt(2).heartbeat == LastHeartbeat(time=journals.EPOCH + 1214, step=190)
    assert [record.was_requeued for record in history.attempts] == [True, False, False, False]
    assert (len(history.attempt(3).saves), history.attempt(3).guard_saves) == (1, [])
    assert (history.last_attempt, history.attempt(5)) == (4, None)


def test_only_the_last_attempt_can_be_running(folder):
    events = read(folder, [event("start", 0, 1, 0), event("start", 1, 2, 0)]).events
    outcomes = [record.outcome for record in History(events=events, alive=True).attempts]
    assert outcomes == [AttemptOutcome.KILLED, AttemptOutcome.RUNNING]


@pytest.mark.parametrize(
    ("guard_recorded", "launcher_recorded", "in_status", "in_report"),
    [
        (None, None, "killed", "killed"),
        (None, "crash", "crashed", "crashed"),
        (None, "hang", "hung", "hung"),
        ("finished", None, "finished", "finished"),
        ("finished", "crash", "finished", "finished"),
        ("preempted", None, "preempted", "preempted"),
        ("cut short", "hang", "cut short", "cut short"),
        ("failed", None, "failed", "crashed"),
        ("failed", "crash", "failed", "crashed"),
        ("failed", "hang", "failed", "hung"),
        ("from a later release", None, "from a later release", "unknown"),
    ],
)
def test_the_word_for_each_ending(
    folder, tmp_path, guard_recorded, launcher_recorded, in_status, in_report
):
    lines = [event("attempt", 0, 1, 0), event("start", 1, 1, 0)]
    if guard_recorded:
        lines.append(event("end", 2, 1, 5, outcome=guard_recorded))
    if launcher_recorded:
        lines.append(event(launcher_recorded, 3, 1, 5))
    write(folder, lines)
    for name, word in [("status", in_status), ("report", in_report)]:
        result = json.loads(command(name, folder, "--json"))
        assert (result["state"], result["attempts"][0]["outcome"]) == (word, word)
    assert f"{folder}: {in_status}, nothing saved" in command("status", folder)
    command("report", folder, "-o", tmp_path / "page.html")
    assert f">{in_report.capitalize()}</b>, at step" in (tmp_path / "page.html").read_text()


def test_the_size_of_the_last_checkpoint(folder):
    assert History(events=[]).last_checkpoint_bytes is None
    lines = [save(1, 1, 1, 1), save(2, 1, 2, 1) | {"bytes": 7}, save(3, 1, 3, 1) | {"bytes": "x"}]
    assert read(folder, lines).last_checkpoint_bytes == 7


def test_what_a_guard_asks_masks_no_text(folder, monkeypatch):
    """Masking is slow, and a guard reads the whole journal at each start and stop."""
    monkeypatch.setattr(redact, "masked", None)
    history = read(folder, journals.known())
    assert PastTimings.of(history).failures == 2
    assert (history.requeue_causes, history.attempts_without_progress(230)) == (["preemption"], 1)


def test_status_and_the_help_import_no_torch(folder):
    code = "import sys; from reprieve.cli import main; main(standalone_mode=False)"
    code += "; sys.exit('torch' in sys.modules)"
    for words in (["--help"], ["status", write(folder, journals.known())]):
        subprocess.run([sys.executable, "-c", code, *words], check=True, capture_output=True)


def test_a_table_aligns_its_columns():
    assert table([["Run", "Step", ""], ["a", "12345", "note"]]) == [
        "Run  Step",
        "a    12345  note",
    ]
