"""`reprieve drill`, on correct scripts and on scripts with a mistake."""

import os
import re
import shlex
import signal
import sys

import pytest
from click.testing import CliRunner

import drilling
import supervised
from drilling import json_output
from harness import ROOT, contents, is_gone, slow, wait_for
from loop_shapes import in_function
from reprieve import dry_run
from reprieve.cli import main
from reprieve.diagnostics.drill import faults
from training import count

MISTAKES = sorted(path for path in (ROOT / "examples/mistakes").glob("*_*.py"))
EXPECTED_IN_PROBLEM = {
    "optimizer_left_out": "the optimizer `optimizer`",
    "scheduler_left_out": "the scheduler `scheduler`",
    "scaler_left_out": "the scaler `scaler`",
    "ema_left_out": "EMA copy `ema`",
    "shadow_left_out": "EMA copy `shadow`",
    "generator_left_out": "`noise`",
    "decay_at_epoch_start": "param_groups/0/lr",
    "built_in_enumerate": "index is 0",
    "count_in_a_variable": "seen",
    "no_seed": "begin with other values",
}


@pytest.fixture
def drill(launch, tmp_path):
    env = {"PYTHONPATH": f"{ROOT}/examples/mistakes:{os.environ['PYTHONPATH']}"}
    return lambda *arguments, **more: launch(drilling.drill, tmp_path, *arguments, env=env, **more)


@pytest.fixture
def variant(script):
    """Return a function that adds some lines to a correct script, and returns its command."""
    script((ROOT / "examples/mistakes/parts.py").read_text(), "parts.py")

    def variant(before="", step="pass", after="", settings=""):
        return "--", "python", script(TEMPLATE.format(**locals()))

    return variant


TEMPLATE = """\
import os, random, signal, sys, time, torch
from parts import build, learn
from reprieve_torch import guard
model, optimizer, loader = build()
state = dict(model=model, optimizer=optimizer, extra=dict())
{before}
with guard("runs/real", state, {settings}) as run:
    loader = run.loader(loader)
    for epoch in run.epochs(2):
        for x, y in loader:
            learn(model, optimizer, x, y)
            {step}
            run.step()
{after}
"""


@pytest.mark.parametrize("path", MISTAKES, ids=lambda path: path.stem)
def test_a_mistake_is_named_and_passes_once_mended(drill, script, path):
    code = path.read_text()
    failure = json_output(drill("--json", "--", "python", path), 1)["failure"]
    assert failure["cause"] == re.search(r"The cause is `(.*?)`", code)[1], failure
    assert EXPECTED_IN_PROBLEM.get(path.stem, "") in failure["problem"]

    script((path.parent / "parts.py").read_text(), "parts.py")
    mended = script(re.sub(r"# mend: (.*\n).*\n", r"\1", code))
    result = json_output(drill("--json", "--", "python", mended), 0)
    assert ({row["result"] for row in result["faults"]}, result["notes"]) == ({"passed"}, [])


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("examples/train*.py")), ids=lambda path: path.stem
)
def test_an_example_passes(drill, path):
    arguments = ["runs/example"] if path.stem == "train" else []
    result = json_output(drill("--json", "--", "python", path, *arguments), 0)
    assert {row["fault"] for row in result["faults"] if row["result"] == "passed"} == {
        *faults.KINDS
    }
    assert result["notes"] == []


@pytest.mark.parametrize(
    ("launcher", "job", "kinds"),
    [
        ("torchrun --standalone --nproc-per-node=2", "training", "one"),
        *slow(("reprieve run --nproc-per-node=2", "training", "save")),
        *slow(("accelerate launch --num_processes=1", "with_accelerate", "group")),
    ],
)
def test_through_a_launcher(drill, launcher, job, kinds):
    command = *launcher.split(), *supervised.job("real", job=job)
    result = json_output(drill("--json", f"--faults={kinds}", "--", *command), 0)
    assert {row["result"] for row in result["faults"]} == {"passed"}
    assert result["ranks"] == (1 if "accelerate" in launcher else 2)


RANKS = """
import importlib, multiprocessing.connection, sys, tempfile, harness, pathlib

def main(folder, rank):
    harness._join_group(pathlib.Path(folder), rank, 3, None)
    importlib.import_module(sys.argv[1]).train("real", epochs=2)

folder = tempfile.mkdtemp(dir=".")
ranks = [multiprocessing.Process(target=main, args=(folder, rank)) for rank in range(3)]
for rank in ranks:
    rank.start()
ended = multiprocessing.connection.wait([rank.sentinel for rank in ranks])
next(rank for rank in ranks if rank.sentinel in ended).join()
for rank in ranks:
    if any(each.exitcode == -9 for each in ranks):  # A launcher would do the same.
        rank.kill()
    rank.join()
sys.exit(any(rank.exitcode for rank in ranks))
"""


@pytest.mark.parametrize(
    "job", ["training", "with_lightning", "with_accelerate", "with_transformers"]
)
def test_each_adapter_on_three_ranks(drill, script, tmp_path, job):
    result = json_output(drill("--json", "--", "python", script(RANKS), job), 0)
    assert ({row["result"] for row in result["faults"]}, result["ranks"]) == ({"passed"}, 3)
    assert not [*tmp_path.rglob("*.ckpt")]


def test_a_failure_says_where_and_how_to_repeat_it(drill, variant):
    arguments = variant("calls = 0", "calls += 1; model[0].bias.data += calls")
    first = drill("--seed=5", "--faults= KILL ;last", *arguments).expect(1).output
    assert first.count(" failed\n") == 1
    assert re.search(r"first differ at step \d+\n  model/state/0.bias differs by about", first)
    assert "likely cause: a resume resets calls" in first
    repeat = shlex.split(re.search(r"to repeat: reprieve drill (.*)", first)[1])
    again = drill(*repeat).expect(1).output
    assert again.partition("failed: ")[2] == first.partition("failed: ")[2]


HIDDEN = "hidden = hidden / 2 + x.mean(); model[0].bias.data += hidden; lines += 1"


@pytest.mark.parametrize("wrap", [str, in_function], ids=["globals", "locals"])
def test_a_variable_is_blamed_only_if_putting_it_back_helps(drill, variant, script, tmp_path, wrap):
    *command, path = variant("hidden, lines = torch.zeros(()), 0", HIDDEN)
    path = script(wrap((tmp_path / path).read_text()))
    result = json_output(drill("--json", "--steps=5", "--faults=twice", *command, path), 1)
    failure = result["failure"]
    assert (failure["cause"], "resets hidden, which" in failure["problem"]) == ("variable", True)
    assert "lines" not in failure["problem"] + failure["remedy"]


def test_a_variable_that_is_not_confirmed_is_only_listed(drill, variant):
    arguments = variant("lines = 0", "lines += 1; model[0].bias.data += run.resumed")
    result = json_output(drill("--json", "--steps=5", "--faults=all", *arguments), 1)
    assert result["failure"]["cause"] == "unknown"
    assert "lose lines; that is not confirmed" in result["notes"][0]


def test_a_harmless_variable_is_a_note(drill, variant):
    arguments = variant("lines = 0", "lines += 1")
    result = json_output(drill("--json", "--steps=5", "--faults=all", *arguments), 0)
    assert ["resets `lines`" in note for note in result["notes"]] == [True]


UNDER_LIGHTNING = """\
import lightning, torch
from parts import build
from reprieve_lightning import ReprieveCallback
model, optimizer, loader = build()
calls = lines = 0
class Module(lightning.LightningModule):
    def training_step(self, batch):
        global calls, lines
        calls, lines = calls + 1, lines + 1
        return (model(batch[0]) - calls).square().mean()
    def configure_optimizers(self):
        return optimizer
module = Module()
module.model = model
callbacks = [ReprieveCallback("runs/real")]
trainer = lightning.Trainer(logger=False, enable_checkpointing=False, callbacks=callbacks)
trainer.fit(module, loader)
"""


@pytest.mark.usefixtures("variant")
def test_a_global_is_confirmed_under_a_framework_too(drill, script):
    arguments = "--json", "--steps=5", "--faults=all", "--", "python", script(UNDER_LIGHTNING)
    assert "resets calls, which" in json_output(drill(*arguments), 1)["failure"]["problem"]


def test_the_first_step_that_differs_is_found(drill, variant):
    arguments = variant(step="if run.resumed and run.steps == 10: model[0].bias.data += 1")
    result = json_output(drill("--json", "--faults=first", *arguments), 1)
    [row], failure = result["faults"], result["failure"]
    assert (row["step"], row["resumed_from"], row["result"]) == (7, 7, "failed")
    assert (failure["step"], failure["cause"]) == (11, "unknown")
    assert [each["path"] for each in failure["differences"]] == ["model/state/0.bias"]
    assert (
        json_output(drill("--json", "--faults=first", "--steps=10", *arguments), 0)["steps"] == 10
    )


def test_a_tolerance_serves_noisy_kernels_and_still_finds_a_mistake(drill, variant):
    noise = "model[0].weight.data *= 1 + random.SystemRandom().random() / 1e5"
    failure = json_output(drill("--json", "--faults=all", *variant(step=noise)), 1)["failure"]
    assert (failure["cause"], "--tolerance" in failure["remedy"]) == ("unrepeatable", True)
    drill("--faults=all", "--tolerance=1%", *variant(step=noise)).expect(0)
    arguments = variant("del state['optimizer']", noise)
    result = json_output(drill("--json", "--faults=all", "--tolerance=1e-2", *arguments), 1)
    assert result["failure"]["cause"] == "missing"


def test_timings_are_left_out_and_so_is_what_is_ignored(drill, variant):
    step = "state['extra'].update(took=time.time(), resumed=run.resumed)"
    result = json_output(drill("--json", "--faults=all", *variant(step=step)), 1)
    assert [each["path"] for each in result["failure"]["differences"]] == ["extra/resumed"]
    assert "extra/took differs even between" in result["notes"][0]
    drill("--faults=all", "--ignore=ext*", *variant(step=step)).expect(0)


NOISY_DATA = """\
own = random.Random(0)
class Noisy(torch.utils.data.Subset):
    def __getitems__(self, indices):
        return [(x + own.random(), y) for x, y in map(self.dataset.__getitem__, indices)]
loader = torch.utils.data.DataLoader(Noisy(loader.dataset, range(48)), 8)
"""
# The guard takes its handler back in many of the early steps, unless it cannot.
TAKE_SIGNAL = "signal.signal(signal.SIGTERM, signal.{}); signal.signal = lambda *_: None"
LOSSY = """\
class Lossy:
    count = 0
    def state_dict(self): return dict(count=self.count)
    def load_state_dict(self, state): pass
state["lossy"] = Lossy()
"""


@pytest.mark.parametrize(
    ("cause", "options", "parts"),
    [
        ("data", [], {"before": NOISY_DATA}),
        ("state", [], {"before": LOSSY, "step": "state['lossy'].count += 1"}),
        ("crash", [], {"before": "sys.exit('no such file')"}),
        ("crash", [], {"step": "1 / (run.steps - 4)"}),
        ("hang", ["--timeout=1s"], {"before": "time.sleep(1000)"}),
        ("notice", [], {"step": TAKE_SIGNAL.format("SIG_DFL")}),
        ("notice", [], {"step": TAKE_SIGNAL.format("SIG_IGN")}),
        ("notice", ["--grace=0.2"], {"step": "time.sleep(0.3)"}),
        ("steps", [], {"step": "continue"}),
    ],
)
def test_other_failures(drill, variant, cause, options, parts):
    failure = json_output(drill("--json", "--faults=all", *options, *variant(**parts)), 1)[
        "failure"
    ]
    assert failure["cause"] == cause, failure


WRAPPER = """
import multiprocessing, runpy, sys, time
child = multiprocessing.Process(target=runpy.run_path, args=("script.py",))
child.start()
child.join()
if child.exitcode == 75:
    time.sleep(float(sys.argv[1]))
"""


def test_a_wrapper_that_hides_the_status_or_outlasts_the_grace(drill, variant, script):
    variant()
    arguments = "--json", "--faults=all", "--steps=4", "--", "python", script(WRAPPER, "wrapper.py")
    assert "exits with 0 after a notice" in json_output(drill(*arguments, "0"), 0)["notes"][0]
    assert json_output(drill("--grace=8s", *arguments, "8"), 1)["failure"]["cause"] == "slow"


def test_a_command_that_is_not_forked(drill, variant):
    arguments = "--faults=group", "--steps=4", "--", sys.executable, variant()[-1]
    assert "passed: the runs agree" in drill(*arguments, forked=False).expect(0).output
    assert "cannot be started" in drill("--", "pyton", forked=False).expect(1).output


REQUEUE = """\
import reprieve
class Queue:
    @reprieve.hookimpl
    def reprieve_requeue(self):
        open("requeued", "w")
assert os.environ["WANDB_MODE"] == "offline"
"""


def test_a_drill_leaves_everything_real_alone(drill, variant, launch, tmp_path):
    launch(count, tmp_path / "runs/real", simulate="TERM@2").expect(75)
    [checkpoint] = tmp_path.glob("runs/real/step-*")
    real = contents(checkpoint), (tmp_path / "runs/real/journal.jsonl").read_bytes()
    arguments = variant(REQUEUE, after="open('published', 'w')", settings="plugins=[Queue()]")
    before = {*tmp_path.rglob("*")}
    assert "passed: the runs agree at each of 12 steps" in drill(*arguments).expect(0).output
    new = [path for path in {*tmp_path.rglob("*")} - before if not re.search("job-|pyc", str(path))]
    assert new == []
    assert (contents(checkpoint), (tmp_path / "runs/real/journal.jsonl").read_bytes()) == real


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_drill_that_is_ended_leaves_nothing(drill, variant, tmp_path, number):
    job = drill(*variant(step="open('pid', 'w').write(str(os.getpid())); time.sleep(0.5)"))
    pid = int(wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    job.signal(number)
    assert job.wait().codes != [0]
    assert is_gone(pid)
    assert not [*tmp_path.glob(".reprieve-*"), *tmp_path.glob("runs")]


def test_what_the_command_leaves_behind_is_ended(drill, variant, tmp_path):
    helper = "print(subprocess.Popen(['sleep', '600']).pid, file=open('pids', 'a'), flush=True)"
    drill("--faults=kill", "--steps=4", *variant(f"import subprocess; {helper}")).expect(0)
    pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    assert len(pids) == 3
    wait_for(lambda: all(map(is_gone, pids)))


def drill_with_a_late_fault(*arguments):
    late = dry_run.Fault(name="kill", step=4, moment=dry_run.BEFORE_SAFE_POINT, rank=0, kills=True)
    faults.place = lambda *_, **__: [late]
    drilling.drill(*arguments)


def test_a_fault_with_no_resume_after_it_does_not_pass(launch, variant, tmp_path):
    job = launch(
        drill_with_a_late_fault, tmp_path, "--json", "--faults=kill", "--steps=4", *variant()
    )
    result = json_output(job, 1)
    assert (result["faults"][0]["result"], result["failure"]["cause"]) == ("not tried", "steps")


def test_a_seed_places_the_faults():
    def place(seed, wanted=faults.KINDS, steps=30):
        return faults.place(wanted, seed=seed, steps=steps, ranks=4, epoch_end=2)

    assert place(1) == place(1) != place(2)
    assert place(1, ["save"]) == [fault for fault in place(1) if fault.name == "save"]
    assert all(0 <= fault.step < steps for steps in (3, 4, 9) for fault in place(0, steps=steps))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("python train.py", "give the command after --"),
        ("-- 'python train.py'", "without quotes"),
        ("--faults kil -- true", "did you mean kill?"),
        ("--faults , -- true", "is no fault"),
        ("--tolerance 5 -- true", "below 1"),
        ("--tolerance nan -- true", "below 1"),
        ("--steps 2 -- true", "from 3 to"),
    ],
)
def test_bad_usage(arguments, message):
    result = CliRunner().invoke(main, ["drill", *shlex.split(arguments)])
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


def test_every_cause_and_fault_is_in_the_manual():
    modules = (ROOT / "core/reprieve/diagnostics/drill").glob("*.py")
    source = "".join(path.read_text() for path in modules)
    # The cause "path" is named in the scratch run, which the doctor shares.
    named = {*re.findall(r'(?:Cause|failure|_findings)\(\s*"([\w-]+)"', source), "path"}
    manual = (ROOT / "docs/reference/cli.md").read_text()
    section = manual.partition("## `reprieve drill`")[2].partition("\n## ")[0]
    listed = re.findall(r"^\| `(\w[\w-]*)` ", section, re.MULTILINE)
    assert set(listed) == named | set(faults.KINDS)
