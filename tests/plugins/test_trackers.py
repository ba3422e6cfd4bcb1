"""Both trackers together: under each framework, and in a dry run."""

from pathlib import Path

import pytest

import tracking
import with_accelerate
import with_lightning
import with_transformers
from reprieve import dry_run
from reprieve.plugins.wandb.step_axis import AXIS
from tracking import boards, curve, draws, exiting, logs, offline

isolated = pytest.fixture(tracking.isolated, autouse=True)
online = pytest.fixture(tracking.online)


def test_a_dry_run_touches_no_real_tracker(launch, folder, tmp_path, online):
    (scratch := tmp_path / "scratch").mkdir()
    env = {dry_run.VARIABLE: str(scratch)}
    launch(exiting, logs, folder, init={"mode": "online", "dir": "real"}, env=env).expect(0)
    (scratch / dry_run.RUN).rename(scratch / "first")
    launch(draws, folder, "before", env=env).expect(0)
    assert not online
    assert not list(folder.iterdir())
    written = [*Path().rglob("*.wandb"), *boards()]
    assert {path.parts[0] for path in written} == {"scratch"}


def under_lightning(folder, **settings):
    from lightning.pytorch import loggers

    both = [loggers.TensorBoardLogger("boards"), loggers.WandbLogger()]
    return with_lightning.train(
        folder, trainer={"logger": both, "log_every_n_steps": 1}, **settings
    )


def under_accelerate(folder, **settings):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, log_with=["wandb", "tensorboard"], project_dir="boards")
    accelerator.init_trackers("tests")

    def each(run):
        if accelerator.sync_gradients:  # This is the first batch of a step.
            accelerator.log({"loss": 1.0}, step=run.steps)

    return with_accelerate.train(folder, each=each, **settings)


def under_transformers(folder, **settings):
    trackers = ["wandb", "tensorboard"] if "wandb" in settings else []
    arguments = {"report_to": trackers, "logging_steps": 1}
    return with_transformers.train(folder, arguments=arguments, **settings)


@pytest.mark.parametrize(
    ("job", "untracked", "tag", "axis", "strays"),
    [
        (under_lightning, with_lightning.train, "loss_step", "trainer/global_step", 0),
        (under_accelerate, with_accelerate.train, "loss", AXIS, 2),
        (under_transformers, under_transformers, "train/loss", "train/global_step", 0),
    ],
    ids=["lightning", "accelerate", "transformers"],
)
def test_a_frameworks_own_trackers(launch, tmp_path, folder, job, untracked, tag, axis, strays):
    options = {"wandb": True, "tensorboard": True, "epochs": 2}
    launch(job, folder, save_every=2, simulate="KILL@3", **options).expect(-9)
    launch(job, folder, simulate="TERM@4", **options).expect(75)
    resumed = launch(exiting, job, folder, **options).value
    assert resumed == launch(untracked, tmp_path / "alone", epochs=2).value
    *_, second, third = parts = offline()
    assert (len(parts), len({part.id for part in parts})) == (3, 1)
    assert (second.ending, third.axes["*"], len(offline("*.stray"))) == ((True, 75), axis, strays)
    [board] = boards()
    drawn = curve(board, tag)
    assert drawn == list(range(drawn[0], drawn[0] + 6))
    assert [row[axis] for row in second.rows + third.rows if tag in row][-4:] == drawn[-4:]
    assert not list(Path("boards").rglob("version_1"))
