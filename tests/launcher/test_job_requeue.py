"""The requeue that `reprieve run` asks for after a crash, through an installed plugin."""

import json

import pytest
from click.testing import CliRunner

from harness import events
from installed_plugins import install
from reprieve.checkpoint import journal
from reprieve.cli import main

SECRET = "hunter2hunter2"
PLUGIN = """
import reprieve

class Queue:
    @reprieve.hookimpl
    def reprieve_requeue(self):
        with open("requeues", "a") as file:
            print("requeued", file=file)
        return True

    @reprieve.hookimpl
    def reprieve_on_event(self, event):
        with open("events", "a") as file:
            print(event, file=file)
"""
CRASHES = f"""
import json, sys
from training import count

def each(run):
    if run.steps == 2:
        raise ValueError("cannot log in with token={SECRET}")

count("run", each=each, **json.loads(sys.argv[1]))
"""


@pytest.fixture
def crash(run, script, tmp_path, monkeypatch):
    """`crash(**settings)` runs a job that fails for good, and returns its launcher."""
    site = tmp_path / "site"
    site.mkdir()
    (site / "mock_queue.py").write_text(PLUGIN)
    install(site, "mock_queue:Queue")
    monkeypatch.syspath_prepend(site)  # The launcher inherits this, and its workers do not.
    (tmp_path / "requeues").touch()

    def crash(*flags, env=None, **settings):
        words = "--max-restarts=0", *flags, script(CRASHES), json.dumps(settings)
        return run(*words, env=env).expect(1)

    return crash


def count_requeues(tmp_path):
    return len((tmp_path / "requeues").read_text().splitlines())


def test_a_secret_in_an_exception_reaches_no_record_of_the_retry(crash, folder, tmp_path):
    assert "asking for retry 1 of 2" in crash().output
    assert count_requeues(tmp_path) == 1
    [retry] = events(folder, "retry")
    assert retry.details["reason"].endswith("ValueError: cannot log in with token=***")
    status = CliRunner().invoke(main, ["status", "--json", str(folder)])
    assert status.exit_code == 0
    for text in (
        status.output,
        *(p.read_text() for p in (folder / journal.FILE, tmp_path / "events")),
    ):
        assert "token=***" in text
        assert SECRET not in text


@pytest.mark.parametrize(
    "given",
    [{"max_requeues": 0}, {"env": {"REPRIEVE_MAX_REQUEUES": "0"}}],
    ids=["guard", "variable"],
)
def test_a_crash_is_not_requeued_beyond_max_requeues(crash, folder, tmp_path, given):
    launcher = crash(**given)
    assert (count_requeues(tmp_path), events(folder, "retry")) == (0, [])
    assert "giving up; not requeued: the run has been requeued 0 times" in launcher.output
    assert launcher.output.splitlines()[-1].startswith("ValueError: cannot log in")


def test_the_flag_that_a_refusal_names_allows_another_retry(crash, tmp_path):
    assert "raise --retries to allow more" in crash("--retries=0").output
    assert count_requeues(tmp_path) == 0
    crash("--retries=1")
    assert count_requeues(tmp_path) == 1
