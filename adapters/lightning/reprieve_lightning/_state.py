"""A Trainer's state. All use of the private API of its checkpoints is here.

It is Lightning's own checkpoint, so that every `on_save_checkpoint` and `load_state_dict` of the
user's runs as usual, with what Lightning leaves out beside it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from reprieve import dry_run
from reprieve.checkpoint.tree import ObjectState
from reprieve.errors import ReprieveError
from reprieve.pytorch import private_api
from reprieve.pytorch.state import dtensor, objects, restoring
from reprieve.pytorch.state.encode import ON_CPU, Encoder
from reprieve.util.patching import patched
from reprieve_lightning import _metrics
from reprieve_lightning._attributes import Attributes

# What ModelCheckpoint goes by, and does not save.
_UNSAVED = (
    "current_score",
    "_last_global_step_saved",
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
)
_LENGTHS = ("total_steps", "T_max", "total_iters")  # of torch's schedulers
# What Lightning itself takes from rank 0.
PER_RANK = [
    f"trainer/own/{path}"
    for path in (
        *("metrics", "model_checkpoints", "place", "hparams"),
        *("checkpoint/callbacks", "checkpoint/lr_schedulers"),
    )
]


class TrainerState(objects.Guided):
    def __init__(self, trainer: Any, place: Callable[[], dict[str, Any]]) -> None:
        self._trainer, self._place = trainer, place
        # What was loaded, until training begins. A stop before the first batch saves None.
        self.saved: Mapping[str, Any] | None = None
        self._saved_attributes: Mapping[str, Any] = {}
        self._attributes: Attributes | None = None  # once training has begun

    def state_dict(self) -> dict[str, Any]:
        if self._attributes is None:
            return {"own": ObjectState(ON_CPU, self.saved), "attributes": self._saved_attributes}
        return {
            "own": ObjectState(ON_CPU, self._capture()),
            "attributes": self._attributes.changed(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.saved, self._saved_attributes = state["own"].state, state["attributes"]

    def live_state(self) -> dict[str, Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        # Not the buffers: their saved values are needed again after DDP has overwritten them.
        buffers = {name for name, b in module.named_buffers() if not dtensor.is_dtensor(b)}
        weights = {name: t for name, t in module.state_dict().items() if name not in buffers}
        return {
            "own": {"checkpoint": {"state_dict": weights, "optimizer_states": trainer.optimizers}}
        }

    def trained(self) -> list[object]:
        trainer = self._trainer
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        return [trainer.lightning_module, *trainer.optimizers, *schedulers, scaler]

    def divert_checkpoints(self) -> None:
        for number, callback in enumerate(self._model_checkpoints().values()):
            callback.dirpath = dry_run.elsewhere(f"lightning-{number}") or callback.dirpath

    def loads_plainly(self) -> bool:
        trainer = self._trainer
        hooks = [each.on_load_checkpoint for each in (trainer.lightning_module, *trainer.callbacks)]
        modules = (str(getattr(hook, "__module__", "")) for hook in hooks)
        stock = all(name.endswith((".core.hooks", ".callbacks.callback")) for name in modules)
        return stock and private_api.loads_plainly(trainer.lightning_module)

    def rescale_schedules(self, restore: Callable[[], None]) -> None:
        """One that was made for the run's length goes on from the same share of the new one."""
        schedulers = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        fresh = [scheduler.state_dict() for scheduler in schedulers]
        restore()
        for scheduler, new in zip(schedulers, fresh, strict=True):
            old = scheduler.state_dict()
            for key in (key for key in _LENGTHS if old.get(key) and old[key] != new.get(key)):
                # One less, for a window that is cut short. OneCycleLR raises on a step too many.
                place = max(1, old["last_epoch"] * new[key] // old[key] - 1)
                scheduler.load_state_dict(new | {"last_epoch": place, "_step_count": place + 1})

    def _holders(self) -> list[Any]:
        holders = self._trainer.lightning_module, self._trainer.datamodule
        return [holder for holder in holders if holder is not None]

    def _capture(self) -> dict[str, Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        # A strategy would gather what is sharded.
        with patched(
            trainer.strategy,
            lightning_module_state_dict=lambda plain: (
                module.state_dict() if self._is_parallel() else plain()
            ),
            optimizer_state=lambda plain, optimizer: (
                dtensor.optimizer_state(optimizer)
                if self._is_parallel() or dtensor.zero_inside(optimizer)
                else plain(optimizer)
            ),
        ):
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        del checkpoint["loops"]  # with these, Lightning would restart in its own way
        # Hyperparameters can be any object, and the script has them anyway. These are for export.
        hparams = {}
        for holder in self._holders():
            key, name, kind = (
                getattr(holder, f"CHECKPOINT_HYPER_PARAMS_{what}")
                for what in ("KEY", "NAME", "TYPE")
            )
            checkpoint.pop(kind, None)
            if key in checkpoint:
                hparams[key] = _saveable(checkpoint.pop(key))
            if name in checkpoint:
                hparams[name] = checkpoint.pop(name)
        place = self._place()
        parameters = module.named_parameters() if place["gradients_pending"] else ()
        return {
            "checkpoint": checkpoint,
            "hparams": hparams,
            "place": place,
            "switches": objects.switches(module),
            "gradients": {name: p.grad for name, p in parameters if p.grad is not None},
            # Each rank's own. Lightning loads them before DDP hands rank 0's to all.
            "buffers": {k: v for k, v in module.named_buffers() if k in checkpoint["state_dict"]},
            "metrics": _metrics.capture(trainer),
            "model_checkpoints": {
                key: {name: getattr(callback, name) for name in ("dirpath", *_UNSAVED)}
                for key, callback in self._model_checkpoints().items()
            },
        }

    def _is_parallel(self) -> bool:
        kinds = type(self._trainer.strategy).__mro__
        return any(kind.__name__ == "ModelParallelStrategy" for kind in kinds)

    def _model_checkpoints(self) -> dict[str, Any]:
        callbacks = self._trainer.checkpoint_callbacks
        return {each.state_key: each for each in callbacks if hasattr(each, _UNSAVED[1])}

    def hand_to_lightning(self) -> None:
        """Lightning restores the module, the callbacks and the optimizers, each in its turn."""
        assert self.saved is not None
        checkpoint = dict(self.saved["checkpoint"])
        for holder in self._holders():
            if holder.hparams:
                checkpoint[holder.CHECKPOINT_HYPER_PARAMS_KEY] = dict(holder.hparams)
        self._trainer._checkpoint_connector._loaded_checkpoint = checkpoint
        if self._is_parallel():  # it loads these only from files of its own
            module = self._trainer.lightning_module
            module.load_state_dict(checkpoint["state_dict"], strict=module.strict_loading)
            states = checkpoint["optimizer_states"]
            for optimizer, state in zip(self._trainer.optimizers, states, strict=True):
                optimizer.load_state_dict(state)
        # The default folder follows the logger's version, which is new in each attempt, and in
        # another folder ModelCheckpoint forgets its best.
        for key, callback in self._model_checkpoints().items():
            for name, value in self.saved["model_checkpoints"].get(key, {}).items():
                setattr(callback, name, value)

    def restore_metrics(self) -> None:
        assert self.saved is not None
        _metrics.restore(self._trainer, self.saved["metrics"])

    def begin(self) -> None:
        module = self._trainer.lightning_module
        saved, self.saved, self._attributes = self.saved, None, Attributes(module)
        if saved is None:
            return
        self._attributes.restore(self._saved_attributes)
        restoring.set_switches(module, saved["switches"], "model")
        for name, buffer in saved["buffers"].items():
            module.get_buffer(name).detach().copy_(buffer)
        for name, gradient in saved["gradients"].items():
            parameter = module.get_parameter(name)
            parameter.grad = gradient.to(parameter.device)
        for optimizer in self._trainer.optimizers:
            private_api.mark_stepped(optimizer)


def _saveable(values: Mapping[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, value in values.items():
        with contextlib.suppress(ReprieveError):
            Encoder().encode(value, ())
            kept[name] = value
    return kept
