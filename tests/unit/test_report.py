import json
import math
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.parse

import pytest

import journals
import supervised
from harness import ROOT, events, hang, wait_for
from journals import event, write
from reprieve.checkpoint import lock
from reprieve.checkpoint.disk import Disk
from reprieve.checkpoint.history import History
from reprieve.diagnostics.report import advice, page, summary
from reprieve.util import redact, tracebacks
from stopping import endless
from training import count
from user_input import command


def strict(constant):
    raise AssertionError(f"{constant} is not JSON")


def report(folder):
    """The figures, once it is clear that they add up."""
    found = json.loads(command("report", folder, "--json"), parse_constant=strict)
    assert sum(found["seconds"].values()) == pytest.approx(found["wall"], abs=1e-3)
    at = 0
    for attempt in found["attempts"]:
        assert min(*attempt["seconds"].values(), attempt["steps_lost"]) >= 0
        for span in attempt["spans"]:
            assert at == span["begin"] < span["end"]
            at = span["end"]
    assert at == pytest.approx(found["wall"], abs=1e-3)
    return found


def column(rows, *names):
    return [tuple(row[name] for name in names) if names[1:] else row[names[0]] for row in rows]


def doubted(found, words):
    return [n for each in found["estimates"] if words in each["why"] for n in each["attempts"]]


def test_the_figures_of_a_known_history(folder):
    found = report(write(folder, journals.known()))
    assert found["seconds"] == {
        "training": 100 + 50 + 80 + 70,
        "saving": 10 + 2 + 3 + 10,
        "starting": 10 + 12 + 10 + 3,
        "waiting": 990 + 30,
        "redone": 40 + 20,
        "hung": 60,
    }
    assert (found["wall"], found["goodput"], found["goodput_while_running"]) == (1500, 0.2, 0.625)
    assert column(found["attempts"], "outcome", "steps_lost") == [
        *[("preempted", 0), ("killed", 40), ("hung", 20), ("finished", 0)]
    ]
    assert column(found["notices"], "cause", "saved_after", "margin") == [("preemption", 11, 19)]
    assert column(found["failures"], "kind", "at") == [("kill", 1214), ("hang", 1414)]
    assert column(found["failures"][1]["stacks"], "ranks") == [[1], [0, 2]]
    assert column(found["estimates"], "attempts") == [[2], [3], [3]]
    assert column(found["advice"], "topic") == ["waiting", "hung", "kill"]
    assert "The queue took about 17 min, 68%" in found["advice"][0]["problem"]


def test_a_finished_run_does_not_wait_and_a_lost_checkpoint_costs_its_steps(folder):
    later = [event("attempt", 90000, 5, 0, age=3), event("start", 90001, 5, 100)]
    found = report(write(folder, journals.known() + later))
    assert (found["wall"], found["seconds"]["training"], found["step"]) == (1504, 100, 100)
    assert "a save every" in next(a["remedy"] for a in found["advice"] if a["topic"] == "redone")


def test_notices_that_are_close_missed_or_long(folder):
    lines = journals.known()
    lines[2]["grace"] = 12
    lines.insert(9, event("notice", 1190, 2, 160, reason="SIGUSR1", grace=30))
    lines.insert(8, event("deadline", 1170, 2, 148, reason="maintenance", grace=600))
    found = report(write(folder, lines))
    expected = [("saved", 1), ("saved", 588), ("missed", None)]
    assert column(found["notices"], "result", "margin") == expected
    assert {"notice", "margin"} <= set(column(found["advice"], "topic"))


def test_a_notice_is_met_by_its_save_even_if_a_kill_follows(folder):
    found = report(write(folder, journals.known()[:4]))
    assert column(found["notices"], "result", "margin") == [("saved", 19)]
    assert "notice" not in column(found["advice"], "topic")


def test_a_hang_before_the_first_step_is_not_a_slow_start(folder):
    lines = [event("attempt", 8, 1, 0, age=8), event("hang", 70, 1, 0, limit=60)]
    found = report(write(folder, lines))
    assert (found["seconds"]["starting"], found["seconds"]["hung"]) == (10, 60)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -5, 1e99, journals.EPOCH + 1e8, 1e9])
def test_one_wrong_time_changes_nothing(folder, bad):
    lines = journals.known()
    lines[5]["time"] = bad
    found = report(write(folder, lines))
    assert (found["wall"], found["goodput"], doubted(found, "clock")) == (1500, 0.2, [1])


def test_a_clock_that_is_set_back_costs_one_interval(folder):
    lines = journals.known()
    for line in lines[14:]:
        line["time"] -= 3600
    found = report(write(folder, lines))
    assert (found["wall"], found["seconds"]["training"]) == (1498, 300)
    assert doubted(found, "clock") == [4]


def test_any_journal_gives_a_report(folder):
    odd = [None, True, -1, 0, 3, 1e14, 10**400, math.nan, math.inf, "", "x", "\ud800", [], {}]
    odd += [[[1, 2]], [[["a"], "b"]], {"attempt": 1, "time": 6e9, "step": 9}, journals.EPOCH]
    names = sorted({name for line in journals.known() for name in line} | {"traceback"})
    for seed in range(150):
        rng = random.Random(seed)
        lines = [line for line in journals.known() if rng.random() < 0.85]
        for line in rng.choices(lines, k=rng.randint(1, 25)):
            line[rng.choice([*line, *line, *names])] = rng.choice(odd)
        rng.shuffle(lines) if seed % 5 == 0 else None
        with (write(folder, lines) / "journal.jsonl").open("a") as file:
            file.write('{"kind": "sa')
        report(folder)
        run = summary.gather(History.read_live(Disk(folder)))
        page.render("run", run, advice.advise(run)).encode()
        command("status", folder)


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_an_old_journal_has_its_estimates_marked(name, tmp_path):
    old = ROOT / "tests/fixtures" / name
    found = report(old)
    assert (found["state"], doubted(found, "when the process began")) == ("preempted", [1])
    command("report", old, "-o", tmp_path / "page.html")
    assert "Starting <b>≈ " in (tmp_path / "page.html").read_text()


def quick_beats(job, *arguments, **options):
    lock.BEAT_S = 0.05
    return job(*arguments, **options)


def bad_batch(run):
    if run.steps == 4:
        try:
            {}["label"]
        except KeyError as error:
            secret = os.environ["SOME_API_KEY"]
            raise OSError(f"no https://me:hunter2@example.org/a?sig=abc for {secret}") from error


def test_a_real_run_with_a_notice_an_exception_and_a_kill(launch, folder):
    launch(count, folder, simulate="TERM@2").expect(75)
    launch(count, folder, each=bad_batch, env={"SOME_API_KEY": "opensesame"}).expect(1)
    before = time.time()
    job = launch(quick_beats, endless, folder)
    wait_for(lambda: (lock.read_progress(Disk(folder)) or {"step": 0})["step"] > 50)
    assert column(report(folder)["attempts"], "outcome", "steps_lost")[-1] == ("running", 0)
    job.signal(signal.SIGKILL)
    job.wait()
    reached = lock.read_progress(Disk(folder))["step"]
    launch(quick_beats, count, folder).expect(0)
    (folder / ".progress").unlink()  # the last attempt has put it in the journal

    found = report(folder)
    assert column(found["attempts"], "outcome", "steps_lost") == [
        *[("preempted", 0), ("crashed", 2), ("killed", reached - 2), ("finished", 0)]
    ]
    assert column(found["estimates"], "attempts") == [doubted(found, "last heartbeat")] == [[3]]
    assert found["attempts"][2]["seconds"]["redone"] > 0.04
    head = events(folder, "attempt")[2]
    assert 0 < head.details["age"] < head.time - before + 1
    [notice] = found["notices"]
    assert notice["margin"] == pytest.approx(30 - notice["saved_after"])
    said = "\n".join(found["failures"][0]["stacks"][0]["lines"])
    assert said.index("KeyError") < said.index("in count") < said.index("OSError")
    kept = (folder / "journal.jsonl").read_text()
    assert "https://***@example.org/a?***" in kept
    assert not any(secret in kept for secret in ("hunter2", "sig=abc", "opensesame"))


def stuck(run):
    signal.raise_signal(signal.SIGTERM)
    hang()


def test_an_attempt_that_is_cut_short_says_where_it_stood(launch, folder):
    launch(count, folder, each=stuck, grace=1).expect(75)
    found = report(folder)
    assert column(found["notices"], "result") == ["missed"]
    assert found["failures"][0]["stacks"][0]["lines"][-2].endswith("in stuck")


def test_a_crash_and_a_hang_under_the_launcher(run, folder):
    words = supervised.job(folder, ["raise", 0, 2], ["sleep", 0, 4], job="count")
    run("--step-timeout=2", "--snapshot-share=off", *words).expect(0)
    assert events(folder, "crash")[0].details["traceback"][-1] == "ValueError: a bad batch"
    found = report(folder)
    assert column(found["attempts"], "outcome") == ["crashed", "hung", "finished"]
    crash, hung = found["failures"]
    assert crash["stacks"][0]["lines"][-2].endswith("in fail")
    assert "supervised.py" in hung["stacks"][0]["lines"][0]
    assert (found["seconds"]["waiting"], found["seconds"]["hung"]) == (0, pytest.approx(2, abs=0.1))


def test_of_a_log_only_frames_and_the_error_are_kept():
    frame = '  File "train.py", line 3, in <module>'
    tail = [
        "Traceback (most recent call last):",
        frame,
        '    login("hunter2")',
        "E: token=abc",
        "z",
    ]
    expected = [tail[0], frame, "E: token=***"]
    kept = tracebacks.in_log([f"[rank1]: {line}" for line in ["hunter2", *tail]])
    assert redact.masked_json(kept, []) == expected
    fatal = ["Current thread 0x01 (most recent call first):", frame, "", "hunter2"]
    assert tracebacks.in_log(fatal)[1:] == [frame]
    assert tracebacks.in_log(["hunter2"]) == []


@pytest.mark.parametrize(
    "text",
    [
        "Authorization: Bearer hunter2",
        "{'password': 'a hunter2'}",
        "AWS_SECRET_ACCESS_KEY=hunter2",
        "s3://me:hunter2@bucket/a",
        "https://me@example.org/a?sig=hunter2",
        "hf_hunter2abcdefghijklmnop",
    ],
)
def test_a_secret_in_an_old_journal_stays_off_the_page(folder, tmp_path, text):
    write(folder, [event("crash", 0, 1, 0, reason=f"KeyError: 'x' {text}", traceback=[text])])
    said = command("report", folder, "--json", "-o", tmp_path / "page.html")
    assert "KeyError: 'x'" in said
    assert "hunter2" not in said + (tmp_path / "page.html").read_text()


def test_where_the_page_goes(folder, tmp_path, monkeypatch):
    write(folder, journals.known())
    code = "import sys; from reprieve.cli import main; main(standalone_mode=False)"
    code += "; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "report", "run"], cwd=tmp_path, check=True)
    assert sorted(os.listdir(tmp_path)) == ["run", "run-report.html"]
    monkeypatch.chdir(folder)
    assert "--output" in command("report", ".", status=2)
    assert "ends in .html" in command("report", ".", "-o", "journal.jsonl", status=2)
    assert "cannot be written" in command("report", ".", "-o", "journal.jsonl/a.html", status=1)
    assert "has no journal" in command("report", tmp_path, status=2)
    assert os.listdir(folder) == ["journal.jsonl"]


# The page allows no script, so it is measured from one that has it in a frame.
MEASURE = """<!doctype html><body><script>
const luminance = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(v => (v / 255) ** 2.2)
  .reduce((sum, v, i) => sum + v * [0.2126, 0.7152, 0.0722][i], 0.05);
const found = {};
for (const [name, width, scheme] of CASES) {
  const frame = document.createElement("iframe");
  frame.style = `width: ${width}px; height: 600px; color-scheme: ${scheme}`;
  frame.src = name + ".html";
  frame.onload = () => {
    const page = frame.contentDocument, style = e => frame.contentWindow.getComputedStyle(e);
    const all = what => [...page.querySelectorAll(what)];
    const height = page.documentElement.scrollHeight;
    const ground = luminance(style(page.body).backgroundColor);
    const inkOf = e => style(e)[e.tagName == "text" ? "fill" : "color"];
    const inks = all("body *").map(inkOf).map(luminance);
    const fills = [...new Set(all("rect").map(e => style(e).fill))];
    const probe = page.createElement("script");
    probe.textContent = "window.ran = true";
    const elements = [...new Set(all("body *").map(e => e.tagName.toLowerCase()))];
    all("details").forEach(e => e.open = true);
    page.body.append(probe);
    found[[name, width, scheme].join(" ")] = {
      height, fills, elements, dark: ground < 0.2, ran: "ran" in frame.contentWindow,
      contrast: Math.min(...new Set(inks.map(ink => Math.max(ink / ground, ground / ink)))),
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      loaded: frame.contentWindow.performance.getEntriesByType("resource").length,
      rows: all("section:has(td svg) tr:has(td)").length,
      text: name == "hostile" ? page.body.innerText : "",
    };
    document.title = encodeURIComponent(JSON.stringify(found));
  };
  document.body.append(frame);
}
</script>"""
HOSTILE = "</pre></title><img src=x onerror=alert(1)><script>ran=1</script>\"'&amp;" + "w" * 300


def test_the_page_in_a_browser(request, tmp_path):
    if not (chromium := shutil.which("chromium")):
        required = request.config.getoption("--require-chromium")
        (pytest.fail if required else pytest.skip)("chromium is not on PATH")
    texts = dict.fromkeys(["reason", "host", "job_id", "cause", "log", "problem"], HOSTILE)
    hostile = [*journals.known(), event("finding", 1500, 4, 0, remedy=f"`{HOSTILE}`")]
    hostile = [line | texts | {"traceback": [HOSTILE]} for line in hostile]
    runs = {"one": journals.known()[:6], "many": journals.long(500), "hostile": hostile}
    for name, lines in runs.items():
        command("report", write(tmp_path / name, lines), "-o", tmp_path / f"{name}.html")
    cases = [("one", 1100, "light"), ("many", 1100, "dark")]
    cases += [("hostile", 1100, "light"), ("hostile", 380, "dark")]
    (tmp_path / "measure.html").write_text(MEASURE.replace("CASES", json.dumps(cases)))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" * (os.getuid() == 0)
    words = [f"--user-data-dir={tmp_path}/profile", (tmp_path / "measure.html").as_uri()]
    dom = subprocess.check_output([chromium, *flags.split(), *words], text=True, timeout=200)
    found = json.loads(urllib.parse.unquote(re.search("<title>(.*?)</title>", dom)[1]))

    for name, width, scheme in cases:
        seen = found[f"{name} {width} {scheme}"]
        assert seen["dark"] == (scheme == "dark")
        assert seen["contrast"] >= 4.5
        assert (seen["overflow"], seen["loaded"], seen["ran"]) == (0, 0, False)
        assert not {"img", "script"} & set(seen["elements"])
        assert len(seen["fills"]) >= 3
        assert "rgb(0, 0, 0)" not in seen["fills"]
        assert seen["rows"] == runs[name][-1]["attempt"]
    assert found["many 1100 dark"]["height"] < 3500
    assert found["hostile 380 dark"]["text"].count(HOSTILE) >= 8
