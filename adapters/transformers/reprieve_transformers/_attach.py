"""The one line, and what it decides before training starts.

It is no callback, because a callback cannot reach the Trainer's loader or its place in the loop.
"""

from __future__ import annotations

import functools
import json
import os
import re
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from reprieve.checkpoint.folder import RunFolder
from reprieve.checkpoint.locate import run_folder
from reprieve.dry_run import RUN, elsewhere
from reprieve.errors import SettingError
from reprieve.pytorch import ddp
from reprieve.settings import resolve
from reprieve.util.log import log
from reprieve_transformers._loop import Training

T = TypeVar("T")


def attach(trainer: T, directory: str | os.PathLike[str], **settings: Any) -> T:
    """Make `trainer.train()` start, resume or skip the run that lives in `directory`.

    `settings` are the fields of `reprieve.Settings`. Returns `trainer`.
    """
    _check(trainer)
    given = {"directory": directory, **settings}
    folder = run_folder(elsewhere(RUN) or resolve(given, os.environ)[0].directory)
    plain = trainer.train  # type: ignore[attr-defined]

    @functools.wraps(plain)
    def train(
        resume_from_checkpoint: Any = None, trial: Any = None, *more: Any, **options: Any
    ) -> Any:
        if trial is not None:
            raise SettingError("a search's trials would share one run folder; search unattached")
        start = _starting_point(trainer, folder, resume_from_checkpoint)
        if output := elsewhere("transformers"):
            arguments = trainer.args  # type: ignore[attr-defined]
            arguments.output_dir, arguments.push_to_hub = output, False
        with Training(trainer, given):
            return plain(start, None, *more, **options)

    vars(trainer).update(train=train, _reprieve_attached=True)
    return trainer


def _check(trainer: Any) -> None:
    if not all(hasattr(trainer, name) for name in ("args", "accelerator", "callback_handler")):
        raise SettingError(f"attach needs a Trainer first, and got a {type(trainer).__name__}")
    if hasattr(trainer, "_reprieve_attached"):
        raise SettingError("this Trainer is already attached to a run; attach it once")
    ddp.check_accelerator(trainer.accelerator)
    if trainer.args.auto_find_batch_size:
        raise SettingError(
            "auto_find_batch_size could find another size in each attempt; set the batch size"
        )
    if getattr(trainer.args, "enable_jit_checkpoint", False):
        raise SettingError("enable_jit_checkpoint takes SIGTERM for itself; turn it off")


def _starting_point(trainer: Any, folder: RunFolder, asked: Any) -> Any:
    """A checkpoint that the script names is where the first attempt starts, and only that one."""
    if not asked:
        return None
    choice = [asked]
    if trainer.args.process_index == 0:
        if folder.storage.retry(folder.checkpoints):
            choice = [None]
        elif asked is True:
            choice = [_newest_whole(Path(trainer.args.output_dir))]
    if dist.is_available() and dist.is_initialized():
        dist.broadcast_object_list(choice)  # nodes may not see the same files yet
    return choice[0]


def _newest_whole(output: Path) -> str | None:
    steps = {
        int(match[1]): path
        for path in output.glob("checkpoint-*")
        if (match := re.fullmatch(r"checkpoint-(\d+)", path.name))
    }
    for _, path in sorted(steps.items(), reverse=True):
        # The Trainer writes its state last.
        try:
            json.loads((path / "trainer_state.json").read_bytes())
        except (OSError, ValueError):
            pass
        else:
            if not (path / "checkpoint-is-incomplete.txt").exists():
                return str(path)
        log.warning("%s is half written, and is passed over", path)
    return None
