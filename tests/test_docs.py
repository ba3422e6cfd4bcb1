"""The docs' code runs, and their tables say what the code does."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import attrs
import lightning
import pytest
import torch
import transformers
from click.testing import CliRunner

import reprieve
from harness import ROOT
from reprieve import hooks
from reprieve.cli import main
from reprieve_torch import guard
from training import digest

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def first_column(page):
    return re.findall(r"^\| `(\w+)", (ROOT / "docs" / page).read_text(), re.MULTILINE)


def as_lightning_module(model, optimizer):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return torch.nn.functional.mse_loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    return module


def run_snippet(code, directory):
    """With the names that the docs take for granted."""
    directory.mkdir(exist_ok=True)
    os.chdir(directory)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
    optimizer = torch.optim.Adam(model.parameters())
    data = torch.utils.data.TensorDataset(torch.randn(20, 4), torch.randn(20, 4))
    names = {
        "guard": guard,
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "loader": torch.utils.data.DataLoader(data, 4, shuffle=True),
        "loss_fn": torch.nn.functional.mse_loss,
        "evaluate": lambda model: model(torch.randn(1, 4)),
    }
    if "trainer.fit" in code:
        names["module"] = as_lightning_module(model, optimizer)
    if "attach(" in code:
        names["trainer"] = transformers.Trainer(
            model,
            transformers.TrainingArguments("output", per_device_train_batch_size=4),
            train_dataset=[{"input": x} for x, _ in data],
            optimizers=(optimizer, None),
            compute_loss_func=lambda output, labels, **_: output.pow(2).mean(),
        )
    exec(code, names)
    return digest(names["model"].state_dict())


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, code in enumerate(blocks(page, "python"))
    ],
)
def test_a_snippet_runs_and_resumes_exactly(launch, tmp_path, code):
    expected = launch(run_snippet, code, tmp_path / "alone").value
    if "run.step(" in code or "trainer" in code:
        launch(run_snippet, code, tmp_path / "b", env={"REPRIEVE_SIMULATE": "TERM@5"}).expect(75)
        assert launch(run_snippet, code, tmp_path / "b").value == expected


def test_the_readmes_commands(tmp_path):
    (tmp_path / "train.py").write_text(blocks(PAGES[0], "python")[0])
    environ = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    codes = []
    for entry in blocks(PAGES[0], "console")[0].split("$ ")[1:]:
        command, *shown = entry.splitlines()
        result = subprocess.run(
            command, shell=True, cwd=tmp_path, env=environ, capture_output=True, text=True
        )
        assert set(shown) <= set((result.stdout + result.stderr).splitlines())
        codes.append(result.returncode)
    assert codes == [75, 0, 0]


def test_the_diagram_is_drawn_from_the_table():
    text = (ROOT / "docs/protocol.md").read_text()
    assert runpy.run_path(ROOT / "docs/diagram.py")["redrawn"](text) == text


def test_the_batch_script_is_the_one_that_is_tested():
    assert blocks(ROOT / "docs/slurm.md", "bash") == [(ROOT / "examples/train.sbatch").read_text()]


def submit_commands():
    text = "".join(code for page in PAGES for code in blocks(page, "sh")).replace("\\\n", "")
    return [line for line in text.splitlines() if line.startswith("reprieve submit")]


@pytest.mark.parametrize("line", submit_commands())
def test_a_submit_command_is_accepted_without_a_warning(line):
    result = CliRunner().invoke(main, ["submit", "--print", *shlex.split(line, True)[2:]])
    assert (result.exit_code, result.stderr) == (0, "")


@pytest.mark.parametrize(("page", "folder"), [("lsf", "runs/job-9"), ("pbs", "runs/gpt")])
def test_a_recipe_starts_the_script(command, page, folder):
    command("mpirun", 'echo "$@"')
    env = command("mpiexec", 'echo "$@"') | {"LSB_JOBID": "9", "PBS_O_WORKDIR": "/"}
    [script] = blocks(ROOT / f"docs/{page}.md", "bash")
    said = subprocess.check_output(["bash", "-eu"], input=script, env=env, text=True)
    assert said == f"python train.py {folder}\n"


def test_every_check_is_listed():
    source = "".join(path.read_text() for path in (ROOT / "core").rglob("*.py"))
    made = re.findall(r'Finding\(\s*"(\w+)"', source)
    assert set(made) == set(first_column("doctor.md")) - {"reprieve"}


def test_every_setting_is_listed_with_its_default():
    assert first_column("settings.md") == [field.name for field in attrs.fields(reprieve.Settings)]
    rows = re.findall(r"^\| `(\w+)` \| `(.*?)` \|", (ROOT / "docs/settings.md").read_text(), re.M)
    listed = {name: eval(default) for name, default in rows}
    assert reprieve.Settings(directory="x", **listed) == reprieve.Settings(directory="x")


def test_every_hook_is_listed():
    assert [
        name for name in first_column("hooks.md") if name.startswith("reprieve_")
    ] == hooks._HOOKS


def test_every_kind_of_event_is_listed():
    source = "".join(path.read_text() for path in (ROOT / "core").rglob("*.py"))
    written = re.findall(r'(?:\.report|journal\.record)\(\s*"(\w+)"', source)
    assert set(written) == set(first_column("journal.md"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
