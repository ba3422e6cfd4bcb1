"""Points Lightning's loggers at the run's trackers, before they start new ones.

The Trainer starts them before it calls any callback, so this gets in by way of its private API.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from reprieve import dry_run
from reprieve.plugins import tensorboard
from reprieve.plugins.wandb import plugin
from reprieve.settings import Settings


def watch(settings_of: Callable[[Any], Settings | None]) -> None:
    """`settings_of(trainer)` is None for a Trainer that is to be left alone."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        calls: Any = sys.modules.get(f"{package}.trainer.call")
        if calls is not None and not isinstance(calls._call_setup_hook, functools.partial):
            calls._call_setup_hook = functools.partial(_set_up, calls._call_setup_hook, settings_of)


def _set_up(plain: Callable[[Any], None], settings_of: Callable[..., Any], trainer: Any) -> None:
    if trainer.is_global_zero and (settings := settings_of(trainer)):
        scratch = dry_run.scratch()
        directory = scratch / dry_run.RUN if scratch else settings.directory
        # The guard comes next, and has more to say about a folder that cannot be read.
        with contextlib.suppress(OSError):
            for logger in _of_kind(trainer.loggers, "WandbLogger") if settings.wandb else ():
                known = plugin.recall(directory).get("id")
                logger._wandb_init = plugin.steered(logger._wandb_init, known)
            for logger in _of_kind(trainer.loggers, "TensorBoardLogger"):
                if settings.tensorboard and logger._experiment is None:
                    _keep_version(trainer, logger, tensorboard.recall(directory))
    plain(trainer)


def _keep_version(trainer: Any, logger: Any, folders: list[str]) -> None:
    root = logger.root_dir if "://" in logger.root_dir else os.path.abspath(logger.root_dir)
    if isinstance(logger.version, str):  # the script's own
        return
    for folder in folders:
        if match := re.match(rf"{re.escape(root.rstrip('/'))}/version_(\d+)(/|$)", folder):
            logger._version = int(match[1])
            # LightningCLI refuses a folder that has a config.yaml already.
            for callback in _of_kind(trainer.callbacks, "SaveConfigCallback"):
                callback.overwrite = True
            return


def _of_kind(objects: list[Any], name: str) -> list[Any]:
    return [each for each in objects if name in (kind.__name__ for kind in type(each).__mro__)]
