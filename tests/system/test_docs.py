"""The docs' code runs, and their tables say what the code does."""

import ast
import enum
import importlib
import inspect
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import accelerate
import attrs
import click
import lightning
import pytest
import torch
import transformers
from click.testing import CliRunner

import reprieve
from harness import ROOT
from reprieve import hooks
from reprieve.cli import main
from reprieve.launcher import options
from reprieve_torch import guard
from training import digest

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PACKAGES = [
    "reprieve",
    "reprieve.testing",
    *(path.parent.name for path in sorted(ROOT.glob("adapters/*/*/__init__.py"))),
]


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


def given_names(code):
    """Those that the docs take for granted."""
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
    return names


def leave_old_checkpoint(code):
    """What the stock tool wrote, for a snippet that carries it over."""
    old = given_names(code)
    model, optimizer = old["model"], old["optimizer"]
    if '"old.pt"' in code:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "old.pt")
    if '"old.ckpt"' in code:
        trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
        trainer.fit(old["module"], old["loader"])
        trainer.save_checkpoint("old.ckpt")
    if '"old-state"' in code:
        accelerator = accelerate.Accelerator()
        accelerator.prepare(model, optimizer, old["loader"])
        accelerator.save_state("old-state")
    if '"old/checkpoint-2"' in code:
        arguments = old["trainer"].args
        arguments.output_dir, arguments.save_steps = "old", 2
        old["trainer"].train()


def run_snippet(code, directory):
    directory.mkdir(exist_ok=True)
    os.chdir(directory)
    if '"old' in code:
        leave_old_checkpoint(code)
    names = given_names(code)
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
    runner = CliRunner(env={"WANDB_API_KEY": "0" * 40})
    result = runner.invoke(main, ["submit", "--print", *shlex.split(line, True)[2:]])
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


def call(name, function):
    """As the docs write it: with defaults, and without annotations or `self`."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def test_every_hook_is_listed_with_its_arguments():
    listed = re.findall(r"^\| `(.*?)`", (ROOT / "docs/hooks.md").read_text(), re.MULTILINE)
    assert listed == [call(name, getattr(hooks._Specs, name)) for name in hooks._HOOKS]


def sections(text, level):
    _, *parts = re.split(rf"^{level} `(.*)`$", text, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def spellings(name, thing):
    """What the reference must show of a public name."""
    if inspect.isfunction(thing):
        return [call(name, thing)]
    if not inspect.isclass(thing):
        return []
    if issubclass(thing, enum.Enum):
        return list(thing.__members__)
    if issubclass(thing, lightning.Callback):
        # It has only Lightning's hooks, and a signature that spells the settings out for the CLI.
        assert all(hasattr(lightning.Callback, each) for each in vars(thing) if each[0] != "_")
        init = thing.__init__
        return [call(name, type(init)(init.__code__, {}, None, init.__defaults__))]
    members = {each: getattr(thing, each) for each in vars(thing) if not each.startswith("_")}
    found = [call(each, v) if inspect.isroutine(v) else each for each, v in members.items()]
    # Only a guard makes the first two. A record of keywords alone is described by its fields.
    record = attrs.has(thing) and all(field.kw_only for field in attrs.fields(thing))
    protocol = getattr(thing, "_is_protocol", False)
    if "__init__" in vars(thing) and not (name in ("Run", "Loader") or record or protocol):
        found.append(call(name, thing.__init__))
    return found


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_member_and_argument_is_in_the_reference(package):
    module = importlib.import_module(package)
    entries = sections(sections((ROOT / "docs/api.md").read_text(), "##")[package], "###")
    assert sorted(entries) == sorted(module.__all__)
    missing = [
        f"{name}: {spelling}"
        for name, entry in entries.items()
        for spelling in spellings(name, getattr(module, name))
        if f"`{spelling}`" not in entry
    ]
    assert missing == []


def help_of(name):
    """The help of each option, and the command's own."""
    if name == "run":  # its options are argparse's
        parser = options._parser()
        helps = {each.dest: each.help for each in parser._actions if each.option_strings}
        return helps, parser.format_help()
    command = main.get_command(None, name) if name else main
    helps = {each.name: each.help for each in command.params if isinstance(each, click.Option)}
    return helps, CliRunner().invoke(main, [*name.split(), "--help"]).output


@pytest.mark.parametrize("name", ["", *main.list_commands(None)])
def test_every_command_has_an_example_and_every_option_a_help_text(name):
    helps, text = help_of(name)
    assert [option for option, about in helps.items() if not about] == []
    assert re.search(rf"Examples?:\s+reprieve\s+{name}", text)


@pytest.mark.parametrize("name", sorted({"", *main.list_commands(None)} - {"run"}))
def test_the_examples_in_the_help_are_accepted(name):
    examples = help_of(name)[1].partition("Examples:")[2].replace("\\\n", "")
    for example in examples.strip().splitlines():
        _, chosen, *words = shlex.split(example, comments=True)
        main.get_command(None, chosen).make_context(chosen, words)


def test_the_messages_that_are_explained_are_in_the_code():
    source = "\n".join(
        node.value
        for path in (ROOT / "core").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    parts = [part for cell in cells for part in "…".join(cell.split("`")[1::2]).split("…")]
    # These have a word that is filled in.
    composed = {"there is no scheduler", "there is no requeue backend"}
    assert {part for part in parts if part.strip() not in source} == composed


def test_every_kind_of_event_is_listed():
    source = "".join(path.read_text() for path in (ROOT / "core").rglob("*.py"))
    written = re.findall(r'(?:\.report|journal\.record)\(\s*"(\w+)"', source)
    assert set(written) == set(first_column("journal.md"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_links_to_every_page():
    manual = PAGES[0].read_text().partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in manual] == []
