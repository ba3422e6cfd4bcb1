"""The journal and the logger mask secrets by themselves, whoever writes to them."""

import pytest

from reprieve.checkpoint import journal
from reprieve.checkpoint.disk import Disk
from reprieve.util.log import log

SECRET = "hunter2hunter2"
TEXTS = [
    f"ValueError: token={SECRET}",
    f"cannot reach https://user:{SECRET}@host/x",
    f"GET /bucket/key?X-Amz-Signature={SECRET} failed",
    "the value of MY_API_KEY, which is 0123456789abcdef",
]


@pytest.fixture(autouse=True)
def secret_in_the_environment(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "0123456789abcdef")


def is_masked(text):
    return "***" in text and SECRET not in text and "0123456789abcdef" not in text


@pytest.mark.parametrize("text", TEXTS)
def test_no_detail_of_an_event_holds_a_secret(tmp_path, text):
    seen = []
    journal.Journal(Disk(tmp_path), 1, seen.append).record("retry", 0, reason=text, x=[[0, [text]]])
    assert is_masked((tmp_path / journal.FILE).read_text())
    assert is_masked(repr(seen))


def test_a_secret_does_not_change_what_later_attempts_act_on(tmp_path, monkeypatch):
    monkeypatch.setenv("PASSWORD", "00000005")
    book = journal.Journal(Disk(tmp_path), 1, lambda event: None)
    book.record("save", 5, checkpoint="step-00000005")
    assert journal.read(Disk(tmp_path))[0].details == {"checkpoint": "step-00000005"}


@pytest.mark.parametrize("text", TEXTS)
def test_no_message_and_no_traceback_holds_a_secret(caplog, text):
    try:
        raise ValueError(text)
    except ValueError:
        log.warning("100%% failed: %s", text, exc_info=True)
    assert is_masked(caplog.text)
    assert "100% failed" in caplog.text
    assert "Traceback" in caplog.text


def test_a_tokenizers_name_is_no_secret(caplog, monkeypatch):
    monkeypatch.setenv("TOKENIZER_NAME", "gpt2-medium")
    log.warning("resumed from /runs/gpt2-medium")
    assert "/runs/gpt2-medium" in caplog.text


def test_an_argument_that_cannot_be_formatted_raises_nothing(caplog):
    log.warning("%d steps", "many")
    assert "could not be formatted" in caplog.text
