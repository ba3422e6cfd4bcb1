"""wandb's key: where it is looked for, where it must not go, and a job that has none."""

import json
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

import tracking
from harness import findings
from reprieve.cli import main
from tracking import KEY, column, exiting, logs, offline

isolated = pytest.fixture(tracking.isolated, autouse=True)


def test_without_a_key_it_says_so_and_goes_on(launch, folder, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    launch(exiting, logs, folder).expect(0)
    assert "no API key" in findings(folder)["tracker"]
    assert column(offline()[0].rows, "loss") == [1 / step for step in range(1, 7)]


@pytest.mark.parametrize(
    ("env", "netrc", "problem"),
    [
        ({}, "elsewhere", "no API key"),
        ({}, "127.0.0.1:1", None),
        ({"WANDB_MODE": "offline"}, "elsewhere", None),
        ({"WANDB_API_KEY": KEY}, "elsewhere", None),
        ({"WANDB_API_KEY": KEY, "SBATCH_EXPORT": "NONE"}, "elsewhere", "export keeps"),
        ({"WANDB_API_KEY": KEY, "SBATCH_EXPORT": "NONE"}, "127.0.0.1:1", None),
    ],
)
def test_doctor_looks_for_the_key(env, netrc, problem):
    Path("netrc").write_text(f"machine {netrc} login user password {KEY}\n")
    env = {"WANDB_MODE": None, "REPRIEVE_WANDB": "", **env}
    output = CliRunner().invoke(main, ["doctor", "--wandb", "--json"], env=env).output
    reported = json.loads(output)["findings"]
    problems = [each["problem"] for each in reported if each["check"] == "tracker"]
    assert [problem in each for each in problems] == ([True] if problem else [])
    assert KEY not in output


def test_the_key_is_in_no_script_and_no_manifest():
    def printed(words):
        words = f"submit --print {words} -- python train.py".split()
        return CliRunner().invoke(main, words, env={"WANDB_API_KEY": KEY}).stdout

    pod = "--scheduler kubernetes --image example/train:1"
    script, manifest = printed("--wandb"), printed(f"--wandb {pod}")
    assert "REPRIEVE_WANDB" in script
    assert KEY not in script + manifest
    [container] = list(yaml.safe_load_all(manifest))[1]["spec"]["template"]["spec"]["containers"]
    secret = {"secretKeyRef": {"name": "wandb", "key": "api-key", "optional": True}}
    assert {"name": "WANDB_API_KEY", "valueFrom": secret} in container["env"]
    assert "WANDB" not in printed(pod)


@pytest.mark.parametrize(
    ("words", "warning"),
    [
        ([], ""),
        (["--export=NONE"], "keeps WANDB_API_KEY from a job"),
        (["--export=ALL,WANDB_API_KEY=hunter2"], "would be written"),
        (["--setup", "export WANDB_API_KEY='hunter2'"], "would be written"),
        (["--setup", "export WANDB_API_KEY=$(cat key)"], ""),
    ],
)
def test_submit_writes_no_key(tmp_path, words, warning):
    env = {"WANDB_API_KEY": "hunter2", "WANDB_MODE": None, "NETRC": str(tmp_path / "none")}
    words = "submit", "--print", "--wandb", *words, "--", "python", "train.py"
    result = CliRunner(env=env).invoke(main, words)
    assert warning in result.stderr
    assert bool(result.stderr) == bool(warning)
    assert "hunter2" not in result.output
