"""The callback: decides whether a fit is guarded, and hands it to `Fit`."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
from typing import TYPE_CHECKING, Any

import attrs

from reprieve.errors import SettingError, missing_extra
from reprieve.settings import Settings, resolve
from reprieve_lightning._loops import Fit

# The two distributions have separate Callback classes, and each Trainer wants its own.
_BASES = tuple(
    importlib.import_module(name).Callback
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.split(".")[0])
)
if not _BASES:
    raise missing_extra("lightning")
_Callback = object if TYPE_CHECKING else type("Callback", _BASES, {})

_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy")
_UNRESUMABLE = {
    "StochasticWeightAveraging": "it saves only part of its state; use WeightAveraging",
    "ModelPruning": "it drops its masks from checkpoints; prune between fits",
}


class ReprieveCallback(_Callback):  # type: ignore[misc, valid-type]
    """Makes `Trainer.fit` start, resume or skip the run that lives in `directory`.

    `settings` are the fields of `reprieve.Settings`.
    """

    def __init__(self, directory: str | os.PathLike[str], **settings: Any) -> None:
        self._settings = {"directory": directory, **settings}
        # A mistake is named here, before any rank is started.
        resolved, _ = resolve(self._settings, os.environ)
        if resolved.wandb or resolved.tensorboard:
            importlib.import_module("reprieve_lightning._loggers").watch(_settings_of)
        self._fit: Fit | None = None
        self._used = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # A trial run must not mark the real one finished.
        if stage != "fit" or trainer.fast_dev_run or Fit.is_tuning(trainer):
            return
        _check(trainer)
        if self._used:
            # After a restart, the first fit would find the second one's checkpoint.
            raise SettingError(
                f"{self._settings['directory']} has already served one fit; give each fit a "
                "ReprieveCallback with a folder of its own"
            )
        self._used = True
        self._fit = Fit(trainer, self, self._settings)
        self._fit.attach()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            fit.detach(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._fit = None

    def __getstate__(self) -> dict[str, Any]:
        # Copying a LightningModule copies its trainer, and so this.
        return vars(self) | {"_fit": None}


def _settings_of(trainer: Any) -> Settings | None:
    """Of the guard that `trainer` is about to enter, if it is."""
    if trainer.state.fn == "fit" and not trainer.fast_dev_run:
        for callback in trainer.callbacks:
            if isinstance(callback, ReprieveCallback) and not callback._used:
                return resolve(callback._settings, os.environ)[0]
    return None


def _check(trainer: Any) -> None:
    strategy = trainer.strategy
    stock = next(kind for kind in type(strategy).__mro__ if ".strategies." in kind.__module__)
    method = getattr(strategy, "_start_method", "popen")
    if stock.__name__ not in _STRATEGIES or method != "popen":
        how = "" if method == "popen" else f" with start_method={method!r}"
        raise SettingError(
            f"the strategy {type(strategy).__name__}{how} is not supported; use one device, "
            "strategy='ddp', or ModelParallelStrategy for FSDP2 and tensor parallelism"
        )
    for callback in trainer.callbacks:
        for name in _UNRESUMABLE.keys() & {kind.__name__ for kind in type(callback).__mro__}:
            raise SettingError(f"{name} cannot be resumed, as {_UNRESUMABLE[name]}")
    if sum(isinstance(callback, ReprieveCallback) for callback in trainer.callbacks) > 1:
        raise SettingError("the Trainer has more than one ReprieveCallback; keep one")


def _signature() -> inspect.Signature:
    """With each setting spelt out, which is how LightningCLI learns what a config may hold."""
    parameter = inspect.Parameter
    named = [
        parameter(field.name, parameter.KEYWORD_ONLY, default=field.default, annotation=Any)
        for field in attrs.fields(Settings)
        if field.name != "directory"
    ]
    first = [
        parameter("self", parameter.POSITIONAL_OR_KEYWORD),
        parameter("directory", parameter.POSITIONAL_OR_KEYWORD, annotation=str),
    ]
    return inspect.Signature(first + named)


ReprieveCallback.__init__.__signature__ = _signature()  # type: ignore[attr-defined]
